import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from stateshift.api.store import S3
from stateshift.controller.memory_limiter import MemoryLimiter
from stateshift.core.compression import compress, decompress
from stateshift.core.concurrency import map_concurrently
from stateshift.storage.aws import AccessKey, AwsAccount, AwsClientFactory
from stateshift.storage.s3 import S3ObjectStore
from testenv.servers import ACCESS_KEY, REGION, SECRET_KEY
from tests.helpers.cdkd import RENAME, create_sample_store

MB = 2**20


def start_reader(limiter, *sizes):
    """Start another run. Return an event that is set once the run has acquired all `sizes`."""
    done = threading.Event()

    def acquire_sizes():
        with limiter.track_run():
            map_concurrently(limiter.acquire, sizes)
            done.set()

    threading.Thread(target=acquire_sizes, daemon=True).start()
    return done


def test_acquire_blocks_only_large_reads_when_limit_is_reached():
    limiter = MemoryLimiter(10 * MB)
    with limiter.track_run():
        limiter.acquire(50 * MB)  # This exceeds the limit, but the oldest run never blocks.
        large_done = start_reader(limiter, 2 * MB, 2 * MB)
        assert start_reader(limiter, 1000).wait(30)
        assert not large_done.wait(0.1)
        limiter.acquire(50 * MB)
    assert large_done.wait(30)


def test_acquire_does_not_block_when_total_is_within_limit():
    limiter = MemoryLimiter(10 * MB)
    with limiter.track_run():
        limiter.acquire(4 * MB)
        assert start_reader(limiter, 3 * MB, 3 * MB).wait(30)


def test_acquire_admits_small_read_when_older_run_exceeds_limit():
    limiter, has_state, limit_exceeded, done = MemoryLimiter(10 * MB), *(threading.Event() for _ in range(3))

    def run_younger_reader():
        with limiter.track_run():
            limiter.acquire(MB)
            has_state.set()
            limit_exceeded.wait()
            limiter.acquire(200)  # The size of a lock object.
            done.set()

    with limiter.track_run():
        limiter.acquire(MB)
        threading.Thread(target=run_younger_reader, daemon=True).start()
        has_state.wait()
        limiter.acquire(50 * MB)
        limit_exceeded.set()
        assert done.wait(30)


def test_release_unblocks_waiting_run():
    limiter = MemoryLimiter(10 * MB)
    with limiter.track_run():
        limiter.acquire(10 * MB)
        other_done = start_reader(limiter, 5 * MB)
        limiter.release()
        assert other_done.wait(30)


def test_run_acquires_state_size_when_state_is_read(minio):
    store, limiter = create_sample_store(minio), MemoryLimiter(10 * MB)
    size = len(store.get(store.get_state_key("App")))
    with mock.patch.object(limiter, "acquire", wraps=limiter.acquire) as acquire, limiter.track_run():
        store.assert_applied(RENAME)
    assert size in [call.args[0] for call in acquire.call_args_list]


def test_write_is_not_blocked_when_reader_of_same_object_waits_for_memory(minio):
    account = AwsAccount(AwsClientFactory(), REGION, minio.url, AccessKey(ACCESS_KEY, SECRET_KEY))
    object_store = S3ObjectStore(account, S3(bucket=minio.create_bucket()))
    blob = object_store.create("state", bytes(30 * MB))  # Larger than the socket buffers.
    limiter, has_response = MemoryLimiter(10 * MB), threading.Event()
    acquire = limiter.acquire

    def signal_and_acquire(*arguments):
        has_response.set()
        return acquire(*arguments)

    def read_state():
        with limiter.track_run():
            return object_store.read("state")

    with ThreadPoolExecutor(1) as pool:
        with limiter.track_run(), mock.patch.object(limiter, "acquire", signal_and_acquire):
            limiter.acquire(10 * MB)
            has_response.clear()
            future = pool.submit(read_state)
            assert has_response.wait(30)
            object_store.replace(blob, b"new")
        assert future.result(30).body == b"new"


def test_decompress_acquires_full_size_when_state_is_compressed():
    limiter = MemoryLimiter(10 * MB)
    with limiter.track_run():
        decompress(compress(bytes(9 * MB), "gzip"), "state.json.gz")
        other_done = start_reader(limiter, 2 * MB)
        assert not other_done.wait(0.1)
    assert other_done.wait(30)
