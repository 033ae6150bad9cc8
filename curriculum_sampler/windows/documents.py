"""`TokenDocuments`: token files as their documents, for a packed budget to fill rows with."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from curriculum_sampler.errors import AnalysisError, ConfigError, whole_number
from curriculum_sampler.index.binidx import smallest_dtype
from curriculum_sampler.index.equal_lengths import lengths_of_pieces
from curriculum_sampler.index.scored_windows import FileIdentity, WindowsIdentity
from curriculum_sampler.index.scores import to_numbers
from curriculum_sampler.support.files import Array, PathLike
from curriculum_sampler.windows.boundaries import Boundaries
from curriculum_sampler.windows.collator import RowCollator
from curriculum_sampler.windows.samples import MAX_LENGTH, Part, Paths, TokenSamples
from curriculum_sampler.windows.token_file import Span


class _Pieces(NamedTuple):
    """Holds the pieces of all documents of all files, numbered in turn."""

    starts: Array  # in tokens from the start of the file
    lengths: Array
    firsts: Array  # the number of each document's first piece, and then the number of all


class TokenDocuments(TokenSamples):
    """A map-style dataset of the documents in token files. A sample is a piece, as int64.

    Only a document over `max_length` is cut, into pieces of that length and a rest. No token is lost.

    Args:
        paths, dtype, storage_options, cache: As for `TokenWindows`.
        max_length: The most tokens in a piece.
        eos: The token that ends a document. A file with a Megatron or datatrove index needs none.
        key: With "input_ids", an item is a dict with that key and `labels`.
    """

    _sample_word = "piece"

    def __init__(
        self,
        paths: Paths | Mapping[str, Paths],
        max_length: int,
        dtype: DTypeLike | None = None,
        eos: int | None = None,
        key: str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
    ) -> None:
        super().__init__(key, eos, cache)
        self.max_length = whole_number("max_length", max_length, 1, MAX_LENGTH)
        opened = self._open(paths, dtype, storage_options)
        self._boundaries = Boundaries.of([file for file, _ in opened], self.eos, self._cache)
        firsts = self._boundaries.table.firsts.tolist()
        self._take(Part(file, source, range(*firsts[place : place + 2])) for place, (file, source) in enumerate(opened))
        if not len(self):
            raise AnalysisError(f"There are no documents: {opened[0][0].path} has no tokens.", "Check the paths.")
        self._check_eos_is_there()

    def _check_eos_is_there(self) -> None:
        indexed = set(self._boundaries.only_indexed().files)
        scanned = [part for part in self._parts if part.file not in indexed]
        if not scanned or any(len(part.units) > 1 for part in scanned):
            return
        last_tokens = (Span(part.file, part.file.content.tokens - 1, 1).read() for part in scanned)
        if not any(last[0] == self.eos for last in last_tokens):
            raise ConfigError(
                f"eos is {self.eos:,}, and no file holds that token, such as {scanned[0].file.path}.",
                "Give the id that ends each document. For files without one, use TokenWindows.",
            )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_pieces"}

    @cached_property
    def _pieces(self) -> _Pieces:
        return _Pieces(*self._boundaries.kept(["pieces", self.max_length], self._cut_into_pieces))

    def _cut_into_pieces(self) -> list[Array]:
        ends, firsts_of_files = self._boundaries.table
        starts = np.append(0, ends[:-1])[: len(ends)]
        starts[firsts_of_files[firsts_of_files < len(ends)]] = 0
        counts = -((starts - ends) // self.max_length)
        firsts = np.append(0, counts.cumsum())
        places_in_document = np.arange(firsts[-1]) - firsts[:-1].repeat(counts)
        piece_starts = starts.repeat(counts) + places_in_document * self.max_length
        lengths = np.minimum(ends.repeat(counts) - piece_starts, self.max_length)
        return [piece_starts, lengths.astype(smallest_dtype(0, self.max_length)), firsts]

    def _pieces_of(self, documents: range) -> slice:
        firsts = self._pieces.firsts
        return slice(firsts.item(documents.start), firsts.item(documents.stop))

    def _samples_in(self, part: Part) -> int:
        pieces = self._pieces_of(part.units)
        return int(pieces.stop - pieces.start)

    def _identity(self) -> WindowsIdentity:
        files = []
        for part in self._parts:
            content = part.file.content
            whole = self._boundaries.documents_of(part.file) or part.units
            if len(part.units) < len(whole):
                content = content.of_a_part(range(part.units.start - whole.start, part.units.stop - whole.start))
            files.append(FileIdentity(part.file.path, content, part.source, self._samples_in(part)))
        return WindowsIdentity(self.max_length, 0, tuple(files))

    def _span(self, part: Part, place: int) -> Span:
        starts, lengths, firsts = self._pieces
        piece = firsts.item(part.units.start) + place
        return Span(part.file, starts.item(piece), lengths.item(piece))

    def _item(self, tokens: Array, span: Span) -> Any:
        return tokens if self.key is None else {self.key: tokens, "labels": tokens.copy()}

    @property
    def lengths(self) -> Array:
        """The sampler's `lengths`: the tokens of each piece. With them, an index of other pieces is refused."""
        lengths = self._pieces.lengths
        if len(self) < len(lengths):
            own = [self._pieces_of(part.units) for part in self._parts]
            name = ["lengths", self.max_length, [(each.start, each.stop) for each in own]]
            (lengths,) = self._boundaries.kept(name, lambda: [np.concatenate([lengths[each] for each in own])])
        return lengths_of_pieces(lengths, self.identity)

    @property
    def num_documents(self) -> int:
        """The number of its documents. An empty one of a Megatron file counts, and has no piece."""
        return len(self._pieces.firsts) - 1 if self._is_whole else sum(len(part.units) for part in self._parts)

    @property
    def _is_whole(self) -> bool:
        return len(self) == len(self._pieces.lengths)

    def per_piece(self, scores: Any) -> Array:
        """Give each piece the score or weight of its document. After `split`, those of all documents will also do."""
        try:
            values = to_numbers(scores)
        except ValueError as error:
            raise ConfigError(f"The scores for per_piece have {error}.", "Give one number per document.") from None
        counts = np.diff(self._pieces.firsts)
        own = np.concatenate([np.arange(part.units.start, part.units.stop) for part in self._parts])
        if len(values) == len(counts):
            values = values[own]
        elif len(values) != len(own):
            raise ConfigError(
                f"per_piece got {len(values):,} scores, and there are {self.num_documents:,} documents.",
                "Give one for each document, in the order of the files.",
            )
        return values.repeat(counts[own])

    def document_of(self, piece: int) -> Span:
        """Give the whole document that a piece is of, for scoring."""
        part, place = self._locate(piece)
        starts, _, firsts = self._pieces
        document = int(firsts.searchsorted(firsts.item(part.units.start) + place, "right")) - 1
        start = starts.item(firsts.item(document))
        return Span(part.file, start, self._boundaries.table.ends.item(document) - start)

    def collator(self, pad_to: int | None = None, *, flash_attention: bool = False) -> RowCollator:
        """Give a `collate_fn` that joins a batch into one row, with `input_ids`, `labels` and `position_ids`.

        Args:
            pad_to: The tokens of every row. Padding has labels of -100.
            flash_attention: Whether to add `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
        """
        width = None if pad_to is None else whole_number("pad_to", pad_to, 1, MAX_LENGTH)
        return RowCollator(width, self.max_length, self.eos or 0, self.key, flash_attention)

    def __repr__(self) -> str:
        return (
            f"<TokenDocuments: {len(self):,} pieces of {self.num_documents:,} documents in {len(self._parts):,} files>"
        )
