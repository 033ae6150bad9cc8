"""`skip`, `exclude` and "grow", by the ids that are delivered."""

import json
import pickle
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curriculum_sampler import (
    CheckpointError,
    ConfigError,
    CurriculumLoader,
    CurriculumSampler,
    TokenWindows,
    one_pass,
    sorted_pass,
    write_index,
)

from support import (
    STRESS,
    config,
    flat,
    lines,
    metric,
    paths,
    scores,
    through_json,
    with_budget,
    with_mixture,
    with_results,
    with_sampling_keys,
)

EXAMPLES = settings(max_examples=2000 if STRESS else 150)
MOST = 2000
SCORES = {"a": scores("a", MOST), "b": scores("b", MOST)}
LENGTHS = 1 + scores("lengths", MOST) // 5
ALL_ADMITTED = metric(low=100)
# In each of these, the first visits of a run make one pass.
ORDERS = {
    "plain": None,
    "once": one_pass("a"),
    "once, high first": one_pass("a", easy="high", ramp=9),
    "once, two metrics": one_pass("a", "b"),
    "sorted": sorted_pass("a"),
    "sorted, high first": sorted_pass("a", easy="high"),
    "keyed": config({"a": ALL_ADMITTED}),
    "falling": config({"a": lines([1, 3, 5000, 6000], [70, 100, 100, 50])}, order="once"),
    "results": with_results(weights={"solved": 0, "mixed": 0}),
}
PASSES = [name for name in ORDERS if name not in ("keyed", "falling", "results")]


def sampler_of(whole, size, micro=4, **options):
    names = str(whole)
    own_scores = {name: values[:size] for name, values in SCORES.items() if f"'{name}'" in names}
    return CurriculumSampler(whole, size, micro, **{"scores": own_scores, "lengths": LENGTHS[:size], **options})


def steps_of(sampler, count=None):
    return list(islice(sampler.until_done(), count))


def resumed(sampler, new, **options):
    new.load_state_dict(through_json(sampler.state_dict()), **options)
    return new


class Case(NamedTuple):
    order: str
    cost: str | None
    size: int

    def config(self, **keys):
        whole = with_sampling_keys(ORDERS[self.order], num_epochs=2, **keys)
        return with_budget(whole, 60, cost=self.cost) if self.cost else whole


def cases(orders):
    return st.builds(Case, st.sampled_from(orders), st.sampled_from([None, "packed", "padded"]), st.integers(80, 400))


REPAIRS = st.lists(
    st.tuples(st.integers(0, 3), st.sampled_from(["grow", "key", "call", "call, load"]), st.integers(1, 12)), max_size=4
)


@pytest.mark.slow
@EXAMPLES
@given(cases(PASSES), REPAIRS, st.integers(0, 99))
def test_a_pass_loses_and_repeats_nothing_under_any_repairs(case, repairs, seed):
    generator = np.random.default_rng(seed)
    size, by_key = case.size, []
    sampler = sampler_of(case.config(), size)
    seen, counts_from = [], {}
    for steps, repair, amount in repairs:
        seen += list(islice(sampler, steps))
        if sampler.epoch:
            return
        ids = generator.choice(size, amount, replace=False).tolist()
        delay = 1
        if repair == "grow":
            size += 7 * amount
            ids = []
        elif repair == "key":
            by_key += ids
        else:
            delay = 1 if not seen or sampler.cursor.is_freshly_loaded else 2
            sampler.exclude(ids)
        for sample in ids:
            counts_from[sample] = min(counts_from.get(sample, MOST), len(seen) + delay)
        if repair != "call":
            sampler = resumed(sampler, sampler_of(case.config(exclude=by_key), size), allow_changes={"grow"})

    copy = resumed(sampler, sampler_of(case.config(exclude=by_key), size))
    length, total_steps = len(sampler), sampler.total_steps
    rest = list(sampler)
    second_length = len(sampler)
    second = list(sampler)
    assert steps_of(copy) == rest + second
    first = seen + rest
    assert (length, second_length, total_steps) == (len(first), len(second), len(first + second))

    assert all(step < counts_from.get(sample, MOST) for step, batch in enumerate(first + second, 1) for sample in batch)
    kept = [sample for sample in range(size) if sample not in counts_from]
    assert max(Counter(flat(first)).values()) == 1
    assert sorted(set(flat(first)) - counts_from.keys()) == kept
    assert sorted(flat(second)) == kept


