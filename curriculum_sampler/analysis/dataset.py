"""Scoring a map-style dataset with the user's functions, or token windows with the built-in metrics."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from curriculum_sampler.analysis.built_in import checked_names
from curriculum_sampler.analysis.notices import warn_of_index_field
from curriculum_sampler.analysis.run import read_array, start_run
from curriculum_sampler.analysis.scoring import Chunk, Metric, Scorer
from curriculum_sampler.analysis.windows import check_suit_windows, score_windows
from curriculum_sampler.errors import ConfigError, show, whole_number
from curriculum_sampler.support.dataset import dataset_size, fetch_samples
from curriculum_sampler.support.files import Array, PathLike, digest
from curriculum_sampler.support.identity import code_digest
from curriculum_sampler.windows.samples import TokenSamples

_WANTED_CHUNKS = 64
_LARGEST_CHUNK = 2**16
_FEWEST_BATCHES_PER_CHUNK = 8
_NO_INDEX = -1


def analyze(
    dataset: Any,
    metrics: Mapping[str, Metric] | Sequence[str],
    output_dir: PathLike,
    batch_size: int = 256,
    num_workers: int = 0,
    collate_fn: Callable[[Any], Any] | None = None,
    *,
    overwrite: bool = False,
    progress: bool = True,
    distributed: bool = True,
    version: str | None = None,
    model: str | None = None,
    device: str | None = None,
) -> dict[str, Path]:
    """Score every sample in one pass, write an index per metric, and return their folders.

    Args:
        metrics: By name, functions from a collated batch to one number per sample. Low is easy. For a
            `TokenWindows` or `TokenDocuments`, also a list of the names of built-in metrics.
        collate_fn: By default torch's, or for `TokenDocuments` a list of the pieces.
        overwrite: Replace indexes that exist.
        distributed: Divide the work among the job's ranks, which must all make this call.
        version: Names the functions, in place of a digest of their code and values, when chunks are reused.
        model, device: For the built-in metric `loss`: a causal language model's hub name or folder, and where it runs.
    """
    size = dataset_size(dataset)
    batch_size = whole_number("batch_size", batch_size, 1, 2**31)
    windows = dataset.identity if isinstance(dataset, TokenSamples) else None
    if windows is not None and _are_names(metrics):
        names = checked_names(metrics, model, num_workers)
        check_suit_windows(names)
        with start_run(names, output_dir, num_workers, overwrite, progress, distributed) as run:
            return score_windows(run, dataset, model, device)
    if not isinstance(metrics, Mapping) or not metrics or not all(map(callable, metrics.values())):
        raise ConfigError(
            f"metrics is {show(metrics)}.",
            "Give a dict of names and functions. For a list of built-in metrics, give a TokenWindows, or call "
            "analyze_files.",
        )
    if model is not None:
        raise ConfigError("model is for the built-in metric loss.", "Leave it out.")
    if collate_fn is None and windows is not None and windows.is_of_documents:
        collate_fn = list
    chunks = _chunks(size, batch_size)
    scorer = _NotingIndexField(_Batches(dataset, collate_fn), metrics, batch_size)
    functions_identity = version or code_digest(list(metrics.values()))
    settings = digest([*map(str, metrics), "index field"], batch_size, functions_identity)
    with start_run(list(metrics), output_dir, num_workers, overwrite, progress, distributed) as run:
        files = run.process(scorer, settings, chunks, "Scoring", size)
        if run.team.rank == 0:
            _compare_index_field(files, len(metrics))
        return run.publish(files, None if windows is None else dict.fromkeys(metrics, windows.record()))


def _are_names(metrics: object) -> TypeGuard[Sequence[str]]:
    return isinstance(metrics, Sequence) and all(isinstance(name, str) for name in metrics)


def _chunks(size: int, batch_size: int) -> Iterator[Chunk]:
    """Cut the dataset into chunks. Each but the last holds whole batches."""
    wanted_length = min(size // _WANTED_CHUNKS, _LARGEST_CHUNK)
    length = batch_size * max(wanted_length // batch_size, _FEWEST_BATCHES_PER_CHUNK)
    for start in range(0, size, length):
        yield Chunk(range(start, min(start + length, size)))


def _compare_index_field(files: list[Path], array_number: int) -> None:
    start = 0
    for file in files:
        stated = read_array(file, array_number)
        positions = np.arange(start, start + len(stated))
        differs = (stated != _NO_INDEX) & (stated != positions)
        if differs.any():
            place = int(differs.argmax())
            warn_of_index_field(start + place, stated[place])
            return
        start += len(stated)


@dataclass(frozen=True)
class _NotingIndexField(Scorer):
    """Adds each sample's `index` field to a chunk's scores, so that workers and ranks hand it on."""

    def score(self, chunk: Chunk, ids: range, batch: Any) -> list[Array]:
        stated: Array = np.full(len(ids), _NO_INDEX, np.int8)
        with suppress(Exception):  # it is no field of ours, and may hold anything
            field = _index_field(batch)
            if field is not None:
                whole_numbers = np.asarray(field).astype(np.int64, casting="same_kind")
                stated = whole_numbers.reshape(len(ids), -1)[:, 0]
        return [*super().score(chunk, ids, batch), stated]


def _index_field(batch: Any) -> Any:
    """Give the `index` field of a collated batch or a list of rows."""
    if isinstance(batch, Mapping):
        return batch.get("index")
    if isinstance(batch, list) and "index" in batch[0].keys():  # noqa: SIM118 (`in` would search a tensor)
        return [row["index"] for row in batch]
    return None


@dataclass(frozen=True)
class _Batches:
    dataset: Any
    collate_fn: Callable[[Any], Any] | None

    def __call__(self, chunk: Chunk, ids: range) -> Any:
        dataset = self.dataset
        if self.collate_fn is not None:
            return self.collate_fn(fetch_samples(dataset, list(ids)))
        if "torch" not in sys.modules and find_spec("torch") is None:
            return fetch_samples(dataset, list(ids))
        import torch
        from torch.utils.data import TensorDataset, default_collate

        # One slice gives what collating the rows would. It is copied, since a metric may change its batch.
        rows = slice(ids.start, ids.stop)
        if isinstance(dataset, torch.Tensor):
            return dataset[rows].clone()
        if type(dataset) is TensorDataset:
            return [tensor[rows].clone() for tensor in dataset.tensors]
        if isinstance(dataset, np.ndarray) and dataset.dtype.kind in "biuf":
            return torch.from_numpy(np.array(dataset[rows]))
        return default_collate(fetch_samples(dataset, list(ids)))
