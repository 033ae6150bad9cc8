"""What the plan says is what is trained on: the ids of runs that combine the features, against a plain reading."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import curriculum_sampler

from plain_reading import CUT, MAX_TOKENS, MIXES, SCHEDULES, STEPS, Run, threshold_of
from support import STRESS, flat, take, through_json

LAG = 20


class Step(NamedTuple):
    number: int
    batches: list
    lengths: np.ndarray  # of every sample, as they are cut at this step
    difficulties: dict
    weights: dict
    tokens: int

    @property
    def ids(self):
        return flat(self.batches)


@st.composite
def runs(draw):
    schedule = draw(st.sampled_from(list(SCHEDULES)))
    mix = draw(st.sampled_from(["none", *MIXES]))
    return Run(
        order=draw(st.sampled_from(["keyed", "once"])),
        schedule=schedule,
        cost=draw(st.sampled_from(["padded", "packed", "padded", "packed", "fixed"])),
        mix=mix,
        unit=draw(st.sampled_from(["samples", "tokens"])),
        sets_weights=mix != "none" and draw(st.booleans()),
        truncates=draw(st.sampled_from([False, False, True])),
        lengths_go_by=draw(st.sampled_from(["chance", "source", "score"])),
        per_step=draw(st.sampled_from([1, 2, 4])),
        size=draw(st.sampled_from([400, 3000, 20_000])),
        seed=draw(st.integers(0, 99)),
    )


def delivered(run, restarts=()):
    """The steps of a run. After each of `restarts`, new samplers go on from its state, on other ranks if they can."""
    ranks, steps = [run.sampler()], []
    for number in range(1, STEPS + 1):
        by_rank = [take(rank, run.per_step // len(ranks)) for rank in ranks]
        sampler = ranks[0]
        limit = sampler.current_difficulties.get("cut", MAX_TOKENS)
        figures = sampler.current_difficulties, sampler.current_weights, sampler.tokens_in_step
        steps.append(Step(number, flat(zip(*by_rank, strict=True)), np.minimum(run.lengths, limit), *figures))
        for rank in ranks:
            run.give_feedback(rank)
        if number in restarts:
            state = through_json(sampler.state_dict())
            world_size = 2 if len(ranks) == 1 < run.per_step else 1
            ranks = [run.sampler(rank, world_size) for rank in range(world_size)]
            for rank in ranks:
                rank.load_state_dict(state)
    return steps, ranks[0]


def check_batches(run, step):
    assert len(step.batches) == run.per_step
    assert step.tokens == step.lengths[step.ids].sum()
    for batch in step.batches:
        lengths = step.lengths[batch]
        if run.cost == "padded":
            assert 0 < len(batch) * lengths.max() <= MAX_TOKENS
            assert len(set(batch)) == len(batch)
        elif run.cost == "packed":
            assert 0 < lengths.sum() <= MAX_TOKENS


def check_thresholds(run, step):
    planned = {"a": threshold_of(run.metric, step.number)} if run.metric else {}
    planned |= {"cut": threshold_of(CUT, step.number)} if run.truncates else {}
    if run.runs_ahead:
        assert all(step.difficulties[name] >= planned[name] for name in planned)
        assert run.scores[step.ids].max() <= step.difficulties["a"]
    else:
        assert step.difficulties == planned
        assert run.admitted(step.number)[step.ids].all()


def check_rises_show(run, steps):
    """Of what a rise has admitted for good, a fair part is trained on by the stretch after the lag."""
    for rise in range(2, STEPS - 2 * LAG):
        stretch = steps[rise + LAG - 1 : rise + 2 * LAG - 1]
        stays = np.all([run.admitted(number) for number in range(rise, rise + 2 * LAG)], axis=0)
        is_new = stays & ~run.admitted(rise - 1)
        ids = flat(step.ids for step in stretch)
        expected = np.mean([is_new.sum() / run.admitted(step.number).sum() for step in stretch]) * len(ids)
        if expected >= 30 and run.order == "keyed":
            assert is_new[ids].sum() > expected / 4
        if expected >= 30:
            assert is_new[flat(step.ids for step in steps[: rise + LAG])].any()


def check_mix(run, steps):
    def amounts(step, ids):
        return step.lengths[ids] if run.unit == "tokens" else np.ones(len(ids))

    totals = np.array([amounts(step, step.ids).sum() for step in steps])
    largest = MAX_TOKENS if run.unit == "tokens" else max(len(batch) for step in steps for batch in step.batches)
    for name in "xyz":
        shares = np.array([run.shares(step.number)[name] for step in steps])
        got = np.array([amounts(step, step.ids)[run.sources[step.ids] == name].sum() for step in steps])
        assert [step.weights[name] for step in steps] == pytest.approx(shares)
        assert not got[shares == 0].any()
        for first in range(STEPS - LAG):
            stretch = slice(first, first + LAG)
            gap = abs((got - shares * totals)[stretch].sum())
            assert gap <= max(0.05 * totals[stretch].sum(), largest), (name, first)


def check_no_early_repeat(run, steps):
    """A repeat comes only in a step that leaves no admitted sample unseen. Under a budget, a rise takes its time."""
    lag = 0 if run.cost == "fixed" else LAG
    visits = np.zeros(run.size, int)
    for step in steps:
        seen_before = visits > 0
        np.add.at(visits, step.ids, 1)
        has_repeats = seen_before[step.ids].any() or len(set(step.ids)) < len(step.ids)
        admitted = np.all([run.admitted(max(1, step.number - ago)) for ago in range(lag + 1)], axis=0)
        assert not has_repeats or visits[admitted].all(), step.number


def check_predictions(run, steps):
    sizes = {"world_size": run.per_step} if run.cost != "fixed" else {"global_batch_size": 8 * run.per_step}
    given = {"num_samples": run.size, **sizes, **run.data}
    found = curriculum_sampler.batches(run.config, 60, 70, **given)
    assert [each["indices"] for each in found] == [step.ids for step in steps[59:70]]
    plan = curriculum_sampler.plan(run.config, **given)
    ids = flat(step.ids for step in steps)
    assert plan["never_seen_share"] == pytest.approx(1 - len(set(ids)) / run.size)
    assert plan["repeats"] == len(ids) - len(set(ids))
    if run.cost != "fixed":
        assert plan["tokens_per_step"] == pytest.approx(np.mean([step.tokens for step in steps]))
    if run.mix != "none":
        planned = Counter({name: each["samples"] for name, each in plan["mixture"]["sources"].items()})
        assert planned == Counter(run.sources[ids].tolist())


CUT_BY_SOURCE = {"truncates": True, "lengths_go_by": "source", "per_step": 1}


@pytest.mark.slow
@settings(max_examples=3000 if STRESS else 120)
# Repeats wait at the last rise.
@example(Run("once", "down and up", "padded", "none", lengths_go_by="source", per_step=1, size=400), set())
# A longer cut packs the samples from before a rise again.
@example(Run("keyed", "ramp", "padded", "none", seed=96, **CUT_BY_SOURCE), set())
@example(Run("keyed", "rise", "packed", "none", seed=90, **CUT_BY_SOURCE), {32})
# A source that runs ahead moves the cut.
@example(Run("once", "ramp", "packed", "pause", unit="tokens", size=400, seed=33, **CUT_BY_SOURCE), set())
@example(Run("once", "rise", "packed", "still", unit="tokens", seed=3, **CUT_BY_SOURCE), {12})
# Each rise admits a few more of the last samples of a source's pass.
@example(Run("once", "adaptive", "padded", "pause", "tokens", True, True, "source", 4, size=400, seed=30), set())
# Repeats are left over at a rise that feedback brings.
@example(Run("once", "adaptive", "padded", "none", lengths_go_by="score", per_step=1, size=400), set())
@example(Run("once", "adaptive", "padded", "none", lengths_go_by="score", per_step=1, size=400, seed=3), {46})
# The last samples of a source's pass are its shortest.
@example(Run("once", "slope", "padded", "still", truncates=True, per_step=1, size=400, seed=31), set())
@example(Run("once", "slope", "padded", "ramp", "samples", False, True, "score", 4, size=400, seed=91), set())
# A longer cut and another mix stretch a list that was drawn before a rise.
@example(Run("keyed", "ramp", "padded", "pause", "tokens", truncates=True, per_step=4, size=20_000, seed=23), set())
@example(Run("once", "ramp", "padded", "pause", truncates=True, size=20_000, seed=39), {50})
# A source comes back from a pause with a list from several rises ago.
@example(Run("keyed", "ramp", "padded", "switch", "samples", True, False, "source", size=20_000, seed=32), {47})
@example(Run("keyed", "ramp", "packed", "ramp", "samples", True, False, "source", seed=85), set())
@example(Run("keyed", "ramp", "packed", "switch", "tokens", True, False, "source", per_step=1, seed=68), set())
@given(runs(), st.sets(st.integers(1, STEPS - 1), max_size=3))
def test_any_combination_delivers_what_its_config_says(run, restarts):
    steps, sampler = delivered(run, restarts)
    assert [step.batches for step in steps] == [step.batches for step in delivered(run)[0]]
    for step in steps:
        check_batches(run, step)
        check_thresholds(run, step)
    check_rises_show(run, steps)
    ids = flat(step.ids for step in steps)
    assert sampler.consumed_samples == len(ids)
    assert sampler.consumed_tokens == sum(step.tokens for step in steps)
    if run.mix != "none":
        check_mix(run, steps)
        assert Counter(sampler.consumed_by_source) == Counter(run.sources[ids].tolist())
    elif run.order == "once" and run.metric:
        check_no_early_repeat(run, steps)
    if run.schedule != "adaptive" and not run.sets_weights:
        check_predictions(run, steps)
