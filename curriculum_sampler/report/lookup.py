"""The batches that training sees at given steps."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from curriculum_sampler.checkpoint.changes import allowed_changes
from curriculum_sampler.checkpoint.files import read_state
from curriculum_sampler.checkpoint.restore import restore
from curriculum_sampler.config.batch import MAX_GLOBAL_BATCH, BatchShape
from curriculum_sampler.config.settings import ConfigLike, Settings, load_settings
from curriculum_sampler.errors import ConfigError, speaking, whole_number
from curriculum_sampler.pool.data import GivenData
from curriculum_sampler.pool.plan import ScheduleFunctions
from curriculum_sampler.report.feedback import check_batches_are_known
from curriculum_sampler.report.global_cursor import FLAG_WORDING, Sizes, open_run
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.sources.blended import as_blended
from curriculum_sampler.stream.sources.source import delivered_lengths
from curriculum_sampler.support.files import Array, PathLike
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.ranks import Placement


def batches(
    config: ConfigLike,
    first: int,
    last: int | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    micro_batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    sample: int | None = None,
    num_samples: int | None = None,
    global_batch_size: int | None = None,
    scores: Mapping[str, Any] | None = None,
    schedules: ScheduleFunctions | None = None,
    total_steps: int | None = None,
    lengths: Any = None,
    sources: Any = None,
    allow_changes: Collection[str] = (),
    num_generations: int | None = None,
) -> Iterator[dict[str, Any]]:
    """Steps `first` to `last`, from 1 and inclusive; with `sample`, only those that hold it.

    Under a token budget, each also has its `micro_batches` and their `tokens`. Under a mixture, it has the
    `weights` in force, and in `sources` the source of each id. With `num_generations`, `indices` are the rows of one
    generation, and `prompts` has each of them once.
    """
    first = whole_number("The first step", first, 1, MAX_STEPS)
    last = whole_number("The last step", first if last is None else last, first, MAX_STEPS)
    settings = load_settings(config).overridden(total_steps=total_steps)
    state = None if checkpoint is None else read_state(checkpoint)[1]
    sizes = Sizes(global_batch_size, world_size, micro_batch_size, num_generations)
    run = open_run(settings, GivenData(num_samples, scores, lengths, sources), sizes, schedules=schedules, state=state)
    cursor = run.cursor
    for warning in run.warnings():
        cursor.curriculum.messenger.warn(warning)
    slots = None if rank is None else _own_slots(cursor, micro_batch_size, rank, world_size)
    if sample is not None:
        whole_number("The sample", sample, 0, cursor.curriculum.data.num_samples - 1)
    allowed = allowed_changes(allow_changes, cursor.curriculum)
    with speaking(FLAG_WORDING):
        position = cursor.position if state is None else restore(run, state, allowed=allowed)
    if first <= position.step:
        raise ConfigError(
            f"The checkpoint has begun step {position.step}, so it cannot show step {first}.",
            "Ask for later steps, or use an earlier checkpoint or none.",
        )
    if last > (end := position.step + cursor.ending.steps_left(position)):
        key = "num_epochs" if cursor.ending.total_steps is None else "total_steps"
        raise ConfigError(f"The run ends at step {end}, before step {last}.", f"Ask for earlier steps, or raise {key}.")
    check_batches_are_known(position, last)
    to_skip = position.batcher.counts.batches_left_in_step + (first - 1 - position.step) * cursor.shape.accumulation
    position = cursor.skipped(position, to_skip)
    for step in range(first, last + 1):
        if cursor.ending.is_dry(position):
            raise ConfigError(
                f"The run ends at step {position.step}, before step {last}.",
                "Ask for earlier steps, or raise max_epochs.",
            )
        epoch, details = position.batcher.epoch, dict[str, Any]()
        if cursor.curriculum.settings.has_uneven_batches:
            parts, position = cursor.peek_step(position)
            parts = parts if slots is None else [parts[slot] for slot in slots]
            ids = [each for part in parts for each in part]
            details["micro_batches"] = parts
            if run.budget is not None:
                details["tokens"] = [int(delivered_lengths(position.source, np.array(part)).sum()) for part in parts]
        else:
            ids, position = cursor.peek(position, cursor.shape.accumulation)
            if cursor.curriculum.rules.generations is not None:
                ids = ids[: cursor.shape.micro]
                details["prompts"] = ids[:: cursor.curriculum.rules.generations]
            ids = ids if slots is None else [ids[slot] for slot in slots]
        layout = cursor.curriculum.data.layout
        blended = as_blended(position.source)
        if layout is not None and blended is not None:
            details["sources"] = [layout.names[number] for number in layout.sources_of(np.array(ids)).tolist()]
            details["weights"] = blended.shares_by_name
        if sample is None or sample in ids:
            difficulties = dict(position.source.difficulties)
            yield {"step": step, "epoch": epoch, "indices": ids, "difficulties": difficulties, **details}


def _own_slots(cursor: Cursor, micro: int | None, rank: int, world_size: int | None) -> Array:
    """A rank's places among a step's samples, or among its micro-batches where those differ in size."""
    settings, shape = cursor.curriculum.settings, cursor.shape
    if cursor.curriculum.settings.has_uneven_batches:
        return _rank_shape(settings, shape.accumulation, 1, rank, world_size).own_slots()
    if cursor.curriculum.rules.generations is not None:
        rows_per_rank = max(1, shape.micro // (world_size or 1))
        return _rank_shape(settings, shape.micro, rows_per_rank, rank, world_size).own_slots()
    return _rank_shape(settings, shape.total, micro, rank, world_size).own_slots()


def _rank_shape(settings: Settings, total: int, micro: int | None, rank: int, world_size: int | None) -> BatchShape:
    if world_size is None:
        raise ConfigError(f"The rank is {rank}, but the number of ranks is not given.", "Pass --world-size too.")
    rank, world_size = Placement(rank, world_size).current()
    configured, accumulation = settings.whole.train_micro_batch_size_per_gpu, settings.whole.gradient_accumulation_steps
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
