"""A sampler's run, kept in line with the job's ranks, a framework's sizes, and the dataset that a loader brings."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

from curriculum_sampler.checkpoint.changes import check_same_data
from curriculum_sampler.checkpoint.restore import saved_run_length
from curriculum_sampler.config.batch import BatchShape, resolve_batch
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.data.data import GivenData
from curriculum_sampler.data.datasets import contents_of, sources_in
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.plans.truncation import Truncation
from curriculum_sampler.pool.opening import open_curriculum
from curriculum_sampler.stream.builder import RunLength, new_batcher
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run import Run
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.ranks import Job, Placement


class Following:
    """`arguments` are the sampler's own. `followed` are those that a framework has put in their place."""

    def __init__(
        self,
        settings: Settings,
        given: GivenData,
        arguments: Mapping[str, Any],
        followed: Mapping[str, Any],
        job: Job | None,
        global_rank: int | None,
    ) -> None:
        self._arguments = arguments
        self.followed = followed
        self.placement, shape = self._place(settings, followed, job)
        messenger = Messenger(shape.rank if global_rank is None else global_rank)
        curriculum = open_curriculum(settings, given, messenger, arguments.get("num_generations"))
        self.run = Run(curriculum, shape, _frameworks_length(followed))
        self._cursor = self.run.cursor
        # The kinds of change that the last load did not allow. A function or a dataset may come after that load.
        self.refused_changes: Collection[str] = ()
        self._dataset: object = None
        # It is kept where only the order of the config's keys says which rows are which source.
        self._unplaced = given if given.sources is None and settings.mixture is not None else None

    def _place(self, settings: Settings, followed: Mapping[str, Any], job: Job | None) -> tuple[Placement, BatchShape]:
        sizes = {**self._arguments, **followed}
        placement = Placement(sizes["rank"], sizes["world_size"], job)
        return placement, self._resolve_shape(settings, followed, placement.current())

    def _resolve_shape(self, settings: Settings, followed: Mapping[str, Any], placement: tuple[int, int]) -> BatchShape:
        sizes = {**self._arguments, **followed}
        return resolve_batch(settings, sizes["micro_batch_size"], sizes["gradient_accumulation_steps"], *placement)

    @property
    def shape(self) -> BatchShape:
        """Give the shape as the job stands now. It is the cursor's, unless a process group has started since `bind`."""
        bound = self._cursor.shape
        placement = self.placement.current()
        if placement == (bound.rank, bound.world_size):
            return bound
        return self._resolve_shape(self._cursor.curriculum.settings, self.followed, placement)

    def resized(self, position: Position) -> Position:
        """Give a position under today's shape. It is only good for counting."""
        shape = self.shape
        if shape is self._cursor.shape:
            return position
        return position._replace(batcher=new_batcher(position.curriculum, shape, position))

    def bind(self) -> Cursor:
        """Give the cursor, on the rank and world that the job has by now."""
        shape = self.shape
        if shape is not self._cursor.shape:
            self._cursor.seek(self.run.reshaped(self._cursor.position, shape))
        return self._cursor

    def follow_sizes(self, **sizes: int) -> None:
        """Take a framework's rank and batch sizes, in place of the sampler's arguments of those names."""
        cursor = self._cursor
        followed = {**self.followed, **sizes}
        placement, shape = self._place(cursor.curriculum.settings, followed, self.placement.job)
        if shape != cursor.shape:
            cursor.seek(self.run.reshaped(cursor.position, shape, is_asked_for="rank" not in sizes))
        self.followed = followed
        self.placement = placement

    def follow_run(self, steps: int | None, is_in_epochs: bool = False, epochs: Fraction | None = None) -> None:
        """Take a framework's count of steps, which the config's shares are then shares of."""
        steps_per_epoch = self.bind().position.batcher.steps_per_epoch
        if epochs is None and steps and is_in_epochs:
            epochs = Fraction(steps, steps_per_epoch)
        followed = {**self.followed, "framework_steps": steps, "framework_epochs": epochs}
        self.run.follow_run(_frameworks_length(followed))
        self.followed = followed

    @contextmanager
    def in_run_of(self, state: object) -> Iterator[None]:
        """Take the saved run's length during a load, if no framework has given one by now."""
        saved = saved_run_length(state, self._cursor.curriculum) if self.run.awaits_length else None
        if saved is None:
            yield
            return
        self.run.follow_run(saved)
        try:
            yield
        except BaseException:
            self.run.follow_run(None)
            raise
        self.followed = {**self.followed, "framework_steps": saved.steps, "framework_epochs": saved.epochs}

    def follow_dataset(self, dataset: Any) -> None:
        """Learn from the dataset where its sources lie, and whether it is that of a loaded state."""
        if dataset is self._dataset:
            return
        self._follow_sources_in(dataset)
        curriculum = self._cursor.curriculum
        contents = contents_of(dataset, curriculum.data.num_samples, curriculum.data.layout)
        saved = curriculum.contents.only(is_from_a_state=True)
        check_same_data(contents, saved, allows_edits="content" not in self.refused_changes)
        self.run.take_contents(contents)
        self._dataset = dataset

    def _follow_sources_in(self, dataset: Any) -> None:
        curriculum = self._cursor.curriculum
        messenger = curriculum.messenger
        layout = curriculum.data.layout
        sources = None if layout is None else sources_in(dataset, layout)
        if layout is None or sources is None or layout.has_order_of(sources):
            return
        if self._unplaced is None or self._cursor.position.step:
            raise ConfigError(
                f"The dataset holds the sources {show(list(sources.items()))} in that order, and the sampler takes "
                f"them to be {show(list(layout.listed.items()))}.",
                f"Give the sampler {messenger.wording.sources_keyword}= in the dataset's order.",
            )
        given = self._unplaced._replace(sources=sources)
        self.run.reopen(open_curriculum(curriculum.settings, given, messenger, curriculum.rules.generations))

    def follow_truncation(self, truncation: Truncation | None) -> None:
        """Take a loader's cut of the samples. Without one, the config's `truncated_by` holds."""
        self.run.follow_truncation(truncation or self._cursor.curriculum.configured_truncation)


def _frameworks_length(followed: Mapping[str, Any]) -> RunLength | None:
    steps = followed.get("framework_steps")
    length = RunLength(None if steps == MAX_STEPS else steps, followed.get("framework_epochs"))
    return None if length == RunLength() else length
