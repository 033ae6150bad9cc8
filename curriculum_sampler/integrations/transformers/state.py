"""The callback that joins the loader to a run of the Trainer: its start, its checkpoints and its end."""

from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.integrations.common.learning_rate import scale_each_update
from curriculum_sampler.integrations.transformers.loader import TrainerLoader, our_loader


class CurriculumState(TrainerCallback, ExportableState):
    """Carries the sampler's state in `trainer_state.json`."""

    def __init__(self) -> None:
        self.loader: TrainerLoader | None = None

    def state(self) -> dict[str, Any]:
        saved = None if self.loader is None else self.loader.binding.progress.state_dict()
        return {"args": {}, "attributes": {}, "sampler": saved}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = our_loader(kwargs["train_dataloader"])
        if loader is None:
            raise ConfigError(
                "The training loader is not the curriculum's.", "Put CurriculumTrainerMixin first among the bases."
            )
        self.loader = loader
        _refuse_lost_skip(loader, is_resumed=state.global_step > 0)
        accumulation = args.gradient_accumulation_steps * loader.joined_batches
        loader.binding.progress.trained = lambda: state.global_step * accumulation
        (seed,) = broadcast_object_list([loader.seed])  # scripts may give each rank a seed of its own
        loader.binding.follow_seed(seed)
        if state.global_step:  # at step 0 the entry is not from a checkpoint, but from this trainer's last run
            entry = state.stateful_callbacks.get(type(self).__name__, {})
            batches_done = state.global_step * accumulation
            loader.binding.load(loader, entry.get("sampler"), f"of step {state.global_step}", batches_done)
        scheduler = kwargs["lr_scheduler"]
        loader.binding.check_scheduler(getattr(scheduler, "scheduler", scheduler))  # which Accelerate may have wrapped
        _begin_training(loader, kwargs["optimizer"])
        self.on_step_end(args, state, control)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A callback may have ended the last epoch inside a step."""
        if self.loader is not None and our_loader(kwargs["train_dataloader"]) is kwargs["train_dataloader"]:
            self.loader.binding.progress.rewind()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The Trainer writes only into entries that exist, and `save_state` and Ray Tune's saves ask no callback."""
        state.stateful_callbacks[type(self).__name__] = self.state()
        if self.loader is None:
            return
        binding = self.loader.binding
        training = self.loader.training
        if training.recorder is not None:
            training.recorder.finish_step()
        binding.warn_if_ends_differ(state.global_step, state.max_steps)
        if binding.progress.has_trained_all or binding.progress.has_ended_epochs(training.epochs):
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"  # as at the Trainer's own last step


def _refuse_lost_skip(loader: TrainerLoader, is_resumed: bool) -> None:
    skipped = loader.training.skipped_early
    loader.training.skipped_early = None
    if skipped is not None and (is_resumed or skipped is not loader.sampler):
        raise ConfigError(
            "skip was called on the trainer's sampler before train, which makes its own and takes its place from the "
            "checkpoint. So that call would be lost.",
            'Put it into the config instead, as in "skip": [{"at_step": 1200, "steps": 200}].',
        )


def _begin_training(loader: TrainerLoader, optimizer: Any) -> None:
    training = loader.training
    training.in_training = loader.sampler
    training.samples_at_start = loader.binding.progress.samples_trained
    if loader.binding.view.settings.lr_scaling_method is not None:
        training.rate_hooks = scale_each_update(optimizer, lambda: loader.sampler.lr_scale)
    if training.first_weights is not None:
        loader.sampler.set_weights(training.first_weights)
        training.first_weights = None
