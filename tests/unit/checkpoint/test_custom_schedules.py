"""A custom schedule must give the threshold that a state has."""

import pickle

import pytest

from curriculum_sampler import CheckpointError

from support import ORDERS, make, metric, take


def custom(function=None, **options):
    sampler = make({"a": metric(schedule="custom")}, **options)
    if function is not None:
        sampler.set_custom_curriculum_learning_schedule({"a": function})
    return sampler


def slow(step):
    return 20 + 2 * step


def fast(step):
    return 20 + 5 * step


@pytest.mark.parametrize("order", ORDERS)
def test_a_changed_function_is_refused_whether_it_is_set_before_or_after_the_load(order):
    first = custom(slow, order=order)
    take(first, 9)
    message = r"at step 5 the custom schedule of 'a' gives 30 in the checkpoint and 45 here"
    with pytest.raises(CheckpointError, match=message):
        custom(fast, order=order).load_state_dict(first.state_dict())
    late = custom(order=order)
    late.load_state_dict(first.state_dict())
    with pytest.raises(CheckpointError, match=message):
        late.set_custom_curriculum_learning_schedule({"a": fast})
    late.set_custom_curriculum_learning_schedule({"a": slow})
    assert take(late) == take(first) != take(custom(slow, order=order))[:-9]


def test_a_change_that_is_asked_for_goes_on(warned):
    first, allowed = custom(slow), custom(fast)
    take(first, 10)
    allowed.load_state_dict(first.state_dict(), allow_changes={"schedule"})
    first.set_custom_curriculum_learning_schedule({"a": fast})
    assert take(pickle.loads(pickle.dumps(first))) == take(first) == take(allowed)
    assert warned() == []
