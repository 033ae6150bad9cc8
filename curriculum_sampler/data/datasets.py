"""Asks a dataset for its content and its sources. Token files and a `datasets.Dataset` can answer."""

import json
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import xxhash

from curriculum_sampler.data.contents import ROWS, TOKEN_FILES, WHOLE, Contents, Digests, part_name
from curriculum_sampler.data.layout import Layout
from curriculum_sampler.index.scored_windows import WindowsIdentity
from curriculum_sampler.support.dataset import Joined, is_hugging_face_dataset
from curriculum_sampler.support.files import Array
from curriculum_sampler.windows.samples import TokenSamples

# The gaps between the rows that are read, in all sources together.
_ROW_GAPS = 128


class _Part(NamedTuple):
    """The rows of a dataset that make one source."""

    name: str
    dataset: Any
    rows: range | Array


def contents_of(dataset: Any, size: int, layout: Layout | None) -> Contents:
    """`dataset` may also be the identity of token windows, or a dict of datasets by source."""
    parts = list(_parts(_identity_or_same(dataset), size, layout))
    # A power of two, so that fewer places are among the more that an earlier run has read.
    gaps = max(1, _ROW_GAPS >> (len(parts) - 1).bit_length())
    samples = {}
    for name, whole, rows in parts:
        whole = _identity_or_same(whole)
        if len(rows) and isinstance(whole, WindowsIdentity) and isinstance(rows, range):
            samples[name] = _of_token_files(whole, rows)
        elif len(rows) and is_hugging_face_dataset(whole):
            samples[name] = _of_rows(whole, rows, gaps)
    return Contents(samples)


def sources_in(dataset: Any, layout: Layout) -> dict[str, int] | None:
    """Give the layout's sources with their sizes in the dataset's order, if the dataset tells that."""
    dataset = _identity_or_same(dataset)
    if isinstance(dataset, WindowsIdentity):
        return dataset.sizes_of(layout.listed)
    name_of_size = {size: name for name, size in layout.listed.items()}
    sizes = [len(part) for part in _concatenated(dataset)]
    if len(name_of_size) < len(layout.listed) or sorted(sizes) != sorted(name_of_size):
        return None
    return {name_of_size[size]: size for size in sizes}


def _identity_or_same(dataset: Any) -> Any:
    return dataset.identity if isinstance(dataset, TokenSamples) else dataset


def _concatenated(dataset: Any) -> list[Any]:
    torch_data = sys.modules.get("torch.utils.data")
    return list(dataset.datasets) if torch_data and isinstance(dataset, torch_data.ConcatDataset) else []


def _parts(dataset: Any, size: int, layout: Layout | None) -> Iterator[_Part]:
    pieces = _concatenated(dataset)
    if layout is None and pieces:
        for number, piece in enumerate(pieces):
            yield _Part(part_name(number), piece, range(len(piece)))
        return
    if layout is None or (isinstance(dataset, WindowsIdentity) and layout.is_interleaved):
        yield _Part(WHOLE, dataset, range(size))
        return

    own_datasets: Mapping[str, Any] = {}
    if isinstance(dataset, Joined):
        own_datasets = dict(zip(layout.names, dataset.parts, strict=True))
    elif isinstance(dataset, Mapping):
        own_datasets = dataset
    elif not layout.is_interleaved and [len(piece) for piece in pieces] == list(layout.listed.values()):
        own_datasets = dict(zip(layout.listed, pieces, strict=True))
    for number, name in enumerate(layout.names):
        if name in own_datasets:
            yield _Part(f"source {name!r}", own_datasets[name], range(layout.listed[name]))
            continue
        rows = layout.rows(number)
        yield _Part(f"source {name!r}", dataset, range(size)[rows] if isinstance(rows, slice) else rows)


def _of_token_files(windows: WindowsIdentity, rows: range) -> Digests:
    by_place = {}
    paths = {}
    for start, file in windows.files_within(rows):
        place = max(0, start - rows.start)
        windows_before_source = max(0, rows.start - start)
        pieces = [] if file.pieces is None else [file.pieces]
        by_place[place] = _digest([windows.length, windows.overlap, windows_before_source, *file.content, *pieces])
        paths[place] = file.path
    return Digests(TOKEN_FILES, by_place, len(rows), paths=paths)


def _of_rows(dataset: Any, rows: range | Array, gaps: int) -> Digests:
    places = np.unique(np.arange(gaps + 1) * (len(rows) - 1) // gaps).tolist()
    read = partial(_digests_of_rows, dataset, rows)
    return Digests(ROWS, read(places), len(rows), read)


def _digests_of_rows(dataset: Any, rows: range | Array, places: list[int]) -> dict[int, str]:
    # In this format no transform runs, and no image is decoded.
    stored = dataset.with_format("arrow")[[int(rows[place]) for place in places]].to_pylist()
    return {place: _digest(_without_folders(row)) for place, row in zip(places, stored, strict=True)}


def _without_folders(value: Any) -> Any:
    """An image or a sound is stored with its file's path, and files may move."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_folders(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"}:
        return value["bytes"] or PurePath(value["path"] or "").name
    return {key: _without_folders(item) for key, item in value.items()}


def _digest(value: object) -> str:
    return xxhash.xxh32_hexdigest(json.dumps(value, sort_keys=True, default=_as_text).encode())


def _as_text(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(value) if isinstance(value, bytes) else str(value)
