"""Mixtures, through the sampler."""

import copy
import json
import pickle
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curriculum_sampler import (
    CheckpointError,
    ConfigError,
    CurriculumError,
    CurriculumLoader,
    CurriculumSampler,
    write_index,
)

from support import config, flat, metric, paths, scores, stages, take, through_json, with_budget, with_mixture

SIZES = {"web": 60, "code": 30, "math": 10}
WEIGHTS = {"web": 6, "code": 3, "math": 1}
LATER = [{"from_step": 5, "ramp_steps": 3, "weights": {"web": 1, "math": 3}}]
QUANTILE = metric("quantile", 0.3, 1, difficulty_step=0.1)
ORDERS = {
    "plain": None,
    "keyed": config({"a": QUANTILE}),
    "once": config({"a": QUANTILE}, order="once"),
    "window": config({"a": QUANTILE | {"window": 0.4}}),
}


def labels_of(sizes):
    return np.array([name for name, size in sizes.items() for _ in range(size)])


def column(kind, sizes):
    return np.concatenate([scores(kind + name, size) for name, size in sizes.items()])


def build(whole=None, sizes=SIZES, shape=(8,), options=None, **mixture):
    whole = with_mixture(ORDERS[whole] if isinstance(whole, str) else whole, **mixture)
    data = {"scores": {"a": column("a", sizes)}, "lengths": column("lengths", sizes), "sources": sizes}
    return CurriculumSampler(whole, None, *shape, **{"num_epochs": 999, **data, **(options or {})})


def by_source(batches, sizes=SIZES):
    """Each source's local ids, in the order in which they came."""
    ids, ends = np.array(flat(batches), int), np.cumsum(list(sizes.values()))
    return {
        name: (ids[(ids >= end - size) & (ids < end)] - (end - size)).tolist()
        for (name, size), end in zip(sizes.items(), ends, strict=True)
    }


def are_whole_passes(ids, size):
    passes = [ids[at : at + size] for at in range(0, len(ids), size)]
    return all(len(set(each)) == len(each) for each in passes)


weight_lists = st.lists(st.sampled_from([0, 1, 1, 2, 7, 100, 333, 2000]), min_size=12, max_size=12)


@pytest.mark.slow
@given(weight_lists, weight_lists, st.integers(1, 12), st.sampled_from([1, 2, 7, 64]), st.integers(0, 40))
def test_every_source_is_within_two_samples_of_its_exact_total(first, second, count, batch, ramp):
    sizes = {f"s{number}": 5 + number for number in range(count)}
    early, late = (dict(zip(sizes, [1 + each[0], *each[1:]], strict=False)) for each in (first, second))
    stage = {"from_step": 60, "ramp_steps": ramp, "weights": late}
    sampler, exact = build(None, sizes, (batch,), weights=early, stages=[stage]), Counter()
    labels, seen = labels_of(sizes), Counter()
    for step in range(1, 161):
        seen.update(labels[take(sampler, 1)[0]].tolist())
        moved = min(1, max(0, Fraction(step - 59, max(1, ramp))))
        for name in sizes:
            share = (1 - moved) * Fraction(early[name], sum(early.values())) + moved * late[name] / sum(late.values())
            exact[name] += batch * share
            assert sampler.current_weights[name] == pytest.approx(float(share), abs=1e-12)
            assert abs(seen[name] - exact[name]) < 2
    assert Counter(sampler.consumed_by_source) == seen


def test_a_tiny_weight_is_paid():
    sampler = build(weights={"web": 1999, "code": 1, "math": 0})
    sampler.skip(2500)
    assert sampler.consumed_by_source == {"web": 19_990, "code": 10, "math": 0}


@pytest.mark.parametrize("order", ["plain", "once"])
def test_each_source_runs_whole_reshuffled_passes(order):
    for name, ids in by_source(take(build(order, weights={"web": 1, "code": 1, "math": 9}, shape=(16,)), 200)).items():
        size = SIZES[name]
        assert are_whole_passes(ids, size)
        assert len({tuple(ids[at : at + size]) for at in range(size, 4 * size, size)}) == 3


def test_without_weights_each_has_its_natural_share():
    sampler = CurriculumSampler(None, 100, 10, sources=SIZES)
    assert sorted(flat(sampler)) == list(range(100))
    assert (sampler.current_weights, sampler.consumed_by_source) == ({"web": 0.6, "code": 0.3, "math": 0.1}, SIZES)
    alone = CurriculumSampler(None, 100, 10)
    assert alone.current_weights == alone.consumed_by_source == {}


