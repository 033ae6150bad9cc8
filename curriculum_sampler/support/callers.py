"""Knowing which framework is calling. Only where it offers no hook, and not knowing would mean wrong batches."""

import copy
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from curriculum_sampler.errors import ConfigError

_BATCH_SAMPLERS = ("torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler")
_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_LIGHTNING_SHARDERS = ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed")


def callers_in(module: str | tuple[str, ...], within: int = 8, name: str = "self") -> list[Any]:
    """A variable, or None, of each of the nearest calls that runs code of `module`. Your own call counts as one."""
    frames = islice(_calls_from(sys._getframe(1)), within)
    return [frame.f_locals.get(name) for frame in frames if str(frame.f_globals.get("__name__")).startswith(module)]


def _calls_from(frame: FrameType) -> Iterator[FrameType]:
    """Outward. A method that a subclass's has called through `super` counts as one call with that."""
    yield frame
    while (caller := frame.f_back) is not None:
        is_same_method = caller.f_code.co_name == frame.f_code.co_name == "__iter__"
        if not (is_same_method and caller.f_locals.get("self", caller) is frame.f_locals.get("self")):
            yield caller
        frame = caller


class Lookahead(NamedTuple):
    loader: str
    batches: int
    is_countable: bool  # whether the sampler is asked once for each batch that is delivered
    snapshot_interval: int


def lookahead_of_caller() -> Lookahead | None:
    """For a sampler's `__iter__`: how far the loader that calls it reads ahead of training, if at all."""
    loaders = [each for each in callers_in(_LOADERS, within=12) if hasattr(each, "_num_workers")]
    is_accelerates = any(type(each).__name__.startswith("DataLoader") for each in callers_in("accelerate.data", 14))
    # A loader's iterator asks for the sampler's before it has noted its own prefetch_factor.
    given = [each for each in callers_in(_LOADERS, within=12, name="loader") if hasattr(each, "prefetch_factor")]
    options = [(each.num_workers, each.prefetch_factor, getattr(each, "snapshot_every_n_steps", 1)) for each in given]
    options += [
        (each._num_workers, getattr(each, "_prefetch_factor", 0), getattr(each, "_snapshot_interval", 1))
        for each in loaders
    ]
    workers, factor, interval = options[0] if options else (0, 0, 1)
    if not (batches := workers * (factor or 0) + is_accelerates):
        return None
    kind = "StatefulDataLoader" if callers_in("torchdata.", within=12) else "DataLoader"
    name = f"{kind}{' of Accelerate' * is_accelerates} (num_workers={workers}, prefetch_factor={factor})"
    is_countable = bool(callers_in(_LOADERS, within=3)) and not (is_accelerates and workers)
    return Lookahead(name, batches, is_countable, (interval or 1) if workers else 1)


def make_caller_copy_its_states() -> None:
    """For a sampler's `__iter__`: a StatefulDataLoader that calls it will hand out copies of its snapshot.

    That snapshot goes on filling with reports, and torchdata has no hook for the moment at which it is saved.
    """
    for iterator in callers_in("torchdata.", within=12):
        if hasattr(iterator, "_take_snapshot"):
            # A strong reference would keep the workers alive until the garbage collector runs.
            iterator.state_dict = partial(_copied_state, weakref.ref(iterator))


def _copied_state(reference: "weakref.ref[Any]") -> Any:
    iterator: Any = reference()
    return copy.deepcopy(type(iterator).state_dict(iterator))


def refuse_second_split(world_size: int) -> None:
    """For a sampler's `__iter__`: its batches are whole, and are this rank's already."""
    if callers_in(_BATCH_SAMPLERS, within=3):
        raise ConfigError(
            "This sampler gives whole batches, and a DataLoader or BatchSampler is batching them again.",
            "Pass it as batch_sampler= and leave batch_size out, or use CurriculumLoader.",
        )
    if not all(getattr(each, "_in_order", True) for each in callers_in("torchdata.", within=5)):
        raise ConfigError(
            "This StatefulDataLoader has in_order=False, so its batches come as its workers finish, and cannot resume.",
            "Leave in_order out.",
        )
    if world_size > 1 and any(map(_decides_ranks, callers_in("accelerate.data_loader", within=10))):
        raise ConfigError(
            "accelerator.prepare would shard this sampler a second time, so training would see part of the stream.",
            "Make a CurriculumLoader and pass it to curriculum_sampler.integrations.accelerate.prepare.",
        )
    if world_size > 1 and callers_in(_LIGHTNING_SHARDERS, within=3):
        raise ConfigError(
            "Lightning would shard this sampler a second time, so training would see only part of the stream.",
            "Pass use_distributed_sampler=False, or use CurriculumLoader.",
        )


def _decides_ranks(wrapper: Any) -> bool:
    """Whether one of Accelerate's wrappers deals batches out. One that only skips or moves them does no harm."""
    kind = type(wrapper).__name__
    if kind == "DataLoaderDispatcher":
        return bool(wrapper.state.num_processes > 1)
    if kind == "DataLoaderShard":  # under a mesh it may shard nothing, but a replica's ranks need the same batches
        state = sys.modules["accelerate.state"].AcceleratorState._shared_state
        return any(state.get(key) is not None for key in ("device_mesh", "ds_device_mesh"))
    return bool(getattr(wrapper, "num_processes", 1) > 1)


def is_loaded_by_torchdata() -> bool:
    """For a sampler's `load_state_dict`."""
    return bool(callers_in("torchdata.", within=4))
