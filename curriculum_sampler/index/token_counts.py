"""The length of each sample in tokens, from an array or from the analyzer's files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.errors import ConfigError, IndexFileError
from curriculum_sampler.index.binidx import smallest_dtype
from curriculum_sampler.index.reader import open_scores
from curriculum_sampler.index.scores import to_numbers
from curriculum_sampler.support.files import Array, digest, pieces
from curriculum_sampler.support.watched import WatchedFile

MAX_LENGTH = 2**31 - 1
_FILE = "seqlen/seqlen_sample_to_metric"


@dataclass(frozen=True)
class TokenCounts:
    origin: str  # how messages name them
    values: Array
    longest: int
    fingerprint: str
    folder: str | None = None
    files: tuple[WatchedFile, ...] = ()

    @cached_property
    def are_all_equal(self) -> bool:
        return bool(self.values.min() == self.longest)

    def check_size(self, num_samples: int) -> None:
        if len(self.values) != num_samples:
            raise ConfigError(
                f"{self.origin} has {len(self.values):,} entries, but the dataset has {num_samples:,} samples.",
                "Give one length per sample of the dataset that you train on.",
            )


def counts_from_array(lengths: Any) -> TokenCounts:
    try:
        values = to_numbers(lengths)
    except ValueError as error:
        raise ConfigError(f"lengths has {error}.", "Give one number of tokens per sample.") from None
    longest, fingerprint = _checked("lengths", values)
    if values.flags.writeable or values.dtype.kind == "f":  # a later change to the user's array must not reach the run
        values = values.astype(smallest_dtype(0, longest))
    return TokenCounts("lengths", values, longest, fingerprint)


def open_counts(folder: str) -> TokenCounts:
    prefix = str(Path(folder, _FILE))
    if not any(Path(prefix + suffix).exists() for suffix in (".idx", ".npy")):
        raise IndexFileError(
            f"metrics_path is {folder}, which has no {_FILE}.idx.",
            f"Run `curriculum-sampler analyze DATA --metric seqlen --tokenizer NAME --output {folder}`, or pass "
            "lengths=.",
        )
    values, files = open_scores(prefix)
    longest, fingerprint = _checked(prefix, values)
    return TokenCounts(prefix, values, longest, fingerprint, str(Path(folder).absolute()), files)


def _checked(origin: str, values: Array) -> tuple[int, str]:
    """The longest, and a digest."""
    longest = 0
    for start, piece in pieces(values):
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


def digest_of_counts(values: Array) -> str:
    """It does not depend on the dtype."""
    digests = []
    for _, piece in pieces(values):
        dtype = "<u2" if piece.max() < 2**16 else "<u4"
        digests.append(digest(piece.astype(dtype, copy=False)))
    return digest(*digests)