def test_no_slot_favours_a_source():
    labels = labels_of(SIZES)[np.array(take(build(weights=WEIGHTS), 3000))]
    for name, weight in WEIGHTS.items():
        assert (labels == name).mean(axis=0) == pytest.approx([weight / 10] * 8, abs=0.035)


@pytest.mark.parametrize("order", ["keyed", "once", "window"])
def test_a_curriculum_works_within_each_source_and_never_shifts_the_mix(order):
    skewed = column("a", SIZES) + 1000 * (labels_of(SIZES) == "code")
    sampler = build(order, weights=WEIGHTS, options={"scores": {"a": skewed}}, shape=(10,))
    for _ in range(30):
        batch = take(sampler, 1)
        for name, ids in by_source(batch).items():
            own = np.sort(scores("a" + name, SIZES[name]))
            rank = int(np.ceil(round(SIZES[name] * sampler.current_difficulties["a"], 9)))
            assert len(ids) == WEIGHTS[name]
            assert scores("a" + name, SIZES[name])[ids].max() <= own[rank - 1]


def test_a_sources_own_metrics_from_scores_or_its_own_index(tmp_path):
    own = {"level": stages([30, 100], [6], **paths(tmp_path, "level"))}
    write_index(levels := scores("level", 10), tmp_path, "level")
    sources = {"math": {"curriculum_metrics": own}, "code": {"curriculum_metrics": {}}}
    from_files = build("keyed", weights={"web": 1, "code": 1, "math": 2}, sources=sources)
    given = {"scores": {"a": column("a", SIZES), "math/level": levels}}
    from_scores = build("keyed", weights={"web": 1, "code": 1, "math": 2}, sources=sources, options=given)
    early = take(from_files, 6)
    assert (early, from_files.current_difficulties) == (take(from_scores, 6), {"a": 0.6, "math/level": 30})
    assert levels[by_source(early)["math"]].max() <= 30
    copies = [pickle.loads(pickle.dumps(each)) for each in (from_files, from_scores)]
    late = take(from_files, 30)
    assert late == take(copies[0], 30) == take(copies[1], 30)
    assert are_whole_passes(by_source(early + late)["code"], 30) and len(set(by_source(late)["math"])) == 10


@pytest.mark.parametrize("order", ORDERS)
def test_labels_give_the_batches_of_sizes(order):
    rows = np.argsort(np.random.default_rng(0).permutation(labels_of(SIZES) == "web") * 1, kind="stable")
    places = np.concatenate([rows[40:], rows[:40]])  # where each sample of the joined sources now lies
    back = np.argsort(places)
    data = {"scores": {"a": column("a", SIZES)[back]}, "lengths": column("lengths", SIZES)[back]}
    right = places[np.array(take(build(order, weights=WEIGHTS), 20))].tolist()
    sampler = build(order, weights=WEIGHTS, options=data | {"sources": labels_of(SIZES)[back]})
    assert take(sampler, 9) + take(copy.deepcopy(sampler), 11) == right


def test_integer_labels_and_sizes_in_the_config():
    import torch

    listed = with_mixture(weights={"7": 1, "3": 3}, sources={"7": {"num_samples": 5}, "3": {"num_samples": 9}})
    labelled = CurriculumSampler(with_mixture(weights={7: 1, 3: 3}), 14, 4, sources=torch.tensor([7] * 5 + [3] * 9))
    assert take(labelled, 9) == take(CurriculumSampler(listed, 14, 4), 9)
    assert labelled.consumed_by_source == {"7": 9, "3": 27}


def test_the_loader_takes_a_dict_of_datasets():
    datasets = {name: [f"{name} {row}" for row in range(size)] for name, size in SIZES.items()}
    joined, sampler = flat(datasets.values()), CurriculumSampler(None, micro_batch_size=8, sources=datasets)
    right = [[joined[sample] for sample in batch] for batch in copy.deepcopy(sampler)]
    assert list(CurriculumLoader(dict(reversed(datasets.items())), sampler, num_workers=1)) == right
    for wrong, named in (({"code": range(29)}, "29 samples of source 'code'"), ({"maths": []}, "'maths'.*'math'")):
        with pytest.raises(ConfigError, match=named):
            CurriculumLoader(datasets | wrong, sampler)
    with pytest.raises(ConfigError, match="as sources="):
        CurriculumLoader(datasets, CurriculumSampler(None, 100, 8))