@pytest.mark.slow
@pytest.mark.parametrize("order", ["keyed", "falling", "results"])
@pytest.mark.parametrize("cost", [None, "packed"])
def test_new_samples_come_before_any_repeat(order, cost):
    whole = with_sampling_keys(Case(order, cost, 0).config(), total_steps=500)
    sampler = sampler_of(whole, 800)
    seen = []
    for size in (900, 950, 1000):
        for batch in islice(sampler.until_done(), 7):
            sampler.report_samples(batch, [1] * len(batch))
            seen += batch
        sampler = resumed(sampler, sampler_of(whole, size), allow_changes={"grow"})
    rest = steps_of(resumed(sampler, sampler_of(whole, 1000)))
    assert rest == steps_of(sampler)
    visits = seen + flat(rest)
    lookahead = 0 if cost is None else 40  # a step may pack a later sample before one that waits
    assert len(set(visits[: 1000 - lookahead])) == 1000 - lookahead
    assert len(set(visits[: 1000 + lookahead])) == 1000


@pytest.mark.parametrize("order", ["plain", "sorted", "keyed"])
def test_the_other_samples_keep_their_order(order):
    excluded = list(range(0, 300, 3))
    whole = with_sampling_keys(ORDERS[order], num_epochs=1)
    expected = [sample for sample in flat(sampler_of(whole, 300)) if sample % 3]
    sampler = sampler_of(with_sampling_keys(whole, exclude=excluded), 300)
    assert len(sampler) == 50
    assert flat(sampler) == expected


def test_a_filled_last_step_repeats_no_excluded_sample():
    whole = with_sampling_keys(None, last_step="fill", exclude=list(range(5, 100)))
    (first, last) = sampler_of(whole, 100)
    assert sorted(first + last[:1]) == list(range(5))
    assert len(set(last)) == 4


@pytest.mark.parametrize("delay", [1, 2])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_ends_where_its_rest_is_excluded(delay, workers):
    sampler = sampler_of(with_sampling_keys(None, feedback_delay=delay, num_epochs=2), 40)
    order = flat(sampler_of(None, 40))
    loader = CurriculumLoader(range(40), sampler, num_workers=workers)
    first = []
    for batch in loader:
        first += batch.tolist()
        if sampler.curriculum_step == 5 - delay:
            loader.exclude(order[16:])
    assert (first, sampler.epoch) == (order[:16], 1)
    assert sorted(flat(batch.tolist() for batch in loader)) == sorted(first)


def test_an_exclusion_before_a_load_holds_for_the_loaded_run(warned):
    first, second = sampler_of(None, 40), sampler_of(None, 40)
    seen = flat(islice(first, 2))
    state = first.state_dict()
    unseen = sorted(set(range(40)) - set(seen))
    second.exclude(unseen[4:])
    assert sorted(flat(resumed(first, second))) == unseen[:4]
    assert not warned()
    second.load_state_dict(state)
    assert "Call exclude after the load" in warned()[0]


@pytest.mark.slow
@pytest.mark.parametrize("own", [None, one_pass("a", ramp=9), sorted_pass("a")], ids=["plain", "once", "sorted"])
@pytest.mark.parametrize("cost", [None, "packed"])
def test_each_source_makes_its_passes_when_one_grows_and_samples_are_excluded(own, cost):
    def new(sizes):
        sources = {name: {"max_epochs": 2} for name in sizes}
        whole = with_mixture(with_sampling_keys(own, total_steps=10_000), sources=sources)
        whole = with_budget(whole, 60, cost=cost) if cost else with_sampling_keys(whole, last_step="short")
        rows = np.concatenate([500 * number + np.arange(size) for number, size in enumerate(sizes.values())])
        data = {"scores": {"a": SCORES["a"][rows]} if own else None, "lengths": LENGTHS[rows]}
        return CurriculumSampler(whole, None, 4, sources=sizes, **data), rows

    sampler, rows = new({"x": 300, "y": 200})
    seen = rows[flat(steps_of(sampler, 10))].tolist()
    grown, rows = new({"x": 340, "y": 200})
    sampler = resumed(sampler, grown, allow_changes={"grow"})
    banned = rows[::9].tolist()
    sampler.exclude(range(0, 540, 9))
    rest = steps_of(resumed(sampler, new({"x": 340, "y": 200})[0]))
    assert rest == steps_of(sampler)
    later = rows[flat(rest)].tolist()
    assert not set(later) & set(banned)
    assert Counter(row for row in seen + later if row not in banned) == dict.fromkeys(set(rows) - set(banned), 2)
    assert sampler.consumed_by_source["y"] == sum(row >= 500 for row in seen + later)


