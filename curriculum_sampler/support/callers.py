"""Knowing which framework is calling. Only where it offers no hook, and not knowing would mean wrong batches.

A loader tells its sampler nothing of itself, so the call stack is all that shows it. `_outer_calls` alone reads the
stack. It goes as far as there are calls, so no answer depends on how many wrappers lie between.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from curriculum_sampler.errors import ConfigError

_BATCH_SAMPLERS = ("torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler")
_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_LIGHTNING_SHARDERS = ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed")
_ACCELERATE = "accelerate.data_loader"
_TORCHDATA = "torchdata."
# These run a dataset. A sampler that a dataset iterates is not the sampler of the loader beyond them.
_FETCHERS = "torch.utils.data._utils.fetch"
_WORKER_LOOP = "_worker_loop"  # by name, since torchdata's module of it also loads a loader's own sampler


class _Call(NamedTuple):
    frame: FrameType

    def is_in(self, modules: str | tuple[str, ...]) -> bool:
        return str(self.frame.f_globals.get("__name__")).startswith(modules)

    @property
    def runs_a_dataset(self) -> bool:
        return self.is_in(_FETCHERS) or self.frame.f_code.co_name == _WORKER_LOOP

    @property
    def owner(self) -> Any:
        """The object whose method it is, or None."""
        return self.frame.f_locals.get("self")


def _outer_calls() -> Iterator[_Call]:
    """Yield the calls outward, from the one that asks this module."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        call = _Call(frame)
        if call.runs_a_dataset:
            return
        if not call.is_in(__name__):
            yield call
        frame = frame.f_back


def _calls_in(modules: str | tuple[str, ...]) -> list[_Call]:
    return [call for call in _outer_calls() if call.is_in(modules)]


def _is_called_directly_from(modules: str | tuple[str, ...]) -> bool:
    """Tell whether these modules call the method. Other methods of its object, as of a subclass, may lie between."""
    asking, *outer = _outer_calls()
    for call in outer:
        if call.owner is not asking.owner:
            return call.is_in(modules)
    return False


def is_called_from(module: str, function: str | None = None) -> bool:
    """Tell whether code of this module, or this one function of it, is among the calls that led here."""
    return any(function in (None, call.frame.f_code.co_name) for call in _calls_in(module))


class Lookahead(NamedTuple):
    loader: str
    batches: int
    is_countable: bool  # whether the sampler is asked once for each batch that is delivered
    snapshot_interval: int
    holds_batches: Callable[[], bool]  # that it has asked for and not yet delivered


class _LoaderOptions(NamedTuple):
    workers: int = 0
    prefetch_factor: int | None = 0
    snapshot_interval: int | None = 1


def _options_of_calling_loader() -> _LoaderOptions:
    calls = _calls_in(_LOADERS)
    # While it is being made, a loader's iterator has not noted its prefetch_factor, but has the loader at hand.
    for call in calls:
        loader: Any = call.frame.f_locals.get("loader")
        if hasattr(loader, "prefetch_factor"):
            interval = getattr(loader, "snapshot_every_n_steps", 1)
            return _LoaderOptions(loader.num_workers, loader.prefetch_factor, interval)
    for call in calls:
        iterator = call.owner
        if hasattr(iterator, "_num_workers"):
            interval = getattr(iterator, "_snapshot_interval", 1)
            return _LoaderOptions(iterator._num_workers, getattr(iterator, "_prefetch_factor", 0), interval)
    return _LoaderOptions()


def lookahead_of_caller() -> Lookahead | None:
    """Find how far the loader that calls a sampler's `__iter__` reads ahead of training, if at all."""
    workers, prefetch_factor, interval = _options_of_calling_loader()
    batches = workers * (prefetch_factor or 0)
    kind = "StatefulDataLoader" if is_called_from(_TORCHDATA) else "DataLoader"
    wrappers = [call.owner for call in _calls_in(_ACCELERATE) if type(call.owner).__name__.startswith("DataLoader")]
    if wrappers:
        batches += 1  # to see where an epoch ends
        kind += " of Accelerate"
    if not batches:
        return None
    iterator = _calling_iterator()
    is_in_order = getattr(iterator, "_in_order", True)
    holder = wrappers[0] if wrappers else iterator
    return Lookahead(
        loader=f"{kind} (num_workers={workers}, prefetch_factor={prefetch_factor})",
        batches=batches,
        is_countable=_is_called_directly_from(_LOADERS) and is_in_order and not (wrappers and workers),
        snapshot_interval=interval if workers and interval else 1,
        # A strong reference would keep the workers alive.
        holds_batches=bool if holder is None else partial(_holds_batches, weakref.ref(holder)),
    )


