"""The batches that training sees at given steps."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.batching.batcher import shape_of_size
from curriculum_sampler.checkpoint.changes import allowed_changes
from curriculum_sampler.checkpoint.files import CheckpointLike, read_state
from curriculum_sampler.checkpoint.restore import restore
from curriculum_sampler.config.batch import MAX_GLOBAL_BATCH, BatchShape
from curriculum_sampler.config.settings import ConfigLike, Settings, load_settings
from curriculum_sampler.data.data import GivenData
from curriculum_sampler.errors import ConfigError, speaking, whole_number
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.report.feedback import check_batches_are_known, use_of_feedback
from curriculum_sampler.report.opening import FLAG_WORDING, Sizes, open_run, with_accumulation
from curriculum_sampler.report.record import is_record, recorded_batches
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.ending import dry_words
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run import Run
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.ranks import Placement


def batches(
    config: ConfigLike,
    first: int | None = None,
    last: int | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    micro_batch_size: int | None = None,
    checkpoint: CheckpointLike | None = None,
    sample: int | None = None,
    num_samples: int | None = None,
    global_batch_size: int | None = None,
    scores: Mapping[str, Any] | None = None,
    schedules: ScheduleFunctions | None = None,
    total_steps: int | None = None,
    lengths: Any = None,
    sources: Any = None,
    sample_weights: Any = None,
    allow_changes: Collection[str] = (),
    num_generations: int | None = None,
    seed: int | None = None,
    gradient_accumulation_steps: int | None = None,
) -> Iterator[dict[str, Any]]:
    """Look up the global batches of some steps, without training. It yields a dict for each step.

    Args:
        first, last: The steps, counted from 1. Both are included. By default there is only the first. Of a record,
            all steps are given if there is no `first`.
        rank, micro_batch_size: With these, only that rank's part of each step is given.
        checkpoint: A state, or the path of one. It supplies the run's seed, sizes and length.
        sample: An id. Only the steps that hold it are given.
        total_steps, allow_changes, seed, gradient_accumulation_steps: As for `CurriculumSampler`.
        config: As for `plan`, or the path of a record. That needs no other argument but the steps.
        num_samples, global_batch_size, world_size, scores, schedules, lengths, sources, sample_weights: As for `plan`.
        num_generations: For GRPO. `indices` are then the rows of one generation.

    Returns:
        step, epoch, difficulties: Where the run is, and the thresholds in force.
        indices: The ids.
        micro_batches, tokens: Under a token budget: the ids of each micro-batch, and its tokens.
        weights, sources: Under a mixture: the weights in force, and the source of each id.
        prompts: With `num_generations`: each id once.
        losses, tokens, samples_by_source, tokens_by_source: From a record, as far as it has them. It has no `epoch`.
    """
    from_record = is_record(config)
    if from_record and first is None:
        first, last = 1, last or MAX_STEPS
    first = whole_number("The first step", first, 1, MAX_STEPS)
    last = whole_number("The last step", first if last is None else last, first, MAX_STEPS)
    if from_record:
        if rank is not None or checkpoint is not None:
            raise ConfigError(f"{config} is a record, which has whole steps.", "Leave --rank and --checkpoint out.")
        yield from recorded_batches(config, first, last, sample)
        return
    settings = load_settings(config).overridden(seed, total_steps=total_steps)
    settings = with_accumulation(settings, gradient_accumulation_steps)
    found = None if checkpoint is None else read_state(checkpoint)
    state = None if found is None else found.state
    if found is not None and micro_batch_size is None and global_batch_size is None:
        micro_batch_size = found.micro_batch_size
    given = GivenData(num_samples, scores, lengths, sources, sample_weights)
    sizes = Sizes(global_batch_size, world_size, micro_batch_size, num_generations)
    run = open_run(settings, given, sizes, schedules=schedules, state=state, allow_changes=allow_changes)
    cursor = run.cursor
    for warning in settings.warnings():
        cursor.curriculum.messenger.warn(warning)

    own_shape = None if rank is None else _own_shape(cursor, micro_batch_size, rank, world_size)
    if sample is not None:
        whole_number("The sample", sample, 0, cursor.curriculum.data.num_samples - 1)
    allowed = allowed_changes(allow_changes, cursor.curriculum)
    with speaking(FLAG_WORDING):
        if state is not None:
            cursor.seek(restore(run, state, allowed=allowed))
    if first <= cursor.position.step:
        _go_back_to_start(run)
    position = cursor.position
    _check_steps_are_ahead(run, first, last)
    check_batches_are_known(position, last)

    position = cursor.after_step(position, first - 1)
    for step in range(first, last + 1):
        if cursor.ending.is_over(position):
            if cursor.ending.is_dry(position) and cursor.curriculum.order_kind.learns_from_results:
                cause = dry_words(cursor.curriculum).cause
                raise ConfigError(f"The run ends at step {position.step}, since {cause}.", "Ask for earlier steps.")
            key = "max_epochs" if cursor.ending.is_dry(position) else cursor.ending.key
            raise _ends_before(position.step, last, key)
        drawn = _next_step(run, position, own_shape)
        if sample is None or sample in drawn.ids:
            yield {
                "step": step,
                "epoch": position.progress.epoch,
                "indices": drawn.ids,
                "difficulties": dict(drawn.after.difficulties),
                **drawn.details,
                **_mixture_details(drawn),
            }
        position = drawn.after


def _go_back_to_start(run: Run) -> None:
    """Do so only if the way from there leads to the checkpoint. Else something was changed on it."""
    cursor = run.cursor
    saved = cursor.position
    start = run.start(saved.curriculum, saved.shape)
    if use_of_feedback(saved.curriculum):
        return
    with saved.curriculum.messenger.looking_ahead():
        reached = cursor.after_step(start, saved.step)
    at_end_of_step = saved.after_step() if saved.batches_left else saved
    if _place_of(reached) == _place_of(at_end_of_step):
        cursor.seek(start)


def _place_of(position: Position) -> object:
    settled = position.settled()
    return settled.progress.samples, settled.progress.tokens, settled.order.encode()


def _check_steps_are_ahead(run: Run, first: int, last: int) -> None:
    position = run.cursor.position
    if first <= position.step:
        raise ConfigError(
            f"The checkpoint has begun step {position.step}, and its run was changed or had feedback on the way. So it "
            f"cannot show step {first}.",
            "Ask for later steps, or use an earlier checkpoint or the run's record.",
        )
    end = position.step + run.steps_left()
    if last > end and (run.has_regular_steps or run.forecast().is_exact):
        raise _ends_before(end, last, run.cursor.ending.key)


def _ends_before(end: int, wanted: int, key: str) -> ConfigError:
    return ConfigError(f"The run ends at step {end}, before step {wanted}.", f"Ask for earlier steps, or raise {key}.")


class _Drawn(NamedTuple):
    """A step, or a rank's part of it."""

    ids: list[int]
    details: dict[str, Any]
    after: Position


