"""Writing an index: the files of DeepSpeed's `DataAnalyzer`, published whole or not at all."""

import filecmp
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.errors import ConfigError, IndexFileError, show
from curriculum_sampler.index.binidx import LOOKS_LIKE_A_FLOAT, SMALL, smallest_dtype, write_table
from curriculum_sampler.index.digests import DIGESTS_SUFFIX, IndexDigests
from curriculum_sampler.index.reader import open_with_siblings
from curriculum_sampler.index.replacing import replace_folder, undo_killed_replacement, writing
from curriculum_sampler.index.scored_windows import RECORD_SUFFIX
from curriculum_sampler.index.scores import checked_scores, run_starts
from curriculum_sampler.index.sorting import sorted_pieces
from curriculum_sampler.support.files import (
    PIECE,
    Array,
    PathLike,
    atomic_file,
    durable_file,
    map_bytes,
    partial_path,
    pieces,
)

_NAME = re.compile(r"\w[\w .,;+=@()-]*")
_MAX_NAME_BYTES = 100
_MERGED_ROWS = 100


def write_index(scores: Any, output_dir: PathLike, name: str, *, overwrite: bool = False) -> Path:
    """Write `output_dir/name/name_index_to_sample.{bin,idx}` and its siblings, and return their folder.

    `scores` holds one number per sample; low is easy. A different index that is already there is replaced only with
    `overwrite`.
    """
    return write_scored(scores, output_dir, name, overwrite, window_record=None)


def write_scored(scores: Any, output_dir: PathLike, name: str, overwrite: bool, window_record: bytes | None) -> Path:
    """Do as `write_index`, and keep a record of the windows that the scores are of."""
    folder = index_folder(output_dir, name)
    array = checked_scores(scores, name)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        undo_killed_replacement(folder)
        with writing(folder) as is_alone:
            staging = folder.with_name(f".{name}.partial")
            _publish(array, staging if is_alone else partial_path(staging), folder, overwrite, window_record)
    except OSError as error:
        raise IndexFileError(
            f"Cannot write the index {folder}: {error.strerror or error}.", "Free some space or choose another folder."
        ) from error
    return folder


