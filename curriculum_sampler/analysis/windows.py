"""Scoring the windows or documents of token files with the built-in metrics."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.analysis import text_metrics
from curriculum_sampler.analysis.model_loss import ModelLoss
from curriculum_sampler.analysis.run import Run, read_chunk
from curriculum_sampler.analysis.scoring import Chunk, Metric, Scorer
from curriculum_sampler.analysis.tokens import MOST_TABLED_IDS, Rarity, Tally, Tokenizer, total_of
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.index.reader import open_scores
from curriculum_sampler.index.scored_windows import RECORD_SUFFIX, scored_stretches
from curriculum_sampler.index.writer import index_folder
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.identity import data_digest
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.windows.dataset import TokenWindows
from curriculum_sampler.windows.documents import TokenDocuments
from curriculum_sampler.windows.samples import TokenSamples
from curriculum_sampler.windows.token_file import read_spans

_BATCH_TOKENS = 2**18  # so that the work on a batch stays in the processor's cache
_CHUNK_TOKENS = 2**24
_MODEL_BATCH_TOKENS = 2**13
_MODEL_CHUNK_TOKENS = 2**19  # a model is slow, so a killed run should lose little
_WANTED_CHUNKS = 64
_MOST_SCORED_TOKENS = 2**20  # of a document


def check_suit_windows(names: Sequence[str]) -> None:
    if "flesch" in names:
        raise ConfigError("flesch needs text, and windows hold token ids.", "Use compression, voc, mtld or loss.")


def score_windows(run: Run, data: TokenSamples, model: str | None, device: str | None) -> dict[str, Path]:
    """Write an index for each metric that the run names, and give their folders."""
    ids_as_they_are = Tokenizer(None)
    functions: dict[str, Metric] = {
        "seqlen": _OfSamples(_Each(len)) if data.identity.is_of_documents else _Constant(data.identity.length),
        "compression": _OfWholes(_Each(text_metrics.compression_ratio_of_ids)),
        "mtld": _OfWholes(_Each(text_metrics.mtld_of_ids)),
    }
    identities: list[object] = [list(run.names), "windows", data.identity.length]
    scorers = {name: name for name in functions}  # of the metrics that judge each window by itself
    reader = _Reader(data, _BATCH_TOKENS, _CHUNK_TOKENS)
    if model is not None:
        loss = ModelLoss(model, ids_as_they_are, device)
        functions["loss"] = _OfSamples(loss)
        identities.append(loss.identity)
        scorers["loss"] = digest(loss.identity)
    if "voc" in run.names:
        counted = run.process(_Counter(reader), digest("window counts"), reader.chunks(), "Counting tokens", len(data))
        rarity = Rarity(ids_as_they_are, map(read_chunk, counted))
        functions["voc"] = _OfWholes(rarity if data.identity.is_of_documents else rarity.of_rows)
        identities.append(rarity.identity)
    if model is not None:
        reader = _Reader(data, _MODEL_BATCH_TOKENS, _MODEL_CHUNK_TOKENS)
    kept = {name: _kept_scores(run, name, data, scorers[name]) for name in run.names if name in scorers}
    scorer = _Rescorer(reader, {name: functions[name] for name in run.names}, reader.batch_size, kept)
    file_starts = [stretch.start for _, stretch in data.identity.stretches()]
    chunks = reader.chunks(apart=file_starts if any(kept.values()) else ())
    files = run.process(scorer, digest(identities), chunks, "Scoring", len(data))
    return run.publish(files, {name: data.identity.record(scorers.get(name)) for name in run.names})


def _kept_scores(run: Run, name: str, data: TokenSamples, scorer: str) -> dict[int, Array]:
    """Give the scores that the index to be replaced has for each file, by the file's first window."""
    stem = index_folder(run.output_dir, name) / name
    stretches = scored_stretches(Path(f"{stem}{RECORD_SUFFIX}"), data.identity, scorer)
    if not stretches:
        return {}
    scores, _ = open_scores(f"{stem}_sample_to_metric")
    kept = sum(len(stretch) for stretch, _ in stretches)
    Messenger().info(f"Keeping the {name} scores of {kept:,} windows, and scoring {len(data) - kept:,} new ones.")
    return {stretch.start: scores[start_then : start_then + len(stretch)] for stretch, start_then in stretches}


