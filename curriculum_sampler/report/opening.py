"""Opening a run for a report. Sizes that are not given come from the index, the config or a saved state."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from curriculum_sampler.checkpoint.envelope import decode, is_ours
from curriculum_sampler.checkpoint.repairs import saved_layout
from curriculum_sampler.config.batch import MAX_GLOBAL_BATCH, BatchShape, resolve_batch
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.data.data import GivenData
from curriculum_sampler.errors import ConfigError, Wording, whole_number
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.pool.opening import open_curriculum
from curriculum_sampler.stream.builder import RunLength
from curriculum_sampler.stream.run import Run
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.ranks import Placement

FLAG_WORDING = Wording(load_allowing="pass --allow-changes WORD here, and in Python load with allow_changes=")


class Sizes(NamedTuple):
    """Holds the sizes that a command was given."""

    global_batch_size: int | None = None
    world_size: int | None = None
    micro_batch_size: int | None = None
    num_generations: int | None = None


def open_run(
    settings: Settings,
    given: GivenData,
    sizes: Sizes,
    *,
    schedules: ScheduleFunctions | None = None,
    state: Mapping[str, Any] | None = None,
    messenger: Messenger | None = None,
    framework_steps: int | None = None,
    allow_changes: Collection[str] = (),
) -> Run:
    """A run in which one rank takes the micro-batches of all.

    It writes no cache. One of our own states, if given, supplies the sizes that nothing else does, and a framework's
    count of steps.
    """
    saved = decode(state) if state is not None and is_ours(state) else None
    if saved:
        settings = _with_settings_of(saved, settings)
    if saved and given.sources is None and "mixture" not in allow_changes:
        given = given._replace(sources=_saved_layout(settings, saved))
    is_mixed = given.sources is not None or settings.mixture is not None
    has_index = any(metric.filters for metric in settings.metrics.values())
    if saved and given.num_samples is None and not is_mixed and not has_index:
        given = given._replace(num_samples=saved["fingerprint"]["num_samples"])
    shape, generations = _shape(settings, sizes, saved and saved["batcher"])
    curriculum = open_curriculum(settings, given, messenger or Messenger(), generations, writes_cache=False)
    length = None if framework_steps is None else RunLength(framework_steps)
    lacks_length = RunLength.of(curriculum, length) == RunLength()
    if saved and (saved["cursor"]["is_frameworks_run"] or lacks_length):
        length = RunLength.saved(saved["cursor"], curriculum)
    run = Run(curriculum, shape, length)
    run.check_has_length()
    settings.check_metric_names("The custom schedule", schedules or {})
    run.set_functions(schedules or {})
    return run


def with_accumulation(settings: Settings, accumulation: int | None) -> Settings:
    if accumulation is None:
        return settings
    keys = {
        "gradient_accumulation_steps": whole_number("gradient_accumulation_steps", accumulation, 1, MAX_GLOBAL_BATCH)
    }
    return replace(settings, whole=settings.whole.model_copy(update=keys))


def _with_settings_of(saved: Mapping[str, Any], settings: Settings) -> Settings:
    """A script or a framework may have given what the config leaves open."""
    if not settings.has_own_seed:
        settings = settings.overridden(seed=saved["fingerprint"]["seed"])
    if saved["batcher"].get("drop_last") and settings.sampling.last_step in (None, "fill"):
        settings = settings.overridden(drop_last=True)
    multiple = saved["batcher"].get("pad_to_multiple_of", 1)
    if settings.budget is not None and "pad_to_multiple_of" not in settings.budget.model_fields_set and multiple > 1:
        settings = settings.padded_to(multiple)
    return settings


def _saved_layout(settings: Settings, saved: Mapping[str, Any]) -> dict[str, int] | None:
    """The run may have learnt from its data where the sources lie, which the config's order of keys need not tell."""
    layout = saved_layout(saved)
    configured = settings.mixture.sources if settings.mixture else {}
    agrees = all(name in layout and each.num_samples in (None, layout[name]) for name, each in configured.items())
    return layout if layout and agrees else None


