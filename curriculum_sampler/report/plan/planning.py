"""`plan` itself: its arguments, and the keys that every plan has."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.errors import Wording, speaking, whole_number
from curriculum_sampler.pool.data import GivenData
from curriculum_sampler.pool.plan import ScheduleFunctions
from curriculum_sampler.report.feedback import notes_on_weights
from curriculum_sampler.report.opening import Sizes, open_run
from curriculum_sampler.report.plan.adaptive import beyond_known_steps, known_steps
from curriculum_sampler.report.plan.mistakes import unfinished_ramps, unit_of
from curriculum_sampler.report.plan.mixture import plan_mixture
from curriculum_sampler.report.plan.one_source import plan_one_source
from curriculum_sampler.report.plan.plot import draw_plan
from curriculum_sampler.report.plan.subject import Subject
from curriculum_sampler.report.plan.survey import clock_figures
from curriculum_sampler.report.plot import check_plot_path
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.run import Run
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.limits import MAX_STEPS

# Up to these, the run is drawn and counted. Beyond them, visits are expected values.
_EXACT_STEPS = 30_000
_EXACT_DRAWS = 3_000_000
_EXACT_SAMPLES = 2**30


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
    A run that goes by tokens, or has a `batch_schedule`, also gets its `marks` as steps and as tokens.
    """
    if plot is not None:
        check_plot_path(plot)
    steps = None if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
    settings = load_settings(config).overridden(num_epochs=None if steps is None else MAX_STEPS)
    with speaking(Wording(give_run_length="Pass --steps, set total_steps or num_epochs")):
        sizes = Sizes(global_batch_size, world_size, num_generations=num_generations)
        given = GivenData(num_samples, scores, lengths, sources)
        run = open_run(settings, given, sizes, schedules=schedules, framework_steps=steps)
    if num_generations is not None:
        run = _of_prompts(run)
    result = _plan_of(run, steps or MAX_STEPS, exact)
    if plot is not None:
        draw_plan(run.cursor.curriculum, result, plot)
    return result


def _of_prompts(run: Run) -> Run:
    """The run with each prompt once. The batches of the one with generations only repeat these."""
    curriculum = run.curriculum.under(run.curriculum.rules._replace(generations=None))
    prompts_per_step = int(run.cursor.position.batcher.counts.samples_per_step)
    return Run(curriculum, BatchShape(1, prompts_per_step), run.builder.framework_run)


def _plan_of(run: Run, most_steps: int, exact: bool | None) -> dict[str, Any]:
    cursor = run.cursor
    curriculum = cursor.curriculum
    whole_run = min(most_steps, run.steps_left())
    steps = known_steps(curriculum, whole_run)
    if exact is None:
        exact = _is_quick_to_count(cursor, steps)

    subject = Subject.of(run, steps, exact)
    result = _outline(run, steps, exact)
    result["samples_per_step"] *= subject.part_of_full_size(1, steps)
    if curriculum.data.layout is None:
        result |= plan_one_source(subject, result)
    else:
        run.check_start()
        curriculum.messenger.is_silent = True  # what the run would warn of is in the result
        result |= plan_mixture(subject, steps, exact)
        result["warnings"] += unfinished_ramps(subject.curriculum, result)
    if subject.course is not None:
        result |= clock_figures(curriculum, subject.course, result["steps"])
    result |= _totals(result["stages"])
    if steps < whole_run:
        result |= beyond_known_steps(curriculum, result, whole_run)
    full_steps = result["steps"] * subject.part_of_full_size(1, result["steps"])
    result["epochs"] = full_steps / cursor.position.batcher.counts.steps_per_epoch
    result["warnings"] = run.warnings() + result["warnings"]
    return result


def _is_quick_to_count(cursor: Cursor, steps: int) -> bool:
    draws = steps * cursor.position.batcher.counts.samples_per_step
    return steps <= _EXACT_STEPS and draws <= _EXACT_DRAWS and cursor.curriculum.data.num_samples <= _EXACT_SAMPLES


def _outline(run: Run, steps: int, exact: bool) -> dict[str, Any]:
    """The keys that are known before any stage is."""
    curriculum = run.cursor.curriculum
    budget = run.budget
    per_step = run.cursor.shape.total
    outline: dict[str, Any] = {
        "num_samples": curriculum.data.num_samples,
        "global_batch_size": per_step if budget is None else None,
        "samples_per_step": per_step,
        "steps": steps,
        "exact": exact,
        "order": curriculum.settings.order.name,
        "units": {name: unit_of(metric) for name, metric in curriculum.plan.metrics.items()},
        "notes": notes_on_weights(curriculum),
    }
    if budget is not None:
        outline |= {"max_tokens": budget.max_tokens, "cost": budget.keys.cost, "batches_per_step": per_step}
    return outline


def _totals(stages: list[dict[str, Any]]) -> dict[str, Any]:
    last = stages[-1]
    return {
        "easiest_visits": last["easiest_visits"],
        "never_seen_share": last["never_seen_share"],
        "repeats": sum(stage["repeats"] for stage in stages),
    }
