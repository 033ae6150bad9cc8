"""Accelerate: a loader that is not sharded again, and whose position travels with `save_state` and `load_state`."""

import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device

from curriculum_sampler.checkpoint.files import read_json_state, write_json_state
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.loader import CurriculumLoader
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.support.callers import called_from

_prepared: "weakref.WeakKeyDictionary[Any, list[AcceleratedLoader]]" = weakref.WeakKeyDictionary()


def prepare(accelerator: Any, loader: CurriculumLoader) -> "AcceleratedLoader":
    """Use in place of `accelerator.prepare` for a `CurriculumLoader`, before the model is prepared."""
    if isinstance(loader, AcceleratedLoader):
        return loader
    if not isinstance(loader, CurriculumLoader):
        raise ConfigError(f"prepare got a {type(loader).__name__}.", "Give a CurriculumLoader.")
    _check_fit(accelerator, loader)
    loaders = _prepared.setdefault(accelerator, [])
    prepared = next((each for each in loaders if each.loader is loader), None)
    if prepared is None:
        prepared = AcceleratedLoader(accelerator, loader, len(loaders))
        loaders.append(prepared)
    return prepared


def data_parallel_placement(accelerator: Any) -> tuple[int, int]:
    """Rank and size among the processes that take different data. Those of one replica are neighbours."""
    parallelism, plugin = accelerator.parallelism_config, accelerator.state.deepspeed_plugin
    replica = parallelism.non_data_parallel_size if parallelism else 1
    if plugin is not None:
        replica = max(replica, plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 1))
    return accelerator.process_index // replica, accelerator.num_processes // replica


def _check_fit(accelerator: Any, loader: CurriculumLoader) -> None:
    sampler = loader.sampler
    if accelerator.split_batches:
        raise ConfigError(
            "split_batches=True is not supported: the sampler already splits each global batch among the ranks.",
            "Set it to False and give the sampler the batch size per process.",
        )
    rank, world_size = data_parallel_placement(accelerator)
    if (sampler.rank, sampler.world_size) != (rank, world_size):
        raise ConfigError(
            f"The sampler is rank {sampler.rank} of {sampler.world_size}, but Accelerate's data-parallel rank is "
            f"{rank} of {world_size}.",
            f"Pass rank={rank} and world_size={world_size} to the sampler.",
        )
    if (plugin := accelerator.state.deepspeed_plugin) is not None and plugin.is_auto("train_micro_batch_size_per_gpu"):
        # Accelerate looks for this size only in DataLoaders.
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = sampler.micro_batch_size
    if sampler.current_difficulties and sampler.gradient_accumulation_steps != accelerator.gradient_accumulation_steps:
        sampler.messenger.warn(
            f"gradient_accumulation_steps is {sampler.gradient_accumulation_steps} in the sampler and "
            f"{accelerator.gradient_accumulation_steps} in Accelerate, so curriculum steps are not optimizer steps."
        )


class AcceleratedLoader:
    """A `CurriculumLoader` that puts batches on the device and tells Accelerate where an epoch ends."""

    def __init__(self, accelerator: Any, loader: CurriculumLoader, number: int) -> None:
        self.loader = loader
        self.sampler = loader.sampler
        self.end_of_dataloader = False
        self._gradient_state = accelerator.gradient_state
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking
        self._writes = accelerator.is_local_main_process
        # A file of its own, since Accelerate refuses a checkpoint with another number of registered objects.
        self._file_name = f"curriculum_sampler_{number}.json"
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)
        # What `skip_first_batches` builds its DataLoader from.
        self.batch_sampler = _BatchNumbers(self)
        self.collate_fn = self.batch_sampler.fetch
        self.generator = torch.Generator()
        self.prefetch_factor = None

    @property
    def dataset(self) -> Any:
        return _Identity(self.sampler.num_samples) if called_from("accelerate.data_loader", 2) else self.loader.dataset

    @property
    def batch_size(self) -> int:
        return self.sampler.micro_batch_size

    @property
    def total_batch_size(self) -> int:
        return self.batch_size * self.sampler.world_size

    @property
    def remainder(self) -> int:
        """How much of an epoch's last batch `gather_for_metrics` keeps; 0 is all. A plain shuffle fills that batch."""
        filled = len(self) * self.total_batch_size - self.sampler.num_samples
        is_plain = not self.sampler.current_difficulties
        return self.total_batch_size - filled if is_plain and 0 < filled < self.total_batch_size else 0

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Generator[Any, None, None]:
        self._gradient_state._add_dataloader(self)
        try:
            for batch in self.loader:
                self.end_of_dataloader = self.sampler.batches_done_in_epoch == 0
                yield batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)
        finally:
            self.end_of_dataloader = False
            self._gradient_state._remove_dataloader(self)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        self.loader.load_state_dict(state_dict, *args, **kwargs)

    def _save(self, models: object, weights: object, folder: str) -> None:
        if self._writes:
            write_json_state(self.state_dict(), Path(folder) / self._file_name)

    def _load(self, models: object, folder: str) -> None:
        path = Path(folder) / self._file_name
        if path.exists():
            self.load_state_dict(read_json_state(path))
        else:
            self.sampler.messenger.warn_no_saved_position(folder)

    def go_to_batch(self, number: int) -> None:
        """Make `number` the next micro-batch of the current epoch."""
        sampler, cursor = self.sampler, self.sampler.bind()
        distance = number - sampler.batches_done_in_epoch
        if distance >= 0:
            cursor.seek(cursor.skipped(cursor.position, distance))
            return
        # The stream runs one way, so going back means walking from its start, which must be the way it came.
        start = Cursor(cursor.curriculum, cursor.shape).position
        earlier = cursor.skipped(start, sampler.consumed_samples // cursor.shape.stride + distance)
        if cursor.skipped(earlier, -distance).encode() != cursor.position.encode():
            raise ConfigError(
                f"skip_first_batches asks for batch {number}, but {number - distance} batches of this epoch are done, "
                "and a run whose settings changed on the way cannot go back.",
                "Leave that call out.",
            )
        sampler.messenger.warn(f"skip_first_batches goes back to batch {number}, so {-distance} batches come again.")
        cursor.seek(earlier)


class _BatchNumbers:
    """Makes `skip_first_batches` land on a batch of the epoch, wherever the loader already is.

    That function wraps a loader's `batch_sampler` to drop the first entries, and builds a plain DataLoader around it.
    So the entries are the numbers of the epoch's batches, the dataset passes them on, and `collate_fn` fetches.
    """

    def __init__(self, loader: AcceleratedLoader) -> None:
        self._loader = loader
        self._batches: Iterator[Any] = iter(())
        self._started = False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        sampler = self._loader.sampler
        epoch = sampler.epoch
        with closing(iter(self._loader)) as self._batches:
            self._started = False
            for number in range(len(self)):
                if sampler.epoch != epoch or epoch >= sampler.num_epochs:
                    return
                yield [number]
            if sampler.epoch == epoch and sampler.batches_done_in_epoch:  # the rest of the epoch was skipped
                self._loader.go_to_batch(len(self))

    def fetch(self, numbers: list[int]) -> Any:
        if not self._started:
            self._loader.go_to_batch(numbers[0])
            self._started = True
        return next(self._batches)


@dataclass(frozen=True)
class _Identity:
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, number: int) -> int:
        return number
