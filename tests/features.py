"""A run for each feature of formats 2 and 3. The fixtures hold them as those formats' releases ran them."""

from collections import Counter
from itertools import islice

from curriculum_sampler import CurriculumSampler, sorted_pass
from curriculum_sampler.config.settings import load_settings

from support import (
    MIXTURE,
    QUANTILE,
    TESTS,
    adaptive,
    batches,
    config,
    filled,
    flat,
    lines,
    metric,
    parts_of,
    reward_at,
    scores,
    stages,
    summary_of,
    with_budget,
    with_delay,
    with_mixture,
    with_results,
    with_sampling_keys,
    with_short_steps,
)

FOLDER = TESTS / "fixtures" / "format-2"
FOLDER_3 = TESTS / "fixtures" / "format-3"
SIZE, SAVED_AFTER, RECORDED = 400, 37, 45
SIZES, LABELS = {"x": 300, "y": 100}, ["xy"[sample % 4 == 0] for sample in range(SIZE)]
ONCE, SLOW = config({"a": QUANTILE}, order="once", epochs=2), metric(low=5, total_curriculum_step=90, difficulty_step=1)
OWN = {"y": {"curriculum_metrics": {"b": metric(low=50)}}}

# A config, and the sampler's keywords. "before" is the run that this one took over from, after 10 micro-batches.
FORMAT_2 = {
    "once": (config({"a": SLOW}, order="once"), {}),
    "once-two-metrics": (config({"a": QUANTILE, "b": metric(high=90)}, order="once"), {"drop_last": True}),
    "once-rescheduled": (config({"a": SLOW}, order="once"), {"before": (config(order="once"), {})}),
    "windows": (config({"a": metric(low=60, window=65), "b": QUANTILE | {"min_difficulty": 0.7, "window": 0.75}}), {}),
    "anneal": (config({"a": lines([1, "30%", "100%"], [20, 100, 30], easy="high")}), {"total_steps": 45}),
    "window-rescheduled": (config({"a": SLOW}), {"before": (config({"a": metric(window=25)}), {})}),
    "counted-tokens": (None, {"lengths": True}),
    "budget-packed": (with_budget(cost="packed", max_tokens=400), {"lengths": True}),
    "budget-padded-once": (with_budget(ONCE, 400, lookahead=48, max_batch_size=9), {"lengths": True}),
    "budget-keyed-skipping": (with_budget(config(), 90, lookahead=32, too_long="skip"), {"lengths": True}),
    "mixture": (with_mixture(sources={"y": {"max_epochs": 1}}, **MIXTURE), {"sources": LABELS}),
    "mixture-once-own-metrics": (with_mixture(ONCE, sources=OWN, **MIXTURE), {"sources": SIZES}),
    "mixture-tokens-budget": (
        with_budget(with_mixture(config(), unit="tokens", **MIXTURE), 300, lookahead=32),
        {"sources": LABELS, "lengths": True},
    ),
    "mixture-changed": (
        with_mixture(weights={"z": 1, "x": 2}),
        {"sources": {"z": 100, "x": 300}, "before": (with_mixture(**MIXTURE), {"sources": SIZES})},
    ),
    "adaptive": (with_delay(config({"a": adaptive(window=30)}), 3), {}),
    "set-weights": (with_mixture(config({"a": adaptive(easy="high", low=0, high=70)})), {"sources": SIZES}),
    "groups": (config({"a": adaptive()}), {"num_generations": 2}),
}
ANNEAL = lines([1, 10, 30], [100, 100, 30])
CUT = metric(low=20, high=80, total_curriculum_step=24, clustering_type="single_cluster")
SORTED = sorted_pass("a", num_epochs=9)
BY_TOKENS = metric(low=10, total_curriculum_step="30K tokens", difficulty_step=1)
ANNEALED_MIX = {"weights": {"x": 3, "y": 1}, "stages": [{"from_step": "20K tokens", "weights": {"x": 1, "y": 3}}]}
FORMAT_3 = {
    "short": (with_short_steps(ONCE), {"lengths": True}),
    "short-capped": (
        with_short_steps(with_mixture(sources={"x": {"max_epochs": 2}, "y": {"max_epochs": 2.1}})),
        {"sources": LABELS},
    ),
    "once-falling": (config({"a": ANNEAL, "b": metric(low=70, window=75)}, order="once"), {}),
    "once-falling-rescheduled": (config({"a": ANNEAL}, order="once"), {"before": (config(order="once"), {})}),
    "budget-feedback": (
        with_budget(with_mixture(config({"a": adaptive(window=40)}), unit="tokens"), 300),
        {"sources": LABELS, "lengths": True},
    ),
    "budget-once-falling-truncated": (
        with_sampling_keys(with_budget(config({"a": ANNEAL, "b": CUT}, order="once"), 300), truncated_by="b"),
        {"lengths": True},
    ),
    "budget-once-last-rise": (
        with_budget(config({"a": stages([100, 20, 100], [3, 16])}, order="once"), 300),
        {"lengths": True},
    ),
    "budget-growing-cut": (
        with_sampling_keys(with_budget(config({"a": SLOW, "b": CUT}), 300, cost="packed"), truncated_by="b"),
        {"lengths": True},
    ),
    "budget-once-mixture-cut": (
        with_sampling_keys(
            with_budget(with_mixture(config({"a": SLOW, "b": CUT}, order="once"), unit="tokens", **MIXTURE), 300),
            truncated_by="b",
        ),
        {"sources": SIZES, "lengths": True},
    ),
    "budget-once-mixture": (
        with_budget(with_mixture(ONCE, sources={"y": {"max_epochs": 1}}, **MIXTURE), 300, cost="packed"),
        {"sources": SIZES, "lengths": True},
    ),
    "budget-resized-shares": (
        with_budget(config({"a": QUANTILE}, order="once"), 500),
        {"lengths": True, "before": (with_budget(config({"a": QUANTILE}, order="once"), 200), {"lengths": True})},
    ),
    "budget-padded-to-a-multiple": (with_budget(None, 400, pad_to_multiple_of=16), {"lengths": True}),
    "budget-tight-epochs": (with_budget(ONCE, 300, cost="packed", tight_epochs=True), {"lengths": True}),
    "sorted": (SORTED, {}),
    "sorted-high-first-short": (with_short_steps(sorted_pass("a", "high", num_epochs=9)), {}),
    "sorted-budget": (with_budget(SORTED, 300, cost="packed"), {"lengths": True}),
    "sorted-mixture": (with_mixture(SORTED, **MIXTURE), {"sources": LABELS}),
    "total-tokens": (with_sampling_keys(config({"a": QUANTILE}), total_tokens="90K"), {"lengths": True}),
    "token-marks-mixture": (
        with_mixture(config({"a": BY_TOKENS}, epochs=9), **ANNEALED_MIX),
        {"sources": SIZES, "lengths": True},
    ),
    "batch-schedule": (
        with_sampling_keys(config({"a": BY_TOKENS}, order="once"), batch_schedule="0:8 5K:16 25K:24"),
        {"lengths": True},
    ),
    "batch-schedule-budget": (
        with_sampling_keys(with_budget(config(), 400), batch_schedule="0:8 15K:16", total_tokens="60K"),
        {"lengths": True},
    ),
    "results": (with_results(config({"a": SLOW}, epochs=9)), {}),
    "results-groups": (with_results(), {"num_generations": 2, "num_epochs": 9}),
    "results-mixture-budget": (
        with_results(with_budget(with_mixture(**MIXTURE), 300, cost="packed")),
        {"sources": LABELS, "lengths": True, "num_epochs": 9},
    ),
}
FEATURES = FORMAT_2 | FORMAT_3


