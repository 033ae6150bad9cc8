"""Repeated groups of prompts, as GRPO takes them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import CheckpointError, ConfigError, CurriculumSampler, batches, inspect, plan

from support import MIXTURE, config, filled, flat, scores, take, through_json, with_mixture, with_sampling_keys

SIZE = 23
KINDS = {"plain": None, "keyed": config(), "once": config(order="once"), "mixture": with_mixture(config(), **MIXTURE)}


def make(kind, *shape, **options):
    options |= {"sources": {"x": 13, "y": 10}} if kind == "mixture" else {}
    whole = KINDS[kind] if "num_generations" in options else filled(KINDS[kind])
    return CurriculumSampler(whole, SIZE, *shape, scores={"a": scores("a", SIZE)}, num_epochs=3, **options)


def test_a_cycle_is_one_step():
    (a, b), (c, d) = take(make("keyed", 2), 2)
    sampler = make("keyed", 4, 2, num_generations=2)
    assert take(sampler, 4) == [[a, a, b, b]] * 2 + [[c, c, d, d]] * 2
    assert (sampler.curriculum_step, sampler.consumed_samples, len(sampler)) == (2, 4, 24)


@pytest.mark.slow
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


@pytest.mark.parametrize("cut", [1, 2])
def test_num_generations_must_be_on_both_sides_of_a_load(cut):
    grouped, plain = make("keyed", 4, 2, num_generations=2), make("keyed", 2)
    for saved, other, named in ((grouped, plain, "saved with num_generations"), (plain, grouped, "without num_gen")):
        take(saved, cut)
        with pytest.raises(CheckpointError, match=named):
            other.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("kind", ["plain", "keyed", "once"])
def test_the_commands_name_the_prompts_of_a_run(kind, tmp_path):
    sampler = make(kind, 6, 2, num_generations=3)
    run = take(sampler, 7)
    (tmp_path / "state.json").write_text(json.dumps(sampler.state_dict()))
    run += take(sampler, 13)
    data = {"num_samples": SIZE, "scores": {"a": scores("a", SIZE)}}
    keys = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}
    whole = with_sampling_keys(KINDS[kind], num_epochs=3)
    steps = list(batches(whole, 1, 10, global_batch_size=6, num_generations=3, **data))
    assert [step["indices"] for step in steps] == run[::2]
    assert list(batches(whole | keys, 1, 10, global_batch_size=12, num_generations=3, **data)) == steps
    on_rank = batches(whole | keys, 1, 10, rank=1, world_size=2, num_generations=3, **data)
    assert [step["indices"] for step in on_rank] == [rows[3:] for rows in run[::2]]
    from_state = batches(whole, 5, 10, checkpoint=tmp_path / "state.json", **data)
    assert [step["prompts"] for step in from_state] == [step["prompts"] for step in steps[4:]]
    assert inspect(tmp_path / "state.json", whole, **data)["resumes_exactly"]
    planned = plan(whole, 10, global_batch_size=6, num_generations=3, **data)
    assert planned["samples_per_step"] == 2
    assert planned["never_seen_share"] == pytest.approx(1 - len(set(flat(run))) / SIZE)
