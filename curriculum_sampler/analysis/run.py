"""Runs one analysis: deals chunks to workers and ranks, keeps them on disk, and joins them into indexes."""

import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from curriculum_sampler.analysis.scoring import Chunk
from curriculum_sampler.analysis.team import Team, join_team
from curriculum_sampler.analysis.workers import map_in_turn
from curriculum_sampler.errors import AnalysisError, whole_number
from curriculum_sampler.index.writer import check_replaceable, index_folder, write_scored
from curriculum_sampler.support.files import Array, PathLike, atomic_file, digest, map_bytes
from curriculum_sampler.support.progress_bars import progress_bar

_MAX_WORKERS = 1024


class Task(Protocol):
    def content(self, chunk: Chunk) -> str: ...

    def compute(self, chunk: Chunk) -> tuple[str, list[Array]]: ...

    def confirms(self, chunk: Chunk, kept: list[Array]) -> bool: ...


class _Finished(NamedTuple):
    """A chunk whose results are on disk."""

    start: int
    stop: int
    file_name: str


@dataclass(frozen=True)
class Run:
    names: Sequence[str]
    output_dir: Path
    team: Team
    workers: int
    overwrite: bool
    progress: bool

    @property
    def folder(self) -> Path:
        return self.output_dir / f".chunks-{digest(sorted(self.names))[:12]}"

    @property
    def _publishing(self) -> Path:
        """Exists from the first index of this run to its last, so that a run killed between them can go on."""
        return self.folder / "publishing"

    def prepare(self) -> None:
        for name in self.names:
            check_replaceable(index_folder(self.output_dir, name), self.overwrite or self._publishing.exists())
        self.folder.mkdir(parents=True, exist_ok=True)

    def process(self, task: Task, settings: str, chunks: Iterable[Chunk], title: str, total: int | None) -> list[Path]:
        """The result files of all ranks' chunks, by their ids. `settings` names all that results depend on but data."""
        by_rank = self.team.gather(lambda: self._process_own(task, settings, chunks, title, total))
        finished = sorted(chain.from_iterable(by_rank))
        if not finished:
            raise AnalysisError("The data has no samples.", "Check the path.")
        is_gapless = all(one.stop == following.start for one, following in pairwise(finished))
        if finished[0].start != 0 or not is_gapless:
            raise AnalysisError("The ranks read different data.", "Give them all the same files and settings.")
        return [self.folder / chunk.file_name for chunk in finished]

    def _process_own(
        self, task: Task, settings: str, chunks: Iterable[Chunk], title: str, total: int | None
    ) -> list[_Finished]:
        begun = {path.stem.rpartition("-")[0] for path in self.folder.glob(f"{settings}-*.npz")}
        finish = partial(_finish, task, self.folder, settings, begun)
        own = islice(chunks, self.team.rank, None, self.team.size)
        finished = []
        with progress_bar(title, "samples", self.progress and self.team.rank == 0, total=total) as bar:
            for chunk in map_in_turn(finish, own, self.workers):
                finished.append(chunk)
                bar.update(chunk.stop - bar.n)
        return finished

    def publish(self, files: list[Path], window_records: Mapping[str, bytes] | None = None) -> dict[str, Path]:
        """`window_records` says for each metric which token windows were scored."""
        self.team.gather(lambda: self._write_indexes(files, window_records or {}) if self.team.rank == 0 else None)
        return {name: index_folder(self.output_dir, name) for name in self.names}

    def _write_indexes(self, files: list[Path], window_records: Mapping[str, bytes]) -> None:
        self._publishing.touch()
        for number, name in enumerate(self.names):
            dtype = np.result_type(*{read_array(file, number).dtype for file in files})
            joined = self.folder / "scores"
            with atomic_file(joined) as output:
                for file in files:
                    output.write(read_array(file, number).astype(dtype).data)
            write_scored(map_bytes(joined).view(dtype), self.output_dir, name, self.overwrite, window_records.get(name))
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def start_run(
    names: Sequence[str], output_dir: PathLike, workers: int, overwrite: bool, progress: bool, distributed: bool
) -> Iterator[Run]:
    workers = whole_number("num_workers", workers, 0, _MAX_WORKERS)
    for name in names:
        index_folder(output_dir, name)
    try:
        with join_team(distributed) as team:
            run = Run(names, Path(output_dir), team, workers, overwrite, progress)
            team.gather(run.prepare)
            yield run
    except OSError as error:
        raise AnalysisError(
            f"Cannot write to {output_dir}: {error.strerror or error}.", "Free some space or choose another folder."
        ) from error


def read_chunk(file: Path) -> list[Array]:
    with _opened_chunk(file) as content:
        return [content[f"arr_{number}"] for number in range(len(content))]


def read_array(file: Path, number: int) -> Array:
    """Read one of a chunk's arrays."""
    with _opened_chunk(file) as content:
        array: Array = content[f"arr_{number}"]
        return array


@contextmanager
def _opened_chunk(file: Path) -> Iterator[Any]:
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as content:
            yield content
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise AnalysisError(
            f"Cannot read the chunk {file} ({error}).", "All ranks must have the same output folder."
        ) from None


def _finish(task: Task, folder: Path, settings: str, begun: set[str], chunk: Chunk) -> _Finished:
    stem = f"{settings}-{chunk.ids.start}"
    if stem in begun:
        file = folder / f"{stem}-{task.content(chunk)}.npz"
        try:
            kept = read_chunk(file)
        except AnalysisError:  # other data, or a damaged file
            kept = None
        if kept is not None and task.confirms(chunk, kept):
            return _Finished(chunk.ids.start, chunk.ids.stop, file.name)
    content, arrays = task.compute(chunk)
    file = folder / f"{stem}-{content}.npz"
    with atomic_file(file) as output:
        np.savez(output, *arrays)
    return _Finished(chunk.ids.start, chunk.ids.stop, file.name)
