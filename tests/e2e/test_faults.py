"""Each storage fault that the proxy can inject."""

import itertools

import pytest

from testenv import proxy
from tests.helpers.cdkd import MOVE, create_sample_store


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        pytest.param("PUT", proxy.INTERNAL_ERROR, id="500"),
        pytest.param("PUT", proxy.SLOW_DOWN, id="503"),
        pytest.param("PUT", proxy.CONFLICT, id="409"),
        pytest.param("PUT", proxy.hang_request(0.1), id="timeout"),
        pytest.param("PUT", proxy.drop_response, id="dropped response"),
        pytest.param("GET", proxy.truncate_response, id="truncated body"),
    ],
)
def test_move_is_applied_when_destination_request_fails_once(tenant, minio, fault_proxy, method, fault):
    store = tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    is_target, match_counter = proxy.match_request(method, store.get_state_key("Data")), itertools.count()
    fault_proxy.rule = lambda request: (
        fault if is_target(request) and next(match_counter) == 0 else proxy.delay_request(0.001)
    )

    tenant.assert_applied(MOVE)

    assert next(match_counter) > (fault is not proxy.drop_response)
    assert (store.read_ids("Data")["Store"], "Db" in store.read_ids("App"), store.list_locks_and_markers()) == (
        "db-1",
        False,
        [],
    )
