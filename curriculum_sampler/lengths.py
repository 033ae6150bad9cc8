"""Length curricula, as `post_process` hooks: the difficulty of a metric is the sequence length."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import ConfigError, suggest
from curriculum_sampler.index.scored_windows import WindowsIdentity
from curriculum_sampler.plans.truncation import Truncation, no_length_error
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.nested import Leaf, is_values, leaves, map_leaves

_MASK = "attention_mask"
# What a padding-free batch says of its samples, as the starts of these keys: where each begins, and the longest.
_BOUNDS = ("cu_seq_lens", "cu_seqlens")
_LONGEST = ("max_length_", "max_seqlen")


class Cutting(NamedTuple):
    """Holds what a loader and the hooks in its `post_process` tell each other."""

    made: set[Truncation]
    windows: WindowsIdentity | None = None  # that the rows are


_CUTTING: ContextVar[Cutting] = ContextVar("cutting")


def truncate(metric: str, keys: Collection[Any] | None = None) -> Callable[[Any, Mapping[str, Any]], Any]:
    """A hook that keeps the first tokens of each sample, wherever an `attention_mask` says that the padding is.

    The batch is a tensor, or tuples, lists and dicts of tensors, with sequences along the second axis. `keys` names
    the entries that are sequences; by default they are those as wide as `input_ids`, or else as the widest.
    """
    return _Shorten(metric, keys, keep_all_tokens=False)


def reshape(metric: str, keys: Collection[Any] | None = None) -> Callable[[Any, Mapping[str, Any]], Any]:
    """A hook that cuts each row into as many shorter rows as fit, dropping the rest.

    Entries with one value per row, such as class labels, are repeated to match. Otherwise as `truncate`.
    """
    return _Shorten(metric, keys, keep_all_tokens=True)


def truncation_of(hook: object) -> Truncation | None:
    """Give what a `post_process` is known to do to lengths."""
    return Truncation(hook.metric, hook.keep_all_tokens) if isinstance(hook, _Shorten) else None


@contextmanager
def noting_cuts(windows: WindowsIdentity | None) -> Iterator[set[Truncation]]:
    """Collect those that are made in here, also from inside a function of the user's."""
    cutting = Cutting(set(), windows)
    token = _CUTTING.set(cutting)
    try:
        yield cutting.made
    finally:
        _CUTTING.reset(token)


class _RowCut(NamedTuple):
    """Says how each of a batch's `rows`, of `width` tokens, becomes `parts` rows of `length` and their `overlap`."""

    rows: int
    width: int
    length: int
    parts: int
    overlap: int


