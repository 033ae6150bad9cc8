"""`sample_results`: the ids that are delivered, against classes that are kept by hand from the same reports."""

import json
import pickle
from collections import Counter, defaultdict
from itertools import islice
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import curriculum_sampler
from curriculum_sampler import CheckpointError, ConfigError, CurriculumLoader, CurriculumSampler, one_pass, sorted_pass

from support import (
    STRESS,
    adaptive,
    batches,
    config,
    flat,
    metric,
    scores,
    stages,
    take,
    through_json,
    with_budget,
    with_mixture,
    with_results,
    with_sampling_keys,
)

CLASSES = ("unseen", "failed", "mixed", "solved", "excluded")


def sampler_of(size=100, micro=10, whole=None, delay=2, accumulation=1, options=None, **keys):
    whole = with_sampling_keys(with_results(whole, **keys), feedback_delay=delay)
    return CurriculumSampler(whole, size, micro, accumulation, **options or {})


def by_remainder(sample):
    """A fifth of the samples are failed, a fifth mixed, and the rest solved."""
    return [0, 0.5, 1, 1, 1][sample % 5]


def drive(source, count, result=by_remainder):
    steps = []
    for ids in islice(batches(source), count):
        steps.append(ids)
        source.report_samples(ids, [result(sample) for sample in ids])
    return steps


def class_by(results):
    if len(set(results)) > 1:
        return "mixed"
    if results[0] == 1:
        return "solved"
    return "failed" if results[0] == 0 or len(results) > 1 else "mixed"


class Books:
    """Each sample's class, and its turn in it."""

    def __init__(self, size):
        self.class_of = dict.fromkeys(range(size), "unseen")
        self.last_step_of = {}
        self.turn_of = {}  # of those that are back in their class

    def note_step(self, step, ids):
        for sample in ids:
            if self.class_of[sample] == "unseen":
                self.class_of[sample] = "mixed"
            self.last_step_of[sample] = step
            self.turn_of.pop(sample, None)

    def count(self, step, ids, rows, excluded):
        values = defaultdict(list)
        for sample, value in rows:
            values[sample].append(value)
        for sample, own in values.items():
            if self.class_of[sample] != "excluded":
                self.class_of[sample] = class_by(own)
        self.turn_of |= {sample: step for sample in ids if self.last_step_of[sample] == step}
        self.class_of |= dict.fromkeys(excluded, "excluded")

    def members(self, name, among):
        return [sample for sample in among if self.class_of[sample] == name]

    @property
    def sizes(self):
        return dict.fromkeys(CLASSES, 0) | Counter(self.class_of.values())


