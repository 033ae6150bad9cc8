"""From paths and globs to files and their formats, in the order in which `datasets.load_dataset` reads them."""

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
_NO_DATA = {"README.md", "config.json", "dummy_data.zip", *(f"dataset_{x}.json" for x in ("info", "infos", "dict"))}


def listed(data: Paths) -> list[str]:
    return [os.fspath(each) for each in ([data] if isinstance(data, str | os.PathLike) else data)]


def find_files(data: Paths, file_format: str | None) -> list[tuple[Path, str]]:
    if file_format is not None and file_format not in FORMATS:
        raise AnalysisError(f"The format is {show(file_format)}.", suggest(file_format, FORMATS))
    files: list[tuple[Path, str]] = []
    for pattern in listed(data):
        for path in _expand(pattern):
            if path.is_dir():
                files += [(shard, "arrow") for shard in _saved_shards(path)]
            elif not path.is_file():
                raise AnalysisError(f"{path} is not a regular file, and data may be read twice.", "Save it to one.")
            elif (kind := file_format or _format_of(path)) != "megatron":
                files.append((path, kind))
            elif (pair := (Path(prefix_of(path)), kind)) not in files:  # a glob matches both halves
                files.append(pair)
    if len({_special_folders(path) for path, _ in files}) > 1:
        Messenger().warn_once(
            f"{max((path for path, _ in files), key=_special_folders)} is read because it was named, but a glob of "
            "datasets.load_dataset leaves its folder out. If the shell expanded a glob, put quotes around it."
        )
    return files


def _special_folders(path: Path) -> int:
    return sum(part.startswith("__") for part in path.parent.parts)


def _expand(pattern: str) -> list[Path]:
    for literal in (pattern, f"{pattern}.idx"):
        if Path(literal).exists():
            return [Path(literal)]
    # Path.glob takes no absolute pattern.
    found = list(map(Path, sorted(set(glob.glob(pattern, recursive=True)))))  # noqa: PTH207
    asked = Path(pattern)
    matches = [
        path
        for path in found
        if _special_folders(path) == _special_folders(asked)
        and (path.name not in _NO_DATA or path.name == asked.name)
        and not _is_behind_link(path, asked)
    ] or found  # where `datasets` finds nothing, there are no ids to agree with
    if paths := [path for path in matches if path.is_file()] or [path for path in matches if path.is_dir()]:
        return paths
    raise AnalysisError(f"No file matches {pattern}.", "Check the path.")


def _is_behind_link(path: Path, pattern: Path) -> bool:
    """`datasets` does not search in a folder that is a link."""
    fixed = next((at for at, part in enumerate(pattern.parts) if glob.escape(part) != part), 0)
    return any(Path(*path.parts[: end + 1]).is_symlink() for end in range(fixed, len(path.parts) - 1))


def _format_of(path: Path) -> str:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in _PACKED else name.suffix
    if suffix not in _FORMAT_OF_SUFFIX:
        raise AnalysisError(f"Cannot tell the format of {path} from its name.", f"Pass --format: {', '.join(FORMATS)}.")
    return _FORMAT_OF_SUFFIX[suffix]


def _saved_shards(folder: Path) -> list[Path]:
    """The Arrow files of a `save_to_disk` folder, in order."""
    if splits := sorted(state.parent.name for state in folder.glob("*/state.json")):
        raise AnalysisError(f"{folder} holds the splits {', '.join(splits)}.", "Give the folder of one.")
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        raise AnalysisError(
            f"{folder} is not a save_to_disk folder: it has no valid state.json.", "Name its files, or use a glob."
        ) from None