@dataclass(frozen=True)
class _Shorten:  # pickled loaders name this class and its fields
    metric: str
    keys: Collection[Any] | None
    keep_all_tokens: bool

    def __call__(self, batch: Any, state: Mapping[str, Any]) -> Any:
        difficulties = state["current_difficulties"]
        if not difficulties:  # the curriculum is off
            return batch
        length = self._length_in(difficulties)
        entries = [leaf for leaf in leaves(Leaf(batch)) if leaf.value is not None]
        model = self._model_among(entries)
        rows, width = model.value.shape[:2]
        cutting = _CUTTING.get(Cutting(set()))
        windows = cutting.windows
        windows = None if windows is None or windows.is_of_documents else windows
        overlap = windows.overlap if windows is not None and width == windows.length + windows.overlap else 0
        if length + overlap >= width:
            return batch
        cutting.made.add(Truncation(self.metric, self.keep_all_tokens))

        may_cut_samples = rows == 1 and not self.keep_all_tokens and windows is None  # a window is one sample
        bounds = next((leaf for leaf in entries if str(leaf.key).startswith(_BOUNDS)), None)
        if bounds is not None and (self.keep_all_tokens or rows > 1 or bounds.value[-1] != width):
            raise ConfigError(
                f"The batch is padding-free: it has {bounds.key}, which cutting its rows would leave wrong.",
                "Use truncate on one flat row with no padding at its end, or use a collator that pads.",
            )
        edges = _sample_edges(model, bounds) if may_cut_samples else None
        if edges is not None:
            return map_leaves(Leaf(batch), partial(self._cut_samples, edges, length))
        parts = (width - overlap) // length if self.keep_all_tokens else 1
        return map_leaves(Leaf(batch), partial(self._cut_rows, _RowCut(rows, width, length, parts, overlap)))

    def _length_in(self, difficulties: Mapping[str, Any]) -> int:
        if self.metric not in difficulties:
            raise ConfigError(
                f"There is no metric {self.metric!r} to take a length from.", suggest(self.metric, difficulties)
            )
        length = int(difficulties[self.metric])
        if length < 1:
            raise no_length_error(self.metric, length)
        return length

    def _model_among(self, entries: list[Leaf]) -> Leaf:
        """The entry whose shape says what a sequence is."""
        tables = [leaf for leaf in entries if self._may_be_sequences(leaf)]
        if not tables:
            raise ConfigError(
                f"The batch has no tensor of sequences to shorten (keys={self.keys}).", "Pad it into one."
            )
        by_key = {leaf.key: leaf for leaf in tables}
        return by_key.get("input_ids") or max(tables, key=lambda leaf: leaf.value.shape[1])

    def _may_be_sequences(self, leaf: Leaf) -> bool:
        return getattr(leaf.value, "ndim", 0) >= 2 and (self.keys is None or leaf.key in self.keys)

    def _token_axes(self, leaf: Leaf, width: int) -> list[int]:
        """The axes that run over tokens. A mask from token to token has its last two, unless one is broadcast."""
        if not self._may_be_sequences(leaf):
            return []
        shape = tuple(leaf.value.shape)
        is_mask = str(leaf.key).endswith(("mask", "bias")) or shape[1:] == (1, width, width)
        if is_mask and len(shape) > 2 and shape[-2:] in ((width, width), (1, width)):
            return [axis for axis in (len(shape) - 2, len(shape) - 1) if shape[axis] == width]
        if leaf.key == "position_ids" and len(shape) > 2 and shape[-1] == width:
            raise ConfigError(
                f"position_ids has the shape {shape}, with rows on an unknown axis.",
                "Leave it to the model, or shorten the samples in the collator.",
            )
        return [1] if shape[1] == width else []

    def _cut_rows(self, cut: _RowCut, leaf: Leaf) -> Any:
        axes = self._token_axes(leaf, cut.width)
        return _cut_sequences(leaf, axes, cut) if axes else _repeated_for_parts(leaf.value, cut)

    def _cut_samples(self, edges: Array, length: int, leaf: Leaf) -> Any:
        """Cut each sample of a row that holds them end to end, between `edges`."""
        value = leaf.value
        sizes = np.diff(edges)
        kept = np.minimum(sizes, length)
        if str(leaf.key).startswith(_BOUNDS):
            return _like(value, [0, *kept.cumsum().tolist()])
        if str(leaf.key).startswith(_LONGEST):
            return _like(value, int(kept.max()))
        width = edges[-1]
        place_in_sample = np.arange(width) - edges[:-1].repeat(sizes)
        columns = np.flatnonzero(place_in_sample < length)
        axes = self._token_axes(leaf, width)
        return _gather(value, np.arange(len(value)), columns[None], axes) if axes else value


