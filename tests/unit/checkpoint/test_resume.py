import copy
import json
import pickle
import shutil

import pytest
import torch

from curriculum_sampler import CheckpointError, CurriculumSampler, write_index

from support import (
    KINDS,
    ORDERS,
    TWO,
    config,
    flat,
    global_generators,
    make,
    metric,
    parts_of,
    paths,
    python,
    scores,
    take,
    through_json,
)

every_kind = pytest.mark.parametrize("kind", KINDS)
both_orders = pytest.mark.parametrize("order", ORDERS)


def state_after(count, *arguments, **keywords):
    sampler = make(*arguments, **keywords)
    take(sampler, count)
    return sampler.state_dict()


@pytest.mark.slow
@every_kind
@both_orders
def test_at_every_micro_batch(kind, order, warned):
    sampler, run = make(kind, order=order), []
    saves = [(0, sampler.state_dict())]
    for _ in range(3):
        for batch in sampler:
            run.append(batch)
            saves.append((len(run), sampler.state_dict()))
        saves.append((len(run), sampler.state_dict()))
    for cut, state in saves:
        for target in (make(kind, order=order), sampler):  # a fresh one, and a used one rewound
            target.load_state_dict(through_json(state))
            target.load_state_dict(state)
            assert target.state_dict() == state
            assert take(target) == run[cut:]
        assert cut == 0 or run[cut:][:4] != run[:4]
    assert warned() == []


@pytest.mark.slow
@both_orders
def test_three_chained_resumes_in_new_processes(order, tmp_path):
    code = f"""
import json, pathlib, support
file, sampler = pathlib.Path("state.json"), support.make("two falling", order="{order}")
if file.exists():
    sampler.load_state_dict(json.loads(file.read_text()))
print(support.take(sampler, 11))
file.write_text(json.dumps(sampler.state_dict()))
"""
    parts = [json.loads(python("-c", code, cwd=tmp_path).stdout) for _ in range(4)]
    assert flat(parts) == take(make("two falling", order=order), 44)
    assert parts[0] != parts[1]


@pytest.mark.parametrize("drawn_before", [0, 3, 16])
def test_an_iterator_follows_a_later_load(drawn_before):
    sampler = make()
    iterator = iter(sampler)
    for _ in range(drawn_before):
        next(iterator)
    sampler.load_state_dict(state_after(21))
    assert list(iterator) == take(make())[21:32]


@both_orders
def test_with_the_cache_deleted_and_the_index_moved(order, tmp_path):
    def sampler(folder):
        metrics = {name: each | paths(tmp_path / folder, name) for name, each in TWO.items()}
        return CurriculumSampler(config(metrics, cache=tmp_path / "cache", order=order), 60, 4, 2)

    for name in TWO:
        write_index(scores(name), tmp_path / "old", name)
    first = sampler("old")
    take(first, 13)
    state, rest = first.state_dict(), take(first)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "old").rename(tmp_path / "new")
    second = sampler("new")
    second.load_state_dict(state)
    assert take(second) == rest != take(sampler("new"), len(rest))


@pytest.mark.slow
@every_kind
@both_orders
@pytest.mark.parametrize(("micro", "accumulation", "world"), [(1, 2, 4), (2, 4, 1), (2, 2, 2)])
@pytest.mark.parametrize("cut", [10, 11])
def test_on_another_split(kind, order, micro, accumulation, world, cut):
    keys = {"order": order, "last_step": "fill"}  # an even step's repeats depend on its micro-batches
    ranks = [make(kind, 60, micro, accumulation, rank, world, **keys) for rank in range(world)]
    for sampler in ranks:
        sampler.load_state_dict(state_after(cut, kind, **keys))
    assert flat(flat(zip(*map(take, ranks), strict=True))) == flat(take(make(kind, **keys))[cut:])
    assert all(sampler.state_dict() == state_after(None, kind, **keys) for sampler in ranks)


@pytest.mark.parametrize(("micro", "accumulation"), [(8, 1), (4, 4)])
def test_a_remainder_that_cannot_be_shared_is_refused(micro, accumulation, noted):
    sampler = make(micro=micro, accumulation=accumulation)
    with pytest.raises(CheckpointError, match="middle of a step.*strict=False"):
        sampler.load_state_dict(state_after(3))
    sampler.load_state_dict(state_after(3), strict=False)
    assert (
        parts_of(sampler.state_dict())["source"]["cluster_draws"] == parts_of(state_after(4))["source"]["cluster_draws"]
    )
    assert "4 samples" in noted()[0]


