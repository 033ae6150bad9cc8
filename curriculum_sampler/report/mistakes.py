"""The mistakes that a plan warns of."""

from collections.abc import Iterator, Mapping
from typing import Any

from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.values import Number
from curriculum_sampler.pool.coverage import Outcome, unseen_warning
from curriculum_sampler.pool.curriculum import LAST_STEP, Curriculum

_HEAVY_VISITS = 10


def unit_of(metric: MetricConfig) -> str:
    """What a metric's thresholds count."""
    is_odd = metric.difficulty_type == "percentile" and metric.max_difficulty != 100
    return f"percentile of {metric.max_difficulty}" if is_odd else metric.difficulty_type


def with_unit(threshold: Number, unit: str) -> str:
    return f"{threshold:.10g}%" if unit == "percentile" else f"{threshold:.10g}"


def _draws(stage: Mapping[str, Any], batch: float) -> float:
    return float((stage["last_step"] - stage["first_step"] + 1) * stage.get("samples_per_step", batch))


def unfinished_ramps(curriculum: Curriculum, plan: Mapping[str, Any]) -> Iterator[str]:
    reached, final = (curriculum.fixed_difficulties(step) for step in (plan["steps"], LAST_STEP))
    for name, unit in plan["units"].items():
        if reached[name] != final[name]:
            yield (
                f"The ramp of {name!r} is longer than the run: after {plan['steps']:,} steps it is at "
                f"{with_unit(reached[name], unit)}, not {with_unit(final[name], unit)}. Shorten the schedule or train "
                "longer."
            )


def find_mistakes(curriculum: Curriculum, plan: Mapping[str, Any], end: Outcome) -> Iterator[str]:
    stages, size, batch = plan["stages"], curriculum.num_samples, plan["samples_per_step"]
    is_turned = bool(curriculum.filters) and all(each.config.sign < 0 for each in curriculum.filters)
    start_wider = "Lower max_difficulty" if is_turned else "Raise min_difficulty"
    if small := next((stage for stage in stages if stage["pool_size"] < stage.get("samples_per_step", batch)), None):
        is_first, own = small["first_step"] == 1, small.get("samples_per_step", batch)
        pool = "The first pool" if is_first else f"At step {small['first_step']:,} the pool"
        yield (
            f"{pool} has {small['pool_size']:,} samples, fewer than a batch of {own:,.0f}, so batches repeat samples. "
            f"{start_wider if is_first else 'Widen the schedule there, or the window'}."
        )
    final, units = curriculum.fixed_difficulties(LAST_STEP), plan["units"]
    yield from unfinished_ramps(curriculum, plan)
    for each in curriculum.filters:
        thresholds, sign, unit = (
            [stage["difficulties"][each.name] for stage in stages],
            each.config.sign,
            units[each.name],
        )
        hardest = sorted([*thresholds, final[each.name]], reverse=sign < 0)[-1]
        easiest = sorted(thresholds, reverse=sign < 0)[0]
        widen, narrow = ("Raise max_difficulty", "Lower min_difficulty")[::sign]
        if left_out := size - each.cut(hardest):
            yield (
                f"The {'maximum' if sign > 0 else 'minimum'} of {each.name!r}, {with_unit(hardest, unit)}, never "
                f"admits everything: {left_out:,} samples ({left_out / size:.1%}) are beyond it. {widen} to use them."
            )
        if each.cut(easiest) == size and not each.retired(hardest):
            yield f"Metric {each.name!r} filters nothing: {with_unit(easiest, unit)} admits every sample. {narrow}."
    widest = max(stage["pool_size"] for stage in stages)
    early = stages[: next(place for place, stage in enumerate(stages) if stage["pool_size"] == widest)] or stages
    visits, evenly = early[-1]["easiest_visits"], sum(_draws(stage, batch) for stage in early) / size
    if visits > max(_HEAVY_VISITS, 1.5 * evenly):
        yield (
            f"Heavy repetition early: by step {early[-1]['last_step']:,} the easiest samples are repeated "
            f"{visits:,.0f} times ({evenly:,.1f} in a plain shuffle). {start_wider} or shorten the ramp."
        )
    if warning := unseen_warning(
        curriculum, plan["steps"], batch if end.draws is None else end.draws / plan["steps"], end.seen, end.admitted
    ):
        yield warning