def test_a_cap_passes_its_weight_on_and_the_last_ends_the_run(noted, warned):
    caps = {"math": {"max_epochs": 1.5}, "code": {"max_epochs": 2}, "web": {"max_epochs": 2}}
    sampler = build(weights={"web": 1, "code": 1, "math": 2}, sources=caps, shape=(12,))
    take(sampler, 5)
    assert sampler.consumed_by_source in ({"web": web, "code": 45 - web, "math": 15} for web in (22, 23))
    assert sampler.current_weights == {"web": 0.5, "code": 0.5, "math": 0}
    skipping = copy.deepcopy(sampler)
    assert (len(take(sampler)), sampler.epoch) == (11, sampler.num_epochs)
    assert sampler.consumed_by_source == {"web": 117, "code": 60, "math": 15}
    assert [each[:13] for each in noted()] == ["Source 'math'", "Source 'code'", "The run ends "]
    skipping.skip(99)
    assert (skipping.state_dict(), list(skipping)) == (sampler.state_dict(), [])
    assert warned() == []


@pytest.mark.parametrize("cost", ["padded", "packed"])
@pytest.mark.parametrize("unit", ["samples", "tokens"])
@pytest.mark.parametrize("lookahead", [1, 16, 500])
def test_under_a_budget_a_capped_run_delivers_all_that_it_may(cost, unit, lookahead):
    whole, caps = with_budget(cost=cost, lookahead=lookahead), {name: {"max_epochs": 2} for name in SIZES}
    sampler = build(whole, shape=(None, 3), weights=WEIGHTS | {"math": 9}, sources=caps, unit=unit)
    run = take(sampler)
    assert (len(run) % 3, max(Counter(flat(run)).values())) == (0, 2) and len(flat(run)) > 197
    assert sampler.consumed_by_source == {name: len(ids) for name, ids in by_source(run).items()}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["plain", "keyed"])
@pytest.mark.parametrize("batch", [1, 8, 100])
def test_shares_of_tokens_hold_under_a_length_curriculum(order, batch):
    lengths = column("lengths", SIZES) * np.where(labels_of(SIZES) == "code", 10, 1)
    options = {"lengths": lengths, "scores": {"a": lengths}}
    sampler, tokens = build(order, shape=(batch,), options=options, weights=WEIGHTS, unit="tokens"), Counter()
    for ids in take(sampler, 150):
        for sample in ids:
            tokens[labels_of(SIZES)[sample]] += lengths[sample]
        assert all(abs(tokens[name] - tokens.total() * WEIGHTS[name] / 10) < lengths.max() for name in SIZES)


def test_samples_that_are_skipped_do_not_count():
    lengths = np.where(np.arange(100) % 60 < 10 + 30 * (np.arange(100) < 60), 999, 20)
    sampler = build(with_budget(too_long="skip", lookahead=20), shape=(), options={"lengths": lengths}, weights=WEIGHTS)
    counts = {name: len(ids) for name, ids in by_source(take(sampler, 100)).items()}
    assert sampler.consumed_by_source == counts
    assert counts == pytest.approx({name: sum(counts.values()) * WEIGHTS[name] / 10 for name in SIZES}, abs=10)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.sampled_from(list(ORDERS)), st.booleans(), st.sampled_from(["samples", "tokens"]))
def test_a_resume_at_every_batch_and_on_other_ranks_across_a_stage_and_a_cap(order, has_budget, unit):
    whole = with_budget(ORDERS[order], lookahead=16) if has_budget else order
    keys = {"weights": WEIGHTS, "stages": LATER, "sources": {"math": {"max_epochs": 2}}, "unit": unit}
    first, states, run, counts = build(whole, shape=(2, 4), **keys), [], [], []
    ranks = [build(whole, shape=(2, 2, rank, 2), **keys) for rank in range(2)]
    for _ in range(40):
        states.append(through_json(first.state_dict()))
        run += take(first, 2)
        counts.append(first.consumed_by_source)
    assert counts[-1] == {name: len(ids) for name, ids in by_source(run).items()} and counts[-1]["math"] == 20
    for done, state in enumerate(states[:-3]):
        for number, rank in enumerate(ranks):
            rank.load_state_dict(state)
            assert rank.state_dict() == state
            assert take(rank, 3) == run[2 * done + number :: 2][:3]
            assert (rank.consumed_by_source, rank.state_dict()) == (counts[done + 2], states[done + 3])
    skipping = build(whole, shape=(2, 4), **keys)
    skipping.skip(19)
    assert skipping.state_dict() == states[38]