def test_a_source_that_has_not_grown_goes_on_as_it_would_have():
    def new(size_of_x):
        return CurriculumSampler(with_mixture(weights={"x": 1, "y": 1}), None, 4, sources={"x": size_of_x, "y": 50})

    first = new(80)
    steps_of(first, 7)
    after_growth = flat(steps_of(resumed(first, new(100), allow_changes={"grow"}), 60))
    without = flat(steps_of(first, 60))
    assert [each - 100 for each in after_growth if each >= 100] == [each - 80 for each in without if each >= 80]


def test_sources_by_label_grow_at_the_end_of_the_dataset():
    labels = ["xy"[sample % 3 == 0] for sample in range(120)]
    whole = with_mixture(one_pass("a", ramp=5), sources={name: {"max_epochs": 1} for name in "xy"})
    first = sampler_of(whole, 90, sources=labels[:90])
    seen = flat(steps_of(first, 9))
    second = resumed(first, sampler_of(whole, 120, sources=labels), allow_changes={"grow"})
    assert sorted(seen + flat(steps_of(second))) == list(range(120))


def test_excluded_ids_that_a_growth_has_moved_are_refused():
    def new(size_of_x, exclude):
        return CurriculumSampler(with_sampling_keys(None, exclude=exclude), None, 4, sources={"x": size_of_x, "y": 50})

    first = new(80, [3, 90])
    steps_of(first, 2)
    with pytest.raises(CheckpointError, match=r"exclude has \[90\].*Take them out"):
        resumed(first, new(100, [3, 90]), allow_changes={"grow"})
    for exclude in ([], [3, 110]):
        rest = steps_of(resumed(first, new(100, exclude), allow_changes={"grow"}), 100)
        assert set(range(150)) - set(flat(rest)) == {3, 110}


def test_growth_needs_its_word_and_an_index_that_was_rebuilt_serves(tmp_path):
    def new(size, values):
        write_index(values[:size], tmp_path / str(size), "a", overwrite=True)
        whole = one_pass("a")
        learning = whole["data_efficiency"]["data_sampling"]["curriculum_learning"]
        learning["curriculum_metrics"]["a"] |= paths(tmp_path / str(size), "a")
        return CurriculumSampler(whole, size, 4)

    first = new(80, SCORES["a"])
    seen = flat(islice(first, 6))
    with pytest.raises(CheckpointError, match=r'is 80 in the checkpoint and 100 here.*allow_changes=\{"grow"\}'):
        resumed(first, new(100, SCORES["a"]))
    other = new(100, SCORES["b"])
    before = other.state_dict()
    with pytest.raises(CheckpointError, match="not merely grown.*the index .scores. of 'a' has other content"):
        resumed(first, other, allow_changes={"grow"})
    assert other.state_dict() == before
    with pytest.raises(CheckpointError, match="is 80 in the checkpoint and 60 here"):
        resumed(first, new(60, SCORES["a"]), allow_changes={"grow"})
    second = pickle.loads(pickle.dumps(resumed(first, new(100, SCORES["a"]), allow_changes={"grow"})))
    assert sorted(seen + flat(second)) == list(range(100))


