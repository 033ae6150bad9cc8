"""Seeding the global generators per batch, so that random augmentations resume exactly."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from curriculum_sampler.support.dataset import fetch_samples
from curriculum_sampler.support.files import digest


def seed_for(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)


@dataclass(frozen=True)
class SeededBatches:
    """A dataset whose keys are (ids, seed) and whose items are whole batches, so that collators are seeded too."""

    dataset: Any
    collate_fn: Callable[[Any], Any]

    def __getitem__(self, key: tuple[int, list[int]]) -> Any:
        seed, ids = key  # the seed comes first, since Axolotl's fetcher takes a key that begins with a list apart
        in_worker = get_worker_info() is not None
        # A GPU is not started just to seed it. A worker's seed waits for that start.
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        # Outside a worker these are the training loop's generators, which must come out as they went in.
        with nullcontext() if in_worker else _keeping_generators(gpus):
            random.seed(seed)
            np.random.seed([seed % 2**32, seed >> 32])
            torch.default_generator.manual_seed(seed)
            if gpus or (in_worker and torch.version.cuda):
                torch.cuda.manual_seed(seed)
            return self.collate_fn(fetch_samples(self.dataset, ids))


@contextmanager
def _keeping_generators(gpus: list[int]) -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def as_is(batch: Any) -> Any:
    return batch


def init_worker(users_function: Callable[[int], Any] | None, worker_id: int) -> None:
    """Show the worker the user's dataset, and not `SeededBatches`, in `get_worker_info`."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # it is frozen
    if users_function is not None:
        users_function(worker_id)
