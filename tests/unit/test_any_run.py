"""What holds for every combination of features: a load changes nothing, counts are true, and errors are ours."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumSampler, batches, one_pass, plan, sorted_pass

from support import (
    STRESS,
    config,
    metric,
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

    @property
    def sampling(self):
        return self.config["data_efficiency"]["data_sampling"]

    @property
    def data(self):
        lengths = np.full(self.size, 10) if self.has_one_length else 1 + scores("length", self.size) // 5
        data = {"lengths": lengths, "scores": {"a": scores("a", self.size)}}
        if "mixture" in self.sampling:
            data["sources"] = {"x": self.size // 3, "y": self.size - self.size // 3}
        return data

    def sampler(self):
        shape = (self.micro, self.accumulation, self.world_size - 1, self.world_size)
        return CurriculumSampler(self.config, self.size, *shape, **self.data)


def marks():
    return st.sampled_from([3, 9, "20%", "60%", "300 tokens"])


@st.composite
def curricula(draw):
    order = draw(st.sampled_from(["plain", "keyed", "once", "one_pass", "sorted"]))
    if order in ("keyed", "once"):
        return config({"a": metric(low=40, total_curriculum_step=draw(marks()))}, order=order)
    return {"plain": with_sampling_keys(None), "one_pass": one_pass("a"), "sorted": sorted_pass("a")}[order]


@st.composite
def cases(draw):
    micro, accumulation, world_size = draw(st.sampled_from([2, 4])), draw(st.integers(1, 2)), draw(st.integers(1, 2))
    whole = draw(curricula())
    length = draw(st.sampled_from([{"num_epochs": 1}, {"num_epochs": 3}, {"total_steps": 25}, {"total_tokens": 1500}]))
    whole["data_efficiency"]["data_sampling"].pop("num_epochs", None)
    whole = with_sampling_keys(whole, **length)

    batching = draw(st.sampled_from(["fill", "even", "short", "drop", "budget"]))
    if batching == "budget":
        cost = draw(st.sampled_from(["packed", "padded"]))
        whole = with_budget(whole, 80, cost=cost, tight_epochs=draw(st.booleans()))
    elif batching == "drop":
        whole["dataloader_drop_last"] = True
    else:
        whole = with_sampling_keys(whole, last_step=batching)

    if draw(st.booleans()):
        full = micro * accumulation * world_size
        sizes = [{"from_step": 1, "batch_size": full // 2}, {"from_step": draw(marks()), "batch_size": full}]
        whole = with_sampling_keys(whole, batch_schedule=sizes)
    if draw(st.booleans()):
        caps = draw(st.sampled_from([{}, {"x": 1}, {"x": 1, "y": 1.5}]))
        stages = draw(st.lists(marks().map(lambda mark: {"from_step": mark, "weights": {"x": 1, "y": 3}}), max_size=1))
        sources = {name: {"max_epochs": cap} for name, cap in caps.items()}
        whole = with_mixture(whole, weights={"x": 2, "y": 1}, stages=stages, sources=sources)
    return Case(whole, draw(st.integers(60, 150)), micro, accumulation, world_size, draw(st.booleans()))


def new(case):
    try:
        return case.sampler()
    except ConfigError:
        reject()


def rest_of(sampler):
    rest = list(islice(sampler.until_done(), MOST_BATCHES))
    assert len(rest) < MOST_BATCHES
    return rest


@EXAMPLES
@given(cases(), st.floats(0, 1))
def test_a_load_at_any_micro_batch_changes_nothing(case, place):
    run = rest_of(new(case))
    done = max(1, int(place * len(run)))
    first, resumed = case.sampler(), case.sampler()
    assert list(islice(first.until_done(), done)) == run[:done]
    resumed.load_state_dict(through_json(first.state_dict()))
    assert resumed.state_dict() == first.state_dict()
    assert (resumed.total_steps, len(resumed)) == (first.total_steps, len(first))
    assert rest_of(resumed) == run[done:] != run


@EXAMPLES
@given(cases())
def test_counts_are_those_of_the_run(case):
    sampler = new(case)
    total_steps, num_epochs = sampler.total_steps, sampler.num_epochs
    lengths, delivered = [], []
    while sampler.epoch < sampler.num_epochs:
        lengths.append(len(sampler))
        delivered.append(sum(1 for _ in sampler))
    assert sum(delivered) == total_steps * case.accumulation
    has_caps = bool(case.sampling.get("mixture", {}).get("sources"))
    assert len(delivered) == num_epochs or (has_caps and len(delivered) < num_epochs)
    assert lengths[:-1] == delivered[:-1]
    assert lengths[-1] >= delivered[-1]  # it is that of a whole epoch, even if the run ends inside it


@EXAMPLES
@given(cases())
def test_plan_and_batches_know_the_run(case):
    run = rest_of(new(case))
    steps = len(run) // case.accumulation
    whole = case.config | {"train_micro_batch_size_per_gpu": case.micro}
    whole["gradient_accumulation_steps"] = case.accumulation
    options = {"num_samples": case.size, "world_size": case.world_size, **case.data}
    assert plan(whole, **options)["steps"] == steps
    (last,) = batches(whole, steps, rank=case.world_size - 1, **options)
    assert last["indices"] == [sample for batch in run[-case.accumulation :] for sample in batch]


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