def build(settings, options, rank=0, world_size=1):
    """Two ranks make the same step as one."""
    options, shape = dict(options), (12 // world_size, 2)
    before, data = (
        options.pop("before", None),
        {"a": scores("a", SIZE), "b": scores("b", SIZE), "y/b": scores("b", 100)},
    )
    options["scores"] = {name: data[name] for name in load_settings(settings).metrics}
    options["lengths"] = scores("lengths", SIZE) if options.get("lengths") else None
    sampler = CurriculumSampler(filled(settings), SIZE, *shape, rank, world_size, **options)
    if before is not None:
        drive(first := build(*before), 10)
        sampler.load_state_dict(first.state_dict(), allow_changes={"schedule", "mixture"})
    return sampler


def give_feedback(sampler, number):
    if any(each.schedule_type == "adaptive" for each in sampler.cursor.curriculum.settings.metrics.values()):
        sampler.report({"a": reward_at(number)})
        if sampler.current_weights and number % 3 == 0:
            sampler.set_weights({"x": 1 + number % 4, "y": number % 5})
    if sampler.samples_by_result:
        ids = sampler.cursor.position.order.delivered_in(sampler.curriculum_step)
        results = (ids + number) % 3 / 2
        spread = (results == 0.5) / 4  # so that such a sample is mixed, by its mean and by its rows
        sampler.report_samples([*ids, *ids], [*(results - spread), *(results + spread)])
        if number % 7 == 0:
            sampler.exclude([number])


def assert_a_fresh_run_is_like(stored):
    fresh = build(stored["config"], stored["options"])
    drive(fresh, SAVED_AFTER)
    assert (summary_of(fresh.state_dict()), len(fresh)) == (summary_of(stored["state"]), stored["len"])
    assert drive(fresh, len(stored["batches"])) == stored["batches"] != []


def drive(sampler, count):
    seen = []
    for batch in islice(batches(sampler), count):
        seen.append(batch)
        give_feedback(sampler, sampler.curriculum_step)
    return seen


def assert_carries_over(stored, warned):
    """The rule for a stored run that may be dealt differently. Its own release has recorded what was still to come."""
    resumed = build(stored["config"], stored["options"])
    earlier_warnings = warned()
    resumed.load_state_dict(stored["state"])
    before, after = (parts_of(state)["batcher"] for state in (stored["state"], resumed.state_dict()))
    for key in ("consumed_samples", "consumed_tokens", "epoch", "epoch_samples"):
        assert after[key] == before[key]
    assert not Counter(before["samples"]) - Counter(after["samples"])
    own = flat(drive(resumed, 1))
    assert own == stored["batches"][0]  # the rest of the saved step
    if resumed.cursor.position.order.epoch_is_a_pass:
        left = SIZE - before["epoch_samples"]
        recorded = flat(stored["batches"])[:left]
        own = [*own, *flat(drive(resumed, len(resumed) - resumed.batches_done_in_epoch))][:left]
        assert len(set(own)) == len(own)
        assert set(recorded) <= set(own) or stored["options"].get("drop_last")
    assert warned() == earlier_warnings
