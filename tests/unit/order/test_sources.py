"""What a batcher may count on, from every source. An order that is entered in `ORDERS` is tested here by itself."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import CurriculumSampler
from curriculum_sampler.config.orders import ORDERS, SAVED_ORDERS
from curriculum_sampler.config.settings import load_settings
from curriculum_sampler.order import kinds
from curriculum_sampler.order.falling import FallingOrder
from curriculum_sampler.order.shuffle.generator import advanced, seed_state
from curriculum_sampler.plans.clock import Reading

from support import KINDS, MIXTURE, config, make, scores, stages, through_json, with_mixture, with_results

SIZE = 300
LABELS = ["xy"[sample % 3 == 0] for sample in range(SIZE)]
METRICS = KINDS | {"still": {"a": stages([90], [])}}
SCHEDULED_ORDERS = [name for name, order in ORDERS.items() if not order.is_sorted]
MIXABLE_ORDERS = [name for name, order in ORDERS.items() if not order.is_deepspeeds]
CASES = [(kind, order, False) for kind in KINDS for order in SCHEDULED_ORDERS]
CASES += [(kind, order, True) for kind, order, _ in CASES if kind in ("value", "falling") and order in MIXABLE_ORDERS]
CASES += [("still", order, False) for order in ORDERS]
CASES += [(kind, order, True) for kind in ("still", "plain") for order in MIXABLE_ORDERS]
CASES += [(kind, "results", is_mixed) for kind in ("plain", "value", "two metrics") for is_mixed in (False, True)]


def config_of(kind, order):
    metrics = METRICS[kind]
    if order == "results":
        return with_results(None if metrics is None else config(metrics))
    return None if metrics is None else config(metrics, order=order)


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}, {case[1]}{', mixed' if case[2] else ''}")
def source(request):
    kind, order, is_mixed = request.param
    settings = config_of(kind, order)
    options = {"scores": {name: scores(name, SIZE) for name in METRICS[kind] or ()}}
    if is_mixed:
        settings = with_mixture(settings, **MIXTURE)
        options["sources"] = LABELS
    return CurriculumSampler(settings, SIZE, 8, **options).cursor.position.order


def thresholds_at(source, step):
    return source.curriculum.plan.at(Reading.of_step(step))


def walk(source, first, last):
    """The ids of each step, and the source after them."""
    steps = []
    for step in range(first, last + 1):
        ids, source = source.take(thresholds_at(source, step), 8)
        steps.append(ids.tolist())
    return steps, source


def decoded(source, step):
    saved = through_json(source.encode())
    return kinds.decode(source.curriculum, step, saved)


def test_the_cases_reach_every_kind_of_source():
    names = {load_settings(config_of(kind, order)).order_kind.name for kind, order, _ in CASES}
    assert names == SAVED_ORDERS.keys()


def test_a_move_leaves_the_earlier_source_as_it_was(source):
    before = source.encode()
    steps, after = walk(source, 1, 20)
    assert source.encode() == before != after.encode()
    assert walk(source, 1, 20)[0] == steps


def test_a_skip_ends_where_the_takes_do(source):
    thresholds = thresholds_at(source, 1)
    taken = source
    for step in (1, 2, 3):
        _, taken = taken.take(thresholds.later(step - thresholds.step), 8)
    assert source.skip(thresholds, 8, 3).encode() == taken.encode()


@pytest.mark.slow
@pytest.mark.parametrize("cut", [0, 1, 9])
def test_a_decoded_source_goes_on_with_the_same_ids(source, cut):
    _, saved = walk(source, 1, cut)
    assert walk(decoded(saved, cut), cut + 1, 20)[0] == walk(source, 1, 20)[0][cut:]


def test_a_rebound_source_goes_on_with_the_same_ids(source):
    _, halfway = walk(source, 1, 9)
    curriculum = source.curriculum.with_plan(source.curriculum.plan)
    rebound = halfway.rebound(curriculum)
    assert rebound.curriculum is curriculum
    assert walk(rebound, 10, 20)[0] == walk(halfway, 10, 20)[0]


def test_every_id_is_admitted_by_the_thresholds_in_force(source):
    for step in range(1, 21):
        ids, source = source.take(thresholds_at(source, step), 8)
        assert source.curriculum.pool.admits(ids, source.difficulties).all()
        assert 0 < source.pool_size <= source.ever_admitted <= SIZE


def test_a_source_keeps_what_its_properties_promise(source):
    (ids,), after = walk(source, 1, 1)
    if hasattr(after, "last_taken") and not isinstance(after, FallingOrder):  # older states hold no ids
        assert decoded(after, 1).last_taken(8).tolist() == ids
    if after.epoch_is_a_pass:
        assert after.left_in_pass == source.left_in_pass - 8
    if after.curriculum.order_kind.gives_unseen_first:
        assert len(set(ids)) == 8
    left = after.left_in_run(thresholds_at(after, 2))
    assert left == SIZE if after.curriculum.order_kind.learns_from_results else left > 10**15
    assert after.encode()["np_rng_state"] == after.rng_state != source.rng_state


@given(st.integers(0, 2**128 - 1), st.integers(-(2**70), 2**70))
def test_a_jump_of_the_generator_is_numpys(seed, draws):
    assert advanced(seed_state(seed), draws) == np.random.PCG64(seed).advance(draws % 2**128).state


@given(st.sampled_from(list(KINDS)), st.lists(st.tuples(st.integers(1, 200), st.booleans()), min_size=1, max_size=12))
def test_keyed_ids_do_not_depend_on_how_many_are_taken_at_a_time(kind, moves):
    source = make(kind, SIZE).cursor.position.order
    thresholds = thresholds_at(source, 1)
    left, end = source.take(thresholds, sum(count for count, _ in moves))
    for count, is_skipped in moves:
        if is_skipped:
            source = source.skip(thresholds, count, 1)
        else:
            ids, source = source.take(thresholds, count)
            assert ids.tolist() == left[:count].tolist()
        left = left[count:]
    assert source.encode() == end.encode()
