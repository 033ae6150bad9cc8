"""Defines what Lightning iterates in place of a training loader that has our sampler."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any
from weakref import WeakSet

from torch.utils.data import DataLoader

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.integrations.common import Binding, Position, unknown_batch_error
from curriculum_sampler.integrations.lightning.accumulation import LedAccumulation
from curriculum_sampler.loader import CurriculumLoader
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.dataset import fetch_samples
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.numbers import divided_up

_DATALOADER_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)
_NO_EPOCH_LIMIT = (-1, 1000)  # 1000 is what Lightning takes when it is given no limit
_KNOWN_ITERATIONS = ("torch.utils.data.", "torchdata.")
_WITH_SUPPLIED_MAX_STEPS: WeakSet[Any] = WeakSet()  # trainers, for the time of one fit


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
            "Use CurriculumLoader. If that state is a random generator, draw from the global ones, which it seeds.",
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


def follow_placement(trainer: Any, binding: Binding) -> None:
    shards_by_itself = not trainer._accelerator_connector.use_distributed_sampler
    if shards_by_itself and binding.view.has_given_placement:
        return
    placement = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    binding.follow_placement(placement["rank"], placement["num_replicas"])


def _given_max_steps(trainer: Any) -> int:
    """The user's, and not one that the sampler has supplied."""
    return -1 if trainer in _WITH_SUPPLIED_MAX_STEPS else int(trainer.max_steps)


