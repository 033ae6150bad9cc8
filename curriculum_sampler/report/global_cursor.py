"""A cursor over whole global batches, for reports: sizes come from the index and the config unless they are given."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.checkpoint.envelope import decode, is_ours
from curriculum_sampler.config.batch import MAX_GLOBAL_BATCH, BatchShape, resolve_batch
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, whole_number
from curriculum_sampler.pool.curriculum import ScheduleFunctions
from curriculum_sampler.pool.mixture import open_curriculum
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.ranks import Placement

FLAG_WORDING = {"load with allow_changes=": "pass --allow-changes WORD here, and in Python load with allow_changes="}


def open_cursor(
    settings: Settings,
    num_samples: int | None,
    global_batch_size: int | None,
    world_size: int | None,
    scores: Mapping[str, Any] | None = None,
    schedules: ScheduleFunctions | None = None,
    state: Mapping[str, Any] | None = None,
    messenger: Messenger | None = None,
    framework_steps: int | None = None,
    lengths: Any = None,
    sources: Any = None,
) -> Cursor:
    """A cursor that takes one sample, or under a budget one micro-batch, at a time, so any saved state fits it.

    It writes no cache. One of our own states, if given, supplies the sizes that nothing else does, and a framework's
    count of steps.
    """
    saved = state if state is not None and is_ours(state) else None
    is_mixed = sources is not None or settings.mixture is not None
    if (
        saved
        and num_samples is None
        and not is_mixed
        and not any(metric.filters for metric in settings.metrics.values())
    ):
        num_samples = saved["fingerprint"]["num_samples"]
    total = settings.whole.train_batch_size if global_batch_size is None else global_batch_size
    if settings.budget is not None:
        total = _batches_per_step(settings, global_batch_size, world_size, saved)
    elif total is None or total == "auto":
        if saved and world_size is None:
            total = saved["global_batch_size"]
        else:
            total = _derive_global_batch(settings, 1 if world_size is None else world_size)
    curriculum = open_curriculum(settings, num_samples, scores, messenger or Messenger(), lengths, sources)
    curriculum.cache.writable = False
    curriculum.set_custom_schedules(schedules or {})
    if saved and curriculum.has_shares and (run := decode(saved)["cursor"])["is_frameworks_run"]:
        framework_steps = run["run_steps"]
    shape = BatchShape(1, whole_number("The global batch size", total, 1, MAX_GLOBAL_BATCH))
    return Cursor(curriculum, shape, framework_steps)


def _batches_per_step(
    settings: Settings, global_batch_size: int | None, world_size: int | None, saved: Mapping[str, Any] | None
) -> int:
    if global_batch_size is not None:
        raise ConfigError(
            f"The global batch size is given as {global_batch_size}, but under dynamic_batching it varies.",
            "Leave it out. A step is gradient_accumulation_steps x --world-size micro-batches.",
        )
    if saved and world_size is None and (count := decode(saved)["batcher"].get("batches_per_step")):
        return int(count)
    keys = settings.whole
    if (
        world_size is None
        and isinstance(keys.train_batch_size, int)
        and isinstance(keys.train_micro_batch_size_per_gpu, int)
    ):
        return max(1, keys.train_batch_size // keys.train_micro_batch_size_per_gpu)
    shape = resolve_batch(settings, None, None, *Placement(0, 1 if world_size is None else world_size).current())
    return shape.accumulation * shape.world_size


def _derive_global_batch(settings: Settings, world_size: int) -> int:
    try:
        return resolve_batch(settings, None, None, *Placement(0, world_size).current()).total
    except ConfigError as error:
        raise ConfigError(error.cause, "Pass --global-batch-size.") from None