@both_orders
@pytest.mark.parametrize("kind", ["plain", "single cluster", "percentile"])
def test_another_global_batch_goes_on_in_the_same_pass(kind, order, warned):
    first = make(kind, 2000, order=order)
    seen = flat(take(first, 20))
    second, third = (make(kind, 2000, 5, 1, order=order) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert "from 8 to 5" in warned()[0]
    assert second.curriculum_step == 10
    seen += flat(take(second, 384 if kind != "percentile" else 100))
    assert len(set(seen)) == len(seen)
    assert second.epoch == (kind != "percentile")
    third.load_state_dict(second.state_dict())
    assert take(third, 9) == take(second, 9)


@pytest.mark.slow
@every_kind
@both_orders
def test_only_the_private_generator_moves(kind, order):
    before, sampler, seen = global_generators(), make(kind, order=order), set()
    for _ in range(20):
        sampler.load_state_dict(sampler.state_dict())
        seen.add(str(sampler.state_dict()["np_rng_state"]))
        take(sampler, 2)
    assert len(seen) == 20
    assert global_generators() == before
    assert take(make(kind, order=order, seed=1)) != take(make(kind, order=order))


@every_kind
@both_orders
def test_state_is_plain_fresh_and_of_fixed_shape(kind, order, tmp_path):
    def shape(state):
        return {key: shape(value) for key, value in state.items()} if isinstance(state, dict) else type(state)

    sampler = make(kind, order=order)
    template = sampler.state_dict()
    take(sampler, 9)
    state = sampler.state_dict()
    assert shape(state) == shape(template)
    torch.save(state, tmp_path / "s.pt")
    assert torch.load(tmp_path / "s.pt", weights_only=True) == state == through_json(state)
    kept = copy.deepcopy(state)
    sampler.load_state_dict(state)
    for given in (state, sampler.state_dict()):
        for value in (given["np_rng_state"]["state"], *given.values()):
            getattr(value, "clear", list)()
    assert sampler.state_dict() == kept
    assert take(pickle.loads(pickle.dumps(sampler))) == take(sampler)


@pytest.mark.parametrize("wrong", [{"indexes": {}}, {"seed": "1234"}])
def test_a_value_of_another_type_that_prints_alike_is_damage(wrong):
    state = state_after(5, "plain")
    state["fingerprint"] |= wrong
    with pytest.raises(CheckpointError, match="damaged"):
        make("plain").load_state_dict(state)


def other_scores():
    return CurriculumSampler(config(), 60, 4, 2, scores={"a": scores("b")})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: make(seed=5), "seed is 1234 in the checkpoint and 5 here"),
        (lambda: make(size=61), "60 in the checkpoint and 61"),
        (lambda: make({"a": metric(total_curriculum_step=30)}), "total_curriculum_step 12 in the checkpoint and 30"),
        (lambda: make({"a": metric(total_curriculum_step=30)}, order="deepspeed"), "total_curriculum_step"),
        (lambda: make("two metrics"), "metrics are"),
        (lambda: make("two falling"), "metrics are"),
        (lambda: make("plain"), "metrics are"),
        (other_scores, "index .* of 'a'"),
    ],
)
def test_another_run_is_refused_unless_overridden(other, message, noted, warned):
    state, sampler = state_after(12), other()
    take(sampler, 3)
    before = sampler.state_dict()
    with pytest.raises(CheckpointError, match=f"{message}.*strict=False"):
        sampler.load_state_dict(state)
    assert sampler.state_dict() == before
    sampler.load_state_dict(state, strict=False)
    assert "new passes" in noted()[0]
    assert (sampler.curriculum_step, sum(parts_of(sampler.state_dict())["source"]["cluster_draws"])) == (6, 0)
    for _ in range(3):
        resumed = other()
        resumed.load_state_dict(sampler.state_dict())
        assert take(resumed, 5) == take(sampler, 5)
    assert warned() == []


@pytest.mark.parametrize("key", state_after(0))
def test_a_missing_or_wrong_entry_is_named(key):
    state = state_after(5)
    for damaged in (state | {key: None}, {name: value for name, value in state.items() if name != key}):
        with pytest.raises(CheckpointError, match=f"damaged: {key}"):
            make().load_state_dict(damaged)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (state_after(5) | {"format_version": 5}, "newer.*Upgrade"),
        (state_after(5) | {"consumed_samples": 24}, "checksum"),
        (json.loads(json.dumps(state_after(5)), parse_int=lambda text: int(float(text))), "rounds large integers"),
        ({"model": {}}, "not a sampler state"),
        (None, "is None"),
    ],
)
def test_other_bad_states(state, message):
    with pytest.raises(CheckpointError, match=message):
        make().load_state_dict(state)


def test_unknown_keys_are_named_and_ignored(warned):
    sampler = make()
    sampler.load_state_dict(state_after(5) | {"epoch_offset": 3})
    assert sampler.state_dict() == state_after(5)
    assert ["'epoch_offset'" in warning for warning in warned()] == [True]