def withdraw_max_steps(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.max_steps = _given_max_steps(trainer)
    _WITH_SUPPLIED_MAX_STEPS.discard(trainer)


class FitLoader:
    """Lightning's epochs are stretches of the stream: each goes on where training stands, for as long as Lightning's.

    Anything else that is asked of it, as `trainer.train_dataloader`, goes to the loader that it stands for.
    """

    def __init__(self, trainer: Any, given: Any, sampler: CurriculumSampler) -> None:
        self.given = given
        self.sampler = sampler
        self.trainer = trainer
        self.loader = as_curriculum_loader(given, sampler)
        self.binding = Binding(sampler, "Lightning", trained=self._trained)
        self.is_cycling = False
        self.loaded: list[Any] = []  # the states that the callback has dealt with
        self._saved_at: Position | None = None
        self._lightnings_steps: int | None = None
        self._own_steps: int | None = None
        self.epochs: int | None = None  # the run's length, where Lightning's epochs are meant to be the sampler's
        self._steps = 0
        self._batches = 0
        follow_placement(trainer, self.binding)
        self._follow_seed()
        self._led: LedAccumulation | None = None
        if trainer.lightning_module.automatic_optimization:
            self.binding.follow_accumulation(trainer.accumulate_grad_batches)
            if self.binding.view.varies_accumulation:
                self._led = LedAccumulation(trainer, self.binding.view)
        self.binding.view.check_loss_is_named()
        self._length = self.binding.view.steps_per_epoch * self.binding.view.shape.accumulation
        self.follow_run_length()

    def _follow_seed(self) -> None:
        """Take the seed of `seed_everything`. Scripts may give each rank its own, so that of rank 0 counts."""
        seed = self.trainer.strategy.broadcast(os.environ.get("PL_GLOBAL_SEED"))
        if seed is not None:
            self.binding.follow_seed(int(seed))

    def follow_run_length(self) -> None:
        """Take the run's length from Lightning. Where that has no limit, the run ends when the sampler's does."""
        trainer = self.trainer
        self.binding.ignore_set_epoch()
        self.binding.progress.defer_record()
        has_maximum = trainer.max_steps != -1 or trainer.max_epochs not in _NO_EPOCH_LIMIT
        if has_maximum or trainer.min_steps or trainer.min_epochs:
            self.binding.leave_end_to_framework()
        else:
            self.binding.end_with_own_epochs()

    def follow_count(self, batches_per_epoch: int | None) -> None:
        """Lightning's count of steps, given this loader's batches per epoch. Its own estimate would load the data."""
        trainer = self.trainer
        max_steps = _given_max_steps(trainer)
        counts = [max_steps] if max_steps > 0 else []
        if batches_per_epoch is not None and trainer.max_epochs not in (None, *_NO_EPOCH_LIMIT):
            limit = trainer.limit_train_batches
            batches = min(batches_per_epoch, limit) if isinstance(limit, int) else int(batches_per_epoch * limit)
            if batches == len(self) and not counts and not self.binding.view.total_tokens:
                self.epochs = trainer.max_epochs
            if self.epochs is not None and self.binding.view.has_uneven_epochs:
                self._follow_epochs(trainer.max_epochs)
                return
            if self._led is not None and batches != len(self) and not counts:
                raise self.binding.view.fixed_accumulation_error(
                    "max_epochs and limit_train_batches do not say how many steps the run has", "Give max_steps."
                )
            if self._led is None or not counts:
                counts.append(max(1, divided_up(trainer.max_epochs * batches, self.binding.view.shape.accumulation)))
        self._lightnings_steps = min(counts, default=None)
        self.binding.follow_run(self._lightnings_steps, is_in_epochs=max_steps <= 0)

    def _follow_epochs(self, epochs: int) -> None:
        """Lightning's epochs all have one length, so they share the steps of ours evenly."""
        steps = self.binding.follow_epochs(epochs)
        if self.binding.view.varies_accumulation:
            self._length = divided_up(self.binding.view.batches_left_in_epochs(epochs), epochs)
        else:
            self._length = divided_up(steps, epochs) * self.binding.view.shape.accumulation
        self._own_steps = steps

    def settle_steps(self) -> None:
        """Give Lightning its `max_steps` after a load, where only the sampler can count the steps."""
        if self.binding.view.total_tokens is not None:
            remedy = "Leave max_steps and max_epochs out, and max_steps is set for you."
            self.binding.check_agrees_with_total_tokens(self._lightnings_steps, "Lightning counts on", remedy)
            self._own_steps = self.binding.steps_for_total_tokens() if self._lightnings_steps is None else None
        elif self.epochs is not None and self.binding.view.is_repaired and self._led is None:
            self._own_steps = self.binding.view.steps_in_epochs(Fraction(self.epochs))
            self._length = max(
                self._length, divided_up(self._own_steps, self.epochs) * self.binding.view.shape.accumulation
            )
        # Under manual optimization, Lightning's steps need not be ours.
        if self._own_steps is not None and self.trainer.lightning_module.automatic_optimization:
            self.trainer.fit_loop.epoch_loop.max_steps = self._own_steps
            _WITH_SUPPLIED_MAX_STEPS.add(self.trainer)

    def check_schedulers(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if config.interval == "step" and config.frequency == 1:
                self.binding.check_scheduler(config.scheduler)

    def release(self) -> None:
        self.go_back()
        if self._led is not None:
            self._led.release()
        self.binding.progress.answer_for_last_fetch()
        self.binding.ignore_set_epoch(False)
        self.binding.progress.defer_record(False)
        self.binding.end_with_own_epochs()

    def end_epoch(self) -> None:
        self.go_back()
        self.is_cycling = False
        if self._led is not None:
            self._led.end_epoch()

    @property
    def batches_in_epoch(self) -> int:
        return len(self) + (0 if self._led is None else self._led.further_batches)

    def go_back(self) -> None:
        """Go back to the last batch that was trained on."""
        self.binding.progress.take_back()
        self.binding.progress.rewind()

    def fetch_for_training(self, batches: Iterator[Any]) -> Any:
        binding = self.binding
        if self.trainer.lightning_module.automatic_optimization:  # a callback may change it from epoch to epoch
            binding.follow_batch(binding.view.shape.micro, self.trainer.accumulate_grad_batches)
        binding.view.check_loss_is_named()
        batch = binding.progress.fetch(batches)
        binding.check_collated(batch)
        if self._led is not None:
            self._check_one_batch_at_a_time(binding.view.fixed_accumulation_error)
            self._led.lead(self._own_steps)
        if self._step_takes_iterator:
            binding.progress.write_record(binding.view.fetched)
        binding.progress.answer_for(self._position_in_training, self._warning_of_late_feedback)
        return batch

    def note_start_of_batch(self) -> None:
        if not self._step_takes_iterator and self.binding.progress.is_ahead_of_training:
            self.binding.progress.write_record(self.binding.progress.position_after_current_batch)

    def scale_gradient_of(self, loss: Any) -> None:
        """A callback cannot replace the loss, but it can change the gradient that leaves it."""
        if not self.binding.view.has_loss_to_scale or not loss.requires_grad:
            return
        self._check_one_batch_at_a_time(partial(unknown_batch_error, self.binding.view))
        scale = self.sampler.loss_scale

        def scale_once(gradient: Any) -> Any:
            handle.remove()  # a loss whose graph is retained comes here again
            return gradient * scale

        handle = loss.register_hook(scale_once)

    def _check_one_batch_at_a_time(self, error_for: Callable[[str], ConfigError]) -> None:
        if self._step_takes_iterator:
            raise error_for("training_step takes dataloader_iter")
        if len(self.trainer.fit_loop._combined_loader.flattened) > 1:
            raise error_for("training_step gets the batches of several loaders")

    @property
    def _step_takes_iterator(self) -> bool:
        """Tell whether the step is `training_step(dataloader_iter)`, which trains on all that it has fetched."""
        return hasattr(self.trainer.fit_loop._data_fetcher, "iterator_wrapper")

    @property
    def _is_in_batch(self) -> bool:
        progress = self.trainer.fit_loop.epoch_loop.batch_progress.current
        return bool(progress.started > progress.processed)

    def _trained(self) -> int:
        steps: int = self.trainer.fit_loop.epoch_loop.batch_progress.total.processed
        if not self._step_takes_iterator:
            return steps
        if steps != self._steps:
            self._batches += MAX_STEPS  # more than it can have fetched
            self._steps = steps
        return self._batches

    def _position_in_training(self) -> Position:
        """Give the position that a report is about.

        Beside a loader with no length, Lightning fetches a batch further.
        """
        if self._step_takes_iterator:
            return self.binding.view.fetched
        return (
            self.binding.progress.position_after_current_batch if self._is_in_batch else self.binding.progress.position
        )

    def _warning_of_late_feedback(self) -> str | None:
        if self._step_takes_iterator or self._is_in_batch or self._saved_at is not self.binding.progress.position:
            return None
        return (
            "Lightning saved a checkpoint before this batch's feedback came, so a resume from it would differ. "
            "Give feedback in training_step."
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("given"), name)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> "_FitEpoch":
        return _FitEpoch(self)

    def state_dict(self) -> dict[str, Any]:
        self.binding.progress.take_back()
        self._saved_at = self.binding.progress.position
        state = self.loader.state_dict()  # a subclass may have keys of its own
        return state | self.binding.progress.state_dict() if self.binding.progress.is_ahead_of_training else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not any(state_dict is each for each in self.loaded):
            self.binding.load(self.loader, state_dict, self.trainer.ckpt_path)


class _FitEpoch:
    """Makes one iteration over a `FitLoader`."""

    def __init__(self, owner: FitLoader) -> None:
        self._owner = owner
        self._batches = self._across_epochs()
        self._delivered = 0

    def _across_epochs(self) -> Iterator[Any]:
        while not self._owner.binding.view.has_run_out:
            yield from self._owner.loader

    def __iter__(self) -> "_FitEpoch":
        return self

    def __next__(self) -> Any:
        fetcher = self._owner.trainer.fit_loop._data_fetcher
        return self._next_for_training(fetcher) if self._is_read_by(fetcher) else self._next_for_another()

    def _is_read_by(self, fetcher: Any) -> bool:
        combined = getattr(fetcher, "_combined_loader", None)
        combined_iterator = getattr(combined, "_iterator", None)
        return any(self is each for each in getattr(combined_iterator, "iterators", ()))

    def _next_for_another(self) -> Any:
        """Give a batch to whoever else iterates the training loader, such as a callback. Training still gets it."""
        self._delivered += 1
        if self._delivered > len(self._owner):
            raise StopIteration
        return self._owner.binding.progress.lend(self._batches)

    def _next_for_training(self, fetcher: Any) -> Any:
        owner = self._owner
        if self._delivered == 0 and not owner.is_cycling:  # Lightning has dropped what it had fetched ahead
            owner.go_back()
        owner.binding.progress.take_back()
        # By Lightning's count, which after a resume includes the batches before it.
        if fetcher._combined_loader._mode == "max_size_cycle":
            owner.is_cycling = self._delivered > 0 and fetcher.fetched % owner.batches_in_epoch == 0
            if owner.is_cycling:
                raise StopIteration
        elif fetcher.fetched >= owner.batches_in_epoch:
            raise StopIteration
        self._delivered += 1
        return owner.fetch_for_training(self._batches)
