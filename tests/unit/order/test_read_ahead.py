from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curriculum_sampler import CurriculumSampler
from curriculum_sampler.order.read_ahead import ReadAhead

from support import batches, config, scores, stages, take, with_budget, with_mixture

SOURCES = {f"s{number}": 30 + number for number in range(20)}
SIZE = sum(SOURCES.values())
UP_AND_DOWN = config({"a": stages([50, 90, 40, 100], [12, 25, 33])}, epochs=99)


def sampler_of(weights, has_budget=False):
    late = {"from_step": 20, "weights": dict(zip(SOURCES, weights[::-1], strict=True))}
    mixture = {"weights": dict(zip(SOURCES, weights, strict=True)), "stages": [late]}
    whole = with_mixture(UP_AND_DOWN, sources={"s3": {"curriculum_metrics": {}}}, **mixture)
    data = {"scores": {"a": scores("a", SIZE)}, "lengths": scores("lengths", SIZE), "sources": SOURCES}
    return CurriculumSampler(with_budget(whole, 2000, cost="packed") if has_budget else whole, SIZE, 32, **data)


@pytest.mark.slow
@settings(max_examples=6)
@given(st.lists(st.sampled_from([0, 0.01, 1, 5]), min_size=19, max_size=19), st.booleans())
def test_the_batches_and_states_are_those_of_a_sampler_that_never_reads_ahead(weights, has_budget):
    running, reloaded = (sampler_of([*weights, 1], has_budget) for _ in range(2))
    for batch in islice(batches(running), 45):
        reloaded.load_state_dict(reloaded.state_dict())  # so it has no streak
        assert take(reloaded, 1) == [batch]
        assert reloaded.state_dict() == running.state_dict()


def test_sources_are_read_ahead_while_the_thresholds_stand_still():
    sampler = sampler_of([1] * 20)
    take(sampler, 10)
    assert isinstance(sampler.cursor.position.order.members.filtering, ReadAhead)