def _cut_sequences(leaf: Leaf, axes: list[int], cut: _RowCut) -> Any:
    value = leaf.value
    span = cut.parts * cut.length + cut.overlap
    # A row's span starts at its first real token, or as near to it as the row's end allows.
    starts = np.minimum(_first_tokens(leaf, cut.rows, cut.width), cut.width - span)
    keeps_its_rows = cut.parts == 1 or len(starts) == len(value)
    if axes == [1] and not starts.any() and keeps_its_rows and not cut.overlap:  # the quick, usual case
        kept = value[:, :span].reshape(len(value) * cut.parts, cut.length, *value.shape[2:])
        return kept.contiguous() if hasattr(kept, "contiguous") else kept
    own_rows = np.arange(len(starts)).repeat(cut.parts) % len(value)  # one row may stand for all
    part_starts = np.add.outer(starts, np.arange(cut.parts) * cut.length).ravel()
    columns = np.add.outer(part_starts, np.arange(cut.length + cut.overlap))
    return _gather(value, own_rows, columns, axes)


def _repeated_for_parts(value: Any, cut: _RowCut) -> Any:
    """Repeat an entry for each part, if it has one value per row."""
    if cut.parts == 1:
        return value
    has_rows = is_values(value) or getattr(value, "ndim", 0) > 0
    if not has_rows or len(value) != cut.rows:
        return value
    repeated = [row for row in range(cut.rows) for _ in range(cut.parts)]
    return type(value)(value[row] for row in repeated) if is_values(value) else value[repeated]


def _sample_edges(model: Leaf, bounds: Leaf | None) -> Array | None:
    """Give where the samples of a padding-free row begin and end, or None if the row is one sample."""
    if bounds is not None:
        return np.array(bounds.value if is_values(bounds.value) else bounds.value.tolist())
    if getattr(model.siblings.get(_MASK), "ndim", 0) == 2:
        return None
    width = model.value.shape[1]
    for key, step_within_a_sample in (("position_ids", 1), ("seq_idx", 0)):
        if getattr(model.siblings.get(key), "shape", None) == (1, width):
            (row,) = model.siblings[key].tolist()
            breaks = np.flatnonzero(np.diff(row) != step_within_a_sample) + 1
            return np.array([0, *breaks, width]) if len(breaks) else None
    return None


def _first_tokens(leaf: Leaf, rows: int, width: int) -> Array:
    """The padding on the left of each row."""
    count = rows if len(leaf.value) == 1 else len(leaf.value)
    mask = _mask_beside(leaf)
    if getattr(mask, "ndim", 0) < 2 or len(mask) != count or mask.shape[-1] != width:
        return np.zeros(count, np.int64)
    if mask.ndim > 2:  # a real token sees itself
        first_head = mask.reshape(count, -1, *mask.shape[-2:])[:, 0]
        is_broadcast = first_head.shape[1] == 1
        mask = first_head[:, 0] if is_broadcast else first_head.diagonal(0, 1, 2)
    is_added_to_scores = (mask < 0).any()
    is_real = mask == 0 if is_added_to_scores else mask != 0
    as_numbers = is_real * 1  # torch has no argmax of flags
    return np.array(as_numbers.argmax(1).tolist())


def _mask_beside(leaf: Leaf) -> Any:
    """The one whose name fits best, as `chosen_attention_mask` does for `chosen_input_ids`. None if none does."""
    masks = [key for key in map(str, leaf.siblings) if key.endswith(_MASK)]
    fitting = [key for key in masks if str(leaf.key).startswith(key.removesuffix(_MASK))]
    return leaf.siblings.get(max(fitting, key=len, default=None))


def _gather(value: Any, rows: Array, columns: Array, axes: list[int]) -> Any:
    """New row `n` is the tokens `columns[n]` of the row `rows[n]`, along each of `axes`."""
    index = list(np.ix_(rows, *map(np.arange, value.shape[1 : axes[-1] + 1])))
    for axis in axes:
        along_this_axis = [-1 if each == axis else 1 for each in range(1, len(index))]
        index[axis] = columns.reshape(len(columns), *along_this_axis)
    return value[tuple(index)]


def _like(old: Any, new: Any) -> Any:
    if hasattr(old, "new_tensor"):
        return old.new_tensor(new)
    return np.array(new, old.dtype) if hasattr(old, "dtype") else new
