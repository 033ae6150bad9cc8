"""Tokens as the clock: marks and `total_tokens`, against the tokens of the ids that are delivered."""

import copy
import json
import re
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import curriculum_sampler
from curriculum_sampler import CheckpointError, ConfigError, CurriculumSampler

from support import (
    STRESS,
    batches,
    config,
    flat,
    lines,
    metric,
    scores,
    stages,
    take,
    through_json,
    with_budget,
    with_mixture,
    with_sampling_keys,
)

SIZE = 600
SCORES = scores("a", SIZE)
TENS = np.full(SIZE, 10)
UNEVEN = scores("lengths", SIZE) // 3 + SCORES // 4 + 1
SOURCES = {"x": 400, "y": 200}


def sampler_of(whole, lengths=TENS, micro=8, **options):
    return CurriculumSampler(whole, SIZE, micro, scores={"a": SCORES}, lengths=lengths, **options)


def ending_at(tokens, whole=None):
    return with_sampling_keys(whole, total_tokens=tokens)


@pytest.mark.parametrize(
    ("total", "steps"), [(800, 10), (801, 11), (1, 1), ("2K", 25), ("0.002m tokens", 25), (1.6e3, 20), ("12K", 150)]
)
def test_total_tokens_ends_the_run_with_the_step_that_reaches_it(total, steps):
    sampler = sampler_of(ending_at(total), num_epochs=1)
    assert sampler.total_steps == steps
    assert take(sampler) == take(sampler_of(None), steps)
    assert sampler.consumed_tokens == 80 * steps
    assert list(sampler) == []


def in_steps_and_tokens(schedule):
    """A schedule with marks at steps 11 and 26, written both ways for steps of 80 tokens."""
    return schedule(11, 26), schedule("800 tokens", "1.95K tokens")


@pytest.mark.parametrize("order", ["keyed", "once"])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda early, late: metric(total_curriculum_step=late, difficulty_step=1),
        lambda early, late: stages([30, 60, 100], [early, late]),
        lambda early, late: stages([30, 60, 100], [5, late]),
        lambda early, late: lines([1, early, late], [30, 100, 50], difficulty_step=1),
    ],
)
def test_with_one_length_a_mark_in_tokens_is_a_step(schedule, order):
    in_steps, in_tokens = (sampler_of(config({"a": each}, order=order)) for each in in_steps_and_tokens(schedule))
    for _ in range(40):
        assert take(in_tokens, 1) == take(in_steps, 1)
        assert in_tokens.current_difficulties == in_steps.current_difficulties


@pytest.mark.parametrize(
    ("in_steps", "in_tokens"),
    [((11, 0), ("800 tokens", 0)), ((11, 10), ("10%", "10%")), ((11, 10), ("800 tokens", 10)), ((1, 9), (1, "9%"))],
)
def test_with_one_length_a_stage_in_tokens_is_one_in_steps(in_steps, in_tokens):
    def mixed(from_step, ramp_steps):
        stage = {"from_step": from_step, "ramp_steps": ramp_steps, "weights": {"y": 1}}
        return sampler_of(ending_at(8000, with_mixture(weights={"x": 1, "y": 0}, stages=[stage])), sources=SOURCES)

    assert take(mixed(*in_tokens)) == take(mixed(*in_steps))