class Case(NamedTuple):
    size: int
    weights: dict
    delay: int
    batching: str
    is_mixed: bool
    rises: bool
    seed: int

    @property
    def lengths(self):
        return scores("lengths", self.size)

    @property
    def sources(self):
        return ["xy"[sample % 4 == 0] if self.is_mixed else "x" for sample in range(self.size)]

    def ranks(self, world_size):
        whole = config({"a": metric(low=40)}, epochs=999) if self.rises else None
        options = {"scores": {"a": scores("a", self.size)}, "seed": self.seed}
        if self.is_mixed:
            whole = with_mixture(whole, weights={"x": 1, "y": 1}, unit="tokens" if self.seed % 2 else "samples")
            options |= {"sources": self.sources, "lengths": self.lengths}
        shape = {"micro": 4, "accumulation": 2 // world_size}
        if self.batching == "groups":
            shape = {"micro": 16 // world_size}
            options["num_generations"] = 2
        elif self.batching != "fixed":
            whole = with_budget(whole, 220, cost=self.batching)
            options["lengths"] = self.lengths
        placed = [options | {"rank": rank, "world_size": world_size} for rank in range(world_size)]
        keys = {"whole": whole, "delay": self.delay, "weights": self.weights, **shape}
        return [sampler_of(self.size, options=each, **keys) for each in placed]


WEIGHTS = [{}, {"solved": 0, "failed": 0}, {"mixed": 0, "failed": 5}, {"unseen": 0.01}]
CASES = st.builds(
    Case,
    size=st.sampled_from([12, 40, 300]),
    weights=st.sampled_from(WEIGHTS),
    delay=st.sampled_from([1, 2, 4]),
    batching=st.sampled_from(["fixed", "groups", "padded", "packed"]),
    is_mixed=st.booleans(),
    rises=st.booleans(),
    seed=st.integers(0, 99),
)


def check_step(case, books, ids, sampler):
    assert len(set(ids)) == len(ids)
    assert not books.members("excluded", ids)
    if case.rises:
        assert scores("a", case.size)[ids].max() <= sampler.current_difficulties["a"]
    weights = {"unseen": 1, "failed": 0.1, "mixed": 1, "solved": 0.01} | case.weights
    for source in set(case.sources):
        own = {sample for sample in range(case.size) if case.sources[sample] == source}
        drawn = own & set(ids)
        for name in ("failed", "mixed", "solved"):
            turns_drawn = [books.turn_of.get(sample, np.inf) for sample in books.members(name, drawn)]
            turns_left = [books.turn_of.get(sample, np.inf) for sample in books.members(name, own - drawn)]
            assert max(turns_drawn, default=0) <= min(turns_left, default=np.inf)
        if any(not weights[books.class_of[sample]] for sample in drawn):
            assert not any(weights.get(books.class_of[sample]) for sample in own - drawn)


def run_of(case, restarts=()):
    """Some rows get no report, some reports come as late as they may, and some samples are excluded."""
    chance = np.random.default_rng(case.seed)
    ranks = case.ranks(1)
    books = Books(case.size)
    history = {}
    steps = []
    for step in range(1, 41):
        if step > case.delay:
            books.count(step - case.delay, *history[step - case.delay])
        by_rank = [take(rank, rank.gradient_accumulation_steps) for rank in ranks]
        micro_batches = flat(zip(*by_rank, strict=True))
        rows = flat(micro_batches)
        if not rows:
            assert case.size - books.sizes["excluded"] < (8 if case.batching in ("fixed", "groups") else 2)
            break
        ids = rows[::2] if case.batching == "groups" else rows
        check_step(case, books, ids, ranks[0])
        if case.batching in ("padded", "packed"):
            cost = sum if case.batching == "packed" else lambda lengths: len(lengths) * max(lengths)
            assert all(0 < cost(case.lengths[batch]) <= 220 for batch in micro_batches)
        books.note_step(step, ids)
        assert ranks[0].samples_by_result == books.sizes
        steps.append(rows)

        reported = [(sample, chance.choice([0, 1, by_remainder(sample)])) for sample in rows if chance.random() < 0.9]
        excluded = chance.integers(0, case.size, 2).tolist() if chance.random() < 0.15 else []
        history[step] = (ids, reported, excluded)
        for at in {step, step - case.delay + 1} & history.keys():
            is_due = at == step if at % 3 else at == step - case.delay + 1
            for rank in ranks if is_due else ():
                rank.report_samples([row[0] for row in history[at][1]], [row[1] for row in history[at][1]], at)
                rank.exclude(history[at][2], at)
        if step in restarts:
            state = through_json(ranks[0].state_dict())
            ranks = case.ranks(3 - len(ranks))
            for rank in ranks:
                rank.load_state_dict(state)
                assert rank.state_dict() == state
    return steps


@pytest.mark.slow
@settings(max_examples=1000 if STRESS else 40)
@given(CASES, st.sets(st.integers(1, 39), min_size=1, max_size=3))
def test_any_combination_follows_its_reports_and_resumes(case, restarts):
    assert run_of(case, restarts) == run_of(case)


def test_a_slot_picks_a_class_by_its_size_times_its_weight():
    sampler = sampler_of(5000, 50)
    drive(sampler, 900)
    assert sampler.samples_by_result["unseen"] == 0
    drawn = Counter(map(by_remainder, flat(drive(sampler, 400))))
    tickets = {0: 1000 * 0.1, 0.5: 1000 * 1, 1: 3000 * 0.01}
    for result, own in tickets.items():
        assert drawn[result] / 20_000 == pytest.approx(own / sum(tickets.values()), abs=0.008)


@pytest.mark.parametrize("whole", [one_pass("a"), sorted_pass("a")])
def test_first_visits_come_in_the_curriculums_order(whole):
    data = {"scores": {"a": scores("a", 100)}}
    only_unseen = {"failed": 0, "mixed": 0, "solved": 0}
    assert drive(sampler_of(whole=whole, options=data, weights=only_unseen), 99) == take(
        CurriculumSampler(whole, 100, 10, **data)
    )


def test_a_slow_curriculum_holds_first_visits_back():
    levels = scores("a", 400)
    sampler = sampler_of(400, whole=config({"a": stages([30, 100], [60])}), options={"scores": {"a": levels}})
    assert levels[flat(drive(sampler, 60))].max() == 30
    assert levels[flat(drive(sampler, 5))].max() > 30


def test_without_reports_every_sample_comes_round_in_turn(warned):
    sampler = sampler_of(weights={"unseen": 1e9})
    steps = take(sampler, 60)
    assert flat(steps) == flat(steps[:10]) * 6
    (warning,) = warned()
    assert warning.startswith("After 52 steps, no sample's result has come")


def test_a_mixture_keeps_its_shares_whatever_the_results():
    whole = with_mixture(weights={"x": 3, "y": 2})
    sampler = sampler_of(400, whole=whole, options={"sources": {"x": 200, "y": 200}})
    steps = drive(sampler, 200, lambda sample: 1 if sample < 200 else by_remainder(sample))
    assert {sum(sample < 200 for sample in ids) for ids in steps} == {6}
    late_of_y = [by_remainder(sample) for sample in flat(steps[150:]) if sample >= 200]
    assert late_of_y.count(0.5) > 0.75 * len(late_of_y)


def test_results_follow_their_samples_when_sources_are_reordered():
    first = sampler_of(60, whole=with_mixture(), options={"sources": {"x": 40, "y": 20}})
    steps = drive(first, 3)
    first.exclude([0, 59])
    options = {"sources": {"y": 20, "x": 40}, "allow_changes": {"mixture"}}
    second = sampler_of(60, whole=with_mixture(), options=options)
    second.load_state_dict(first.state_dict())
    moved = [[(sample - 20) % 60 for sample in ids] for ids in take(second, 30)]
    assert moved == take(first, 30) != steps
    assert second.samples_by_result == first.samples_by_result


def test_weight_0_fills_a_step_with_one_warning(warned):
    sampler = sampler_of(20, weights={"solved": 0, "failed": 0})
    steps = drive(sampler, 12)
    assert all(set(range(1, 20, 5)) < set(ids) for ids in steps[4:])
    assert len(warned()) == 1
    assert "those of weight 0 fill the step" in warned()[0]


def test_the_run_ends_when_too_few_are_not_excluded(noted, warned):
    sampler = sampler_of(30)
    drive(sampler, 1)
    sampler.exclude(range(20))
    assert [sorted(ids) for ids in drive(sampler, 4)][1:] == [list(range(20, 30))] * 3
    sampler.exclude(torch.tensor([25]))
    assert len(drive(sampler, 99)) == 1
    assert sampler.epoch == sampler.num_epochs
    assert list(sampler) == []
    assert "The run ends after step 6: the samples that are not excluded are too few" in noted()[-1]
    assert warned() == []


def test_samples_that_a_budget_skips_are_excluded():
    lengths = scores("lengths", 100)
    sampler = sampler_of(whole=with_budget(None, 80, too_long="skip"), options={"lengths": lengths})
    assert sampler.samples_by_result["excluded"] == (lengths > 80).sum()
    assert lengths[flat(drive(sampler, 200))].max() == 80


def test_a_loss_is_reported_as_its_negative_and_float32_reaches_its_bound():
    sampler = sampler_of(delay=1, failed_at=-3.3, solved_at=-0.1)
    (ids,) = take(sampler, 1)
    sampler.report_samples(torch.tensor(ids[:4]), -torch.tensor([0.1, 0.11, 3.3, 9], requires_grad=True))
    take(sampler, 1)
    sizes = sampler.samples_by_result
    assert (sizes["solved"], sizes["failed"]) == (1, 2)


def test_a_value_that_is_not_finite_is_left_out(warned):
    sampler = sampler_of(delay=1)
    (ids,) = take(sampler, 1)
    sampler.report_samples([ids[0], ids[0], ids[1], ids[2]], [1, np.nan, np.inf, None])
    take(sampler, 1)
    assert sampler.samples_by_result["solved"] == 1
    assert len(warned()) == 1


@pytest.mark.parametrize(("result", "is_warned"), [(lambda _: 0.4, True), (by_remainder, False)])
def test_results_that_reach_no_bound_get_a_warning(warned, result, is_warned):
    drive(sampler_of(), 80, result)
    assert ["seldom reach either bound" in each for each in warned()] == [True] * is_warned


@pytest.mark.slow
@pytest.mark.parametrize("delay", [1, 3])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_the_same_batches(workers, delay):
    loader = CurriculumLoader(range(100), sampler_of(delay=delay), num_workers=workers)
    right = sampler_of(delay=delay)
    assert drive(loader, 35) == drive(right, 35) != take(sampler_of(delay=delay), 35)
    assert loader.samples_by_result == right.samples_by_result


def test_a_state_inside_a_step_survives_every_way_of_saving(tmp_path):
    right = drive(sampler_of(micro=5, accumulation=2), 60)
    first = sampler_of(micro=5, accumulation=2)
    drive(first, 23)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    loaded = sampler_of(micro=5, accumulation=2)
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for sampler in (loaded, pickle.loads(pickle.dumps(first))):
        assert drive(sampler, 37) == right[23:] != right[:37]


def test_the_state_grows_by_at_most_8_bytes_a_sample():
    sampler = sampler_of(20_000, 200)
    drive(sampler, 2)
    size_at_first = len(json.dumps(sampler.state_dict()))
    drive(sampler, 400)
    seen = 20_000 - sampler.samples_by_result["unseen"]
    assert seen > 15_000
    assert len(json.dumps(sampler.state_dict())) - size_at_first < 8 * seen


def test_other_weights_must_be_allowed_and_keep_the_classes():
    first = sampler_of()
    drive(first, 30)
    second = sampler_of(weights={"failed": 0, "solved": 0})
    with pytest.raises(CheckpointError, match=r"sample_results has weights.*allow_changes"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), allow_changes={"schedule"})
    assert second.samples_by_result == first.samples_by_result
    with pytest.raises(CheckpointError, match="only the checkpoint has sample_results"):
        CurriculumSampler(None, 100, 10).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sampler, ids: sampler.report_samples([*ids, 100], [1] * 11), "id 100, and ids go from 0 to 99"),
        (lambda sampler, ids: sampler.exclude([3, -1]), "id -1, and ids go from 0 to 99"),
        (lambda sampler, ids: sampler.exclude([10**30]), "not all numbers"),
        (lambda sampler, ids: sampler.report_samples([ids[0] + 0.5], [1]), "no whole number"),
        (lambda sampler, ids: sampler.exclude([np.nan]), "no whole number"),
        (lambda sampler, ids: sampler.exclude(np.ones(100, bool)), "true or false"),
        (lambda sampler, ids: sampler.exclude(7), r"shape \(\)"),
        (lambda sampler, ids: sampler.report_samples(ids, [1] * 9), "10 ids and 9 values"),
        (lambda sampler, ids: sampler.report_samples(ids, ["yes"] * 10), "not all numbers"),
        (lambda sampler, ids: sampler.report_samples(ids, [1] * 10, step=2), "which step 2 did not deliver"),
        (lambda sampler, ids: sampler.report_samples(ids, [1] * 10, step=1), "comes too late"),
        (lambda sampler, ids: sampler.exclude(ids, step=4), "in the future"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    sampler = sampler_of()
    ids = take(sampler, 3)[-1]
    before = sampler.state_dict()
    with pytest.raises(ConfigError, match=message):
        call(sampler, ids)
    assert sampler.state_dict() == before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"failed_at": 1, "solved_at": 0}, "failed_at 1 is not below solved_at 0.*report its negative"),
        ({"weights": dict.fromkeys(CLASSES[:4], 0)}, "all weights are 0"),
        ({"weights": {"solved": -1}}, "weight of 0 or more"),
        ({"weights": {"sloved": 1}}, "sloved is not a known key.*solved"),
        ({"whole": config({"a": adaptive()})}, "metric 'a' is adaptive"),
        ({"whole": config({"a": stages([100, 30], [5])})}, "has a fall, a window or a custom schedule"),
        ({"whole": config(order="deepspeed")}, 'order is "deepspeed"'),
        ({"whole": with_sampling_keys(None, last_step="short")}, 'last_step is "short"'),
        ({"size": 9}, "too few samples for one step"),
    ],
)
def test_a_config_that_makes_no_sense_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        sampler_of(**keys)


