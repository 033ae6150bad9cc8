"""What the callback does, for both of Lightning's packages. It does nothing in a Trainer that has no sampler of ours.

Lightning saves a loader's state, but loads it only inside an epoch, and makes loaders anew when it reloads or tunes.
So the package registers this callback through Lightning's entry point. No hook of a callback sees the training
loaders before Lightning has rebuilt and measured them, so for the time of a fit it stands in for their source.
"""

import copy
import sys
from functools import partial
from typing import Any, ClassVar

from curriculum_sampler.checkpoint.search import find_state
from curriculum_sampler.errors import CheckpointError, ConfigError
from curriculum_sampler.integrations.binding import counting_steps, require_floor
from curriculum_sampler.integrations.lightning_loader import FitLoader, sampler_of
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.limits import MAX_STEPS

# In a checkpoint: per loader, whether its steps are Lightning's.
_MARK = "curriculum_sampler_follows_accumulation"


class FollowTrainer:
    combined_loader: ClassVar[Any]

    def __init__(self) -> None:
        self._loaders: list[FitLoader] = []
        self._trials: list[tuple[FitLoader, Position]] = []  # a tuner's loaders, and where each began
        self._pending: tuple[list[Any], Any] | None = None  # a checkpoint's states and mark, until there are loaders
        self._is_active = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        source = trainer.fit_loop._data_source
        if stage == "fit" and "dataloader" not in vars(source):  # else a second callback of ours is there
            self._is_active = True
            source.dataloader = partial(self._stand_in, trainer, source.dataloader)
            if trainer.fit_loop.epoch_loop.batch_progress.total.processed == 0:
                self._loaders = []

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._is_active:
            self._is_active, self._pending = False, None
            del trainer.fit_loop._data_source.dataloader
            self._undo_trials()
            for loader in self._loaders:
                loader.release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _stand_in(self, trainer: Any, request: Any) -> Any:
        with counting_steps() as made:
            given = request()
        is_combined = isinstance(given, self.combined_loader)
        combined = copy.copy(given) if is_combined else self.combined_loader(given)
        samplers = list(map(sampler_of, combined.flattened))
        for sampler in made:
            if sampler not in samplers:
                _leave_to_itself(sampler)
        if all(sampler is None for sampler in samplers):
            return given
        require_floor(sys.modules[self.combined_loader.__module__.partition(".")[0]])
        if trainer.overfit_batches:
            raise ConfigError(
                "overfit_batches asks for the same batches in every epoch, and the sampler's stream moves on.",
                "Use limit_train_batches, or a plain DataLoader for this check.",
            )
        is_trial = self not in trainer.callbacks  # a tuner takes the callbacks away
        for earlier in () if is_trial else self._loaders:
            earlier.release()
        combined.flattened = [
            loader if sampler is None else FitLoader(trainer, loader, sampler)
            for loader, sampler in zip(combined.flattened, samplers, strict=True)
        ]
        loaders = [loader for loader in combined.flattened if isinstance(loader, FitLoader)]
        for loader in loaders:
            loader.follow_count(_batches_per_epoch(loader, combined))
        if is_trial:
            self._trials += [(loader, loader.sampler.cursor.position) for loader in loaders]
        else:
            for earlier, loader in zip(self._loaders, loaders, strict=False):
                _carry_over(earlier, loader)
            self._loaders = loaders
            self._load_pending(trainer)
            for loader in loaders:
                loader.keep_length_of_loaded_run()
        return combined if is_combined else combined.iterables

    def _undo_trials(self) -> None:
        while self._trials:
            loader, position = self._trials.pop()
            loader.release()
            loader.sampler.cursor.seek(position)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._is_active:
            return
        is_tuners = bool(self._trials)
        self._undo_trials()
        states = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
        if states or (checkpoint.get("global_step") and not is_tuners):
            self._pending = states, checkpoint.get(_MARK)
        loop = trainer.fit_loop
        if loop._combined_loader is not None:  # as after a tuner's trial, or `estimated_stepping_batches`
            self._loaders = [loader for loader in loop._combined_loader.flattened if isinstance(loader, FitLoader)]
            self._load_pending(trainer)
            if self._loaders and loop._data_fetcher is not None and loop._data_fetcher.fetched:
                iter(loop._data_fetcher)

    def _load_pending(self, trainer: Any) -> None:
        if self._pending is None:
            return
        (states, mark), self._pending = self._pending, None
        ours = [state for state in states if find_state(state) is not None]
        for place, loader in enumerate(self._loaders):
            loader.loaded = states
            loader.return_from_stray()
            state = ours[place] if place < len(ours) else None
            follows = isinstance(mark, list) and mark[place : place + 1] == [True]
            loader.binding.load(loader.loader, state, trainer.ckpt_path, None if follows else loader.own_shape)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._loaders and "loops" in checkpoint:
            checkpoint[_MARK] = [loader.binding.follows_accumulation for loader in self._loaders]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for loader in self._loaders:
            loader.binding.recount()
            loader.follow_run_length()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        for loader in self._loaders:
            trainer.should_stop |= loader.sampler.cursor.is_cut_short(loader.binding.position)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        for loader in self._loaders:
            loader.go_back()
            loader.is_cycling, sampler = False, loader.sampler
            trainer.should_stop |= sampler.epoch >= sampler.num_epochs
            if sampler.cursor.position.batcher.in_step and trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:
                sampler.messenger.warn_once(
                    "This epoch has ended inside a curriculum step, where Lightning makes a short optimizer step. No "
                    "batch is lost, but curriculum steps fall behind optimizer steps. To avoid that, make an epoch "
                    "(see limit_train_batches) a multiple of accumulate_grad_batches."
                )


def _leave_to_itself(sampler: CurriculumSampler) -> None:
    """One inside a wrapper gets no count from Lightning, so its run is as long as its own config says."""
    has_begun_without_length = sampler.curriculum_step > 0 and sampler.cursor.curriculum.run_steps == MAX_STEPS
    if not has_begun_without_length:
        sampler.follow_run(None)


def _batches_per_epoch(loader: FitLoader, combined: Any) -> int | None:
    """Beside a loader with no length, it is not known."""
    if combined._mode not in ("min_size", "max_size_cycle"):
        return len(loader)
    try:
        return (min if combined._mode == "min_size" else max)(map(len, combined.flattened))
    except (TypeError, NotImplementedError):
        return None


def _carry_over(earlier: FitLoader, loader: FitLoader) -> None:
    """A loader that Lightning has asked for again goes on from the last one, unless the user has placed it."""
    sampler = loader.sampler
    if earlier.binding.position.step == 0 or (sampler.curriculum_step and sampler is not earlier.sampler):
        return
    unfollowed = None if earlier.binding.follows_accumulation else loader.own_shape
    # Under the same config, only the run's length can have moved the schedules, as in a second `fit`.
    old, new = (each.sampler.cursor.curriculum.settings for each in (earlier, loader))
    is_same = (old.metrics, old.mixture) == (new.metrics, new.mixture)
    options = {"allow_changes": ("schedule", "mixture")} if sampler.cursor.curriculum.has_shares and is_same else {}
    try:
        loader.binding.load(sampler, earlier.binding.state_dict(), None, unfollowed, **options)
    except CheckpointError as error:
        if not sampler.cursor.curriculum.is_plain:  # a plain shuffle of other data has nothing to carry
            sampler.messenger.warn_once(
                f"Lightning has reloaded its training loader, and the new sampler starts at step 1. {error}"
            )
