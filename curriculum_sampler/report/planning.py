"""What a curriculum will do, before training."""

from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.errors import ConfigError, whole_number
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.curriculum import MAX_STEPS, Curriculum, Difficulties, ScheduleFunctions
from curriculum_sampler.report.global_cursor import open_stream
from curriculum_sampler.report.mistakes import find_mistakes
from curriculum_sampler.report.plot import check_plot_path, draw_plan
from curriculum_sampler.stream.cursor import Position, Stream
from curriculum_sampler.support.files import PathLike

# Up to these, the run is drawn and counted. Beyond them, visits are expected values.
_EXACT_STEPS, _EXACT_DRAWS = 30_000, 3_000_000
_MAX_CUSTOM_STEPS = 10_000_000

# (first step, last step, difficulties)
_Stretch = tuple[int, int, Difficulties]
# (clusters, mean visits so far of the samples in the first pool, samples seen so far)
_Outcome = tuple[Clusters, float, float]


def plan(
    config: ConfigLike,
    steps: int | None = None,
    *,
    num_samples: int | None = None,
    global_batch_size: int | None = None,
    world_size: int | None = None,
    scores: Mapping[str, Any] | None = None,
    schedules: ScheduleFunctions | None = None,
    exact: bool | None = None,
    plot: PathLike | None = None,
) -> dict[str, Any]:
    """The figures of a run of `steps` (by default, of `num_epochs`), with a stage per set of thresholds."""
    if plot is not None:
        check_plot_path(plot)
    settings = load_settings(config).overridden(num_epochs=None if steps is None else MAX_STEPS)
    stream = open_stream(settings, num_samples, global_batch_size, world_size, scores, schedules)
    curriculum, batch = stream.curriculum, stream.shape.total
    steps = whole_number("steps", stream.steps_per_epoch * stream.num_epochs if steps is None else steps, 1, MAX_STEPS)
    if exact is None:
        exact = steps <= _EXACT_STEPS and steps * batch <= _EXACT_DRAWS and curriculum.num_samples <= 2**30
    stretches = _stretches(curriculum, steps)
    outcomes = _counted(stream, stretches) if exact else _expected(stream, stretches)
    stages = [
        {
            "first_step": first,
            "last_step": last,
            "difficulties": curriculum.by_name(difficulties),
            "pool_size": clusters.pool_size,
            "pool_share": clusters.pool_size / curriculum.num_samples,
            "clusters": int(clusters.admitted.sum()),
            "easiest_visits": visits,
            "never_seen_share": max(0.0, 1 - seen / curriculum.num_samples),
        }
        for (first, last, difficulties), (clusters, visits, seen) in zip(stretches, outcomes, strict=True)
    ]
    result = {
        "num_samples": curriculum.num_samples,
        "global_batch_size": batch,
        "steps": steps,
        "epochs": steps / stream.steps_per_epoch,
        "exact": exact,
        "easiest_visits": stages[-1]["easiest_visits"],
        "never_seen_share": stages[-1]["never_seen_share"],
        "stages": stages,
    }
    result["warnings"] = settings.warnings() + list(find_mistakes(curriculum, result))
    if plot is not None:
        draw_plan(curriculum, result, plot)
    return result


def _stretches(curriculum: Curriculum, steps: int) -> list[_Stretch]:
    curriculum.difficulties(1)  # fails at once if a custom schedule is not set
    if steps > _MAX_CUSTOM_STEPS and any(metric.schedule_type == "custom" for metric in curriculum.metrics.values()):
        raise ConfigError(f"A custom schedule is planned for at most {_MAX_CUSTOM_STEPS:,} steps.", "Give fewer steps.")
    changes = [
        (next(same), values) for values, same in groupby(curriculum.change_steps(steps), curriculum.difficulties)
    ]
    return [(first, following - 1, values) for (first, values), (following, _) in pairwise([*changes, (steps + 1, ())])]


def _counted(stream: Stream, stretches: list[_Stretch]) -> Iterator[_Outcome]:
    position, batch = stream.start(), stream.shape.total
    seen, easiest = np.zeros((2, stream.curriculum.num_samples), bool)
    seen_count = easiest_count = easiest_draws = 0
    group = max(1, 2**18 // batch)
    for first, last, difficulties in stretches:
        for start in range(first, last + 1, group):
            drawn: list[Any] = []
            for _ in range(min(group, last + 1 - start)):
                position = Position(stream.draw(position, True, difficulties), stream.consume(position.progress, batch))
                drawn.append(position.step.own_ids)
            if start == 1:
                easiest_count = position.step.clusters.pool_size
                for cluster in range(len(position.step.clusters)):
                    easiest[position.step.clusters.members(cluster)] = True
            ids = np.concatenate(drawn)
            easiest_draws += int(easiest[ids].sum())
            seen_count += len(np.unique(ids[~seen[ids]]))
            seen[ids] = True
        yield position.step.clusters, easiest_draws / easiest_count, seen_count


def _expected(stream: Stream, stretches: list[_Stretch]) -> Iterator[_Outcome]:
    curriculum, clusters = stream.curriculum, NO_CLUSTERS
    # Per cluster: passes since it was made, the share unseen at that time, and visits in all.
    passes, unseen, visits = np.zeros((3, 0))
    first_pool = 0
    for first, last, difficulties in stretches:
        before, clusters = clusters, curriculum.grouping.refine(clusters, curriculum.cuts(difficulties))
        if clusters.pool_size == 0:
            raise curriculum.empty_pool_error(first, difficulties)
        first_pool = first_pool or clusters.pool_size
        parents, unchanged = clusters.descent(before)
        passes, unseen, visits = (np.append(old, new)[parents] for old, new in ((passes, 0), (unseen, 1), (visits, 0)))
        unseen, passes = np.where(unchanged, unseen, unseen * (1 - np.minimum(passes, 1))), passes * unchanged
        gain = clusters.admitted * ((last - first + 1) * stream.shape.total / clusters.pool_size)
        passes, visits = passes + gain, visits + gain
        seen = float(clusters.sizes @ (1 - unseen * (1 - np.minimum(passes, 1))))
        # Splits are in place, so the first pool stays at the front of the layout.
        yield clusters, float((clusters.sizes * visits)[clusters.edges[1:] <= first_pool].sum()) / first_pool, seen
