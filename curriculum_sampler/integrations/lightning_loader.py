"""What Lightning iterates in place of a training loader that has our sampler."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.integrations.binding import Binding
from curriculum_sampler.loader import CurriculumLoader
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.dataset import fetch_samples
from curriculum_sampler.support.limits import MAX_STEPS

_DATALOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)
_KNOWN_ITERATIONS = ("torch.utils.data.", "torchdata.")


def sampler_of(loader: Any) -> CurriculumSampler | None:
    if isinstance(loader, CurriculumLoader):
        return loader.sampler
    if not isinstance(loader, DataLoader):
        return None
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return sampler if isinstance(sampler, CurriculumSampler) else None


def as_curriculum_loader(loader: Any, sampler: CurriculumSampler) -> CurriculumLoader:
    """A DataLoader's workers run its sampler ahead of training, so ours takes its place, with its options."""
    if isinstance(loader, CurriculumLoader):
        return loader
    if not type(loader).__iter__.__module__.startswith(_KNOWN_ITERATIONS):
        raise ConfigError(
            f"The training loader, a {type(loader).__name__}, iterates our sampler in its own way, so its position "
            "cannot be saved.",
            "Use CurriculumLoader, with post_process for what this one does to a batch.",
        )
    if hasattr(loader, "state_dict") and hasattr(loader.dataset, "state_dict"):
        raise ConfigError(
            "The dataset of this StatefulDataLoader has a state of its own, which Lightning would not restore at an "
            "epoch's end.",
            "Use CurriculumLoader, with seed_batches=True if that state is a random generator.",
        )
    dataset = loader.dataset
    if loader.batch_sampler is None or len(dataset) != sampler.num_samples:
        dataset = _Rows(dataset, sampler.num_samples, takes_lists=loader.batch_sampler is None)
    return CurriculumLoader(dataset, sampler, **{name: getattr(loader, name) for name in _DATALOADER_OPTIONS})


@dataclass(frozen=True)
class _Rows:
    """A dataset as a DataLoader allows it: longer than its sampler, or indexed by a whole batch."""

    dataset: Any
    size: int
    takes_lists: bool

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, sample: int) -> Any:
        return self.dataset[sample]

    def __getitems__(self, ids: list[int]) -> Any:
        return self.dataset[ids] if self.takes_lists else fetch_samples(self.dataset, ids)


@dataclass(frozen=True)
class _InTraining:
    """Beside a loader with no length, Lightning fetches a batch ahead of the one that a report is about."""

    owner: "FitLoader"

    def delivered(self, cursor: Cursor) -> Position:
        if hasattr(self.owner.trainer.fit_loop._data_fetcher, "iterator_wrapper"):
            return cursor.position
        return self.owner.binding.position_after(int(self._is_in_batch))

    def delivered_step(self, cursor: Cursor) -> int:
        owner = self.owner
        takes_iterator = hasattr(owner.trainer.fit_loop._data_fetcher, "iterator_wrapper")
        if not takes_iterator and not self._is_in_batch and owner.saved_at is owner.binding.position:
            cursor.curriculum.warn_once(
                "Lightning saved a checkpoint before this batch's feedback came, so a resume from it would differ. "
                "Give feedback in training_step."
            )
        return self.delivered(cursor).step

    @property
    def _is_in_batch(self) -> bool:
        progress = self.owner.trainer.fit_loop.epoch_loop.batch_progress.current
        return bool(progress.started > progress.processed)

    def check(self, cursor: Cursor) -> None:
        """A delay that is too short shows at the first report."""


