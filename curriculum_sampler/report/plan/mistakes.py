"""The mistakes that a plan warns of."""

from collections.abc import Iterator, Mapping
from typing import Any

from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.values import Number
from curriculum_sampler.data.filters import Filter
from curriculum_sampler.plans.clock import END
from curriculum_sampler.report.plan.survey import Survey
from curriculum_sampler.stream.coverage import unseen_warning

_HEAVY_VISITS = 10


def unit_of(metric: MetricConfig) -> str:
    """Give what a metric's thresholds count."""
    if metric.difficulty_type == "percentile" and metric.max_difficulty != 100:
        return f"percentile of {metric.max_difficulty}"
    return metric.difficulty_type


def with_unit(threshold: Number, unit: str) -> str:
    return f"{threshold:.10g}%" if unit == "percentile" else f"{threshold:.10g}"


def unfinished_ramps(survey: Survey, plan: Mapping[str, Any]) -> Iterator[str]:
    curriculum = survey.curriculum
    reached = curriculum.plan.fixed_difficulties(survey.reading(plan["steps"]))
    final = curriculum.plan.fixed_difficulties(END)
    for name, unit in plan["units"].items():
        if reached[name] != final[name]:
            yield (
                f"The ramp of {name!r} is longer than the run: after {plan['steps']:,} steps it is at "
                f"{with_unit(reached[name], unit)}, not {with_unit(final[name], unit)}. Shorten the schedule or train "
                "longer."
            )


def find_mistakes(survey: Survey, plan: Mapping[str, Any]) -> Iterator[str]:
    curriculum = survey.curriculum
    size = curriculum.data.num_samples
    filters = curriculum.pool.filters
    all_ramp_down = bool(filters) and all(metric.config.sign < 0 for metric in filters)
    start_wider = "Lower max_difficulty" if all_ramp_down else "Raise min_difficulty"

    yield from _pool_under_a_batch(plan, start_wider)
    yield from unfinished_ramps(survey, plan)
    final = curriculum.plan.fixed_difficulties(END)
    for metric in filters:
        yield from _misfit_range(metric, plan, final[metric.name], size)
    if curriculum.data.weights is None or filters:
        yield from _heavy_repetition(plan, size, start_wider)
    seen = (1 - plan["never_seen_share"]) * size
    unseen = unseen_warning(curriculum, plan["steps"], seen + plan["repeats"], seen, survey.admitted)
    if unseen:
        yield unseen


def _samples_per_step(stage: Mapping[str, Any], plan: Mapping[str, Any]) -> float:
    return float(stage.get("samples_per_step", plan["samples_per_step"]))


def _draws(stage: Mapping[str, Any], plan: Mapping[str, Any]) -> float:
    steps: int = stage["last_step"] - stage["first_step"] + 1
    return steps * _samples_per_step(stage, plan)


def _pool_under_a_batch(plan: Mapping[str, Any], start_wider: str) -> Iterator[str]:
    """Warn of the first stage whose pool is smaller than a batch."""
    for stage in plan["stages"]:
        batch = _samples_per_step(stage, plan)
        if stage["pool_size"] < batch:
            is_first = stage["first_step"] == 1
            pool = "The first pool" if is_first else f"At step {stage['first_step']:,} the pool"
            remedy = start_wider if is_first else "Widen the schedule there, or the window"
            yield (
                f"{pool} has {stage['pool_size']:,} samples, fewer than a batch of {batch:,.0f}, so batches repeat "
                f"samples. {remedy}."
            )
            return


def _misfit_range(metric: Filter, plan: Mapping[str, Any], final: Number, size: int) -> Iterator[str]:
    """Thresholds that never admit all samples, or that always do."""
    thresholds = [stage["difficulties"][metric.name] for stage in plan["stages"]]
    unit = plan["units"][metric.name]
    if metric.config.sign > 0:
        easiest = min(thresholds)
        hardest = max(*thresholds, final)
        hard_end = "maximum"
        widen = "Raise max_difficulty"
        narrow = "Lower min_difficulty"
    else:
        easiest = max(thresholds)
        hardest = min(*thresholds, final)
        hard_end = "minimum"
        widen = "Lower min_difficulty"
        narrow = "Raise max_difficulty"
    left_out = size - metric.cut(hardest)
    if left_out:
        yield (
            f"The {hard_end} of {metric.name!r}, {with_unit(hardest, unit)}, never admits everything: "
            f"{left_out:,} samples ({left_out / size:.1%}) are beyond it. {widen} to use them."
        )
    if metric.cut(easiest) == size and not metric.retired(hardest):
        yield f"Metric {metric.name!r} filters nothing: {with_unit(easiest, unit)} admits every sample. {narrow}."


def _heavy_repetition(plan: Mapping[str, Any], size: int, start_wider: str) -> Iterator[str]:
    """Warn of many repeats before the pool is at its widest, or in the whole run if it begins so."""
    stages = plan["stages"]
    pool_sizes = [stage["pool_size"] for stage in stages]
    first_widest = pool_sizes.index(max(pool_sizes))
    early = stages[:first_widest] or stages
    visits = early[-1]["easiest_visits"]
    visits_if_shuffled = sum(_draws(stage, plan) for stage in early) / size
    if visits > max(_HEAVY_VISITS, 1.5 * visits_if_shuffled):
        yield (
            f"Heavy repetition early: by step {early[-1]['last_step']:,} the easiest samples are repeated "
            f"{visits:,.0f} times ({visits_if_shuffled:,.1f} in a plain shuffle). {start_wider} or shorten the ramp."
        )
