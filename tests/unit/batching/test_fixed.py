import pytest

from curriculum_sampler import CurriculumSampler

from support import KINDS, ORDERS, config, filled, make, scores, take


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cut", [3, 15])
def test_an_override_inside_a_step_lands_at_its_end(kind, order, cut, noted, warned):
    first, inside, at_end = (make(kind, 64, order=order, seed=seed) for seed in (1, 2, 2))
    for resumed, count in ((inside, cut), (at_end, 1)):
        take(first, count)
        resumed.load_state_dict(first.state_dict(), strict=False)
    assert inside.state_dict() == at_end.state_dict()
    assert ["rest of the saved step" in warning for warning in noted()] == [True, False]
    list(inside)
    # A plain shuffle's epoch is a pass, so it begins again.
    assert inside.consumed_samples == (128 if cut == 15 else 80 if kind == "plain" else 64)
    assert warned() == []


def with_drop_last(flag, size=60, settings=None):
    return CurriculumSampler(
        filled(settings), size, 4, 2, scores={"a": scores("a", size)}, drop_last=flag, num_epochs=3
    )


@pytest.mark.parametrize("settings", [None, config()], ids=["plain", "curriculum"])
@pytest.mark.parametrize("saved_with", [False, True])
def test_a_changed_drop_last_is_seen_at_every_batch(settings, saved_with, warned):
    first, seen = with_drop_last(saved_with, settings=settings), []
    for cut in range(1, 40):
        take(first, 1)
        with_drop_last(saved_with, settings=settings).load_state_dict(first.state_dict())
        assert len(warned()) == len(seen)
        with_drop_last(not saved_with, settings=settings).load_state_dict(first.state_dict())
        seen += [cut] * (len(warned()) - len(seen))
    assert seen == list(range(1, 40))
    assert f"drop_last is {not saved_with} here, and was {saved_with}" in warned()[0]


def test_drop_last_is_no_change_where_there_is_nothing_to_drop(warned):
    first = with_drop_last(True, 64)
    take(first, 20)
    with_drop_last(False, 64).load_state_dict(first.state_dict())
    assert warned() == []
