"""The length of each sample in tokens, from an array or from the analyzer's files."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import ConfigError, IndexFileError
from curriculum_sampler.index.binidx import prefix_of, smallest_dtype
from curriculum_sampler.index.equal_lengths import equal_lengths, is_one_number, windows_of
from curriculum_sampler.index.reader import open_scores
from curriculum_sampler.index.scored_windows import WindowsIdentity
from curriculum_sampler.index.scores import to_numbers
from curriculum_sampler.support.files import Array, digest, pieces
from curriculum_sampler.support.remote import is_url
from curriculum_sampler.support.watched import WatchedFile

MAX_LENGTH = 2**31 - 1
_FILE = "seqlen/seqlen_sample_to_metric"


class StoredRows(NamedTuple):
    """Stands in for `lengths`, where a sample's tokens do not tell the room that it takes in a batch."""

    tokens: Any  # without padding
    widths: tuple[Any, ...]  # as stored, of each side that is padded by itself: the inputs, and a decoder's labels


@dataclass(frozen=True)
class TokenCounts:
    origin: str  # how messages name them
    values: Array
    longest: int
    fingerprint: str
    folder: str | None = None
    files: tuple[WatchedFile, ...] = ()
    widths: tuple[Array, ...] = ()  # as in `StoredRows`; none where they are the values
    windows: WindowsIdentity | None = None  # where these are the lengths of token files' samples

    @property
    def of_inputs(self) -> Array:
        """Give the inputs' stored lengths, by which a state knows the data."""
        return self.widths[0] if self.widths else self.values

    @property
    def are_pairs(self) -> bool:
        return len(self.widths) == 2

    def as_argument(self, ids: Array | slice = slice(None)) -> Any:
        if not self.widths:
            return self.values[ids]
        return StoredRows(self.values[ids], tuple(side[ids] for side in self.widths))

    @cached_property
    def shortest(self) -> int:
        return self.longest if is_one_number(self.values) else int(self.values.min())

    @property
    def are_all_equal(self) -> bool:
        return self.shortest == self.longest

    def check_size(self, num_samples: int) -> None:
        if len(self.values) != num_samples:
            raise ConfigError(
                f"{self.origin} has {len(self.values):,} entries, but the dataset has {num_samples:,} samples.",
                "Give one length per sample of the dataset that you train on.",
            )


def counts_from_array(lengths: Any) -> TokenCounts:
    """Take a number for each sample, a pair of them for an encoder and a decoder, or `StoredRows`."""
    if _are_pairs(lengths):
        sides = [_plain_counts(side).values for side in np.asarray(lengths).T]
        lengths = StoredRows(np.add(*sides, dtype=np.int64), tuple(sides))
    if not isinstance(lengths, StoredRows):
        return _plain_counts(lengths)
    widths = [_plain_counts(side) for side in lengths.widths]
    counts = _plain_counts(lengths.tokens)
    return replace(counts, fingerprint=widths[0].fingerprint, widths=tuple(side.values for side in widths))


def _are_pairs(lengths: Any) -> bool:
    if isinstance(lengths, list | tuple) and not isinstance(lengths, StoredRows):
        return bool(lengths) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in lengths)
    return tuple(getattr(lengths, "shape", ()))[1:] == (2,)


def _plain_counts(lengths: Any) -> TokenCounts:
    try:
        values = to_numbers(lengths)
    except ValueError as error:
        raise ConfigError(f"lengths has {error}.", "Give one number of tokens per sample, or a pair.") from None
    longest, fingerprint = _checked("lengths", values)
    if is_one_number(values):
        values = equal_lengths(longest, len(values), windows_of(lengths))
    elif values.flags.writeable or values.dtype.kind == "f":
        values = values.astype(smallest_dtype(0, longest))  # a later change to the user's array must not reach the run
    return TokenCounts("lengths", values, longest, fingerprint, windows=windows_of(lengths))


def open_counts(folder: str) -> TokenCounts:
    prefix = prefix_of(f"{folder.rstrip('/')}/{_FILE}" if is_url(folder) else Path(folder, _FILE))
    if not any(Path(prefix + suffix).exists() for suffix in (".idx", ".npy")):
        raise IndexFileError(
            f"metrics_path is {folder}, which has no {_FILE}.idx.",
            f"Run `curriculum-sampler analyze DATA --metric seqlen --tokenizer NAME --output {folder}`, or pass "
            "lengths=.",
        )
    values, files = open_scores(prefix)
    longest, fingerprint = _checked(prefix, values)
    absolute = folder if is_url(folder) else str(Path(folder).absolute())
    return TokenCounts(prefix, values, longest, fingerprint, absolute, files)


def _checked(origin: str, values: Array) -> tuple[int, str]:
    """The longest, and a digest."""
    longest = 0
    for start, piece in pieces(values[:1] if is_one_number(values) else values):
        high = piece.max().item()
        is_in_range = 0 <= piece.min().item() <= high <= MAX_LENGTH
        if not is_in_range or (piece.dtype.kind == "f" and (piece % 1).any()):
            wide = piece.astype(np.float64)
            is_a_length = (wide >= 0) & (wide <= MAX_LENGTH) & (np.floor(wide) == wide)
            sample = start + int(is_a_length.argmin())
            raise ConfigError(
                f"{origin} gives sample {sample} a length of {values[sample]}.",
                f"Give whole numbers of tokens, from 0 to {MAX_LENGTH:,}.",
            )
        longest = max(longest, int(high))
    return longest, digest_of_counts(values)


def total_of_counts(values: Array) -> int:
    if is_one_number(values):
        return int(values[0]) * len(values)
    return int(values.sum(dtype=np.int64))


def digest_of_counts(values: Array) -> str:
    """Give a digest that depends neither on the dtype, nor on whether equal counts are written out."""
    if is_one_number(values):
        return digest(*(_digest_of_equal(int(values[0]), len(piece)) for _, piece in pieces(values)))
    return digest(*(_digest_of_piece(piece) for _, piece in pieces(values)))


def _digest_of_piece(piece: Array) -> str:
    return digest(piece.astype(_digested_dtype(piece.max()), copy=False))


@lru_cache
def _digest_of_equal(length: int, count: int) -> str:
    return digest(np.full(count, length, _digested_dtype(length)))


def _digested_dtype(longest: int) -> str:
    return "<u2" if longest < 2**16 else "<u4"