@pytest.mark.slow
@pytest.mark.parametrize("loader_comes_first", [True, False])
def test_rows_must_have_been_added_at_the_end(loader_comes_first):
    from datasets import Dataset
    from torch.utils.data import ConcatDataset

    def rows(*numbers):
        return Dataset.from_dict({"n": flat(numbers)})

    def go_on(before, dataset):
        first = CurriculumLoader(before, CurriculumSampler(None, len(before), 4))
        seen = next(iter(first))["n"].tolist()
        sampler = CurriculumSampler(None, len(dataset), 4)
        if loader_comes_first:
            CurriculumLoader(dataset, sampler)
        resumed(first, sampler, allow_changes={"grow"})
        return sorted(seen + flat(batch["n"].tolist() for batch in CurriculumLoader(dataset, sampler)))

    old, new, last = range(300), range(300, 340), range(340, 400)
    assert go_on(rows(old), rows(old, new)) == list(range(340))
    assert go_on(ConcatDataset([rows(old)]), ConcatDataset([rows(old, new), rows(last)])) == list(range(400))
    with pytest.raises(CheckpointError, match="other content|another order"):
        go_on(rows(old), rows(new, old))
    with pytest.raises(CheckpointError, match="moves the parts after it"):
        go_on(ConcatDataset([rows(old), rows(last)]), ConcatDataset([rows(old, new), rows(last)]))


def test_a_shard_must_have_been_added_at_the_end(tmp_path):
    def new():
        data = TokenWindows(tmp_path / "*.npy", 4)
        return CurriculumLoader(data, CurriculumSampler(None, len(data), 5, lengths=data.lengths))

    def add_shard(name, first_token):
        np.save(tmp_path / name, np.arange(first_token, first_token + 200, dtype=np.uint16))

    add_shard("b", 0)
    first = new()
    seen = next(iter(first)).flatten().tolist()
    add_shard("c", 200)
    second = resumed(first, new(), allow_changes={"grow"})
    assert sorted(seen + flat(batch.flatten().tolist() for batch in second)) == list(range(400))
    add_shard("a", 400)
    with pytest.raises(CheckpointError, match="a.npy holds other tokens"):
        resumed(first, new(), allow_changes={"grow"})


def skipping(whole, at_step=5, steps=3, **keys):
    return with_sampling_keys(whole, skip=[{"at_step": at_step, "steps": steps}], **keys)


@pytest.mark.parametrize("cost", [None, "packed"])
@pytest.mark.parametrize("order", ["plain", "sorted", "keyed"])
def test_a_skip_throws_samples_away_and_moves_no_counter(order, cost):
    whole = with_sampling_keys(Case(order, None, 0).config(), total_steps=60)
    whole = with_budget(whole, 60, cost=cost) if cost else whole
    without = steps_of(sampler_of(with_sampling_keys(whole, total_steps=80), 2000))
    sampler = sampler_of(skipping(whole, steps=20), 2000)
    run = steps_of(sampler)
    assert run == without[:4] + without[24:]
    assert (sampler.curriculum_step, sampler.total_steps) == (60, 60)
    assert (sampler.consumed_samples, sampler.consumed_tokens) == (len(flat(run)), LENGTHS[flat(run)].sum())


@pytest.mark.parametrize("length", [{"total_steps": 40}, {"num_epochs": 1}])
def test_a_skip_leaves_the_plan_in_place(length):
    def thresholds(whole):
        sampler = sampler_of(whole, 160)
        return [sampler.current_difficulties["a"] for _ in sampler.until_done()]

    whole = with_sampling_keys(config({"a": metric(total_curriculum_step="50%", difficulty_step=1)}), **length)
    expected = thresholds(whole)
    assert thresholds(skipping(whole, steps=10)) == (expected if "total_steps" in length else expected[:30])


def test_a_skip_may_end_an_epoch():
    without = steps_of(sampler_of(None, 40), 30)
    sampler = sampler_of(skipping(None, at_step=9, steps=5, num_epochs=3), 40)
    assert sampler.total_steps == 25
    epochs = [(len(sampler), list(sampler)) for _ in range(3)]
    assert epochs == [(8, without[:8]), (7, without[13:20]), (10, without[20:])]

    swallowing = sampler_of(skipping(None, at_step=9, steps=15, num_epochs=3), 40)
    assert [list(swallowing) for _ in range(3)] == [without[:8], without[23:], []]