def _publish(scores: Array, staging: Path, folder: Path, overwrite: bool, window_record: bytes | None) -> None:
    """Write beside the folder, and rename."""
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        _write_files(scores, staging, folder.name)
        if window_record is not None:
            with durable_file(staging / f"{folder.name}{RECORD_SUFFIX}") as record:
                record.write(window_record)
        is_there_already = _same_files(staging, folder)
        if len(scores) > SMALL:
            _write_digests(staging, folder.name, into=folder if is_there_already else staging)
        if is_there_already:
            return
        check_replaceable(folder, overwrite)
        replace_folder(folder, staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_digests(folder: Path, name: str, into: Path) -> None:
    digests = IndexDigests.of(open_with_siblings(folder / f"{name}_index_to_sample"))
    with atomic_file(into / f"{name}{DIGESTS_SUFFIX}") as record:
        record.write(digests.record())


def index_folder(output_dir: PathLike, name: str) -> Path:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise ConfigError(
            f"The metric name {show(name)} cannot name a folder.",
            f"Use up to {_MAX_NAME_BYTES} letters, digits, underscores and hyphens.",
        )
    return Path(output_dir) / name


def check_replaceable(folder: Path, overwrite: bool) -> None:
    entries = sorted(entry.name for entry in folder.iterdir()) if folder.exists() else []
    if entries and not overwrite:
        raise IndexFileError(f"{folder} already exists.", "To replace it, pass overwrite=True or --overwrite.")
    ours = (f"{folder.name}_index_to_", f"{folder.name}_sample_to_")
    foreign = [entry for entry in entries if not entry.startswith(ours)]
    if foreign:
        raise IndexFileError(f"{folder} holds {foreign[0]!r}, which is no part of an index.", "Move it away first.")


def _same_files(new: Path, old: Path) -> bool:
    names = {file.name for file in [*new.iterdir(), *old.glob(f"*{RECORD_SUFFIX}")]}
    same, _, _ = filecmp.cmpfiles(new, old, names, shallow=False)
    return len(same) == len(names)


def _storage_dtype(scores: Array) -> np.dtype[Any]:
    """Whole scores are stored as integers, whatever their type, so that DeepSpeed can read them."""
    if scores.dtype.kind == "f" and not all(_are_whole(piece) for _, piece in pieces(scores)):
        return np.dtype("<f8")
    dtype = smallest_dtype(int(scores.min()), int(scores.max()))
    could_pass_for_floats = dtype == np.dtype("<u4") and int(scores.max()) >= LOOKS_LIKE_A_FLOAT
    return np.dtype("<i8") if could_pass_for_floats else dtype


def _are_whole(floats: Array) -> bool:
    return float(np.abs(floats).max()) <= 2**53 and bool((floats == np.floor(floats)).all())


def _write_files(scores: Array, folder: Path, name: str) -> None:
    id_dtype = smallest_dtype(0, len(scores) - 1)
    value_dtype = _storage_dtype(scores)
    scratch = folder / "scratch"
    scratch.mkdir()
    ids_path = folder / f"{name}_index_to_sample.bin"
    with (
        durable_file(ids_path) as ids_file,
        (scratch / "starts").open("wb") as starts_file,
        (scratch / "values").open("wb") as values_file,
    ):
        written = 0
        last_value = None
        for ids, values in sorted_pieces(scores, scratch):
            starts = run_starts(values)
            if values[0] == last_value:  # the row of the piece before goes on
                starts = starts[1:]
            ids_file.write(ids.astype(id_dtype).data)
            starts_file.write((starts + written).astype(np.int64).data)
            values_file.write(values[starts].astype(value_dtype).data)
            written += len(ids)
            last_value = values[-1]
        starts_file.write(np.int64(written).tobytes())
    edges = map_bytes(scratch / "starts").view(np.int64)
    row_starts = edges[:-1]
    rows_to_merge = max(1, len(row_starts) // _MERGED_ROWS)
    merged_edges = np.append(row_starts[::rows_to_merge], written)

    merged_path = folder / f"{name}_index_to_sample_percentile_merged.bin"
    with ids_path.open("rb") as original, durable_file(merged_path) as merged:
        shutil.copyfileobj(original, merged)
    _write_id_table(ids_path, id_dtype, edges)
    _write_id_table(merged_path, id_dtype, merged_edges)
    _write_scores(folder / f"{name}_index_to_metric", map_bytes(scratch / "values").view(value_dtype), value_dtype)
    _write_scores(folder / f"{name}_sample_to_metric", scores, value_dtype)
    shutil.rmtree(scratch)


def _write_id_table(ids_path: Path, dtype: np.dtype[Any], edges: Array) -> None:
    def sizes() -> Iterator[Array]:
        return (np.diff(edges[start : start + PIECE + 1]) for start in range(0, len(edges) - 1, PIECE))

    write_table(ids_path.with_suffix(".idx"), dtype, len(edges) - 1, sizes)


def _write_scores(prefix: Path, scores: Array, dtype: np.dtype[Any]) -> None:
    """Write one score per row. Floats go in an `.npy` alone, so that DeepSpeed misses them and cannot misread them."""

    def ones() -> Iterable[Array]:
        return (np.ones(len(piece), np.int32) for _, piece in pieces(scores))

    is_float = dtype.kind == "f"
    with durable_file(Path(f"{prefix}.npy" if is_float else f"{prefix}.bin")) as file:
        if is_float:
            header = {"descr": dtype.str, "fortran_order": False, "shape": (len(scores),)}
            np.lib.format.write_array_header_1_0(file, header)
        for _, piece in pieces(scores):
            file.write(piece.astype(dtype).data)
    if not is_float:
        write_table(Path(f"{prefix}.idx"), dtype, len(scores), ones)
