"""`TokenWindows`: token files, cut into the windows that a model is pretrained on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from curriculum_sampler.errors import AnalysisError, whole_number
from curriculum_sampler.index.equal_lengths import equal_lengths
from curriculum_sampler.index.scored_windows import FileIdentity, WindowsIdentity
from curriculum_sampler.support.files import Array, PathLike
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.windows.boundaries import Boundaries
from curriculum_sampler.windows.samples import IGNORED_LABEL, MAX_LENGTH, Part, Paths, TokenSamples
from curriculum_sampler.windows.token_file import Span, TokenFile


class TokenWindows(TokenSamples):
    """A map-style dataset over token files, which are read in place.

    Window `i` of a file is its `length + overlap` tokens from `i * length`, as int64. A shorter rest is dropped.

    Args:
        paths: A path, a URL, a glob or a list of those, or a dict with such a value per source. Files count in the
            order given, and a glob's by name. They are `.npy`, llm.c, Megatron or datatrove files, or bare tokens.
        length: The tokens that a window is trained on, and counts as.
        dtype: The type of the tokens in files that have no header to tell it, such as "uint16".
        overlap: Further tokens, which the next window begins with. With 1, each token has its target.
        key: With "input_ids", an item is a dict with that key and `labels`, as Transformers takes it.
        eos: The token that ends a document. With `key`, an item then has `position_ids`, which start anew with each
            document, and labels of -100 where they are 0.
        storage_options: Keys, an endpoint and the like, which fsspec gets for URLs.
        cache: A folder for the boundaries of documents. By default it is `~/.cache/curriculum_sampler`.
    """

    _sample_word = "window"

    def __init__(
        self,
        paths: Paths | Mapping[str, Paths],
        length: int,
        dtype: DTypeLike | None = None,
        overlap: int = 0,
        key: str | None = None,
        *,
        eos: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
    ) -> None:
        super().__init__(key, eos, cache)
        self.length = whole_number("The window's length", length, 1, MAX_LENGTH)
        self.overlap = whole_number("overlap", overlap, 0, MAX_LENGTH)
        opened = self._open(paths, dtype, storage_options)
        files = [file for file, _ in opened]
        self._check_files(files)
        self._take(Part(file, source, range(self._windows_in(file))) for file, source in opened)
        self._indexed: Boundaries | None = None  # other files need none: a window holds its own `eos`
        if self.eos is not None and key is not None:
            self._indexed = Boundaries.of(files, self.eos, self._cache).only_indexed()
            if self._indexed.files:
                self._indexed.table  # noqa: B018 (so that a damaged index fails here)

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

    def _samples_in(self, part: Part) -> int:
        return len(part.units)

    def _identity(self) -> WindowsIdentity:
        files = []
        for file, source, windows in self._parts:
            content = file.content
            if len(windows) < self._windows_in(file):
                content = content.of_a_part(windows)._replace(tokens=len(windows) * self.length + self.overlap)
            files.append(FileIdentity(file.path, content, source))
        return WindowsIdentity(self.length, self.overlap, tuple(files))

    def _span(self, part: Part, place: int) -> Span:
        return Span(part.file, (part.units.start + place) * self.length, self.length + self.overlap)

    def _item(self, tokens: Array, span: Span) -> Any:
        if self.key is None:
            return tokens
        if self._indexed is None:
            return {self.key: tokens, "labels": tokens.copy()}
        starts = self._document_starts(tokens, span, self._indexed)
        positions = np.arange(len(tokens)) - starts.repeat(np.diff(starts, append=len(tokens)))
        return {self.key: tokens, "labels": np.where(positions == 0, IGNORED_LABEL, tokens), "position_ids": positions}

    def _document_starts(self, tokens: Array, span: Span, indexed: Boundaries) -> Array:
        """Give their places in a window, whose own start counts as one."""
        documents = indexed.documents_of(span.file)
        if documents is None:
            return np.append(0, np.flatnonzero(tokens[:-1] == self.eos) + 1)
        ends = indexed.table.ends[documents.start : documents.stop]
        first, end = ends.searchsorted([span.first + 1, span.first + span.tokens])
        return np.append(0, ends[first:end] - span.first)

    @property
    def lengths(self) -> Array:
        """The sampler's `lengths`: `length` for each window, in no memory.

        With it, an index of other windows is refused.
        """
        return equal_lengths(self.length, len(self), self.identity)

    def rows(self, windows: range) -> Array:
        """Consecutive windows as the rows of one array of integers, in few reads. It is not to be written to."""
        if windows.step != 1 or not 0 <= windows.start < windows.stop <= len(self):
            raise IndexError(f"{windows} is no stretch of the {len(self):,} windows.")
        blocks = []
        window = windows.start
        while window < windows.stop:
            part, place = self._locate(window)
            count = min(windows.stop - window, len(part.units) - place)
            tokens = self._span(part, place)._replace(tokens=count * self.length + self.overlap).read()
            blocks.append(np.lib.stride_tricks.sliding_window_view(tokens, self.length + self.overlap)[:: self.length])
            window += count
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, dtype=np.int64)

    def __repr__(self) -> str:
        return f"<TokenWindows: {len(self):,} windows of {self.length:,} tokens in {len(self._parts):,} files>"