@dataclass(frozen=True)
class _Rescorer(Scorer):
    """Scores a chunk only for the metrics that have not kept its scores."""

    kept: Mapping[str, Mapping[int, Array]]

    def _kept_of(self, chunk: Chunk) -> dict[str, Array]:
        found = {}
        for name, by_start in self.kept.items():
            starts = list(by_start)
            start = starts[bisect_right(starts, chunk.ids.start) - 1] if starts else None
            if start is not None and start <= chunk.ids.start and chunk.ids.stop <= start + len(by_start[start]):
                found[name] = by_start[start][chunk.ids.start - start : chunk.ids.stop - start]
        return found

    def compute(self, chunk: Chunk) -> tuple[str, list[Array]]:
        scores = self._kept_of(chunk)
        missing = {name: metric for name, metric in self.metrics.items() if name not in scores}
        content = "kept"
        if missing:
            content, computed = Scorer(self.load, missing, self.batch_size).compute(chunk)
            scores |= zip(missing, computed, strict=True)
        return content, [scores[name] for name in self.metrics]


@dataclass(frozen=True)
class _Reader:
    data: TokenSamples
    batch_tokens: int
    chunk_tokens: int

    @property
    def batch_size(self) -> int:
        return self._windows_in(self.batch_tokens)

    def _windows_in(self, tokens: int) -> int:
        return max(1, tokens // (self.data.identity.length + self.data.identity.overlap))

    def chunks(self, apart: Sequence[int] = ()) -> Iterator[Chunk]:
        """A new one also begins at each of the windows `apart`."""
        size = len(self.data)
        wanted_length = min(size // _WANTED_CHUNKS, self._windows_in(self.chunk_tokens))
        length = self.batch_size * max(1, wanted_length // self.batch_size)
        for start, end in pairwise(sorted({*range(0, size, length), *apart, size})):
            yield Chunk(range(start, end))

    def batches(self, chunk: Chunk) -> Iterator[Array]:
        """Give its tokens, each once."""
        for start in range(0, len(chunk.ids), self.batch_size):
            samples = self(chunk, chunk.ids[start : start + self.batch_size]).samples
            yield np.concatenate(samples) if isinstance(samples, list) else samples

    def __call__(self, chunk: Chunk, ids: range) -> "_Batch":
        data = self.data
        if isinstance(data, TokenWindows):
            rows = data.rows(ids)
            return _Batch(rows, rows, np.arange(len(rows)))
        documents = [cast(TokenDocuments, data).document_of(piece) for piece in ids]
        numbers = {span: number for number, span in enumerate(dict.fromkeys(documents))}
        openings = [span._replace(tokens=min(span.tokens, _MOST_SCORED_TOKENS)) for span in numbers]
        return _Batch(read_spans(data.spans_of(ids)), read_spans(openings), np.array([*map(numbers.get, documents)]))


class _Batch(NamedTuple):
    samples: Any  # the rows of an array, or a list of pieces
    wholes: Any  # the same windows, or the pieces' documents
    whole_of_sample: Array


@dataclass(frozen=True)
class _Counter:
    """The first pass of vocabulary rarity: a chunk's distinct tokens and their counts."""

    reader: _Reader

    def content(self, chunk: Chunk) -> str:
        return digest([data_digest(rows) for rows in self.reader.batches(chunk)])

    def compute(self, chunk: Chunk) -> tuple[str, list[Array]]:
        digests = []
        by_id = np.zeros(0, np.int64)
        outside_the_table = []
        for rows in self.reader.batches(chunk):
            digests.append(data_digest(rows))
            if rows.min() < 0 or rows.max() >= MOST_TABLED_IDS:
                outside_the_table.append(Tally(*np.unique(rows.astype(np.int64), return_counts=True)))
                continue
            counts = np.bincount(rows.astype(np.intp).ravel(), minlength=len(by_id))
            counts[: len(by_id)] += by_id
            by_id = counts
        seen = np.flatnonzero(by_id)
        return digest(digests), list(total_of([Tally(seen, by_id[seen]), *outside_the_table]))

    def confirms(self, chunk: Chunk, kept: list[Array]) -> bool:
        return True


@dataclass(frozen=True)
class _Each:
    score: Callable[[Array], float]

    def __call__(self, rows: Any) -> list[float]:
        return [self.score(row) for row in rows]


@dataclass(frozen=True)
class _Constant:
    score: int

    def __call__(self, batch: _Batch) -> Array:
        return np.full(len(batch.samples), self.score)


@dataclass(frozen=True)
class _OfSamples:
    metric: Metric

    def __call__(self, batch: _Batch) -> Any:
        return self.metric(batch.samples)


@dataclass(frozen=True)
class _OfWholes:
    """A piece gets the score of its document, since a short rest would say little of it."""

    metric: Metric

    def __call__(self, batch: _Batch) -> Array:
        return np.asarray(np.asarray(self.metric(batch.wholes))[batch.whole_of_sample])
