"""What holds for every combination of features: a load changes nothing, counts are true, and errors are ours."""

from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumSampler, batches, one_pass, plan, sorted_pass

from support import (
    STRESS,
    adaptive,
    config,
    flat,
    lines,
    metric,
    reward_at,
    scores,
    through_json,
    with_budget,
    with_mixture,
    with_results,
    with_sampling_keys,
)

MOST_BATCHES = 3000  # no run here is that long
EXAMPLES = settings(max_examples=3000 if STRESS else 150)


class Case(NamedTuple):
    config: dict
    size: int
    micro: int
    accumulation: int
    world_size: int
    has_one_length: bool
    generations: int | None = None
    sets_weights: bool = False
    excludes_every: int = 0  # steps
    has_sample_weights: bool = False

    @property
    def sampling(self):
        return self.config["data_efficiency"]["data_sampling"]

    @property
    def data(self):
        lengths = np.full(self.size, 10) if self.has_one_length else 1 + scores("length", self.size) // 5
        data = {"lengths": lengths, "scores": {"a": scores("a", self.size)}}
        if "mixture" in self.sampling:
            data["sources"] = {"x": self.size // 3, "y": self.size - self.size // 3}
        if self.has_sample_weights:
            data["sample_weights"] = np.resize([1, 0, 2.5, 0.3, 1, 6, 1], self.size)
        return data

    @property
    def metric(self):
        return self.sampling.get("curriculum_learning", {}).get("curriculum_metrics", {}).get("a", {})

    def sampler(self):
        shape = (self.micro, self.accumulation, self.world_size - 1, self.world_size)
        sampler = CurriculumSampler(self.config, self.size, *shape, num_generations=self.generations, **self.data)
        if self.metric.get("schedule_type") == "custom":
            sampler.set_custom_curriculum_learning_schedule({"a": zigzag})
        return sampler

    def trained(self, sampler):
        """The rest of the run's batches, with the feedback that the config can take."""
        for batch in sampler.until_done():
            step = sampler.curriculum_step
            if self.metric.get("schedule_type") == "adaptive":
                sampler.report({"a": reward_at(step)})
            if "sample_results" in self.sampling:
                sampler.report_samples(batch, [sample % 3 / 2 for sample in batch])
            if self.sets_weights and step % 6 == 0:
                sampler.set_weights({"x": 1 + step % 4, "y": 2})
            if self.excludes_every and step % self.excludes_every == 0 and step < 30:
                sampler.exclude([step * 7 % self.size])
            yield batch


def zigzag(step):
    return 40 + step * 13 % 60


def marks():
    return st.sampled_from([3, 9, "20%", "60%", "300 tokens"])


@st.composite
def curricula(draw, takes_feedback):
    order = draw(st.sampled_from(["plain", "keyed", "once", "keyed", "once", "one_pass", "sorted"]))
    if order not in ("keyed", "once"):
        return {"plain": with_sampling_keys(None), "one_pass": one_pass("a"), "sorted": sorted_pass("a")}[order]
    schedules = [
        metric(low=40, total_curriculum_step=draw(marks())),
        metric(low=60, window=50, total_curriculum_step=draw(marks())),
        lines([1, 5, draw(st.sampled_from([12, "90%", "900 tokens"]))], [50, 100, 40]),
    ]
    if takes_feedback:
        schedules += [adaptive(low=40), metric(low=40, schedule="custom")]
    return config({"a": draw(st.sampled_from(schedules))}, order=order)


@st.composite
def cases(draw, takes_feedback=False):
    micro, accumulation, world_size = draw(st.sampled_from([2, 4])), draw(st.integers(1, 2)), draw(st.integers(1, 2))
    whole = draw(curricula(takes_feedback))
    length = draw(st.sampled_from([{"num_epochs": 1}, {"num_epochs": 3}, {"total_steps": 25}, {"total_tokens": 1500}]))
    whole["data_efficiency"]["data_sampling"].pop("num_epochs", None)
    whole = with_sampling_keys(whole, **length)

    batching = draw(st.sampled_from(["default", "fill", "even", "short", "drop", "budget", "budget", "groups"]))
    if batching == "budget":
        cost = draw(st.sampled_from(["packed", "padded"]))
        whole = with_budget(whole, 80, cost=cost, tight_epochs=draw(st.booleans()))
    elif batching == "drop":
        whole["dataloader_drop_last"] = True
    elif batching not in ("default", "groups"):
        whole = with_sampling_keys(whole, last_step=batching)
    generations = 2 if batching == "groups" else None

    if draw(st.booleans()):
        full = micro * world_size // 2 if generations else micro * accumulation * world_size
        sizes = [{"from_step": 1, "batch_size": full // 2}, {"from_step": draw(marks()), "batch_size": full}]
        grows = draw(st.sampled_from(["micro_batch", "accumulation"]))
        whole = with_sampling_keys(whole, batch_schedule=sizes, batch_schedule_grows=grows)
    if takes_feedback and world_size == 1 and draw(st.sampled_from([False, False, True])):
        whole = with_results(whole)
    sets_weights = False
    if draw(st.booleans()):
        caps = draw(st.sampled_from([{}, {"x": 1}, {"x": 1, "y": 1.5}]))
        stages = draw(st.lists(marks().map(lambda mark: {"from_step": mark, "weights": {"x": 1, "y": 3}}), max_size=1))
        kind = draw(st.sampled_from(["mixed", "one_source"]))
        sources = {name: {"max_epochs": cap} for name, cap in caps.items()}
        whole = with_mixture(whole, weights={"x": 2, "y": 1}, stages=stages, sources=sources, batches=kind)
        sets_weights = takes_feedback and draw(st.booleans())
    size = draw(st.integers(60, 150))
    whole = with_sampling_keys(whole, **draw(repairs(size)))
    excludes_every = draw(st.sampled_from([0, 0, 1, 3])) if takes_feedback else 0
    has_sample_weights = draw(st.sampled_from([False, False, True]))
    if has_sample_weights:
        whole = with_sampling_keys(whole, samples_per_epoch=draw(st.sampled_from([None, 45, 200])))
    shape = (micro, accumulation, world_size)
    return Case(whole, size, *shape, draw(st.booleans()), generations, sets_weights, excludes_every, has_sample_weights)


@st.composite
def repairs(draw, size):
    keys = {}
    if draw(st.booleans()):
        keys["exclude"] = draw(st.lists(st.integers(0, size - 1), max_size=12))
    if draw(st.sampled_from([False, False, True])):
        at_steps = draw(st.sets(st.integers(2, 20), min_size=1, max_size=2))
        keys["skip"] = [{"at_step": at_step, "steps": draw(st.sampled_from([1, 2, 9]))} for at_step in at_steps]
    return keys


def new(case):
    try:
        return case.sampler()
    except ConfigError:
        reject()


def rest_of(sampler, case=None):
    rest = list(islice(sampler.until_done() if case is None else case.trained(sampler), MOST_BATCHES))
    assert len(rest) < MOST_BATCHES
    return rest


@pytest.mark.slow
@EXAMPLES
@given(cases(takes_feedback=True), st.floats(0, 1))
def test_a_load_at_any_micro_batch_changes_nothing(case, place):
    run = rest_of(new(case), case)
    done = max(1, int(place * len(run)))
    first, resumed = case.sampler(), case.sampler()
    assert list(islice(case.trained(first), done)) == run[:done]
    resumed.load_state_dict(through_json(first.state_dict()))
    assert resumed.state_dict() == first.state_dict()
    assert (resumed.total_steps, len(resumed)) == (first.total_steps, len(first))
    assert rest_of(resumed, case) == run[done:] != run


@pytest.mark.slow
@EXAMPLES
@given(cases())
def test_counts_are_those_of_the_run(case):
    sampler = new(case)
    total_steps, num_epochs = sampler.total_steps, sampler.num_epochs
    lengths, delivered = [], []
    while sampler.epoch < sampler.num_epochs:
        lengths.append(len(sampler))
        delivered.append(sum(1 for _ in sampler))
    assert sampler.curriculum_step == total_steps
    may_lose_epochs = case.sampling.get("mixture", {}).get("sources") or "skip" in case.sampling
    assert len(delivered) == num_epochs or (may_lose_epochs and len(delivered) < num_epochs)
    assert lengths[:-1] == delivered[:-1]
    assert lengths[-1] >= delivered[-1]  # it is that of a whole epoch, even if the run ends inside it


@pytest.mark.slow
@EXAMPLES
@given(cases())
def test_plan_and_batches_know_the_run(case):
    sampler = new(case)
    steps = [flat(own) for _, own in groupby(sampler.until_done(), lambda _: sampler.curriculum_step)]
    whole = case.config | {"train_micro_batch_size_per_gpu": case.micro}
    whole["gradient_accumulation_steps"] = case.accumulation
    options = {"num_samples": case.size, "world_size": case.world_size, "num_generations": case.generations}
    assert plan(whole, **options, **case.data)["steps"] == len(steps)
    (last,) = batches(whole, len(steps), rank=case.world_size - 1, **options, **case.data)
    assert last["indices"] * (case.accumulation if case.generations else 1) == steps[-1]


def test_a_load_in_a_warm_up_leaves_the_shares_of_the_run_in_place():
    sizes = [{"from_step": 1, "batch_size": 4}, {"from_step": 30, "batch_size": 16}]
    case = Case(with_sampling_keys(one_pass("a"), batch_schedule=sizes), 1000, 16, 1, 1, has_one_length=True)
    first, resumed = case.sampler(), case.sampler()
    head = list(islice(first, 4))
    resumed.load_state_dict(first.state_dict())
    rest = list(resumed)
    assert head + rest == list(case.sampler())
    assert len(rest) == 81


def test_len_ends_where_the_sources_do():
    sizes = [{"from_step": 1, "batch_size": 4}, {"from_step": 11, "batch_size": 8}]
    whole = with_sampling_keys(None, batch_schedule=sizes, last_step="short")
    whole = with_mixture(whole, sources={"x": {"max_epochs": 0.5}, "y": {"max_epochs": 0.5}})
    sampler = Case(whole, 246, 8, 1, 1, has_one_length=True).sampler()
    assert len(sampler) == 21
    assert [len(batch) for batch in sampler] == [4] * 10 + [8] * 10 + [3]


LONG_AND_SHORT = [500] * 200 + [20] * 200


def test_an_estimate_follows_the_run_and_has_enough_epochs():
    whole = with_results(with_sampling_keys(None, total_tokens="200K"))
    sampler = CurriculumSampler(whole, 400, 8, lengths=LONG_AND_SHORT)
    estimates, tokens = [], 0
    for _ in range(sampler.num_epochs):
        for batch in sampler:
            sampler.report_samples(batch, [1 if sample < 200 else 0.5 for sample in batch])
            tokens += sum(LONG_AND_SHORT[sample] for sample in batch)
            estimates.append(sampler.total_steps)
    assert 200_000 <= tokens < 200_000 + 8 * 500
    assert estimates[-1] == len(estimates) > 4 * estimates[0]
    assert all(estimate > step for step, estimate in enumerate(estimates[:-1], 1))


def test_set_weights_end_an_exact_count():
    whole = with_mixture(with_sampling_keys(None, total_tokens="20K"))
    sampler = CurriculumSampler(whole, 400, 8, lengths=LONG_AND_SHORT, sources={"long": 200, "short": 200})
    assert sampler.total_steps == 10
    sampler.set_weights({"short": 1})
    done = len(list(islice(sampler.until_done(), 5)))
    assert sampler.total_steps == done + len(rest_of(sampler)) > 50