def test_a_resume_may_add_only_skips_that_lie_ahead():
    first = sampler_of(one_pass("a"), 200)
    steps_of(first, 4)
    second = resumed(first, sampler_of(skipping(one_pass("a")), 200))
    assert steps_of(second, 2) == steps_of(sampler_of(skipping(one_pass("a")), 200), 6)[4:]
    without_the_key = steps_of(resumed(second, sampler_of(one_pass("a"), 200)))
    for at_step, steps in [(4, 3), (5, 2)]:
        with pytest.raises(CheckpointError, match=f"at step {at_step}, which lies in the past"):
            resumed(second, sampler_of(skipping(one_pass("a"), at_step, steps), 200))
    assert without_the_key == steps_of(second)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ids.txt", b"3\n17\n"),
        ("ids.txt", b"\xef\xbb\xbf17\r\n\r\n 3 \r\n17"),
        ("ids.txt", b"3.000000e+00\n1.700000e+01\n"),
        ("ids.json", json.dumps([3, 17], indent=2).encode()),
        ("ids.npy", None),
    ],
)
def test_a_file_of_ids(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content) if content else np.save(path, [17, 3])
    sampler = sampler_of(with_sampling_keys(None, exclude=path), 20)
    pickled = pickle.dumps(sampler)
    path.unlink()
    assert set(range(20)) - set(flat(pickle.loads(pickled))) == {3, 17}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"exclude": [3, 20]}, "the id 20, and ids go from 0 to 19"),
        ({"exclude": [-1]}, "the id -1"),
        ({"exclude": [10**30]}, "not all numbers"),
        ({"exclude": ["3"]}, "It holds '3'"),
        ({"exclude": [True]}, "It holds True"),
        ({"exclude": 3}, "Give a list of ids"),
        ({"exclude": "nowhere.txt"}, "Cannot read nowhere.txt"),
        ({"exclude": __file__}, "no list of ids"),
        ({"exclude": list(range(20))}, "none of the 20"),
        ({"skip": [{"at_step": 0, "steps": 1}]}, "at_step is 0"),
        ({"skip": [{"at_step": 2, "steps": 1}] * 2}, "each at_step once"),
        ({"skip": [{"at_step": 2, "steps": 10**6}]}, "at most 100,000"),
    ],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(ConfigError, match=message):
        sampler_of(with_sampling_keys(None, **keys), 20)


def test_a_bad_call_changes_nothing():
    sampler = sampler_of(None, 20, sources={"x": 5, "y": 15})
    steps_of(sampler, 1)
    sampler.exclude([0, 1])
    before = sampler.state_dict()
    for ids, message in [([3, 20], "the id 20"), ([1.5], "no whole number"), ([2, 3, 4], "no sample of source 'x'")]:
        with pytest.raises(ConfigError, match=message):
            sampler.exclude(ids)
    assert sampler.state_dict() == before


def test_a_pool_that_is_all_excluded_is_an_error():
    easy = np.flatnonzero(SCORES["a"][:100] <= 20).tolist()
    with pytest.raises(ConfigError, match="Every sample in the pool at step 1 is excluded"):
        steps_of(sampler_of(with_sampling_keys(config(), exclude=easy), 100), 1)


def test_the_deepspeed_order_takes_no_repair():
    whole = config(order="deepspeed")
    data = {"scores": {"a": SCORES["a"][:100]}}
    for keys in ({"exclude": [1]}, {"skip": [{"at_step": 2, "steps": 1}]}):
        with pytest.raises(ConfigError, match=f'"deepspeed".*has no {next(iter(keys))}'):
            CurriculumSampler(with_sampling_keys(whole, **keys), 100, 4, **data)
    first = CurriculumSampler(whole, 100, 4, **data)
    steps_of(first, 2)
    with pytest.raises(ConfigError, match="has no exclude"):
        resumed(first, CurriculumSampler(config(), 100, 4, **data)).exclude([1])
    with pytest.raises(CheckpointError):
        resumed(first, CurriculumSampler(config(), 120, 4, scores={"a": SCORES["a"][:120]}), allow_changes={"grow"})
