"""Replacing an index's folder. That takes two renames, and whoever comes after a kill between them undoes the first."""

import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from curriculum_sampler.support.locks import locked_if_possible


def writing(folder: Path) -> AbstractContextManager[bool]:
    return locked_if_possible(folder.with_name(f".{folder.name}.lock"))


def replace_folder(folder: Path, new: Path) -> None:
    retired = _retired(folder)
    shutil.rmtree(retired, ignore_errors=True)
    if folder.exists():
        folder.rename(retired)
    new.rename(folder)
    shutil.rmtree(retired, ignore_errors=True)


def undo_killed_replacement(folder: Path) -> None:
    """Call it outside `writing`. It waits for a writer that is still at work."""
    if not folder.name or folder.exists() or not _retired(folder).exists():
        return
    with suppress(OSError), writing(folder):  # a reader may lack the right to write
        if not folder.exists():
            _retired(folder).rename(folder)


def _retired(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.old")
