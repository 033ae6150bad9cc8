"""What a curriculum will do, before training."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.errors import ConfigError, whole_number
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.curriculum import MAX_STEPS, Curriculum, Difficulties, ScheduleFunctions
from curriculum_sampler.report.global_cursor import open_cursor
from curriculum_sampler.report.mistakes import find_mistakes
from curriculum_sampler.report.plot import check_plot_path, draw_plan
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.support.files import PathLike

# Up to these, the run is drawn and counted. Beyond them, visits are expected values.
_EXACT_STEPS, _EXACT_DRAWS = 30_000, 3_000_000
_MAX_CUSTOM_STEPS = 10_000_000
# Each stage updates every cluster, and each new cut may add one.
_MAX_STAGES, _MAX_STAGES_TIMES_CUTS = 200_000, 20_000**2


class _Stage(NamedTuple):
    first: int
    last: int
    difficulties: Difficulties
    clusters: Clusters


# A stage, the mean visits so far to the samples of the first pool, and the samples seen so far.
_Outcome = tuple[_Stage, float, float]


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
    cursor = open_cursor(settings, num_samples, global_batch_size, world_size, scores, schedules)
    curriculum, batch, per_epoch = cursor.curriculum, cursor.shape.total, cursor.position.batcher.steps_left(1)
    steps = whole_number("steps", per_epoch * cursor.num_epochs if steps is None else steps, 1, MAX_STEPS)
    if exact is None:
        exact = steps <= _EXACT_STEPS and steps * batch <= _EXACT_DRAWS and curriculum.num_samples <= 2**30
    outcomes = (_counted if exact else _expected)(cursor, _stages(curriculum, steps))
    stages = [
        {
            "first_step": first,
            "last_step": last,
            "difficulties": dict(difficulties),
            "pool_size": clusters.pool_size,
            "pool_share": clusters.pool_size / curriculum.num_samples,
            "clusters": int(clusters.admitted.sum()),
            "easiest_visits": visits,
            "never_seen_share": max(0.0, 1 - seen / curriculum.num_samples),
        }
        for (first, last, difficulties, clusters), visits, seen in outcomes
    ]
    result = {
        "num_samples": curriculum.num_samples,
        "global_batch_size": batch,
        "steps": steps,
        "epochs": steps / per_epoch,
        "exact": exact,
        "easiest_visits": stages[-1]["easiest_visits"],
        "never_seen_share": stages[-1]["never_seen_share"],
        "stages": stages,
    }
    result["warnings"] = settings.warnings() + list(find_mistakes(curriculum, result))
    if plot is not None:
        draw_plan(curriculum, result, plot)
    return result


def _stages(curriculum: Curriculum, steps: int) -> Iterator[_Stage]:
    curriculum.difficulties(1)  # fails at once if a custom schedule is not set
    if steps > _MAX_CUSTOM_STEPS and any(metric.schedule_type == "custom" for metric in curriculum.metrics.values()):
        raise ConfigError(f"A custom schedule is planned for at most {_MAX_CUSTOM_STEPS:,} steps.", "Give fewer steps.")
    listed: list[tuple[int, Difficulties]] = []
    cuts = set()
    for first, _, difficulties in curriculum.stretches(1, steps):
        if listed and listed[-1][1] == difficulties:
            continue
        listed.append((first, difficulties))
        cuts.add(curriculum.cuts(difficulties))
        if len(listed) > min(_MAX_STAGES, _MAX_STAGES_TIMES_CUTS // len(cuts)):
            raise ConfigError(
                f"By step {first:,} the run has {len(listed):,} stages (different pools: {len(cuts):,}). A plan "
                f"takes up to {_MAX_STAGES:,} stages, and up to {_MAX_STAGES_TIMES_CUTS:,} stages times pools.",
                "Plan with a larger difficulty_step or fewer --steps. Training has no such limit.",
            )
    clusters = NO_CLUSTERS
    for (first, difficulties), (following, _) in pairwise([*listed, (steps + 1, {})]):
        clusters = curriculum.admit(clusters, first, difficulties)
        yield _Stage(first, following - 1, difficulties, clusters)


def _counted(cursor: Cursor, stages: Iterator[_Stage]) -> Iterator[_Outcome]:
    position, batch = cursor.position, cursor.shape.total
    seen, easiest = np.zeros((2, cursor.curriculum.num_samples), bool)
    seen_count = easiest_count = easiest_draws = 0
    group = max(1, 2**18 // batch)
    for stage in stages:
        if stage.first == 1:
            easiest[stage.clusters.members(0)], easiest_count = True, stage.clusters.pool_size
        for start in range(stage.first, stage.last + 1, group):
            drawn = np.empty((min(group, stage.last + 1 - start), batch), np.int64)
            for row in drawn:
                row[:], position = cursor.peek(position, batch)
            easiest_draws += int(easiest[drawn].sum())
            seen_count += len(np.unique(drawn[~seen[drawn]]))
            seen[drawn] = True
        yield stage, easiest_draws / easiest_count, seen_count


def _expected(cursor: Cursor, stages: Iterator[_Stage]) -> Iterator[_Outcome]:
    """Each admitted sample has the same chance, so a stage adds `draws / pool` passes to every admitted cluster.

    A pass has no repeats: after p passes, a share min(p, 1) of the cluster is seen. A split starts new passes, which
    know nothing of the earlier ones, so the chances of being missed by each multiply.
    """
    before, first_pool = NO_CLUSTERS, 0
    # Per cluster: passes since it was made, the share that was unseen at that time, and visits in all.
    passes, unseen_at_birth, visits = np.zeros((3, 0))
    unseen = unseen_at_birth
    for stage in stages:
        clusters = stage.clusters
        if clusters is not before:
            passes, visits, fresh = clusters.inherit(passes), clusters.inherit(visits), clusters.fresh(before)
            unseen_at_birth = clusters.inherit(unseen_at_birth)
            passes[fresh], unseen_at_birth[fresh] = 0, clusters.inherit(unseen, 1)[fresh]
        gain = clusters.admitted * ((stage.last - stage.first + 1) * cursor.shape.total / clusters.pool_size)
        passes, visits = passes + gain, visits + gain
        unseen = unseen_at_birth * (1 - np.minimum(passes, 1))
        # Splits are in place, so the first pool stays at the front of the layout.
        before, first_pool = clusters, first_pool or clusters.pool_size
        easiest_visits = float((clusters.sizes * visits)[clusters.edges[1:] <= first_pool].sum()) / first_pool
        yield stage, easiest_visits, float(clusters.sizes @ (1 - unseen))
