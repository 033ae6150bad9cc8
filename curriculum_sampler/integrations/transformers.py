"""Transformers: a Trainer that takes its training batches from a curriculum, and resumes them exactly."""

from collections.abc import Mapping
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.utils.import_utils import is_datasets_available

from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.integrations.accelerate import data_parallel_placement
from curriculum_sampler.loader import CurriculumLoader, PostProcess
from curriculum_sampler.pool.curriculum import MAX_STEPS, ScheduleFunctions
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.dataset import dataset_size


class _TrainerLoader(CurriculumLoader):
    """The Trainer counts out each epoch itself, so an iteration must not end before the Trainer stops asking."""

    def __len__(self) -> int:
        return self.sampler.cursor.position.batcher.batches_per_epoch


class CurriculumState(TrainerCallback, ExportableState):
    """Carries the sampler's state in `trainer_state.json`."""

    def __init__(self) -> None:
        self.loader: CurriculumLoader | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "sampler": None if self.loader is None else self.loader.state_dict()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.loader = loader = kwargs["train_dataloader"]
        if not isinstance(loader, CurriculumLoader):
            raise ConfigError(
                "The training loader is not the curriculum's.", "Put CurriculumTrainerMixin first among the bases."
            )
        # The Trainer writes only into entries that exist.
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("sampler")
        if saved is not None:
            loader.load_state_dict(saved)
        elif state.global_step:
            loader.sampler.messenger.warn_no_saved_position(f"of step {state.global_step}")


class CurriculumTrainerMixin:
    """For subclasses of Trainer: `class Mine(CurriculumTrainerMixin, Seq2SeqTrainer)`.

    Batch sizes and the length of the run come from the training arguments.

    Args:
        curriculum_config: As `CurriculumSampler`'s config. None is a plain shuffle, seeded by the training arguments.
        curriculum_scores, curriculum_strict: The sampler's `scores` and `strict`.
        curriculum_schedules: Functions for `custom` schedules.
        curriculum_post_process: The loader's `post_process`.
    """

    def __init__(
        self: Any,
        *args: Any,
        curriculum_config: ConfigLike = None,
        curriculum_scores: Mapping[str, Any] | None = None,
        curriculum_schedules: ScheduleFunctions | None = None,
        curriculum_post_process: PostProcess | None = None,
        curriculum_strict: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        settings = load_settings(curriculum_config)
        if curriculum_config is None:
            settings = settings.overridden(seed=self.args.seed if self.args.data_seed is None else self.args.data_seed)
        self._curriculum_settings = settings.overridden(
            num_epochs=MAX_STEPS, drop_last=self.args.dataloader_drop_last or None
        )
        self._curriculum_options = {"scores": curriculum_scores, "strict": curriculum_strict}
        self._curriculum_schedules = curriculum_schedules or {}
        self._curriculum_post_process = curriculum_post_process
        self.add_callback(CurriculumState())

    def get_train_dataloader(self: Any) -> Any:
        args, dataset, collator = self.args, self.train_dataset, self.data_collator
        size = dataset_size(dataset)
        if (strategy := args.train_sampling_strategy) != "random":
            raise ConfigError(
                f"train_sampling_strategy is {strategy!r}, but the curriculum decides the order.", 'Use "random".'
            )
        if self.get_sp_size() > 1:
            raise ConfigError(
                "Sequence parallelism (sp_size above 1) is not supported with a curriculum.", "Set it to 1."
            )
        if _is_hugging_face_dataset(dataset):
            dataset = self._remove_unused_columns(dataset, description="Training")
        else:
            collator = self._get_collator_with_removed_columns(collator, description="Training")
        rank, world_size = data_parallel_placement(self.accelerator)
        shape = self._train_batch_size, args.gradient_accumulation_steps, rank, world_size
        sampler = CurriculumSampler(self._curriculum_settings, size, *shape, **self._curriculum_options)
        sampler.whole_run = True
        sampler.set_custom_curriculum_learning_schedule(self._curriculum_schedules)
        return _TrainerLoader(
            dataset,
            sampler,
            collate_fn=collator,
            post_process=self._curriculum_post_process,
            # The Trainer restores the global generators only after its first fetch, too late for a masking collator.
            seed_batches=True,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is in place already, so nothing is skipped."""
        return dataloader

    def log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        loader = self.callback_handler.train_dataloader
        if "loss" in logs and isinstance(loader, CurriculumLoader):
            logs.update({f"difficulty/{name}": value for name, value in loader.sampler.current_difficulties.items()})
        super().log(logs, *args, **kwargs)  # type: ignore[misc]


class CurriculumTrainer(CurriculumTrainerMixin, Trainer):
    """A Trainer with the keywords of `CurriculumTrainerMixin`."""


def _is_hugging_face_dataset(dataset: object) -> bool:
    if not is_datasets_available():
        return False
    import datasets

    return isinstance(dataset, datasets.Dataset)
