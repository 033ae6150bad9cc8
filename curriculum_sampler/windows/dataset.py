"""`TokenWindows`: token files, cut into the windows that a model is pretrained on."""

import operator
import weakref
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from curriculum_sampler.errors import AnalysisError, ConfigError, show, whole_number
from curriculum_sampler.index.equal_lengths import equal_lengths
from curriculum_sampler.index.scored_windows import FileIdentity, WindowsIdentity
from curriculum_sampler.support.files import Array, PathLike
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.windows.paths import paths_by_source
from curriculum_sampler.windows.token_file import TokenFile, close_files, open_token_file

Paths: TypeAlias = PathLike | Sequence[PathLike]

MAX_WINDOW = 2**24
_INT64 = np.dtype(np.int64)


class Location(NamedTuple):
    path: str
    start: int  # in tokens


class TokenWindows:
    """A map-style dataset over token files, which are read in place.

    Window `i` of a file is its `length + overlap` tokens from `i * length`, as int64. A shorter rest is dropped.

    Args:
        paths: A path, a glob or a list of those, or a dict with such a value per source. Files count in the order
            given, and a glob's by name. They are `.npy`, llm.c or Megatron files, or bare arrays of tokens.
        length: The tokens that a window is trained on, and counts as.
        dtype: Of the files that have no header to tell it, such as "uint16".
        overlap: Further tokens, which the next window begins with. With 1, each token has its target.
        key: With "input_ids", an item is a dict with that key and `labels`, as Transformers takes it.
    """

    def __init__(
        self,
        paths: Paths | Mapping[str, Paths],
        length: int,
        dtype: DTypeLike | None = None,
        overlap: int = 0,
        key: str | None = None,
    ) -> None:
        self.length = whole_number("The window's length", length, 1, MAX_WINDOW)
        self.overlap = whole_number("overlap", overlap, 0, MAX_WINDOW)
        if key is not None and not isinstance(key, str):
            raise ConfigError(f"key is {show(key)}.", 'Give a name, such as "input_ids", or None for bare arrays.')
        self.key = key
        bare_dtype = _integer_dtype(dtype)
        opened = {
            source: [open_token_file(path, bare_dtype) for path in own]
            for source, own in paths_by_source(paths).items()
        }
        every_file = [file for files in opened.values() for file in files]
        self._check_files(every_file)

        self._files = [file for file in every_file if self._windows_in(file)]
        self._starts = list(accumulate(map(self._windows_in, self._files), initial=0))
        self._size = self._starts[-1]
        self._sizes = {name: sum(map(self._windows_in, files)) for name, files in opened.items() if name is not None}
        identities = tuple(
            FileIdentity(file.path, file.content, source)
            for source, files in opened.items()
            for file in files
            if self._windows_in(file)
        )
        self.identity = WindowsIdentity(self.length, self.overlap, identities)
        weakref.finalize(self, close_files)

    def _windows_in(self, file: TokenFile) -> int:
        return max(0, (file.content.tokens - self.overlap) // self.length)

    def _check_files(self, files: list[TokenFile]) -> None:
        for file in files:
            row_length = file.header.row_length
            if row_length is not None and (row_length != self.length or self.overlap):
                raise AnalysisError(
                    f"{file.path} holds a table with rows of {row_length:,} tokens, and the windows are not its rows.",
                    f"Use a length of {row_length} and no overlap, or save array.ravel() to join the rows.",
                )
        short = [file for file in files if not self._windows_in(file)]
        if not short:
            return
        problem = (
            f"{short[0].path} has {short[0].content.tokens:,} tokens, too few for a window of "
            f"{self.length + self.overlap:,}"
        )
        if len(short) == len(files):
            raise AnalysisError(f"There are no windows: {problem}.", "Use a shorter window, or longer files.")
        Messenger().info(f"{problem}. {len(short):,} of the {len(files):,} files are that short, and give none.")

    @property
    def sources(self) -> dict[str, int] | None:
        """For the sampler: each source's number of windows. None where the paths have no names."""
        return dict(self._sizes) or None

    @property
    def lengths(self) -> Array:
        """For the sampler: `length` for each window, in no memory. With it, an index of other windows is refused."""
        return equal_lengths(self.length, self._size, self.identity)

    def __len__(self) -> int:
        return self._size

    def where(self, window: int) -> Location:
        """Give the file that a window is in, as `path`, and the number of its first token there, as `start`."""
        file, first_token = self._locate(window)
        return Location(file.path, first_token)

    def _locate(self, window: int) -> tuple[TokenFile, int]:
        place = operator.index(window)
        if place < 0:
            place += self._size
        if not 0 <= place < self._size:
            raise IndexError(f"There is no window {window} among {self._size:,}.")
        number = bisect_right(self._starts, place) - 1
        return self._files[number], (place - self._starts[number]) * self.length

    def __getitem__(self, window: int) -> Any:
        file, first_token = self._locate(window)
        tokens = file.read(first_token, self.length + self.overlap).astype(_INT64)
        if self.key is None:
            return tokens
        return {self.key: tokens, "labels": tokens.copy()}

    def rows(self, windows: range) -> Array:
        """Consecutive windows as the rows of one array of integers, in few reads. It is not to be written to."""
        if windows.step != 1 or not 0 <= windows.start < windows.stop <= self._size:
            raise IndexError(f"{windows} is no stretch of the {self._size:,} windows.")
        parts = []
        place = windows.start
        while place < windows.stop:
            number = bisect_right(self._starts, place) - 1
            count = min(windows.stop, self._starts[number + 1]) - place
            first_token = (place - self._starts[number]) * self.length
            tokens = self._files[number].read(first_token, count * self.length + self.overlap)
            parts.append(np.lib.stride_tricks.sliding_window_view(tokens, self.length + self.overlap)[:: self.length])
            place += count
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=_INT64)

    def __repr__(self) -> str:
        return f"<TokenWindows: {self._size:,} windows of {self.length:,} tokens in {len(self._files):,} files>"


def _integer_dtype(given: Any) -> np.dtype[Any] | None:
    if given is None:
        return None
    try:
        dtype: np.dtype[Any] | None = np.dtype(given)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in "iu":
        raise ConfigError(f"dtype is {show(given)}.", 'Give an integer type of NumPy, such as "uint16" or "uint32".')
    return dtype
