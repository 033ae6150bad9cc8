"""`plan` itself: its arguments, and the keys that every plan has."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.data.data import GivenData
from curriculum_sampler.errors import Wording, speaking, whole_number
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.report.feedback import notes_on_weights
from curriculum_sampler.report.opening import Sizes, open_run
from curriculum_sampler.report.plan.adaptive import beyond_known_steps, known_steps
from curriculum_sampler.report.plan.mistakes import find_mistakes, unfinished_ramps, unit_of
from curriculum_sampler.report.plan.mixture import MixturePlan
from curriculum_sampler.report.plan.plot import draw_plan
from curriculum_sampler.report.plan.stages import check_custom_schedules, stages_of, use_of_budget
from curriculum_sampler.report.plan.survey import Survey
from curriculum_sampler.report.plot import check_plot_path
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.run import Run
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.limits import MAX_STEPS

# Up to these, the run is drawn and counted. Beyond them, a scaled-down copy is.
_EXACT_STEPS = 30_000
_EXACT_DRAWS = 3_000_000
_EXACT_SAMPLES = 2**30
_POINTS_OF_TOKENS = 50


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
    sample_weights: Any = None,
    num_generations: int | None = None,
) -> dict[str, Any]:
    """Work out what a run will do, without training: its stages, its repeats, and likely mistakes.

    Args:
        config: As for `CurriculumSampler`.
        steps: The run's length. By default, the config's.
        num_samples, scores, lengths, sources, sample_weights: The data, as for `CurriculumSampler`. An index can
            supply the size.
        global_batch_size: The samples in a step. By default, the config's.
        world_size: The number of ranks. It is needed under a token budget, or if the config has only a micro-batch.
        schedules: The functions of `custom` schedules, by metric.
        exact: True draws the whole run and counts. False tries a scaled-down copy. By default, short runs are drawn.
        plot: A .png or .svg file to draw the plan into.
        num_generations: For GRPO. Samples are then counted in prompts.

    Returns:
        num_samples, steps, epochs: The size of the data, and the length of the run.
        global_batch_size, samples_per_step: The full step, which is None under a token budget, and the mean one.
        order, exact: The order's name, and whether the figures were counted.
        units: For each metric, the unit of its thresholds.
        stages: One dict for each set of thresholds. It has `first_step`, `last_step`, `difficulties`, `runs_ahead`,
            `pool_size` and `pool_share`, and the next three keys for that stage.
        easiest_visits: How often a sample of the first pool has been seen by the end, on average.
        never_seen_share: The part of the data that has not been seen by then.
        repeats: The draws of a sample that was seen before.
        visits_by_weight: Under `sample_weights`: groups of samples, each with its `lowest_weight`, `highest_weight`,
            `samples`, and the `mean_visits` and `most_visits` to one of them in the run.
        warnings, notes: Likely mistakes, and what the plan cannot know, as lists of sentences.
        max_tokens, cost, batches_per_step: Under a token budget: its keys, and the micro-batches in a step.
        tokens_per_step, fill, real_share: Under a token budget: the mean tokens in a step, their part of the
            budget, and their part of the padded batches.
        mixture: Under a mixture. Its `sources` has each one's `share`, `samples`, `tokens` and `passes`. Its `stages`
            have the same for each stage, and its `tally` has the shares over the steps.
        tokens, marks, marks_are_exact: Where tokens are the clock: the run's tokens, each mark as a `step` and in
            `tokens`, and whether those were counted.
        tokens_by_step: In such a run: the `tokens` that are consumed after each of some `step`s.
        batch_sizes: Under a `batch_schedule`: each `size` with its `first_step`.
        known_steps: Where the run takes feedback: the last step that it cannot change. The stages end there, and the
            figures that depend on reports are None.
        levels: In such a run: how many samples each threshold of an adaptive metric would admit.
    """
    if plot is not None:
        check_plot_path(plot)
    steps = None if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
    settings = load_settings(config).overridden(num_epochs=None if steps is None else MAX_STEPS)
    with speaking(Wording(give_run_length="Pass --steps, set total_steps or num_epochs")):
        sizes = Sizes(global_batch_size, world_size, num_generations=num_generations)
        given = GivenData(num_samples, scores, lengths, sources, sample_weights)
        run = open_run(settings, given, sizes, schedules=schedules, framework_steps=steps)
    if num_generations is not None:
        run = _of_prompts(run)
    run.cursor.ending = Ending.of(run.curriculum, has_default_cap=True)  # a plan needs an end
    result = _plan_of(run, steps or MAX_STEPS, exact)
    if plot is not None:
        draw_plan(run.cursor.curriculum, result, plot)
    return result


def _of_prompts(run: Run) -> Run:
    """The run with each prompt once. The batches of the one with generations only repeat these."""
    curriculum = run.curriculum.under(run.curriculum.rules._replace(generations=None))
    prompts_per_step = int(run.cursor.position.batcher.samples_per_step)
    return Run(curriculum, BatchShape(prompts_per_step), run.frameworks_length)


def _plan_of(run: Run, most_steps: int, exact: bool | None) -> dict[str, Any]:
    curriculum = run.curriculum
    batcher = run.cursor.position.batcher
    whole_run = min(most_steps, run.steps_left())
    steps = known_steps(curriculum, whole_run)
    check_custom_schedules(curriculum, steps)
    run.check_start()
    if exact is None:
        exact = _is_quick_to_count(run.cursor, steps)
    survey = Survey.of(run, steps, exact)
    samples = survey.consumed_by(survey.steps).samples
    stages = list(stages_of(survey))
    result = {
        **_outline(run, survey.steps, exact),
        "samples_per_step": samples / survey.steps,
        "epochs": _epochs(run, survey),
        "stages": stages,
        **use_of_budget(curriculum, survey.after(0), survey.after(survey.steps)),
        **_totals(stages),
    }
    if survey.visits_by_weight is not None:
        result["visits_by_weight"] = survey.visits_by_weight if steps == whole_run else None
    if curriculum.data.layout is None:
        warnings = list(find_mistakes(survey, result))
    else:
        mixture = MixturePlan(survey)
        result["mixture"] = mixture.figures()
        warnings = [*mixture.mistakes(result["mixture"]["sources"], steps), *unfinished_ramps(survey, result)]
    result["warnings"] = warnings
    if curriculum.settings.sampling.has_clock:
        result |= _clock_figures(survey)
    if steps < whole_run:
        result |= beyond_known_steps(curriculum, result, whole_run)
        result["epochs"] = whole_run / batcher.steps_per_epoch
    result["warnings"] = curriculum.settings.warnings() + result["warnings"]
    if run.budget is not None:
        result["notes"] += run.budget.notes
    return result


def _epochs(run: Run, survey: Survey) -> float:
    if run.has_even_epochs:
        return survey.steps / run.cursor.position.batcher.steps_per_epoch
    consumed = survey.consumed_by(survey.steps)
    return consumed.samples / run.curriculum.epoch_size if run.budget is None else consumed.tokens / run.budget.tokens


def _clock_figures(survey: Survey) -> dict[str, Any]:
    """Give the keys that only a run by tokens or with a `batch_schedule` has."""
    curriculum = survey.curriculum
    plan = curriculum.plan

    def tokens_before(step: int) -> int | None:
        return None if curriculum.data.lengths is None else survey.reading(step).tokens

    marks: list[dict[str, Any]] = []
    for key, mark in curriculum.settings.sampling.marks():
        if not key.endswith("ramp_steps"):  # which is a duration
            step = survey.step_of(plan.clock.point(mark))
            marks.append({"key": key, "mark": mark, "step": step, "tokens": tokens_before(step)})
    figures: dict[str, Any] = {
        "marks": marks,
        "tokens": tokens_before(survey.steps + 1),
        "marks_are_exact": survey.is_consumption_exact,
    }
    if curriculum.data.lengths is not None:
        steps = sorted({survey.steps * part // _POINTS_OF_TOKENS for part in range(_POINTS_OF_TOKENS + 1)})
        steps = sorted({*steps, *(mark["step"] - 1 for mark in marks if mark["step"] <= survey.steps)})
        figures["tokens_by_step"] = [{"step": step, "tokens": tokens_before(step + 1)} for step in steps]
    if plan.size_points:
        figures["batch_sizes"] = [
            {"first_step": first, "tokens": tokens_before(first), "size": plan.size_at(survey.reading(first))}
            for first in sorted({1, *map(survey.step_of, plan.size_points)})
            if first <= survey.steps
        ]
    return figures


def _is_quick_to_count(cursor: Cursor, steps: int) -> bool:
    draws = steps * cursor.position.batcher.samples_per_step
    return steps <= _EXACT_STEPS and draws <= _EXACT_DRAWS and cursor.curriculum.data.num_samples <= _EXACT_SAMPLES


def _outline(run: Run, steps: int, exact: bool) -> dict[str, Any]:
    """The keys that are known before any stage is."""
    curriculum = run.cursor.curriculum
    budget = run.budget
    per_step = run.cursor.shape.total
    outline: dict[str, Any] = {
        "num_samples": curriculum.data.num_samples,
        "global_batch_size": per_step if budget is None else None,
        "steps": steps,
        "exact": exact,
        "order": curriculum.settings.order_kind.name,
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
