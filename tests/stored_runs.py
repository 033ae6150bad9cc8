"""Runs that release f543ad9 saved at several places.

Each file holds a run's micro-batches, and the states that were saved after some of them. To record them, run this file
with that release first on the path.
"""

import json

from curriculum_sampler import CurriculumSampler, one_pass, sorted_pass

from features import give_feedback
from support import (
    MIXTURE,
    QUANTILE,
    TESTS,
    TWO,
    adaptive,
    batches,
    config,
    filled,
    metric,
    scores,
    stages,
    with_budget,
    with_mixture,
    with_results,
    with_sampling_keys,
    with_short_steps,
)

FOLDER = TESTS / "fixtures" / "f543ad9" / "samplers"
SIZE = 200
ACCUMULATION = 3
# In micro-batches: inside a step, at a step's end, and inside a step of the second epoch.
SAVED_AFTER = (4, 12, 53)
MOST_BATCHES = 90
SOURCES = {"x": 150, "y": 50}
SLOW = metric(low=30, total_curriculum_step=25, difficulty_step=5)
FALLING = stages([60, 30, 100], [3, 9])

# A config, and the sampler's keywords. "before" is the config of the run's first three micro-batches.
RUNS = {
    "plain": (None, {"num_epochs": 2}),
    "keyed-three-metrics": (config(TWO | {"c": metric(low=70)}, epochs=2), {}),
    "keyed-rescheduled": (config({"a": SLOW}, epochs=2), {"before": config({"a": FALLING})}),
    "keyed-custom": (config({"a": metric(schedule="custom")}, epochs=2), {}),
    "deepspeed-two-metrics": (config(TWO, order="deepspeed", epochs=2), {}),
    "once-two-metrics": (one_pass("a", "b", start=0.6, num_epochs=2), {}),
    "once-rescheduled": (one_pass("a", ramp="80%", num_epochs=2), {"before": one_pass("a", start=0.9, num_epochs=2)}),
    "sorted-short": (with_short_steps(sorted_pass("a", num_epochs=2)), {}),
    "mixture-rescheduled": (
        with_mixture(config({"a": SLOW}, epochs=2), **MIXTURE),
        {"sources": SOURCES, "before": with_mixture(config(), weights={"x": 1, "y": 1})},
    ),
    "adaptive": (config({"a": adaptive(), "b": metric(low=80)}, epochs=2), {}),
    "results": (with_results(config({"a": SLOW}, epochs=2)), {}),
    "results-groups": (with_results(failed_at=0.1), {"num_generations": 2, "num_epochs": 1}),
    "warm-up": (with_sampling_keys(config({"a": QUANTILE}, epochs=2), batch_schedule="0:6 2K:12"), {"lengths": True}),
    "budget-packed": (with_budget(None, 200, cost="packed"), {"lengths": True, "num_epochs": 2}),
    "budget-once": (with_budget(one_pass("a", num_epochs=2), 200, lookahead=24), {"lengths": True}),
    "budget-mixture": (
        with_budget(with_mixture(**MIXTURE), 200),
        {"lengths": True, "sources": SOURCES, "num_epochs": 2},
    ),
}


def wave(step):
    return 40 + step % 5 * 15


def build(settings, options):
    options = {key: value for key, value in options.items() if key != "before"}
    options["lengths"] = scores("lengths", SIZE) if options.get("lengths") else None
    learning = (settings or {}).get("data_efficiency", {}).get("data_sampling", {}).get("curriculum_learning", {})
    metrics = learning.get("curriculum_metrics", {})
    sampler = CurriculumSampler(
        filled(settings), SIZE, 4, ACCUMULATION, scores={name: scores(name, SIZE) for name in metrics}, **options
    )
    if any(each["schedule_type"] == "custom" for each in metrics.values()):
        sampler.set_custom_curriculum_learning_schedule({"a": wave})
    return sampler


def with_feedback(sampler):
    """The rest of the run. Feedback on a step comes with its first micro-batch."""
    step = sampler.curriculum_step
    for batch in batches(sampler):
        if sampler.curriculum_step != step:
            step = sampler.curriculum_step
            give_feedback(sampler, step)
        yield batch


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def record(settings, options):
    sampler = build(settings, options)
    run = []
    if "before" in options:
        earlier = build(options["before"], options)
        run = [batch for _, batch in zip(range(ACCUMULATION), earlier, strict=False)]
        sampler.load_state_dict(earlier.state_dict(), allow_changes={"schedule", "mixture"})
    states = {}
    for batch in with_feedback(sampler):
        run.append(batch)
        if len(run) in SAVED_AFTER:
            states[len(run)] = sampler.state_dict()
        if len(run) == MOST_BATCHES:
            break
    return {"batches": run, "states": states}


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, run in RUNS.items():
        (FOLDER / f"{name}.json").write_text(json.dumps(record(*run), separators=(",", ":")) + "\n")
