"""Defines what the loader and the analyzer ask of a map-style dataset."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.support.files import Array


def dataset_size(dataset: Any) -> int:
    torch_data = sys.modules.get("torch.utils.data")
    is_stream = torch_data is not None and isinstance(dataset, torch_data.IterableDataset)
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if is_stream or isinstance(dataset, str) or not is_indexable:
        raise ConfigError(
            f"The dataset is a {type(dataset).__name__}.", "Give a map-style one, with len() and indexing."
        )
    return len(dataset)


def is_hugging_face_dataset(dataset: object) -> bool:
    return "datasets" in sys.modules and isinstance(dataset, getattr(sys.modules["datasets"], "Dataset", ()))


def fetch_samples(dataset: Any, ids: list[int]) -> Any:
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many(ids) if fetch_many else [dataset[sample] for sample in ids]


class Joined:
    """Datasets as one. `locate` gives the dataset's number and the local id for each of an array of ids."""

    def __init__(self, parts: list[Any], locate: Callable[[Array], tuple[Array, Array]]) -> None:
        self.parts = parts
        self._locate = locate

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, sample: int) -> Any:
        sample = range(len(self))[sample]  # counts a negative id from the end, and refuses one out of range
        return self.__getitems__([sample])[0]

    def __getitems__(self, ids: list[int]) -> list[Any]:
        numbers, local_ids = self._locate(np.array(ids, np.int64))
        samples: list[Any] = [None] * len(ids)
        for number in np.unique(numbers).tolist():
            slots = np.flatnonzero(numbers == number)
            fetched = fetch_samples(self.parts[number], local_ids[slots].tolist())
            for slot, sample in zip(slots, fetched, strict=True):
                samples[slot] = sample
        return samples