@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("order", ["plain", "once"])
def test_a_changed_mixture_skips_and_repeats_nothing(order, has_budget, noted, warned):
    whole = with_budget(ORDERS[order], lookahead=16) if has_budget else order
    courses = [
        (SIZES, WEIGHTS, 5),
        ({"math": 10, "web": 60, "code": 30}, WEIGHTS, 3),
        ({"books": 20, "math": 10, "code": 30, "web": 60}, {"books": 2, "web": 1, "code": 1, "math": 0}, 4),
        ({"web": 60, "books": 20}, {"books": 1, "web": 9}, 6),
        (SIZES, WEIGHTS, 60),
    ]
    seen, state = {name: [] for name in ("web", "code", "math", "books")}, None
    for sizes, weights, count in courses:
        sampler = build(whole, sizes, (4, 2), weights=weights)
        if state is not None:
            with pytest.raises(CheckpointError, match='allow_changes={"mixture"}'):
                sampler.load_state_dict(state)
            sampler.load_state_dict(state, allow_changes={"mixture"})
        for name, ids in by_source(take(sampler, count), sizes).items():
            seen[name] += ids
        state = through_json(sampler.state_dict())
    assert sum("under a new mixture" in each for each in noted()) == 4
    for name, size in (("web", 60),) if has_budget else SIZES.items():
        visits = Counter(seen[name])
        assert len(visits) == size and max(visits.values()) - min(visits.values()) <= 1 + has_budget
        assert has_budget or are_whole_passes(seen[name], size)
        assert sampler.consumed_by_source[name] == len(seen[name])
    assert warned() == []


@pytest.mark.parametrize("order", ORDERS)
def test_sources_that_only_moved_give_the_same_samples(order):
    moved = {"math": 10, "web": 60, "code": 30}
    first, second = build(order, shape=(4, 2), weights=WEIGHTS), build(order, moved, (4, 2), weights=WEIGHTS)
    take(first, 7)
    second.load_state_dict(first.state_dict(), allow_changes={"mixture"})
    assert by_source(take(second, 30), moved) == by_source(take(first, 30))


def test_a_changed_schedule_repeats_nothing_under_once():
    slower = config(
        {"a": QUANTILE | {"schedule_config": {"total_curriculum_step": 99, "difficulty_step": 0.07}}}, order="once"
    )
    first, second = build("once", weights=WEIGHTS), build(slower, weights=WEIGHTS)
    seen = take(first, 6)
    with pytest.raises(CheckpointError, match='allow_changes={"schedule"}'):
        second.load_state_dict(first.state_dict(), allow_changes={"mixture"})
    second.load_state_dict(first.state_dict(), allow_changes={"schedule"})
    seen += take(second, 2) + take(copy.deepcopy(second), 30)
    assert all(are_whole_passes(ids, SIZES[name]) for name, ids in by_source(seen).items())


def test_a_source_that_changed_is_refused_by_name():
    first = build("keyed", shape=(4, 2))
    take(first, 5)
    other = np.where(labels_of(SIZES) == "code", column("b", SIZES), column("a", SIZES))
    longer = column("lengths", SIZES) + (labels_of(SIZES) == "math")
    for sampler, named in (
        (build("keyed", SIZES | {"web": 61}, (4, 2)), "source 'web' has 60 samples in the checkpoint and 61"),
        (build("keyed", shape=(4, 2), options={"scores": {"a": other}}), "source 'code' has other scores"),
        (build("keyed", shape=(4, 2), options={"lengths": longer}), "source 'math' has other lengths"),
        (build("once", shape=(4, 2)), "another order"),
        (build("keyed", {"math": 10}, (4, 2)), "middle of a step.*source that is gone"),
        (CurriculumSampler(ORDERS["keyed"], 100, 4, 2, scores={"a": other}), "only the checkpoint is a mixture"),
    ):
        before = sampler.state_dict()
        with pytest.raises(CheckpointError, match=named):
            sampler.load_state_dict(first.state_dict(), allow_changes={"mixture", "schedule"})
        assert sampler.state_dict() == before
        sampler.load_state_dict(first.state_dict(), strict=False)
        assert (sampler.curriculum_step, len(take(sampler, 9))) == (3, 9)


