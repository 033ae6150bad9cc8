"""The size of a global batch, and how ranks and micro-batches split it."""

from dataclasses import dataclass, replace
from typing import Any

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, whole_number

MAX_GLOBAL_BATCH = 2**22

_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"


@dataclass(frozen=True)
class BatchShape:
    micro: int
    accumulation: int = 1
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        whole_number("The global batch (micro-batch x accumulation x ranks)", self.total, 1, MAX_GLOBAL_BATCH)

    @property
    def stride(self) -> int:
        """Samples that all ranks together take per micro-batch."""
        return self.micro * self.world_size

    @property
    def total(self) -> int:
        return self.stride * self.accumulation

    @property
    def batches_per_step(self) -> int:
        """The micro-batches of all ranks together."""
        return self.accumulation * self.world_size


def resolve_batch(
    settings: Settings, micro: int | None, accumulation: int | None, rank: int, world_size: int
) -> BatchShape:
    """Arguments replace the config's keys, and a missing key is derived as DeepSpeed does."""
    keys = _batch_keys(settings, micro, accumulation)
    known = {key: value for key, value in keys.items() if isinstance(value, int)}
    sizes_give_accumulation = known.keys() == {_TOTAL, _MICRO}
    if settings.budget is not None and not sizes_give_accumulation:
        return _budget_shape(settings, keys, rank, world_size)
    if settings.batch_sizes and not known.keys() & {_TOTAL, _MICRO}:
        known[_TOTAL] = max(settings.batch_sizes)
    _check_enough_is_known(settings.origin, keys, known)
    shape = _derived_shape(settings.origin, known, rank, world_size)
    if settings.budget is None and settings.sampling.sets_every_accumulation:
        return replace(shape, accumulation=max(1, max(settings.batch_sizes) // shape.stride))
    return shape


def _batch_keys(settings: Settings, micro: int | None, accumulation: int | None) -> dict[str, Any]:
    """Give each of the three keys as a number, "auto" or None."""
    keys = {key: getattr(settings.whole, key) for key in (_TOTAL, _MICRO, _ACCUMULATION)}
    if micro is not None:
        keys[_MICRO] = whole_number("micro_batch_size", micro, 1, MAX_GLOBAL_BATCH)
    if accumulation is not None:
        keys[_ACCUMULATION] = whole_number(_ACCUMULATION, accumulation, 1, MAX_GLOBAL_BATCH)
    if micro is not None and accumulation is not None:
        keys[_TOTAL] = None
    return keys


def _check_enough_is_known(origin: str, keys: dict[str, Any], known: dict[str, int]) -> None:
    if len(known) >= 2:  # any two give the third
        return
    needed = [key for key, value in keys.items() if value == "auto"]
    if _MICRO in known and _TOTAL in needed:
        needed.remove(_TOTAL)
    if needed:
        raise ConfigError(
            f'{origin}: "auto" stands for {" and ".join(needed)}.',
            "Write a number there, or pass micro_batch_size and gradient_accumulation_steps.",
        )
    if _TOTAL not in known and _MICRO not in known:
        raise ConfigError(f"{origin} has no batch size.", f"Set {_TOTAL} or {_MICRO}, or pass micro_batch_size.")


def _derived_shape(origin: str, known: dict[str, int], rank: int, world_size: int) -> BatchShape:
    if known.keys() == {_TOTAL, _MICRO}:
        accumulation = known[_TOTAL] // (known[_MICRO] * world_size)
    else:
        accumulation = known.get(_ACCUMULATION, 1)
    micro = known[_MICRO] if _MICRO in known else known[_TOTAL] // (accumulation * world_size)
    if _TOTAL in known and micro * accumulation * world_size != known[_TOTAL]:
        given = ", ".join(f"{key} {value}" for key, value in known.items())
        raise ConfigError(
            f"{origin}: the batch sizes disagree ({given}, world_size {world_size}).",
            f"Make {_TOTAL} equal {_MICRO} x {_ACCUMULATION} x world_size, or leave one of the three out.",
        )
    return BatchShape(micro, accumulation, rank, world_size)


def _budget_shape(settings: Settings, keys: dict[str, Any], rank: int, world_size: int) -> BatchShape:
    """Give the shape under a budget, where only the accumulation counts. Any sizes are the base for a learning rate."""
    if keys[_ACCUMULATION] == "auto":
        raise ConfigError(
            f'{settings.origin}: "auto" stands for {_ACCUMULATION}.', f"Write a number there, or pass {_ACCUMULATION}."
        )
    has_micro = isinstance(keys[_MICRO], int)
    has_total = isinstance(settings.whole.train_batch_size, int)
    method = settings.lr_scaling_method
    if method is not None and not (has_micro or has_total or settings.batch_sizes):
        raise ConfigError(
            f'{settings.origin}: lr_scaling_method is "{method}", but there is no batch size to scale against.',
            f"Set {_TOTAL} to the samples per step that your learning rate is meant for.",
        )
    micro = keys[_MICRO] if has_micro else 1
    accumulation = keys[_ACCUMULATION] or 1
    return BatchShape(micro, accumulation, rank, world_size)
