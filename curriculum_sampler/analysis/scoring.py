"""Applying metric functions to one chunk of samples, and naming the sample when one fails."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from curriculum_sampler.errors import AnalysisError
from curriculum_sampler.index.scores import first_nan, to_numbers
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.identity import data_digest

Metric: TypeAlias = Callable[[Any], Any]

_KEPT = "Finished chunks are kept for the next run."


@dataclass(frozen=True)
class Chunk:
    ids: range
    # For data from files: the records themselves, and where each one stands.
    records: list[Any] | None = None
    origin: str = ""  # such as "data.csv, line"
    places: list[int] | None = None
    template: object = None  # what its chats are counted under, if it has any

    def name(self, sample: int) -> str:
        if self.places is None:
            return f"sample {sample}"
        return f"sample {sample} ({self.origin} {self.places[sample - self.ids.start]})"


@dataclass(frozen=True)
class Scorer:
    load: Callable[[Chunk, range], Any]  # the batch of these ids
    metrics: Mapping[str, Metric]
    batch_size: int

    def _batches(self, chunk: Chunk) -> Iterator[range]:
        return (chunk.ids[start : start + self.batch_size] for start in range(0, len(chunk.ids), self.batch_size))

    def content(self, chunk: Chunk) -> str:
        digests = [data_digest(self._load(chunk, ids)) for ids in self._batches(chunk)]
        return digest(digests, chunk.template)

    def compute(self, chunk: Chunk) -> tuple[str, list[Array]]:
        """The chunk's content digest, and an array of scores per metric."""
        digests = []
        scores = []
        for ids in self._batches(chunk):
            batch = self._load(chunk, ids)
            digests.append(data_digest(batch))
            scores.append(self.score(chunk, ids, batch))
        return digest(digests, chunk.template), [np.concatenate(parts) for parts in zip(*scores, strict=True)]

    def confirms(self, chunk: Chunk, kept: list[Array]) -> bool:
        """Score the first batch again: a function may depend on things that no digest sees, such as a file."""
        ids = next(self._batches(chunk))
        fresh = self.score(chunk, ids, self._load(chunk, ids))
        return all(np.array_equal(new, old[: len(ids)]) for new, old in zip(fresh, kept, strict=True))

    def _load(self, chunk: Chunk, ids: range) -> Any:
        try:
            return self.load(chunk, ids)
        except AnalysisError:  # it names its file and remedy
            raise
        except Exception as error:
            where = _find_culprit(chunk, ids, lambda one: self.load(chunk, one))
            raise AnalysisError(
                f"Cannot load {where}: {_describe(error)}.",
                "Fix the sample; for samples of unequal length, pass collate_fn, such as collate_fn=list.",
            ) from error

    def score(self, chunk: Chunk, ids: range, batch: Any) -> list[Array]:
        return [self._apply(name, metric, chunk, ids, batch) for name, metric in self.metrics.items()]

    def _apply(self, name: str, metric: Metric, chunk: Chunk, ids: range, batch: Any) -> Array:
        try:
            result = metric(batch)
        except Exception as error:
            where = _find_culprit(chunk, ids, lambda one: metric(self.load(chunk, one)))
            raise AnalysisError(f"Metric {name!r} failed on {where}: {_describe(error)}.", _KEPT) from error
        try:
            if len(ids) == 1 and getattr(result, "ndim", 1) == 0:  # `squeeze()` leaves no axis on a batch of one
                result = result.reshape(1)
            scores = to_numbers(result)
            if len(scores) != len(ids):
                raise ValueError(f"shape {scores.shape}")
        except ValueError as error:
            raise AnalysisError(
                f"Metric {name!r} returned {error} for the {len(ids)} samples from {chunk.name(ids[0])}.",
                "Return one number per sample.",
            ) from None
        place = first_nan(scores)
        if place is not None:
            raise AnalysisError(f"Metric {name!r} is NaN for {chunk.name(ids[place])}.", f"Give it a number. {_KEPT}")
        return scores.copy()  # the function may reuse its buffer


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:300].rstrip('.')}"


def _find_culprit(chunk: Chunk, ids: range, attempt: Callable[[range], Any]) -> str:
    for sample in ids:
        try:
            attempt(range(sample, sample + 1))
        except Exception:
            return chunk.name(sample)
    return f"the batch from {chunk.name(ids[0])} to {chunk.name(ids[-1])}"