class FitLoader:
    """Lightning's epochs are windows on the stream: each goes on where training stands, for as long as Lightning's.

    Anything else that is asked of it, as `trainer.train_dataloader`, goes to the loader that it stands for.
    """

    def __init__(self, trainer: Any, given: Any, sampler: CurriculumSampler) -> None:
        self.given, self.sampler, self.trainer = given, sampler, trainer
        self.loader = as_curriculum_loader(given, sampler)
        self.binding = binding = Binding(sampler, "Lightning", trained=self._trained)
        self._strayed: tuple[Position, Position] | None = None  # from where to where someone else has iterated
        self.is_cycling = False
        self.saved_at: Position | None = None
        self.loaded: list[Any] = []  # the states that the callback has dealt with
        self._steps = self._batches = 0
        placement = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        shards_by_itself = not trainer._accelerator_connector.use_distributed_sampler
        if not (shards_by_itself and None not in (sampler.arguments["rank"], sampler.arguments["world_size"])):
            binding.follow_placement(placement["rank"], placement["num_replicas"])
        self.own_shape = sampler.bind().shape
        if trainer.lightning_module.automatic_optimization:
            binding.follow_accumulation(trainer.accumulate_grad_batches)
        self._length = self._batches_per_epoch()
        self.follow_run_length()

    def follow_run_length(self) -> None:
        """With no limit of Lightning's (1000 epochs is its stand-in for none), the run ends when the sampler's does."""
        trainer, cursor = self.trainer, self.sampler.cursor
        is_limited = (
            trainer.max_steps != -1 or trainer.max_epochs not in (-1, 1000) or trainer.min_steps or trainer.min_epochs
        )
        cursor.num_epochs = MAX_STEPS if is_limited else cursor.curriculum.settings.sampling.num_epochs

    def follow_count(self, batches_per_epoch: int | None) -> None:
        """Lightning's count of steps, given this loader's batches per epoch. Its own estimate would load the data."""
        trainer, limit = self.trainer, self.trainer.limit_train_batches
        counts = [trainer.max_steps] if trainer.max_steps > 0 else []
        if batches_per_epoch is not None and trainer.max_epochs not in (None, -1, 1000):
            batches = min(batches_per_epoch, limit) if isinstance(limit, int) else int(batches_per_epoch * limit)
            counts.append(max(1, -(-trainer.max_epochs * batches // self.sampler.gradient_accumulation_steps)))
        self.binding.follow_run(min(counts, default=None), is_in_epochs=trainer.max_steps <= 0)

    def release(self) -> None:
        self.go_back()
        self.sampler.cursor.reader = None
        self.sampler.cursor.num_epochs = self.sampler.cursor.curriculum.settings.sampling.num_epochs

    def _trained(self) -> int:
        """A step that takes `dataloader_iter` trains on all that it has fetched."""
        loop = self.trainer.fit_loop
        steps: int = loop.epoch_loop.batch_progress.total.processed
        if not hasattr(loop._data_fetcher, "iterator_wrapper"):
            return steps
        self._batches += MAX_STEPS * (steps != self._steps)
        self._steps = steps
        return self._batches

    def stray(self, batches: Iterator[Any]) -> Any:
        """The next batch for whoever else iterates the training loader, such as a callback. Training still gets it."""
        cursor = self.sampler.bind()
        start = self._strayed[0] if self._strayed and self._strayed[1] is cursor.position else cursor.position
        batch = next(batches)
        self._strayed = start, cursor.position
        return batch

    def return_from_stray(self) -> None:
        if self._strayed and self._strayed[1] is self.sampler.cursor.position:
            self.sampler.cursor.commit(self._strayed[0])
        self._strayed = None

    def go_back(self) -> None:
        """To the last batch that was trained on."""
        self.return_from_stray()
        self.binding.rewind()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("given"), name)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> "_Window":
        return _Window(self)

    def state_dict(self) -> dict[str, Any]:
        self.return_from_stray()
        self.saved_at = self.binding.position
        is_ahead = self.saved_at is not self.sampler.cursor.position
        return self.loader.state_dict() | (self.binding.state_dict() if is_ahead else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not any(state_dict is each for each in self.loaded):
            self.binding.load(self.loader, state_dict, self.trainer.ckpt_path)

    def keep_length_of_loaded_run(self) -> None:
        """Before Lightning measures it. A budget of format 2 may have had fewer steps in an epoch."""
        if self.sampler.cursor.budget is not None:
            self._length = self._batches_per_epoch()

    def _batches_per_epoch(self) -> int:
        return self.sampler.cursor.position.batcher.steps_per_epoch * self.sampler.gradient_accumulation_steps


class _Window:
    def __init__(self, owner: FitLoader) -> None:
        self._owner = owner
        self._batches = self._across_epochs()
        self._delivered = 0

    def _across_epochs(self) -> Iterator[Any]:
        cursor = self._owner.sampler.cursor
        while not cursor.is_over(cursor.position):
            yield from self._owner.loader

    def __iter__(self) -> "_Window":
        return self

    def __next__(self) -> Any:
        owner, trainer = self._owner, self._owner.trainer
        fetcher, cursor = trainer.fit_loop._data_fetcher, owner.sampler.cursor
        combined = fetcher and fetcher._combined_loader
        if not any(self is each for each in getattr(getattr(combined, "_iterator", None), "iterators", ())):
            self._delivered += 1
            if self._delivered > len(owner):
                raise StopIteration
            return owner.stray(self._batches)
        if self._delivered == 0 and not owner.is_cycling:  # Lightning has dropped what it had fetched ahead
            owner.go_back()
        owner.return_from_stray()
        # By Lightning's count, which after a resume includes the batches before it.
        if combined._mode == "max_size_cycle":
            is_over = owner.is_cycling = self._delivered > 0 and fetcher.fetched % len(owner) == 0
        else:
            is_over = fetcher.fetched >= len(owner)
        if is_over:
            raise StopIteration
        if trainer.lightning_module.automatic_optimization:  # a callback may change it from epoch to epoch
            owner.binding.follow_batch(cursor.shape.micro, trainer.accumulate_grad_batches)
        self._delivered += 1
        batch = owner.binding.fetch(self._batches)
        cursor.reader = _InTraining(owner)
        return batch
