"""Holds the callback's work, for both of Lightning's packages. It does nothing in a Trainer without our sampler.

Lightning saves a loader's state, but loads it only inside an epoch, and makes loaders anew when it reloads or tunes.
So the package registers this callback through Lightning's entry point. No hook of a callback sees the training
loaders before Lightning has rebuilt and measured them, so for the time of a fit it stands in for what provides them.
"""

import copy
import sys
from functools import partial
from typing import Any, ClassVar, NamedTuple

from curriculum_sampler.checkpoint.search import find_state
from curriculum_sampler.errors import CheckpointError, ConfigError
from curriculum_sampler.integrations.common import Position
from curriculum_sampler.integrations.common.floors import require_floor
from curriculum_sampler.integrations.lightning.evaluation import (
    EvaluationLoader,
    evaluation_provider,
    shared_sampler_error,
)
from curriculum_sampler.integrations.lightning.loader import FitLoader, sampler_of, withdraw_max_steps


class _Saved(NamedTuple):
    """Holds what a checkpoint has on its training loaders."""

    states: list[Any]
    steps_done: int
    batches_done: int


class FollowTrainer:
    combined_loader: ClassVar[Any]

    def __init__(self) -> None:
        self._loaders: list[FitLoader] = []
        self._trials: list[tuple[FitLoader, Position]] = []  # a tuner's loaders, and where each began
        self._pending: _Saved | None = None  # until there are loaders
        self._is_active = False
        self._evaluation_provider: Any = None  # for the time that this stands in for it
        self._evaluation_loaders: list[EvaluationLoader] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        provider = evaluation_provider(trainer, stage)
        if "dataloader" not in vars(provider):
            self._evaluation_provider = provider
            provider.dataloader = partial(self._stand_in_for_evaluation, trainer, provider.dataloader)
        provider = trainer.fit_loop._data_source
        if stage == "fit" and "dataloader" not in vars(provider):  # else a second callback of ours is there
            self._is_active = True
            provider.dataloader = partial(self._stand_in, trainer, provider.dataloader)
            if trainer.fit_loop.epoch_loop.batch_progress.total.processed == 0:
                self._loaders = []

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._evaluation_provider is not None:
            del self._evaluation_provider.dataloader
            self._evaluation_provider = None
            self._release_evaluation_loaders()
        if self._is_active:
            self._is_active = False
            self._pending = None
            del trainer.fit_loop._data_source.dataloader
            withdraw_max_steps(trainer)
            self._undo_trials()
            self._release_loaders()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _release_loaders(self) -> None:
        for loader in self._loaders:
            loader.release()

    def _release_evaluation_loaders(self) -> None:
        while self._evaluation_loaders:
            self._evaluation_loaders.pop().go_back()

    def _stand_in_for_evaluation(self, trainer: Any, request: Any) -> Any:
        self._release_evaluation_loaders()
        given = request()
        is_combined = isinstance(given, self.combined_loader)
        combined = copy.copy(given) if is_combined else self.combined_loader(given, "sequential")
        loaders = list(combined.flattened)
        for place, loader in enumerate(loaders):
            sampler = sampler_of(loader)
            if any(sampler is each.sampler for each in self._loaders) and self._is_active:
                raise shared_sampler_error()
            if sampler is not None:
                loaders[place] = EvaluationLoader(trainer, loader, sampler)
                self._evaluation_loaders.append(loaders[place])
        if not self._evaluation_loaders:
            return given
        combined.flattened = loaders
        return combined if is_combined else combined.iterables

    def _stand_in(self, trainer: Any, request: Any) -> Any:
        """Call `request`, and put a `FitLoader` in place of each loader that has our sampler."""
        given = request()
        is_combined = isinstance(given, self.combined_loader)
        combined = copy.copy(given) if is_combined else self.combined_loader(given)
        samplers = [sampler_of(loader) for loader in combined.flattened]
        if all(sampler is None for sampler in samplers):
            return given
        self._check(trainer)
        if any(each.curriculum_sampler in samplers for each in self._evaluation_loaders):
            raise shared_sampler_error()
        is_trial = self not in trainer.callbacks  # a tuner takes the callbacks away
        if is_trial:
            loaders = _replace_loaders(combined, trainer)
            self._trials += [(loader, loader.binding.view.fetched) for loader in loaders]
        else:
            self._release_loaders()
            self._go_on_with(_replace_loaders(combined, trainer), trainer)
        return combined if is_combined else combined.iterables

    def _check(self, trainer: Any) -> None:
        package_name, _, _ = self.combined_loader.__module__.partition(".")
        require_floor(sys.modules[package_name])
        if trainer.overfit_batches:
            raise ConfigError(
                "overfit_batches asks for the same batches in every epoch, and the sampler's stream moves on.",
                "Use limit_train_batches, or a plain DataLoader for this check.",
            )

    def _go_on_with(self, loaders: list[FitLoader], trainer: Any) -> None:
        for earlier, loader in zip(self._loaders, loaders, strict=False):
            _carry_over(earlier, loader)
        self._loaders = loaders
        self._load_pending(trainer)
        for loader in loaders:
            loader.settle_steps()

    def _undo_trials(self) -> None:
        while self._trials:
            loader, start = self._trials.pop()
            loader.release()
            loader.binding.progress.return_to(start)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._is_active:
            return
        is_tuners = bool(self._trials)
        self._undo_trials()
        saved_loop = checkpoint.get("loops", {}).get("fit_loop", {})
        states = saved_loop.get("state_dict", {}).get("combined_loader", [])
        if states or (checkpoint.get("global_step") and not is_tuners):
            self._pending = _Saved(states, checkpoint.get("global_step", 0), _batches_done(checkpoint, trainer))
        loop = trainer.fit_loop
        if loop._combined_loader is not None:  # as after a tuner's trial, or `estimated_stepping_batches`
            self._loaders = _ours_in(loop._combined_loader)
            self._load_pending(trainer)
            if self._loaders and loop._data_fetcher is not None and loop._data_fetcher.fetched:
                iter(loop._data_fetcher)

    def _load_pending(self, trainer: Any) -> None:
        saved = self._pending
        if saved is None:
            return
        self._pending = None
        ours = [state for state in saved.states if find_state(state) is not None]
        for place, loader in enumerate(self._loaders):
            loader.loaded = saved.states
            loader.binding.progress.take_back()
            state = ours[place] if place < len(ours) else None
            loader.binding.make_room_for_saved_step(state)
            in_full_steps = saved.steps_done * loader.binding.view.shape.accumulation
            batches_done = in_full_steps if loader.binding.view.varies_accumulation else saved.batches_done
            loader.binding.load(loader.loader, state, trainer.ckpt_path, batches_done)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Lightning is about to restore its loops. With a `max_steps`, it would lose the epoch after the save."""
        if self._is_active:
            withdraw_max_steps(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for loader in self._loaders:
            loader.binding.progress.recount()
            loader.settle_steps()
            loader.follow_run_length()
            loader.check_schedulers()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        for loader in self._loaders:
            loader.note_start_of_batch()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        for loader in self._loaders:
            loader.scale_gradient_of(loss)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        for loader in self._loaders:
            progress = loader.binding.progress
            trainer.should_stop |= progress.is_cut_short or progress.has_ended_epochs(loader.epochs)
            if pl_module.automatic_optimization:
                loader.binding.warn_if_ends_differ(trainer.global_step, trainer.max_steps)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        for loader in self._loaders:
            loader.end_epoch()
            sampler = loader.sampler
            trainer.should_stop |= loader.binding.view.has_run_out
            if loader.binding.view.is_inside_step and trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:
                sampler.messenger.info(
                    "This epoch has ended inside a curriculum step, where Lightning makes a short optimizer step. No "
                    "batch is lost, but curriculum steps fall behind optimizer steps. To avoid that, make an epoch "
                    "(see limit_train_batches) a multiple of accumulate_grad_batches."
                )


def _batches_done(checkpoint: dict[str, Any], trainer: Any) -> int:
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    if progress is None:  # only the weights were saved
        return int(checkpoint["global_step"] * trainer.accumulate_grad_batches)
    return int(progress["total"]["processed"])


def _ours_in(combined: Any) -> list[FitLoader]:
    return [loader for loader in combined.flattened if isinstance(loader, FitLoader)]


def _replace_loaders(combined: Any, trainer: Any) -> list[FitLoader]:
    flattened = []
    for given in combined.flattened:
        sampler = sampler_of(given)
        flattened.append(given if sampler is None else FitLoader(trainer, given, sampler))
    combined.flattened = flattened
    loaders = _ours_in(combined)
    for loader in loaders:
        loader.follow_count(_batches_per_epoch(loader, combined))
    return loaders


def _batches_per_epoch(loader: FitLoader, combined: Any) -> int | None:
    """Count an epoch's batches. Beside a loader with no length, they are not known."""
    if combined._mode not in ("min_size", "max_size_cycle"):
        return len(loader)
    try:
        lengths = [len(each) for each in combined.flattened]
    except (TypeError, NotImplementedError):
        return None
    return min(lengths) if combined._mode == "min_size" else max(lengths)


def _carry_over(earlier: FitLoader, loader: FitLoader) -> None:
    """A loader that Lightning has asked for again goes on from the last one, unless the user has placed it."""
    sampler = loader.sampler
    is_placed = sampler.curriculum_step > 0 and sampler is not earlier.sampler
    if not earlier.binding.progress.has_trained or is_placed:
        return
    # Under the same config, only the run's length can have moved the schedules, as in a second `fit`.
    old = earlier.binding.view.settings
    new = loader.binding.view.settings
    is_same_config = old.metrics == new.metrics and old.mixture == new.mixture
    allowed = {"content", *sampler.arguments["allow_changes"]}  # a reload is there to bring fresh data
    if loader.binding.view.has_relative_marks and is_same_config:
        allowed |= {"schedule", "mixture"}
    try:
        loader.binding.load(sampler, earlier.binding.progress.state_dict(), None, allow_changes=allowed)
    except CheckpointError as error:
        if not loader.binding.view.is_plain:  # a plain shuffle of other data has nothing to carry
            sampler.messenger.warn_once(
                f"Lightning has reloaded its training loader, and the new sampler starts at step 1. {error}"
            )
