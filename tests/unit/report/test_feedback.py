"""`plan`, `batches` and `inspect` on a run that takes feedback."""

import json

import pytest

from curriculum_sampler import ConfigError, CurriculumSampler, batches, inspect, plan, write_index

from support import adaptive, config, paths, scores, take, with_budget, with_delay, with_mixture

DATA = {"scores": {"a": range(1, 101)}}
PACED = config({"a": adaptive(window=30)}, train_batch_size=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whole", "data"),
    [
        (PACED, {}),
        (with_budget(PACED), {"lengths": scores("lengths", 100)}),
        (with_mixture(PACED), {"sources": ["x", "y"] * 50}),
    ],
)
def test_a_plan_has_no_guess(whole, data, tmp_path):
    result = plan(whole, 500, plot=tmp_path / "plan.svg", **DATA, **data)
    assert (result["steps"], result["known_steps"], result["stages"][-1]["last_step"]) == (500, 2, 2)
    assert result["never_seen_share"] is result["easiest_visits"] is result.get("fill") is None
    assert result["levels"]["a"][::10] == [{"threshold": 20, "admits": 20}, {"threshold": 100, "admits": 30}]
    assert "depend on the run's reports" in result["notes"][0]
    assert result["warnings"] == []


def test_the_printed_plan(tmp_path, command):
    write_index(range(1, 101), tmp_path, "a")
    whole = config({"a": adaptive(window=5, **paths(tmp_path, "a"))}, train_batch_size=8)
    (tmp_path / "config.json").write_text(json.dumps(whole))
    printed = command("plan", tmp_path / "config.json")
    assert "only the steps up to 2 are known" in printed
    assert "admits 5 samples, fewer than a batch of 8" in printed
    assert "not at all" not in printed


def test_batches_stop_where_reports_would_count(tmp_path, warned):
    sampler = CurriculumSampler(PACED, 100, **DATA)
    assert [each["indices"] for each in batches(PACED, 1, 2, **DATA)] == take(sampler, 2)
    with pytest.raises(ConfigError, match="after step 2 depend on feedback"):
        next(batches(PACED, 1, 3, **DATA))
    sampler.report({"a": 1})
    saved = tmp_path / "state.json"
    saved.write_text(json.dumps(sampler.state_dict()))
    assert [each["indices"] for each in batches(PACED, 3, 4, checkpoint=saved, **DATA)] == take(sampler, 2)
    assert "only if the run gave no more feedback" in warned()[0]
    assert inspect(saved).items() >= {"steps_with_pending_feedback": 1, "levels": {"a": 20}}.items()


def test_a_mixture_that_is_meant_for_set_weights():
    whole = with_mixture(config(train_batch_size=8))
    sources = {"sources": ["x", "y"] * 50}
    assert plan(whole, **DATA, **sources)["notes"] == []
    assert "never calls set_weights" in plan(with_delay(whole, 2), **DATA, **sources)["notes"][0]
