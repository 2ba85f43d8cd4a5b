from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from stateshift.controller.workqueue import KeyedLock
from stateshift.kube.client import ObjectKey


@given(st.lists(st.sets(st.sampled_from("abcd"), min_size=1), min_size=1, max_size=8), st.data())
def test_keyed_lock_grants_states_exclusively_and_in_order_when_any_run_releases(state_sets, data):
    waiting = {
        ObjectKey("StateRefactor", "shop", str(number)): sorted(states) for number, states in enumerate(state_sets)
    }
    due, holders = list(waiting), {}
    lock = KeyedLock(SimpleNamespace(add=due.append))

    while due or holders:
        if due:
            key = due.pop(0)
            if lock.try_acquire(key, waiting[key]) is None:
                ahead = [*holders.values(), *(states for waiter, states in waiting.items() if waiter < key)]
                assert not any(set(states) & set(waiting[key]) for states in ahead)
                holders[key] = waiting.pop(key)
        else:
            key = data.draw(st.sampled_from(sorted(holders | waiting)))
            (holders if key in holders else waiting).pop(key)
            lock.release(key)

    assert waiting == {}
