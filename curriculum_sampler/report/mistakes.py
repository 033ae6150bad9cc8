"""The mistakes that a plan warns of."""

from collections.abc import Iterator, Mapping
from typing import Any

from curriculum_sampler.pool.curriculum import MAX_STEPS, Curriculum

_HEAVY_VISITS = 10
_UNSEEN_SHARE = 0.01


def find_mistakes(curriculum: Curriculum, plan: Mapping[str, Any]) -> Iterator[str]:
    stages, size, batch = plan["stages"], curriculum.num_samples, plan["global_batch_size"]
    if stages[0]["pool_size"] < batch:
        yield (
            f"The first pool has {stages[0]['pool_size']:,} samples, fewer than a batch of {batch:,}, so batches "
            "repeat samples. Raise min_difficulty."
        )
    final = curriculum.fixed_difficulties(MAX_STEPS)
    for name, metric in curriculum.metrics.items():
        reached = stages[-1]["difficulties"][name]
        if metric.schedule_type != "custom" and reached != final[name]:
            yield (
                f"The ramp of {name!r} is longer than the run: after {plan['steps']:,} steps it is at {reached}, "
                f"not {final[name]}. Shorten the schedule or train longer."
            )
    for each in curriculum.filters:
        thresholds = [stage["difficulties"][each.name] for stage in stages]
        highest = max(*thresholds, final[each.name])
        if left_out := size - each.cut(highest):
            yield (
                f"The maximum of {each.name!r}, {highest}, never admits everything: {left_out:,} samples "
                f"({left_out / size:.1%}) are beyond it. Raise max_difficulty to use them."
            )
        if each.cut(min(thresholds)) == size:
            yield f"Metric {each.name!r} filters nothing: {min(thresholds)} admits every sample. Lower min_difficulty."
    widest = max(stage["pool_size"] for stage in stages)
    early = stages[: next(place for place, stage in enumerate(stages) if stage["pool_size"] == widest)] or stages
    visits, evenly = early[-1]["easiest_visits"], early[-1]["last_step"] * batch / size
    if visits > max(_HEAVY_VISITS, 1.5 * evenly):
        yield (
            f"Heavy repetition early: by step {early[-1]['last_step']:,} the easiest samples are repeated "
            f"{visits:,.0f} times ({evenly:,.1f} in a plain shuffle). Raise min_difficulty or shorten the ramp."
        )
    if plan["never_seen_share"] - (1 - widest / size) > _UNSEEN_SHARE:
        yield (
            f"{plan['never_seen_share']:.1%} of the data is never seen: an epoch is a number of steps, and the early "
            "ones repeat easy samples. Raise num_epochs or shorten the ramp."
        )
