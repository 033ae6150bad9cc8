import pytest

from curriculum_sampler import ConfigError, CurriculumSampler, one_pass, sorted_pass

from support import flat, scores, take

LENGTHS = scores("lengths", 500)


@pytest.mark.parametrize("preset", [one_pass, sorted_pass])
@pytest.mark.parametrize("cost", [None, "packed"])
def test_a_preset_takes_a_budget(preset, cost):
    settings = preset("length", max_tokens=600, cost=cost)
    run = take(CurriculumSampler(settings, 500, scores={"length": LENGTHS}, lengths=LENGTHS))
    padded = [len(batch) * LENGTHS[batch].max() for batch in run]
    packed = [LENGTHS[batch].sum() for batch in run]
    assert 500 < max(packed if cost else padded) <= 600
    assert sorted(flat(run)) == list(range(500))


def test_a_cost_needs_a_budget():
    with pytest.raises(ConfigError, match="no max_tokens"):
        one_pass("length", cost="packed")
