"""Repeated groups of prompts, as GRPO takes them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import CheckpointError, ConfigError, CurriculumSampler

from support import MIXTURE, config, scores, take, through_json, with_mixture

SIZE = 23
KINDS = {"plain": None, "keyed": config(), "once": config(order="once"), "mixture": with_mixture(config(), **MIXTURE)}


def make(kind, *shape, **options):
    options |= {"sources": {"x": 13, "y": 10}} if kind == "mixture" else {}
    return CurriculumSampler(KINDS[kind], SIZE, *shape, scores={"a": scores("a", SIZE)}, num_epochs=3, **options)


def test_a_cycle_is_one_step():
    (a, b), (c, d) = take(make("keyed", 2), 2)
    sampler = make("keyed", 4, 2, num_generations=2)
    assert take(sampler, 4) == [[a, a, b, b]] * 2 + [[c, c, d, d]] * 2
    assert (sampler.curriculum_step, sampler.consumed_samples, len(sampler)) == (2, 4, 24)


@given(st.sampled_from(list(KINDS)), st.integers(1, 3), st.booleans(), st.data())
def test_any_batch_resumes_on_other_ranks(kind, repeats, drop_last, data):
    options = {"num_generations": 2, "drop_last": drop_last}
    run, first = take(make(kind, 6, repeats, **options)), make(kind, 6, repeats, **options)
    prompts = take(make(kind, 3, drop_last=drop_last))
    assert run == [[id_ for id_ in ids for _ in range(2)] for ids in prompts for _ in range(repeats)]
    take(first, cut := data.draw(st.integers(0, len(run))))
    assert divmod(cut, len(first)) == (first.epoch, first.batches_done_in_epoch)
    for rank in range(2):
        resumed = make(kind, 3, repeats, rank, 2, **options)
        resumed.load_state_dict(through_json(first.state_dict()))
        assert resumed.state_dict() == first.state_dict()
        assert take(resumed) == [batch[3 * rank :][:3] for batch in run[cut:]]
    first.skip(steps := data.draw(st.integers(0, 12)))
    assert take(first) == run[cut + steps * repeats :]


def test_other_sizes_inside_a_cycle():
    take(first := make("keyed", 4, 2, num_generations=2), 3)
    other = make("keyed", 4, 3, num_generations=2)
    with pytest.raises(CheckpointError, match="inside a step of 2 prompts, given 2 times"):
        other.load_state_dict(first.state_dict())
    other.load_state_dict(first.state_dict(), strict=False)
    assert (other.curriculum_step, len(take(other))) == (2, 34 * 3)


def test_rows_that_make_no_whole_groups():
    with pytest.raises(ConfigError, match="5 rows.*num_generations 2"):
        make("keyed", 5, num_generations=2)


def test_a_source_that_is_dropped_inside_a_cycle():
    first, second = (
        CurriculumSampler(None, None, 8, 2, sources=s, num_generations=2) for s in ({"x": 9, "y": 9}, {"x": 9})
    )
    take(first, 1)
    with pytest.raises(CheckpointError, match="a source that is gone"):
        second.load_state_dict(first.state_dict(), allow_changes={"mixture"})
    second.load_state_dict(first.state_dict(), strict=False, allow_changes={"mixture"})
    assert min(map(min, take(second, 4))) >= 0
