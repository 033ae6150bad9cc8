"""Finds files and their formats from paths and globs, in the sequence in which `datasets.load_dataset` reads them."""

import glob
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from curriculum_sampler.errors import AnalysisError, show, suggest
from curriculum_sampler.index.binidx import prefix_of
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.messages import Messenger

Paths: TypeAlias = PathLike | Sequence[PathLike]

FORMATS = ("jsonl", "text", "csv", "parquet", "arrow", "megatron", "json")
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "jsonl"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".bin", ".idx"), "megatron"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    ".parquet": "parquet",
}
_PACKED = (".gz", ".zst", ".zstd", ".xz", ".bz2")
# What `datasets` takes to be about the data, and leaves out of a glob.
_NO_DATA = {
    "README.md",
    "config.json",
    "dummy_data.zip",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
}


def listed(data: Paths) -> list[str]:
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    return [os.fspath(each) for each in data]


def find_files(data: Paths, file_format: str | None) -> list[tuple[Path, str]]:
    """Give each file and its format."""
    if file_format is not None and file_format not in FORMATS:
        raise AnalysisError(f"The format is {show(file_format)}.", suggest(file_format, FORMATS))
    files: list[tuple[Path, str]] = []
    for pattern in listed(data):
        for path in _expand(pattern):
            if path.is_dir():
                files += [(shard, "arrow") for shard in _saved_shards(path)]
                continue
            if not path.is_file():
                raise AnalysisError(f"{path} is not a regular file, and data may be read twice.", "Save it to one.")
            kind = file_format or _format_of(path)
            if kind == "megatron":
                path = Path(prefix_of(path))
                if (path, kind) in files:  # a glob matches both halves
                    continue
            files.append((path, kind))
    _note_special_folders([path for path, _ in files])
    return files


def _note_special_folders(paths: list[Path]) -> None:
    if len(set(map(_special_folders, paths))) > 1:
        Messenger().info(
            f"{max(paths, key=_special_folders)} is read because it was named, but a glob of "
            "datasets.load_dataset leaves its folder out. If the shell expanded a glob, put quotes around it."
        )


def _special_folders(path: Path) -> int:
    """Count the folders of a path that are like `__MACOSX`."""
    return sum(part.startswith("__") for part in path.parent.parts)


def _expand(pattern: str) -> list[Path]:
    for literal in (pattern, f"{pattern}.idx"):
        if Path(literal).exists():
            return [Path(literal)]
    names = set(glob.glob(pattern, recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    found = [Path(name) for name in sorted(names)]
    matches = [path for path in found if _datasets_would_take(path, Path(pattern))]
    if not matches:  # so there are no ids to agree with
        matches = found
    files = [path for path in matches if path.is_file()]
    paths = files or [path for path in matches if path.is_dir()]
    if not paths:
        raise AnalysisError(f"No file matches {pattern}.", "Check the path.")
    return paths


def _datasets_would_take(path: Path, pattern: Path) -> bool:
    if _special_folders(path) != _special_folders(pattern):
        return False
    if path.name in _NO_DATA and path.name != pattern.name:
        return False
    return not _is_behind_link(path, pattern)


def _is_behind_link(path: Path, pattern: Path) -> bool:
    """`datasets` does not search in a folder that is a link."""
    wildcards = [depth for depth, part in enumerate(pattern.parts) if glob.escape(part) != part]
    first_wildcard = min(wildcards, default=0)
    searched = (Path(*path.parts[:end]) for end in range(first_wildcard + 1, len(path.parts)))
    return any(folder.is_symlink() for folder in searched)


def _format_of(path: Path) -> str:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in _PACKED else name.suffix
    is_half_of_a_pair = suffix == ".bin" and Path(f"{prefix_of(path)}.idx").exists()
    if suffix in (".npy", ".bin") and not is_half_of_a_pair:
        raise AnalysisError(
            f"{path} has no .idx beside it to tell where its samples begin.",
            "To score windows of its tokens, pass --window.",
        )
    if suffix not in _FORMAT_OF_SUFFIX:
        raise AnalysisError(f"Cannot tell the format of {path} from its name.", f"Pass --format: {', '.join(FORMATS)}.")
    return _FORMAT_OF_SUFFIX[suffix]


def _saved_shards(folder: Path) -> list[Path]:
    """The Arrow files of a `save_to_disk` folder, from first to last."""
    splits = sorted(state.parent.name for state in folder.glob("*/state.json"))
    if splits:
        raise AnalysisError(f"{folder} holds the splits {', '.join(splits)}.", "Give the folder of one.")
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        raise AnalysisError(
            f"{folder} is not a save_to_disk folder: it has no valid state.json.", "Name its files, or use a glob."
        ) from None
