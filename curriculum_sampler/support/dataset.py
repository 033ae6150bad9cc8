"""What the loader and the analyzer ask of a map-style dataset."""

import sys
from typing import Any

from curriculum_sampler.errors import ConfigError


def dataset_size(dataset: Any) -> int:
    torch_data = sys.modules.get("torch.utils.data")
    is_stream = torch_data is not None and isinstance(dataset, torch_data.IterableDataset)
    if is_stream or isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigError(
            f"The dataset is a {type(dataset).__name__}.", "Give a map-style one, with len() and indexing."
        )
    return len(dataset)


def fetch_samples(dataset: Any, ids: list[int]) -> Any:
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many(ids) if fetch_many else [dataset[sample] for sample in ids]
