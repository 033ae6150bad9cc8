"""What a curriculum will do, before training."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.errors import ConfigError, Wording, speaking, whole_number
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.coverage import Outcome, Stage, expected_in_order
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.data import GivenData
from curriculum_sampler.pool.intersection import is_rising
from curriculum_sampler.pool.plan import Difficulties, ScheduleFunctions
from curriculum_sampler.report.feedback import beyond_known_steps, known_steps, notes_on_weights
from curriculum_sampler.report.global_cursor import Sizes, open_run
from curriculum_sampler.report.mistakes import find_mistakes, unfinished_ramps, unit_of
from curriculum_sampler.report.mixture_plan import plan_mixture
from curriculum_sampler.report.plot import check_plot_path, draw_plan
from curriculum_sampler.report.usage import Estimator, Usage, thresholds_in_force
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.run import Run
from curriculum_sampler.stream.sources.source import delivered_lengths
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.limits import MAX_STEPS

# Up to these, the run is drawn and counted. Beyond them, visits are expected values.
_EXACT_STEPS, _EXACT_DRAWS = 30_000, 3_000_000
_MAX_CUSTOM_STEPS = 10_000_000
# Each stage updates every cluster, and each new cut may add one.
_MAX_STAGES, _MAX_STAGES_TIMES_CUTS = 200_000, 20_000**2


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
    lengths: Any = None,
    sources: Any = None,
    num_generations: int | None = None,
) -> dict[str, Any]:
    """The figures of a run of `steps` (by default, the config's), with a stage per set of thresholds in force.

    `steps` is what shares are shares of, unless the config has `total_steps`. With an adaptive metric, the stages end
    at `known_steps`, and what depends on reports is None. With `num_generations`, samples are counted in prompts.
    """
    if plot is not None:
        check_plot_path(plot)
    steps = None if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
    settings = load_settings(config).overridden(num_epochs=None if steps is None else MAX_STEPS)
    with speaking(Wording(give_run_length="Pass --steps, set total_steps or num_epochs")):
        sizes = Sizes(global_batch_size, world_size, None, num_generations)
        given = GivenData(num_samples, scores, lengths, sources)
        run = open_run(settings, given, sizes, schedules=schedules, framework_steps=steps)
    if num_generations is not None:  # whose batches only repeat these
        of_prompts = run.curriculum.under(run.curriculum.rules._replace(generations=None))
        prompts_per_step = int(run.cursor.position.batcher.counts.samples_per_step)
        run = Run(of_prompts, BatchShape(1, prompts_per_step), run.builder.framework_run)
    cursor = run.cursor
    curriculum, budget, batcher = cursor.curriculum, run.budget, cursor.position.batcher
    whole_run = min(steps or MAX_STEPS, cursor.ending.steps_left(cursor.position))
    steps = known_steps(curriculum, whole_run)
    if exact is None:
        is_short = steps <= _EXACT_STEPS and steps * batcher.counts.samples_per_step <= _EXACT_DRAWS
        exact = is_short and curriculum.data.num_samples <= 2**30
    result: dict[str, Any] = {
        "num_samples": curriculum.data.num_samples,
        "global_batch_size": None if budget else cursor.shape.total,
        "samples_per_step": cursor.shape.total,
        "steps": steps,
        "exact": exact,
        "order": settings.order.name,
        "units": {name: unit_of(metric) for name, metric in curriculum.plan.metrics.items()},
        "notes": notes_on_weights(curriculum),
    }
    if budget is not None:
        result |= {"max_tokens": budget.max_tokens, "cost": budget.keys.cost, "batches_per_step": cursor.shape.total}
    if curriculum.data.layout is None:
        _plan_one_source(run, result)
    else:
        run.check_start()
        curriculum.messenger.is_silent = True  # what the run would warn of is in the result
        result |= plan_mixture(run, steps, exact)
        result["warnings"] += unfinished_ramps(curriculum, result)
    result |= {key: result["stages"][-1][key] for key in ("easiest_visits", "never_seen_share")}
    result["repeats"] = sum(stage["repeats"] for stage in result["stages"])
    if steps < whole_run:
        result |= beyond_known_steps(curriculum, result, whole_run)
    result["epochs"] = result["steps"] / batcher.counts.steps_per_epoch
    result["warnings"] = run.warnings() + result["warnings"]
    if plot is not None:
        draw_plan(curriculum, result, plot)
    return result


def _plan_one_source(run: Run, result: dict[str, Any]) -> None:
    cursor = run.cursor
    curriculum, budget, steps, exact = cursor.curriculum, run.budget, result["steps"], result["exact"]
    stages, whole, is_once = [], Usage(), curriculum.pool.runs_ahead
    draws = 0.0
    repeats = 0
    for outcome, usage in _outcomes(run, steps, exact):
        first, last, difficulties, clusters, batch = outcome.stage
        draws = draws + (last - first + 1) * batch if outcome.draws is None else outcome.draws
        earlier_repeats, repeats = repeats, max(repeats, round(draws - outcome.seen))
        stages.append(
            {
                "first_step": first,
                "last_step": last,
                "difficulties": dict(difficulties),
                "runs_ahead": is_once and difficulties != curriculum.plan.difficulties(first),
                "pool_size": clusters.pool_size,
                "pool_share": clusters.pool_size / curriculum.data.num_samples,
                "clusters": int(clusters.admitted.sum()),
                "easiest_visits": outcome.easiest_visits,
                "never_seen_share": max(0.0, 1 - outcome.seen / curriculum.data.num_samples),
                "repeats": repeats - earlier_repeats,
            }
        )
        if budget is not None:
            whole.add(usage, (last - first + 1) * cursor.shape.total / usage.batches)
            # An estimate of the "once" order knows whole epochs only.
            stages[-1] |= usage.figures(budget, cursor.shape.total) if exact or not is_once else {}
    result |= {"stages": stages} | ({} if budget is None else whole.figures(budget, cursor.shape.total))
    result["warnings"] = list(find_mistakes(curriculum, result, outcome))


def _outcomes(run: Run, steps: int, exact: bool) -> Iterator[tuple[Outcome, Usage]]:
    cursor = run.cursor
    curriculum, budget, batcher = cursor.curriculum, run.budget, cursor.position.batcher
    estimator = None if budget is None else Estimator(budget, cursor.shape.total)

    def usage_of(clusters: Clusters, difficulties: Difficulties) -> Usage:
        if budget is None or estimator is None:
            return Usage()
        if budget.is_pass:
            return estimator.of_a_pass(clusters, batcher.counts.steps_per_epoch)
        return estimator.of(clusters, curriculum.length_limit(difficulties))

    def batch_of(clusters: Clusters, difficulties: Difficulties) -> float:
        if budget is None or budget.is_pass or exact:
            return float(batcher.counts.samples_per_step)
        return float(usage_of(clusters, difficulties).figures(budget, cursor.shape.total)["samples_per_step"])

    if not curriculum.pool.runs_ahead:
        outcomes = expected_in_order(
            curriculum, _stages(curriculum, steps, curriculum.plan.stretches(1, steps), batch_of)
        )
    elif exact:
        course = (thresholds_in_force if cursor.curriculum.settings.has_uneven_batches else _run_ahead)(cursor, steps)
        outcomes = (
            Outcome(stage, 0, 0, curriculum.pool.epoch_size) for stage in _stages(curriculum, steps, course, batch_of)
        )
    else:
        outcomes = _expected_once(cursor, _stages(curriculum, steps, _run_ahead(cursor, steps), batch_of))
    if exact:
        return _counted(run, outcomes)
    return ((each, usage_of(each.stage.clusters, each.stage.difficulties)) for each in outcomes)


def _run_ahead(cursor: Cursor, steps: int) -> Iterator[tuple[int, int, Difficulties]]:
    """As `Curriculum.stretches`, with the thresholds that the "once" order has in force."""
    curriculum, batcher = cursor.curriculum, cursor.position.batcher
    batch, per_epoch = batcher.counts.samples_per_step, batcher.counts.steps_per_epoch
    for first, last, own in curriculum.plan.stretches(1, steps):
        while first <= last:
            before = first - 1 - (done := (first - 1) % per_epoch)  # the steps of earlier epochs
            needed = min(math.ceil((done + 1) * batch), curriculum.pool.epoch_size)
            difficulties = curriculum.plan.difficulties(
                curriculum.pool.first_step_admitting(needed, first, curriculum.pool.grouping)
            )
            pool = curriculum.pool.grouping.count(curriculum.pool.cuts(difficulties))
            lasts = per_epoch if pool == curriculum.pool.epoch_size else min(per_epoch, pool // batch)
            end = last if lasts == per_epoch and difficulties == own else min(last, before + lasts)
            yield first, end, difficulties
            first = end + 1


def _stages(
    curriculum: Curriculum,
    steps: int,
    stretches: Iterator[tuple[int, int, Difficulties]],
    batch_of: Callable[[Clusters, Difficulties], float],
) -> Iterator[Stage]:
    curriculum.plan.difficulties(1)  # fails at once if a custom schedule is not set
    if steps > _MAX_CUSTOM_STEPS and any(
        metric.schedule_type == "custom" for metric in curriculum.plan.metrics.values()
    ):
        raise ConfigError(f"A custom schedule is planned for at most {_MAX_CUSTOM_STEPS:,} steps.", "Give fewer steps.")
    listed: list[tuple[int, Difficulties]] = []
    cuts = set()
    for first, _, difficulties in stretches:
        if listed and listed[-1][1] == difficulties:
            continue
        listed.append((first, difficulties))
        cuts.add(curriculum.pool.cuts(difficulties))
        if len(listed) > min(_MAX_STAGES, _MAX_STAGES_TIMES_CUTS // len(cuts)):
            raise ConfigError(
                f"By step {first:,} the run has {len(listed):,} stages (different pools: {len(cuts):,}). A plan "
                f"takes up to {_MAX_STAGES:,} stages, and up to {_MAX_STAGES_TIMES_CUTS:,} stages times pools.",
                "Plan with a larger difficulty_step or fewer --steps. Training has no such limit.",
            )
    clusters = NO_CLUSTERS
    for (first, difficulties), (following, _) in pairwise([*listed, (steps + 1, {})]):
        if curriculum.pool.runs_ahead:  # so its clusters begin anew with each epoch
            now = curriculum.pool.cuts(difficulties)
            rises = is_rising([clusters.cuts or now, now])
            clusters = curriculum.pool.grouping.widen(clusters if rises else NO_CLUSTERS, now)
        else:
            clusters = curriculum.pool.admit(clusters, first, difficulties)
        yield Stage(first, following - 1, difficulties, clusters, batch_of(clusters, difficulties))


def _counted(run: Run, estimates: Iterator[Outcome]) -> Iterator[tuple[Outcome, Usage]]:
    cursor = run.cursor
    position, budget = cursor.position, run.budget
    seen, easiest = np.zeros((2, cursor.curriculum.data.num_samples), bool)
    seen_count = easiest_count = easiest_draws = draws = 0
    for estimate in estimates:
        stage = estimate.stage
        if stage.first == 1:
            easiest[stage.clusters.pool()], easiest_count = True, stage.clusters.pool_size
        usage, ids = Usage(), list[int]()
        for step in range(stage.first, stage.last + 1):
            if budget is None:
                more, position = cursor.peek(position, cursor.shape.accumulation)
                ids += more
            else:
                batches, position = cursor.peek_step(position)
                for batch in batches:
                    usage.add_batch(delivered_lengths(position.source, np.array(batch)), budget)
                    ids += batch
            if step == stage.last or len(ids) >= 2**18:
                drawn, ids = np.array(ids), []
                draws += len(drawn)
                easiest_draws += int(easiest[drawn].sum())
                seen_count += len(np.unique(drawn[~seen[drawn]]))
                seen[drawn] = True
        yield Outcome(stage, easiest_draws / easiest_count, seen_count, estimate.admitted, draws), usage


def _expected_once(cursor: Cursor, stages: Iterator[Stage]) -> Iterator[Outcome]:
    """Within an epoch, a stage leaves each admitted sample unseen with the chance `unseen after / unseen before`.

    The epochs after the first add nothing to what is seen, but for what `drop_last` has left out.
    """
    batcher, size = cursor.position.batcher, cursor.curriculum.pool.epoch_size
    batch, per_epoch = float(batcher.counts.samples_per_step), batcher.counts.steps_per_epoch
    visits, unseen = 0.0, 1.0  # of the first pool: in the epochs that have ended, and in this one
    admitted = opening = 0
    for stage in stages:
        pool, step = stage.clusters.pool_size, stage.first - 1
        while step < stage.last:
            done = step % per_epoch
            if whole := (stage.last - step) // per_epoch * (done == 0):
                visits, step = visits + whole * per_epoch * batch / pool, step + whole * per_epoch
                continue
            steps, opening = min(stage.last - step, per_epoch - done), opening if done else pool
            unseen, step = unseen * max(0, pool - (done + steps) * batch) / (pool - done * batch), step + steps
            if step % per_epoch == 0:  # the last batch is filled from the pool that opened the epoch
                visits, unseen = visits + 1 - unseen + max(0, per_epoch * batch - size) / opening, 1.0
        epochs, done = divmod(stage.last, per_epoch)
        missed = max(0, 1 - per_epoch * batch / size) ** epochs * max(0, 1 - done * batch / size)
        admitted = max(admitted, pool)
        yield Outcome(stage, visits + 1 - unseen, size * (1 - missed), admitted)