@pytest.mark.parametrize("allowed", [(), {"mixture"}])
def test_changed_lengths_are_not_blamed_on_the_natural_weights(allowed):
    longer = column("lengths", SIZES) + (labels_of(SIZES) == "math")
    changed = build(unit="tokens", options={"lengths": longer})
    with pytest.raises(
        CheckpointError, match="would differ: source 'math' has other lengths\\. To go on under a new content,"
    ):
        changed.load_state_dict(build(unit="tokens").state_dict(), allow_changes=allowed)


def test_a_huge_mixture_keeps_nothing_per_sample():
    sampler = CurriculumSampler(None, None, 64, sources={f"s{number}": 10**12 for number in range(20)})
    assert max(flat(take(sampler, 5))) > 10**13 and len(json.dumps(sampler.state_dict())) < 4000


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"weights": WEIGHTS | {"maths": 1}}, "names 'maths'.*'web', 'code', 'math'. Did you mean 'math'"),
        ({"stages": [{"from_step": 2, "weights": {"zzz": 1}}]}, "stages.0.weights names 'zzz'"),
        ({"sources": {"books": {}}}, "mixture.sources names 'books'"),
        ({"sources": {"web": {"max_epoch": 1}}}, "web.max_epoch is not.*'max_epochs'"),
        ({"sources": {"web": {"max_epochs": 0}}}, "web.max_epochs is 0"),
        ({"sources": {"web": {"num_samples": 7}}}, "'web' has num_samples 7, but 60"),
        ({"sources": {name: {"max_epochs": 0.05} for name in SIZES}, "shape": (9,)}, "too few samples for one step"),
        ({"weights": {"web": 1, "code": 1}}, "no weights mention source 'math'"),
        ({"weights": WEIGHTS | {"code": -1}}, "weights.code is -1"),
        ({"weights": WEIGHTS | {"code": float("nan")}}, "weights.code is nan"),
        ({"weights": WEIGHTS | {"code": float("inf")}}, "weights.code is inf"),
        ({"stages": [{"from_step": 2, "weights": {"web": 0}}]}, "stages.0.weights is {'web': 0}, so all weights are 0"),
        ({"weights": WEIGHTS, "sizes": SIZES | {"math": 0}}, "'math' a weight of 1, but it has no samples"),
        ({"stages": [{"from_step": step, "weights": WEIGHTS} for step in (9, 3)]}, r"\[9, 3\].*rising"),
        ({"stages": [{"from_step": step, "weights": WEIGHTS} for step in ("90%", 3)]}, "in this run.*rising"),
        ({"unit": "tokens", "options": {"lengths": None}}, '"tokens".*have no lengths.*lengths='),
        ({"options": {"sources": None}}, "where its sources lie.*sources="),
        ({"options": {"sources": ["web", None]}}, "Sample 1 of sources has the label None"),
        ({"options": {"sources": "web"}}, "sources is 'web'"),
        ({"options": {"sources": {"web": -1}}}, "size of source 'web' is -1"),
        ({"options": {"sources": range(10**5)}}, "over 65,536 names"),
        ({"whole": config(order="deepspeed")}, '"deepspeed".*has no mixture'),
        (
            {"whole": config({"a": metric(low=1, total_curriculum_step=999, difficulty_step=1)})},
            "pool of source '.*' is empty",
        ),
    ],
)
def test_bad_input(keys, named):
    with pytest.raises(CurriculumError, match=named):
        build(**keys)


def test_sizes_must_add_up_and_a_share_needs_a_run():
    with pytest.raises(ConfigError, match="'math': 10.*have 100 samples, but the dataset has 99"):
        CurriculumSampler(None, 99, 4, sources=SIZES)
    with pytest.raises(ConfigError, match="stages.0.from_step is '80%', a share of the run"):
        list(CurriculumSampler(with_mixture(stages=[{"from_step": "80%", "weights": WEIGHTS}]), 100, 4, sources=SIZES))