def _calling_iterator() -> Any:
    """Find the iterator of the loader that is calling, or give None."""
    return next((call.owner for call in _calls_in(_LOADERS) if hasattr(call.owner, "_dataset")), None)


def dataset_of_caller() -> Any:
    """Find the dataset of the loader that calls a sampler's `__iter__`, or None."""
    return getattr(_calling_iterator(), "_dataset", None)


def _holds_batches(reference: "weakref.ref[Any]") -> bool:
    holder = reference()
    if holder is None:
        return False
    if hasattr(holder, "end_of_dataloader"):  # a wrapper of Accelerate's
        return not holder.end_of_dataloader
    return bool(holder._rcvd_idx < holder._send_idx)


def make_caller_copy_its_states() -> None:
    """Make a StatefulDataLoader that calls a sampler's `__iter__` hand out copies of its snapshot.

    That snapshot goes on filling with reports, and torchdata has no hook for the moment at which it is saved.
    """
    for call in _calls_in(_TORCHDATA):
        iterator = call.owner
        if hasattr(iterator, "_take_snapshot"):
            # A strong reference would keep the workers alive until the garbage collector runs.
            iterator.state_dict = partial(_copied_state, weakref.ref(iterator))


def _copied_state(reference: "weakref.ref[Any]") -> Any:
    iterator: Any = reference()
    return copy.deepcopy(type(iterator).state_dict(iterator))


def refuse_second_split(world_size: int) -> None:
    """Refuse a caller of `__iter__` that would split the batches, which are this rank's already."""
    if _is_called_directly_from(_BATCH_SAMPLERS):
        raise ConfigError(
            "This sampler gives whole batches, and a DataLoader or BatchSampler is batching them again.",
            "Pass it as batch_sampler= and leave batch_size out, or use CurriculumLoader.",
        )
    if not all(getattr(call.owner, "_in_order", True) for call in _calls_in(_TORCHDATA)):
        raise ConfigError(
            "This StatefulDataLoader has in_order=False, so its batches come as its workers finish, and cannot resume.",
            "Leave in_order out.",
        )
    if world_size == 1:
        return
    if any(_decides_ranks(call.owner) for call in _calls_in(_ACCELERATE)):
        raise ConfigError(
            "accelerator.prepare would shard this sampler a second time, so training would see part of the stream.",
            "Make a CurriculumLoader and pass it to curriculum_sampler.integrations.accelerate.prepare.",
        )
    if _is_called_directly_from(_LIGHTNING_SHARDERS):
        raise ConfigError(
            "Lightning would shard this sampler a second time, so training would see only part of the stream.",
            "Pass use_distributed_sampler=False, or use CurriculumLoader.",
        )


def refuse_accelerators_prepare() -> None:
    """Refuse Accelerate's own `prepare`, when it asks for a loader's `__class__`."""
    if "accelerate" in sys.modules and is_called_from("accelerate.accelerator", "prepare"):
        raise ConfigError(
            "accelerator.prepare does not know a CurriculumLoader. It would leave it out of save_state, so that a "
            "resume starts the data over.",
            "Take the loader out of that call, and first do: loader = "
            "curriculum_sampler.integrations.accelerate.prepare(accelerator, loader).",
        )


def _decides_ranks(wrapper: Any) -> bool:
    """Tell whether one of Accelerate's wrappers deals batches out. One that only skips or moves them does no harm."""
    kind = type(wrapper).__name__
    if kind == "DataLoaderDispatcher":
        return bool(wrapper.state.num_processes > 1)
    if kind == "DataLoaderShard":  # under a mesh it may shard nothing, but a replica's ranks need the same batches
        state = sys.modules["accelerate.state"].AcceleratorState._shared_state
        return any(state.get(key) is not None for key in ("device_mesh", "ds_device_mesh"))
    return bool(getattr(wrapper, "num_processes", 1) > 1)


def is_called_by_torchdata() -> bool:
    """Tell whether torchdata calls a sampler's `state_dict` or `load_state_dict`."""
    return is_called_from(_TORCHDATA)