def test_one_script_also_runs_the_baseline():
    sampler = CurriculumSampler(with_results(enabled=False), 100, 10)
    assert drive(sampler, 30) == take(CurriculumSampler(None, 100, 10), 30)
    assert sampler.samples_by_result == {}
    sampler.exclude([1])
    assert 1 not in flat(drive(sampler, 40)[2:])


def test_the_commands_know_what_reports_can_change(command, tmp_path):
    whole = with_results() | {"train_batch_size": 10}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    sampler = sampler_of()
    steps = drive(sampler, 20)
    (tmp_path / "state.json").write_text(json.dumps(sampler.state_dict()))
    described = json.loads(command("inspect", tmp_path / "state.json", "--json"))
    assert described["samples_by_result"] == sampler.samples_by_result
    assert "solved" in command("inspect", tmp_path / "state.json", "--config", tmp_path / "config.json")

    assert curriculum_sampler.plan(whole, 50, num_samples=100)["known_steps"] == 2
    assert "only the steps up to 2 are known" in command("plan", tmp_path / "config.json", "--num-samples", 100)
    assert [each["indices"] for each in curriculum_sampler.batches(whole, 1, 2, num_samples=100)] == steps[:2]
    later = curriculum_sampler.batches(whole, 21, 22, checkpoint=tmp_path / "state.json")
    assert [each["indices"] for each in later] == drive(sampler, 2)
    with pytest.raises(ConfigError, match="sample_results is enabled, so the batches after step 2 depend"):
        list(curriculum_sampler.batches(whole, 3, num_samples=100))