class Case(NamedTuple):
    order: str
    schedule: str
    cost: str
    is_mixed: bool
    truncates: bool
    sizes: str | None
    lengths: str

    @property
    def config(self):
        metrics = {"a": SCHEDULES[self.schedule]} | ({"cut": CUT} if self.truncates else {})
        whole = ending_at(TOTAL, config(metrics, order=self.order))
        if self.truncates:
            whole = with_sampling_keys(whole, truncated_by="cut")
        if self.sizes:
            whole = with_sampling_keys(whole, batch_schedule=self.sizes)
        if self.cost == "short":
            whole = with_sampling_keys(whole, last_step="short")
        elif self.cost != "fixed":
            whole = with_budget(whole, 240, cost=self.cost)
        if self.is_mixed:
            whole = with_mixture(whole, weights={"x": 1, "y": 0}, stages=[{"from_step": "45%", "weights": {"y": 1}}])
        return whole

    @property
    def data(self):
        lengths = UNEVEN if self.lengths == "uneven" else np.full(SIZE, 30)
        return {"scores": {"a": SCORES}, "lengths": lengths, "sources": SOURCES if self.is_mixed else None}

    @property
    def has_budget(self):
        return self.cost in ("padded", "packed")

    def ranks(self, world_size, per_step=2):
        shape = (8, per_step // world_size)
        return [
            CurriculumSampler(self.config, SIZE, *shape, rank, world_size, **self.data) for rank in range(world_size)
        ]


TOTAL = 24_000
SCHEDULES = {
    "rise": stages([40, 70, 100], ["5K tokens", "50%"]),
    "fall": stages([100, 40], ["15K tokens"]),
    "ramp": metric(low=40, total_curriculum_step="9K tokens", difficulty_step=5),
    "slope": lines([1, "25%", "75%"], [100, 100, 40]),
}
CUT = metric(low=8, high=64, total_curriculum_step="6K tokens", difficulty_step=8, clustering_type="single_cluster")
CASES = st.builds(
    Case,
    order=st.sampled_from(["keyed", "once"]),
    schedule=st.sampled_from(list(SCHEDULES)),
    cost=st.sampled_from(["fixed", "short", "padded", "packed"]),
    is_mixed=st.booleans(),
    truncates=st.booleans(),
    sizes=st.sampled_from([None, "0:4 3K:8 10K:16", "0:16 7K:8"]),
    lengths=st.sampled_from(["uneven", "even"]),
)


class Step(NamedTuple):
    micro_batches: list
    difficulties: dict
    tokens_before: int
    tokens: int

    @property
    def ids(self):
        return flat(self.micro_batches)


def delivered(case, restarts=None):
    """`restarts` has the new ranks and micro-batches per step, by the step after which they take over."""
    ranks = case.ranks(1)
    steps = []
    consumed = 0
    while ranks[0].epoch < ranks[0].num_epochs:
        by_rank = [take(rank, rank.gradient_accumulation_steps) for rank in ranks]
        micro_batches = flat(zip(*by_rank, strict=True))
        difficulties = ranks[0].current_difficulties
        tokens = int(np.minimum(case.data["lengths"][flat(micro_batches)], difficulties.get("cut", 999)).sum())
        steps.append(Step(micro_batches, difficulties, consumed, tokens))
        consumed += tokens
        if len(steps) in (restarts or {}):
            state = through_json(ranks[0].state_dict())
            ranks = case.ranks(*restarts[len(steps)])
            for rank in ranks:
                rank.load_state_dict(state)
    assert ranks[0].consumed_tokens == consumed
    return steps


def first_step_with(steps, tokens):
    return next(number for number, step in enumerate(steps, 1) if step.tokens_before >= tokens)


def check_marks(case, steps):
    assert steps[-1].tokens_before < TOTAL <= steps[-1].tokens_before + steps[-1].tokens
    may_run_ahead = case.order == "once" and case.schedule in ("rise", "ramp")
    for number, step in enumerate(steps, 1):
        threshold = step.difficulties["a"]
        if case.schedule == "rise":
            passed = sum(number > first_step_with(steps, tokens) for tokens in (5000, 12_000))
            assert threshold >= [40, 70, 100][passed] if may_run_ahead else threshold == [40, 70, 100][passed]
        elif case.schedule == "fall":
            assert threshold == (100 if number <= first_step_with(steps, 15_000) else 40)
        elif case.schedule == "ramp":
            assert (threshold == 100) == (step.tokens_before >= 9000) or (may_run_ahead and threshold == 100)
        else:
            assert (threshold == 100) >= (step.tokens_before < 6000)
            assert (threshold == 40) >= (step.tokens_before >= 18_000)
        assert SCORES[step.ids].max() <= threshold
        if case.truncates:
            assert (step.difficulties["cut"] == 64) == (step.tokens_before >= 6000)
        if case.is_mixed:
            assert {sample >= 400 for sample in step.ids} == {step.tokens_before >= 0.45 * TOTAL}


def check_sizes(case, steps):
    pairs = [pair.replace("K", "000").split(":") for pair in case.sizes.split()]
    has_passes = case.order == "once" and case.schedule in ("rise", "ramp") and not case.is_mixed
    left_in_pass = SIZE
    for step in steps:
        size = [int(size) for tokens, size in pairs if step.tokens_before >= int(tokens)][-1]
        if has_passes and case.cost == "fixed":  # the last step is "even"
            size = min(size, left_in_pass)
            left_in_pass = left_in_pass - size or SIZE
        if case.has_budget:
            lengths = np.minimum(case.data["lengths"], step.difficulties.get("cut", 999))
            assert all(lengths[batch].sum() <= 240 * size / 16 for batch in step.micro_batches)
        else:
            assert len(step.ids) == size or (case.cost == "short" and len(step.ids) < size)


@pytest.mark.slow
@settings(max_examples=500 if STRESS else 30)
@example(Case("keyed", "ramp", "packed", False, False, "0:16 7K:8", "uneven"), {})  # its first samples are short
@example(Case("keyed", "rise", "padded", False, False, None, "uneven"), {})  # its rises show late
@given(CASES, st.dictionaries(st.integers(1, 60), st.tuples(st.sampled_from([1, 2])), max_size=3))
def test_marks_hold_in_any_combination_and_reports_foresee_them(case, restarts):
    steps = delivered(case)
    check_marks(case, steps)
    if case.sizes:
        check_sizes(case, steps)
    assert delivered(case, restarts) == steps
    assert case.ranks(2)[1].total_steps == len(steps)

    (skipping,) = case.ranks(1)
    skipping.skip(30)
    assert take(skipping, 2) == steps[30].micro_batches

    whole = {**case.config, "gradient_accumulation_steps": 1, "train_micro_batch_size_per_gpu": 8}
    sizes = {"num_samples": SIZE, "world_size": 2, **case.data}
    found = curriculum_sampler.batches(whole, 1, len(steps), rank=1, **sizes)
    assert [each["indices"] for each in found] == [step.micro_batches[1] for step in steps]
    plan = curriculum_sampler.plan(whole, **sizes)
    assert plan["steps"] == len(steps)
    assert plan["tokens"] == sum(step.tokens for step in steps)
    assert plan["never_seen_share"] == pytest.approx(1 - len({each for step in steps for each in step.ids}) / SIZE)
    for mark in plan["marks"]:
        assert mark["tokens"] == steps[mark["step"] - 1].tokens_before
    for stage in plan["stages"]:
        assert stage["difficulties"] == steps[stage["last_step"] - 1].difficulties
    estimated = curriculum_sampler.plan(whole, exact=False, **sizes)
    assert estimated["never_seen_share"] < plan["never_seen_share"] + 0.15
    # An estimate takes a rise to show at once. Under a budget it may take 20 steps, a third of this run.
    if not (case.has_budget and case.schedule in ("rise", "ramp")):
        assert estimated["never_seen_share"] > plan["never_seen_share"] - 0.15


@pytest.mark.slow
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("schedule", ["rise", "ramp", "fall"])
def test_an_estimate_under_a_budget_is_close_in_a_longer_run(schedule, is_mixed):
    times = 20
    case = Case("keyed", schedule, "padded", is_mixed, False, None, "uneven")
    longer = re.sub(r"(\d+)K tokens", lambda mark: f"{int(mark[1]) * times}K tokens", json.dumps(case.config))
    whole = {**ending_at(TOTAL * times, json.loads(longer)), "gradient_accumulation_steps": 1}
    data = {
        "scores": {"a": SCORES.repeat(times)},
        "lengths": UNEVEN.repeat(times),
        "sources": {name: size * times for name, size in SOURCES.items()} if is_mixed else None,
    }
    counted = curriculum_sampler.plan(whole, num_samples=SIZE * times, world_size=2, exact=True, **data)
    estimated = curriculum_sampler.plan(whole, num_samples=SIZE * times, world_size=2, exact=False, **data)
    assert estimated["never_seen_share"] == pytest.approx(counted["never_seen_share"], abs=0.02)
    assert estimated["repeats"] == pytest.approx(counted["repeats"], rel=0.05)


@pytest.mark.slow
@settings(max_examples=500 if STRESS else 60)
@example(Case("once", "rise", "padded", True, False, "0:4 3K:8 10K:16", "uneven"), {1: (1, 4)})  # a pass ends there
@given(CASES, st.dictionaries(st.integers(1, 50), st.sampled_from([(1, 4), (2, 4), (1, 2)]), min_size=1, max_size=3))
def test_marks_stay_put_when_a_resume_changes_the_batch(case, restarts):
    steps = delivered(case, restarts)
    check_marks(case, steps)
    if case.sizes:
        check_sizes(case, steps)


def test_a_ramp_follows_the_tokens_after_a_resume_with_a_quarter_of_the_batch():
    whole = config({"a": metric(total_curriculum_step="8K tokens", difficulty_step=1)})
    first = sampler_of(whole)
    take(first, 30)
    small = sampler_of(whole, micro=2)
    small.load_state_dict(first.state_dict())
    while small.consumed_tokens <= 8000:
        take(small, 1)
        assert small.current_difficulties["a"] == 20 + 80 * small.consumed_tokens // 8020  # with the step at hand


def test_more_tokens_are_a_change_only_where_marks_are_shares_of_them():
    for mark, is_a_change in (("2K tokens", False), ("50%", True)):
        whole = config({"a": stages([40, 100], [mark])})
        first = sampler_of(ending_at("4K", whole))
        take(first, 10)
        longer = sampler_of(ending_at("8K", whole))
        if is_a_change:
            with pytest.raises(CheckpointError, match=r"2000 tokens.*4000 tokens.*allow_changes"):
                longer.load_state_dict(first.state_dict())
        longer.load_state_dict(first.state_dict(), allow_changes={"schedule"} if is_a_change else ())
        thresholds = [longer.current_difficulties["a"] for _ in batches(longer)]
        assert len(thresholds) == 90
        assert 10 + thresholds.count(40) == (51 if is_a_change else 26)


def test_an_older_checkpoint_can_take_a_clock():
    first = sampler_of(config())
    take(first, 10)
    later = sampler_of(ending_at(1600, config()))
    later.load_state_dict(first.state_dict())
    assert take(later) == take(first, 10)


def test_looking_ahead_uses_up_no_warning(noted, warned):
    sampler = sampler_of(ending_at("30K", config({"a": stages([100, 10], [5])}, order="once")), UNEVEN)
    assert sampler.total_steps > 100
    assert noted() == []
    take(sampler)
    assert sum("start another pass" in each for each in noted()) == 1
    assert warned() == []


def test_a_run_too_long_to_draw_is_estimated():
    sampler = sampler_of(ending_at("10B"), UNEVEN)
    assert sampler.total_steps == pytest.approx(10**10 / 8 / UNEVEN.mean(), rel=1e-3)
    epochs_with_margin = 1.1 * 10**10 / UNEVEN.sum()
    assert sampler.num_epochs == pytest.approx(epochs_with_margin, rel=1e-3)


def test_an_estimate_follows_a_moving_truncation():
    cut = copy.deepcopy(CUT) | {"schedule_config": {"total_curriculum_step": "100M tokens", "difficulty_step": 8}}
    whole = with_sampling_keys(ending_at("200M", config({"a": cut})), truncated_by="a")
    sampler = CurriculumSampler(whole, SIZE, 8, lengths=np.full(SIZE, 64))
    at_each_length = sum(100e6 / 7 / (8 * length) for length in range(8, 64, 8))
    assert sampler.total_steps == pytest.approx(at_each_length + 100e6 / (8 * 64), rel=0.01)


@pytest.mark.slow
def test_an_estimate_follows_the_lengths_that_the_thresholds_admit():
    sampler = sampler_of(ending_at("10B", config({"a": stages([20, 100], ["60%"])})), lengths=SCORES)
    easy_steps = 6e9 / (8 * SCORES[SCORES <= 20].mean())
    assert sampler.total_steps == pytest.approx(easy_steps + 4e9 / (8 * SCORES.mean()), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("share_of_data", [0.05, 1])
def test_an_estimate_of_one_pass_is_close_whether_the_run_is_short_or_whole(share_of_data):
    lengths = np.tile(SCORES, 4000)
    total = int(share_of_data * lengths.sum())
    whole = ending_at(total, config({"a": stages([40, 100], ["10%"])}, order="once"))
    sampler = CurriculumSampler(whole, len(lengths), 1, scores={"a": lengths}, lengths=lengths)
    easy_samples = 0.1 * total / SCORES[SCORES <= 40].mean()
    mean_of_the_rest = (lengths.sum() - 0.1 * total) / (len(lengths) - easy_samples)
    steps = easy_samples + 0.9 * total / mean_of_the_rest
    assert sampler.total_steps == pytest.approx(steps, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "mean_length"), [("samples", (10 + 90) / 2), ("tokens", 2 / (1 / 10 + 1 / 90))])
def test_an_estimate_follows_the_lengths_of_the_sources_in_the_mix(unit, mean_length):
    only_y = {"from_step": "50%", "weights": {"y": 1}}
    whole = with_mixture(ending_at("10B"), unit=unit, weights={"x": 1, "y": 1}, stages=[only_y])
    sampler = sampler_of(whole, lengths=np.repeat([10, 90], [400, 200]), sources=SOURCES)
    assert sampler.total_steps == pytest.approx(5e9 / (8 * mean_length) + 5e9 / (8 * 90), rel=0.01)


def test_plan_prints_marks_as_steps_and_as_tokens(command, tmp_path):
    whole = with_mixture(
        ending_at("10B"),
        sources={"web": {"num_samples": 9_000_000}, "code": {"num_samples": 3_000_000}},
        weights={"web": 1, "code": 0},
        stages=[{"from_step": "80%", "weights": {"code": 1}}],
    )
    path = tmp_path / "config.json"
    path.write_text(str(with_sampling_keys(whole, batch_schedule="0:250 500M:500 2B:1000")).replace("True", "true"))
    rows = [" ".join(line.split()) for line in command("plan", path, "--window", 1000).splitlines()]
    assert "80% mixture.stages.0.from_step 11,001 8,000,000,000" in rows
    assert "a batch of 500 batch_schedule 2,001 500,000,000" in rows
    assert "11001-13000 web 0.0% 0 0 0.00" in rows
    assert "The run consumes 10,000,000,000 tokens." in rows


@pytest.mark.parametrize(
    ("whole", "options", "message"),
    [
        (ending_at("1B"), {"lengths": None}, r"total_tokens is 1,000,000,000, but .* no lengths.*Pass lengths="),
        (ending_at("1B"), {"lengths": np.zeros(SIZE, int)}, "no lengths"),
        (config({"a": stages([9, 99], ["1M tokens"])}), {"lengths": None}, "max_step of metric 'a' is '1M tokens'"),
        (ending_at("ten"), {}, "total_tokens is 'ten'. Give a number of tokens"),
        (ending_at(0), {}, "total_tokens is 0"),
        (ending_at("99999999T"), {}, "total_tokens is '99999999T'"),
        (ending_at("1B"), {"total_steps": 5}, "total_steps is 5, and config has total_tokens"),
        (with_sampling_keys(ending_at("1B"), total_steps=5), {}, "Keep one of them"),
        (config({"a": stages([9, 99], ["1M"])}), {}, r'or tokens: "250M tokens"'),
        (config({"a": stages([9, 50, 99], ["2M tokens", "1M tokens"])}), {}, "rising order"),
        (config({"a": stages([9, 50, 99], [500, "800 tokens"])}), {}, r"which is \[500, 11\] in this run"),
        (ending_at("1B", config(order="deepspeed")), {}, "has no total_tokens"),
    ],
)
def test_mistakes_are_named(whole, options, message):
    with pytest.raises(ConfigError, match=message):
        sampler_of(whole, **options)


@pytest.mark.parametrize("order", ["keyed", "once"])
@pytest.mark.parametrize("second", [stages([60, 100], [20]), stages([60, 100], ["2K tokens"]), stages([99, 60], [9])])
def test_metrics_may_go_by_different_clocks(order, second):
    whole = config({"a": metric(low=30, total_curriculum_step="9K tokens"), "b": second}, order=order, epochs=1)
    data = {"scores": {"a": SCORES, "b": scores("b", SIZE)}, "lengths": UNEVEN}
    sampler = CurriculumSampler(whole, SIZE, 8, **data)
    run = []
    for ids in batches(sampler):
        run.append(ids)
        for name, threshold in sampler.current_difficulties.items():
            assert data["scores"][name][ids].max() <= threshold
        if len(run) == 25:
            resumed = CurriculumSampler(whole, SIZE, 8, **data)
            resumed.load_state_dict(through_json(sampler.state_dict()))
    assert take(resumed) == run[25:]
    if order == "once" and second["schedule_config"]["difficulty"][-1] == 100:
        assert sorted(flat(run)) == list(range(SIZE))


def test_a_ramp_in_steps_sets_out_from_the_step_that_a_mark_in_tokens_fell_on():
    stage = {"from_step": "3K tokens", "ramp_steps": 10, "weights": {"y": 1}}
    whole = with_mixture(weights={"x": 1, "y": 0}, stages=[stage])
    sampler = sampler_of(whole, UNEVEN, sources=SOURCES)
    shares = []
    while len(shares) < 12:
        has_begun = sampler.consumed_tokens >= 3000
        take(sampler, 1)
        shares += [sampler.current_weights["y"]] if has_begun else []
        sampler = copy.deepcopy(sampler)
    assert shares == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1, 1])
