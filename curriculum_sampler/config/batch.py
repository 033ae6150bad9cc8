"""The size of a global batch, and how ranks and micro-batches split it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, whole_number
from curriculum_sampler.support.files import Array

MAX_GLOBAL_BATCH = 2**22

_TOTAL, _MICRO, _ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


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

    def own_slots(self) -> Array:
        """This rank's places in a global batch, micro-batch after micro-batch."""
        starts = np.arange(self.accumulation) * self.stride + self.rank * self.micro
        return (starts[:, None] + np.arange(self.micro)).ravel()


def resolve_batch(
    settings: Settings, micro: int | None, accumulation: int | None, rank: int, world_size: int
) -> BatchShape:
    """Arguments replace the config's keys, and a missing key is derived as DeepSpeed does."""
    keys = {key: getattr(settings.whole, key) for key in (_TOTAL, _MICRO, _ACCUMULATION)}
    if micro is not None:
        keys[_MICRO] = whole_number("micro_batch_size", micro, 1, MAX_GLOBAL_BATCH)
    if accumulation is not None:
        keys[_ACCUMULATION] = whole_number(_ACCUMULATION, accumulation, 1, MAX_GLOBAL_BATCH)
    if micro is not None and accumulation is not None:
        keys[_TOTAL] = None
    known = {key: value for key, value in keys.items() if isinstance(value, int)}
    if settings.budget is not None and not (_MICRO in known and _TOTAL in known and _ACCUMULATION not in known):
        return _budget_shape(settings, keys, rank, world_size)
    if len(known) < 2:
        needed = [key for key, value in keys.items() if value == "auto" and not (key == _TOTAL and _MICRO in known)]
        if needed:
            raise ConfigError(
                f'{settings.origin}: "auto" stands for {" and ".join(needed)}.',
                "Write a number there, or pass micro_batch_size and gradient_accumulation_steps.",
            )
        if not known.keys() & {_TOTAL, _MICRO}:
            raise ConfigError(
                f"{settings.origin} has no batch size.", f"Set {_TOTAL} or {_MICRO}, or pass micro_batch_size."
            )
    total = known.get(_TOTAL)
    if total is not None and _MICRO in known:
        accumulation = known.get(_ACCUMULATION, total // (known[_MICRO] * world_size))
    else:
        accumulation = known.get(_ACCUMULATION, 1)
    micro = known.get(_MICRO) or known[_TOTAL] // (accumulation * world_size)
    if total is not None and micro * accumulation * world_size != total:
        given = ", ".join(f"{key} {value}" for key, value in known.items())
        raise ConfigError(
            f"{settings.origin}: the batch sizes disagree ({given}, world_size {world_size}).",
            f"Make {_TOTAL} equal {_MICRO} x {_ACCUMULATION} x world_size, or leave one of the three out.",
        )
    return BatchShape(micro, accumulation, rank, world_size)


def _budget_shape(settings: Settings, keys: dict[str, Any], rank: int, world_size: int) -> BatchShape:
    """Under a budget only the accumulation counts. The sizes, if any, are what a learning rate is scaled against."""
    if keys[_ACCUMULATION] == "auto":
        raise ConfigError(
            f'{settings.origin}: "auto" stands for {_ACCUMULATION}.', f"Write a number there, or pass {_ACCUMULATION}."
        )
    has_size = isinstance(keys[_MICRO], int) or isinstance(settings.whole.train_batch_size, int)
    if not has_size and (method := settings.sampling.dynamic_batching.lr_scaling_method) in ("linear", "sqrt"):
        raise ConfigError(
            f'{settings.origin}: lr_scaling_method is "{method}", but there is no batch size to scale against.',
            f"Set {_TOTAL} to the samples per step that your learning rate is meant for.",
        )
    return BatchShape(keys[_MICRO] if isinstance(keys[_MICRO], int) else 1, keys[_ACCUMULATION] or 1, rank, world_size)
