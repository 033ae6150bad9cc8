"""Taking part in Accelerate's `skip_first_batches`, which older Trainers also call.

That function wraps a loader's `batch_sampler` to drop the first entries, and builds a plain DataLoader around it. So
our entries are the numbers of the epoch's batches, the dataset passes them on, and `collate_fn` fetches the real batch.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch

from curriculum_sampler.support.callers import is_called_from


class Skippable(Sized):
    """A subclass sets `dataset`."""

    prefetch_factor = None
    _batches: Iterator[Any] | None = None

    def numbers(self) -> Iterator[int]:
        """The batches of an epoch, of which the first are then dropped."""
        return iter(range(len(self)))

    @abstractmethod
    def begin_at(self, number: int) -> Iterator[Any]:
        """The batches from the first that was not dropped."""

    @property
    def dataset(self) -> Any:
        """Give the dataset.

        That function reads it as a user would, and has no hook, so only the caller tells them apart.
        """
        if is_called_from("accelerate.data_loader", "skip_first_batches"):
            return _Identity(len(self._dataset))
        return self._dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._dataset = dataset

    @property
    def batch_sampler(self) -> "_BatchNumbers":
        return _BatchNumbers(self)

    @property
    def generator(self) -> torch.Generator:
        """Give a generator. Without one, a DataLoader draws from torch's global generator, and changes dropout."""
        return torch.Generator(torch.get_default_device())

    def collate_fn(self, numbers: list[int]) -> Any:
        self._batches = self._batches or self.begin_at(numbers[0])
        return next(self._batches)


@dataclass(frozen=True)
class _BatchNumbers:
    loader: Any

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[list[int]]:
        self.loader._batches = None
        try:
            yield from ([number] for number in self.loader.numbers())
        finally:
            self.loader._batches = None  # which closes it


@dataclass(frozen=True)
class _Identity:
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, number: int) -> int:
        return number
