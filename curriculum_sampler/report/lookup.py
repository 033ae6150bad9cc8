"""The batches that training sees at given steps."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from curriculum_sampler.checkpoint.files import read_state
from curriculum_sampler.checkpoint.fingerprint import allowed_changes
from curriculum_sampler.checkpoint.restore import restore
from curriculum_sampler.config.batch import MAX_GLOBAL_BATCH, BatchShape
from curriculum_sampler.config.settings import ConfigLike, Settings, load_settings
from curriculum_sampler.errors import ConfigError, speaking, whole_number
from curriculum_sampler.pool.curriculum import MAX_STEPS, ScheduleFunctions
from curriculum_sampler.report.feedback import check_batches_are_known
from curriculum_sampler.report.global_cursor import FLAG_WORDING, open_cursor
from curriculum_sampler.support.files import PathLike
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
) -> Iterator[dict[str, Any]]:
    """Steps `first` to `last`, from 1 and inclusive; with `sample`, only those that hold it.

    Under a token budget, each also has its `micro_batches` and their `tokens`. Under a mixture, it has the
    `weights` in force, and in `sources` the source of each id.
    """
    first = whole_number("The first step", first, 1, MAX_STEPS)
    last = whole_number("The last step", first if last is None else last, first, MAX_STEPS)
    settings = load_settings(config).overridden(total_steps=total_steps)
    state = None if checkpoint is None else read_state(checkpoint)[1]
    cursor = open_cursor(
        settings, num_samples, global_batch_size, world_size, scores, schedules, state, lengths=lengths, sources=sources
    )
    for warning in settings.warnings() + (cursor.budget.notes if cursor.budget else []):
        cursor.curriculum.messenger.warn(warning)
    total, budget = cursor.shape.total, cursor.budget
    micro_batch_size = 1 if budget else micro_batch_size  # so that a slot is a micro-batch
    slots = None if rank is None else _rank_shape(settings, total, micro_batch_size, rank, world_size).own_slots()
    if sample is not None:
        whole_number("The sample", sample, 0, cursor.curriculum.num_samples - 1)
    allowed = allowed_changes(allow_changes, cursor.curriculum)
    with speaking(FLAG_WORDING):
        position = cursor.position if state is None else restore(cursor, state, allowed=allowed)
    if first <= position.step:
        raise ConfigError(
            f"The checkpoint has begun step {position.step}, so it cannot show step {first}.",
            "Ask for later steps, or use an earlier checkpoint or none.",
        )
    if last > (end := position.step + cursor.steps_left(position)):
        key = "num_epochs" if cursor.total_steps is None else "total_steps"
        raise ConfigError(f"The run ends at step {end}, before step {last}.", f"Ask for earlier steps, or raise {key}.")
    check_batches_are_known(position, last)
    position = cursor.skipped(position, position.batcher.batches_left_in_step + (first - 1 - position.step) * total)
    for step in range(first, last + 1):
        if cursor.is_dry(position):
            raise ConfigError(
                f"The run ends at step {position.step}, before step {last}.",
                "Ask for earlier steps, or raise max_epochs.",
            )
        epoch, details = position.batcher.epoch, dict[str, Any]()
        if budget is None:
            ids, position = cursor.peek(position, total)
            ids = ids if slots is None else [ids[slot] for slot in slots]
        else:
            parts, position = cursor.peek_step(position)
            parts = parts if slots is None else [parts[slot] for slot in slots]
            ids = [each for part in parts for each in part]
            details = {"micro_batches": parts, "tokens": [int(budget.lengths[part].sum(dtype="i8")) for part in parts]}
        if (layout := cursor.curriculum.layout) is not None and position.blended is not None:
            details["sources"] = [layout.names[number] for number in layout.sources_of(np.array(ids)).tolist()]
            details["weights"] = position.blended.weights
        if sample is None or sample in ids:
            difficulties = dict(position.source.difficulties)
            yield {"step": step, "epoch": epoch, "indices": ids, "difficulties": difficulties, **details}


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