def _next_step(run: Run, position: Position, own_shape: BatchShape | None) -> _Drawn:
    after = position.after_step()
    curriculum = after.curriculum
    step = after.current
    if curriculum.settings.has_uneven_batches:
        numbers = range(step.batch_count)
        own = numbers if own_shape is None else numbers[own_shape.rank :: own_shape.world_size]
        micro_batches = [step.batches.ids_of(number) for number in own]
        details: dict[str, Any] = {"micro_batches": [ids.tolist() for ids in micro_batches]}
        if run.budget is not None:
            details["tokens"] = [int(curriculum.lengths_of(ids, step.difficulties).sum()) for ids in micro_batches]
        return _Drawn(np.concatenate(micro_batches).tolist(), details, after)
    ids = step.batches.ids
    details = {}
    generations = curriculum.rules.generations
    if generations is not None:
        ids = step.batches.ids_of(0)  # the other micro-batches repeat the first
        details["prompts"] = ids[::generations].tolist()
    if own_shape is not None:
        if step.size is not None and generations is None:
            own_shape = shape_of_size(curriculum.settings, own_shape, step.size)
        by_turn_and_rank = ids.reshape(own_shape.accumulation, own_shape.world_size, -1)
        ids = by_turn_and_rank[:, own_shape.rank].ravel()
    return _Drawn(ids.tolist(), details, after)


def _mixture_details(drawn: _Drawn) -> dict[str, Any]:
    layout = drawn.after.curriculum.data.layout
    if layout is None:
        return {}
    numbers = layout.sources_of(np.array(drawn.ids)).tolist()
    return {"sources": [layout.names[number] for number in numbers], "weights": drawn.after.shares_by_source}


def _own_shape(cursor: Cursor, micro: int | None, rank: int, world_size: int | None) -> BatchShape:
    """Work out how ranks split a step's samples, or its micro-batches where those differ in size."""
    settings = cursor.curriculum.settings
    shape = cursor.shape
    if settings.has_uneven_batches:
        return _rank_shape(settings, shape.accumulation, 1, rank, world_size)
    if cursor.curriculum.rules.generations is not None:
        rows_per_rank = max(1, shape.micro // (world_size or 1))
        return _rank_shape(settings, shape.micro, rows_per_rank, rank, world_size)
    return _rank_shape(settings, shape.total, micro, rank, world_size)


def _rank_shape(settings: Settings, total: int, micro: int | None, rank: int, world_size: int | None) -> BatchShape:
    if world_size is None:
        raise ConfigError(f"The rank is {rank}, but the number of ranks is not given.", "Pass --world-size too.")
    rank, world_size = Placement(rank, world_size).current()
    configured = settings.whole.train_micro_batch_size_per_gpu
    accumulation = settings.whole.gradient_accumulation_steps
    if micro is None and isinstance(configured, int):
        micro = configured
    elif micro is None and "auto" not in (configured, accumulation):
        micro = max(1, total // (world_size * int(accumulation or 1)))
    micro = whole_number("--micro-batch-size", micro, 1, MAX_GLOBAL_BATCH)
    if total % (micro * world_size):
        raise ConfigError(
            f"A global batch of {total} cannot be split among {world_size} ranks in micro-batches of {micro}.",
            "Pass the run's --micro-batch-size and --world-size.",
        )
    return BatchShape(micro, total // (micro * world_size), rank, world_size)