def _shape(settings: Settings, sizes: Sizes, saved: Mapping[str, Any] | None) -> tuple[BatchShape, int | None]:
    """Give the run's shape, and the generations per prompt if it has groups."""
    if saved and "repeats" in saved and sizes.num_generations is None:  # then each prompt is shown once
        prompts = sizes.global_batch_size or saved["global_batch_size"]
        return BatchShape(whole_number("The global batch size", prompts, 1, MAX_GLOBAL_BATCH), saved["repeats"]), 1
    if settings.budget is not None:
        total = _batches_per_step(settings, sizes.global_batch_size, sizes.world_size, saved)
    elif sizes.num_generations is not None:
        total = _rows_per_generation(settings, sizes, saved)
    else:
        total = _global_batch(settings, sizes, saved)
    total = whole_number("The global batch size", total, 1, MAX_GLOBAL_BATCH)
    if sizes.num_generations is not None:
        generations = whole_number("num_generations", sizes.num_generations, 1, MAX_GLOBAL_BATCH)
        return BatchShape(total, saved.get("repeats", 1) if saved else 1), generations
    if settings.budget is not None:
        return BatchShape(1, total), None
    batches = _batches_in_fixed_step(settings, sizes, total)
    if saved and saved.get("step_slots"):  # it is from inside a step, which must have ended a micro-batch there
        saved_total = saved["global_batch_size"]
        batches = math.gcd(total, math.lcm(batches, saved_total // math.gcd(saved_total, saved["step_slots"])))
    return BatchShape(total // batches, batches), None


def _global_batch(settings: Settings, sizes: Sizes, saved: Mapping[str, Any] | None) -> int:
    if sizes.global_batch_size is not None:
        return sizes.global_batch_size
    if isinstance(settings.whole.train_batch_size, int):
        return settings.whole.train_batch_size
    names_its_step = sizes.world_size is not None and isinstance(settings.whole.train_micro_batch_size_per_gpu, int)
    if saved and not names_its_step:
        return max([int(saved["global_batch_size"]), *settings.batch_sizes])
    return _configured_shape(settings, sizes).total


def _rows_per_generation(settings: Settings, sizes: Sizes, saved: Mapping[str, Any] | None) -> int:
    """The global batch has them once for each step of the config's accumulation."""
    keys = settings.whole
    repeats = keys.gradient_accumulation_steps if isinstance(keys.gradient_accumulation_steps, int) else None
    if sizes.global_batch_size is not None:
        total = whole_number("The global batch size", sizes.global_batch_size, 1, MAX_GLOBAL_BATCH)
        if total % (repeats or 1):
            raise ConfigError(
                f"The global batch size is {total}, which is no multiple of gradient_accumulation_steps {repeats}.",
                "Give the rows of one generation times that number.",
            )
        return total // (repeats or 1)
    if saved and sizes.world_size is None:
        return int(saved["global_batch_size"] * sizes.num_generations)
    if isinstance(keys.train_batch_size, int) and repeats is not None:
        return keys.train_batch_size // repeats
    return _configured_shape(settings, sizes).stride


def _batches_in_fixed_step(settings: Settings, sizes: Sizes, total: int) -> int:
    """Count the micro-batches of all ranks. They decide the size of an epoch's last steps."""
    keys = settings.whole
    micro = keys.train_micro_batch_size_per_gpu if sizes.micro_batch_size is None else sizes.micro_batch_size
    if micro in (None, "auto"):
        accumulation = keys.gradient_accumulation_steps if isinstance(keys.gradient_accumulation_steps, int) else 1
        stride = math.gcd(total, *settings.batch_sizes) if settings.sampling.varies_accumulation else None
        micro = max(1, (stride or total // accumulation) // (sizes.world_size or 1))
    micro = whole_number("--micro-batch-size", micro, 1, MAX_GLOBAL_BATCH)
    if not settings.has_uneven_batches and not settings.sampling.varies_accumulation:
        return math.gcd(total // math.gcd(total, micro), *settings.batch_sizes)
    if total % micro:
        raise ConfigError(
            f"A global batch of {total} cannot be split into micro-batches of {micro}.",
            "Give the run's own batch sizes and --world-size.",
        )
    return total // micro


def _batches_per_step(
    settings: Settings, global_batch_size: int | None, world_size: int | None, saved: Mapping[str, Any] | None
) -> int:
    if global_batch_size is not None:
        raise ConfigError(
            f"The global batch size is given as {global_batch_size}, but under dynamic_batching it varies.",
            "Leave it out. A step is gradient_accumulation_steps x --world-size micro-batches.",
        )
    names_its_step = world_size is not None and isinstance(settings.whole.gradient_accumulation_steps, int)
    if saved and not names_its_step and saved["kind"] == "tokens":
        return int(saved["batches_per_step"])
    keys = settings.whole
    if (
        world_size is None
        and isinstance(keys.train_batch_size, int)
        and isinstance(keys.train_micro_batch_size_per_gpu, int)
    ):
        return max(1, keys.train_batch_size // keys.train_micro_batch_size_per_gpu)
    shape = resolve_batch(settings, None, None, *Placement(0, 1 if world_size is None else world_size).current())
    return shape.accumulation * shape.world_size


def _configured_shape(settings: Settings, sizes: Sizes) -> BatchShape:
    world_size = 1 if sizes.world_size is None else sizes.world_size
    try:
        return resolve_batch(settings, None, None, *Placement(0, world_size).current())
    except ConfigError as error:
        raise ConfigError(error.cause, "Pass --global-batch-size.") from None
