"""Transformers: a Trainer that takes its training batches from a curriculum, and resumes them exactly."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from curriculum_sampler.errors import ConfigError, needing

with needing("transformers"):
    import accelerate
    import transformers
    from transformers import Trainer, TrainerState
    from transformers.trainer import TRAINER_STATE_NAME

from unittest.mock import patch

from curriculum_sampler.checkpoint.search import find_state
from curriculum_sampler.config.settings import ConfigLike, Settings, load_settings
from curriculum_sampler.data.ids import Numbering
from curriculum_sampler.integrations.accelerate.loader import data_parallel_placement
from curriculum_sampler.integrations.common import SamplerView, ScheduleFunctions
from curriculum_sampler.integrations.common.columns import MovedRows
from curriculum_sampler.integrations.common.floors import require_floor
from curriculum_sampler.integrations.transformers.accumulation import PaddedSteps
from curriculum_sampler.integrations.transformers.length import (
    batches_per_epoch,
    curriculum_steps,
    max_steps_by_sampler,
)
from curriculum_sampler.integrations.transformers.loader import TrainerLoader, Training, our_loader
from curriculum_sampler.integrations.transformers.loss import UnevenStep, needs_loss_factors, stand_ins_for_scaled_loss
from curriculum_sampler.integrations.transformers.moved_rows import filtered, numbered, numbering_of, unnumbered
from curriculum_sampler.integrations.transformers.options import check_takes_our_batches, keeps_all_columns
from curriculum_sampler.integrations.transformers.record import StepRecorder
from curriculum_sampler.integrations.transformers.sampler import SamplerRecipe
from curriculum_sampler.integrations.transformers.signal import Signal, SignalReporter
from curriculum_sampler.integrations.transformers.state import CurriculumState
from curriculum_sampler.integrations.transformers.trl_trainers import check_uneven_batches, kind_of, trl_name
from curriculum_sampler.loader import PostProcess
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.dataset import is_hugging_face_dataset
from curriculum_sampler.support.files import PathLike

__all__ = ["CurriculumState", "CurriculumTrainer", "CurriculumTrainerMixin"]


class CurriculumTrainerMixin:
    """Gives a subclass of Trainer a curriculum: `class Mine(CurriculumTrainerMixin, Seq2SeqTrainer)`.

    Batch sizes, the length of the run and, unless the config names one, the seed come from the training arguments.

    Args:
        curriculum_config: As `CurriculumSampler`'s config. None is a plain shuffle.
        curriculum_scores: The sampler's `scores`. In place of a metric's numbers it takes the name of a column.
            A column of tokens stands for their number.
        curriculum_strict, curriculum_allow_changes: The sampler's arguments of those names.
        curriculum_lengths: The sampler's `lengths`, or the name of a column that holds each row's length or tokens.
            Under a budget, an encoder-decoder model's `labels` count too.
        curriculum_sources: The sampler's `sources`, or the name of a column of labels.
        curriculum_sample_weights: The sampler's `sample_weights`, or the name of a column that holds them.
        curriculum_signal: For `adaptive` metrics: "loss", a function of the step, or a dict of these by metric.
        curriculum_schedules: Functions for `custom` schedules.
        curriculum_post_process: The loader's `post_process`.
        curriculum_record: The sampler's `record`. It also gets each row's loss, and the log each source's.
    """

    keeps_to_epochs = False  # for subclasses: whether a resume under another batch size still ends with the epochs
    _moved_rows: MovedRows | None = None  # by TRL
    curriculum_numbering: Numbering | None = None  # for adapters: the user's rows, where those have moved
    _state_to_resume: Mapping[str, Any] | None = None
    _uneven_step: UnevenStep | None = None
    _padded_steps: PaddedSteps | None = None
    _given_max_steps: int | None = None  # for the time of a `train`, in which the sampler may supply another

    def __init__(
        self: Any,
        *args: Any,
        curriculum_config: ConfigLike = None,
        curriculum_scores: Mapping[str, Any] | None = None,
        curriculum_schedules: ScheduleFunctions | None = None,
        curriculum_post_process: PostProcess | None = None,
        curriculum_strict: bool = True,
        curriculum_allow_changes: Collection[str] = (),
        curriculum_lengths: Any = None,
        curriculum_sources: Any = None,
        curriculum_signal: Signal | None = None,
        curriculum_record: PathLike | None = None,
        curriculum_sample_weights: Any = None,
        **kwargs: Any,
    ) -> None:
        require_floor(transformers)
        require_floor(accelerate)
        kind = kind_of(self)  # which refuses some of TRL's trainers, before they reach for a server
        if curriculum_config is None:
            _refuse_idle_keywords(curriculum_scores=curriculum_scores, curriculum_schedules=curriculum_schedules)
        given = next(filter(is_hugging_face_dataset, [kwargs.get("train_dataset"), *args]), None)
        if kind.token_term is not None and given is not None and given is kwargs.get("train_dataset"):
            kwargs["train_dataset"] = numbered(given)  # such a trainer filters it in its constructor, with no hook
        super().__init__(*args, **kwargs)
        self._note_dropped_rows(given)
        recipe = SamplerRecipe(
            settings=load_settings(curriculum_config),
            scores=curriculum_scores,
            lengths=curriculum_lengths,
            sources=curriculum_sources,
            schedules=curriculum_schedules or {},
            strict=curriculum_strict,
            allow_changes=curriculum_allow_changes,
            record=curriculum_record,
            sample_weights=curriculum_sample_weights,
        )
        self.take_curriculum(recipe, curriculum_post_process, curriculum_signal)

    def take_curriculum(
        self: Any, recipe: SamplerRecipe, post_process: PostProcess | None = None, signal: Signal | None = None
    ) -> None:
        """Take a curriculum from an adapter whose framework has called the trainer's own constructor."""
        self._sampler_recipe = recipe
        self._curriculum_post_process = post_process
        self.curriculum_training = Training()
        self.signal_reporter = None
        if signal is not None:
            self.signal_reporter = SignalReporter(signal)
            self.callback_handler.callbacks.insert(0, self.signal_reporter)
        self.add_callback(CurriculumState())

    def _prepare_dataset(self: Any, *given: Any, **named: Any) -> Any:
        """TRL's hook. It is here so that the guard holds for whoever mixes this class with any of TRL's trainers."""
        prepare = super()._prepare_dataset  # type: ignore[misc]
        if len(given) < 3 or not is_hugging_face_dataset(given[0]) or named.get("dataset_name", given[-1]) != "train":
            return prepare(*given, **named)
        dataset, _, args, *_ = given
        prepared = prepare(numbered(dataset), *given[1:], **named)
        if getattr(args, "packing", False):
            self._moved_rows = MovedRows("packing=True joins the rows", is_packed=True)
        elif getattr(args, "shuffle_dataset", False):
            self._moved_rows = MovedRows("shuffle_dataset=True moves the rows")
        elif trl_name(self) == "KTOTrainer":
            self._moved_rows = MovedRows("KTOTrainer always shuffles the rows")
        elif len(prepared) != len(dataset):
            self._moved_rows = filtered(dataset, prepared)
        self.curriculum_numbering = numbering_of(prepared, len(dataset), self._moved_rows)
        return unnumbered(prepared)

    def _note_dropped_rows(self: Any, given: Any) -> None:
        kept = self.train_dataset
        if self._moved_rows is not None or not trl_name(self) or given is None or not is_hugging_face_dataset(kept):
            return
        self._moved_rows = None if len(given) == len(kept) else filtered(given, kept)
        self.curriculum_numbering = self.curriculum_numbering or numbering_of(kept, len(given), self._moved_rows)
        self.train_dataset = unnumbered(kept)

    def _inner_training_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        # No public hook sees the checkpoint before the Trainer has counted its steps.
        self._state_to_resume = _sampler_state_in(kwargs.get("resume_from_checkpoint"))
        self._given_max_steps = self.args.max_steps
        training = self.curriculum_training
        is_in_epochs = self.args.max_steps <= 0 and self._sampler_recipe.settings.sampling.total_tokens is None
        training.epochs = self.args.num_train_epochs if is_in_epochs else None
        given_accumulation = self.args.gradient_accumulation_steps
        padding: AbstractContextManager[Any] = nullcontext()
        if self._sampler_recipe.settings.sampling.varies_accumulation:
            self._padded_steps = PaddedSteps(self)
            # On the object, so that no subclass's `training_step` sees an empty batch.
            padded_step = partial(self._padded_steps.training_step, self.training_step)
            padding = patch.object(self, "training_step", padded_step)
        try:
            with padding:
                return super()._inner_training_loop(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.args.gradient_accumulation_steps = given_accumulation
            self._padded_steps = None
            self.args.max_steps = self._given_max_steps
            self._given_max_steps = None
            self._state_to_resume = None
            self._uneven_step = None
            training.in_training = None
            for hook in training.rate_hooks:
                hook.remove()
            if training.recorder is not None:
                training.recorder.write_unfinished()
                training.recorder = None

    @property
    def curriculum_sampler(self: Any) -> CurriculumSampler | None:
        """The sampler that is being trained on. It is None outside `train`."""
        sampler: CurriculumSampler | None = self.curriculum_training.in_training
        return sampler

    def set_weights(self: Any, weights: Mapping[Any, Any], step: int | None = None, group: Any = None) -> None:
        """Call the sampler's `set_weights`. Before `train`, it counts as given at the step from which that starts."""
        in_training = self.curriculum_training.in_training
        receiver = self.get_train_dataloader() if in_training is None else in_training
        receiver.set_weights(weights, step, group)

    def exclude(self: Any, ids: Any, step: int | None = None, group: Any = None) -> None:
        """Call the sampler's `exclude`, by the row numbers of the dataset that you gave.

        Before `train`, it counts at once.
        """
        in_training = self.curriculum_training.in_training
        receiver = self.get_train_dataloader() if in_training is None else in_training
        receiver.exclude(ids, step, group)

    @property
    def step_ids(self: Any) -> list[int]:
        """The rows of the step in training, on all ranks. It is empty outside `train`."""
        return [] if self.curriculum_sampler is None else self.curriculum_sampler.step_ids

    def _recorder(self: Any) -> StepRecorder | None:
        training = self.curriculum_training
        if training.recorder is None and training.in_training is not None and self._sampler_recipe.record is not None:
            loader: Any = our_loader(self.callback_handler.train_dataloader)
            training.recorder = StepRecorder(self, loader.binding, loader.joined_batches)
        recorder: StepRecorder | None = training.recorder
        return recorder

    def get_batch_samples(self: Any, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        sampler = self.curriculum_training.in_training
        recorder = self._recorder()
        if self._padded_steps is not None:
            epoch_iterator = islice(epoch_iterator, SamplerView(sampler).accumulation)
        batches, items_in_step = super().get_batch_samples(epoch_iterator, *args, **kwargs)  # type: ignore[misc]
        if recorder is not None and batches:
            recorder.note_fetch()
        self._uneven_step = None
        is_uneven = sampler is not None and SamplerView(sampler).has_uneven_batches
        loss_key = self._sampler_recipe.settings.sampling.loss
        if batches and is_uneven and needs_loss_factors(self, items_in_step, loss_key):
            self._uneven_step = UnevenStep(self, batches, loss_key)
        if self._padded_steps is not None:
            batches = self._padded_steps.padded(batches, self.args.gradient_accumulation_steps)
        return batches, items_in_step

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = self.curriculum_training.recorder
        inputs = kwargs["inputs"] if "inputs" in kwargs else args[1]
        stand_ins = stand_ins_for_scaled_loss(self) | self._stand_ins_for_scaled_rate()
        with (
            nullcontext() if recorder is None else recorder.watching(inputs),
            patch.multiple(self, create=True, **stand_ins) if stand_ins else nullcontext(),
        ):
            if self._uneven_step is None:
                loss = super().training_step(*args, **kwargs)  # type: ignore[misc]
            else:
                loss = self._uneven_training_step(*args, **kwargs)
        if self.signal_reporter is not None:
            self.signal_reporter.loss += loss
        return loss

    def _stand_ins_for_scaled_rate(self: Any) -> dict[str, Any]:
        """LOMO updates the weights during `backward`, at the rate that `training_step` asks for."""
        sampler = self.curriculum_sampler
        if sampler is None or self.args.optim not in ("lomo", "adalomo"):
            return {}
        rate = self._get_learning_rate() * sampler.lr_scale
        return {"_get_learning_rate": lambda: rate}

    def _uneven_training_step(self: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        own_step = partial(super().training_step, model, inputs)  # type: ignore[misc]
        return self._uneven_step.train_on(inputs, num_items_in_batch, own_step)

    def get_train_dataloader(self: Any) -> Any:
        args = self.args
        self._check_options()
        sampler = self._sampler_recipe.build(self, self._moved_rows, self.curriculum_numbering)
        view = SamplerView(sampler)
        if view.has_uneven_batches:
            check_uneven_batches(self, view.has_budget)
        if self.signal_reporter is not None:
            self.signal_reporter.check(view)

        loader = self.loader_around(sampler)
        if view.varies_accumulation and loader.joined_batches > 1:
            raise view.fixed_accumulation_error(f"each batch joins {loader.joined_batches} packed rows")
        batches = batches_per_epoch(args, view)
        seed = args.seed if args.data_seed is None else args.data_seed
        loader.attach(self.accelerator, self.curriculum_training, seed, self._sampler_recipe.wording)
        loader.set_length(batches)
        # The Trainer ends at its count of steps, whatever their size. Under a budget that could cost it samples.
        keeps_to_epochs = self.keeps_to_epochs or view.has_budget
        loader.binding.follow_run(curriculum_steps(args, loader, batches), keeps_to_epochs and args.max_steps <= 0)
        is_about_to_train = self._given_max_steps is not None and self.curriculum_training.in_training is None
        if is_about_to_train:
            args.max_steps = self._given_max_steps
            if view.varies_accumulation:
                args.gradient_accumulation_steps = view.shape.accumulation
            counted = max_steps_by_sampler(args, loader, self._state_to_resume, keeps_to_epochs)
            args.max_steps = counted or args.max_steps
        return loader

    def _check_options(self: Any) -> None:
        check_takes_our_batches(self, CurriculumTrainerMixin)
        if self.args.auto_find_batch_size and self._sampler_recipe.settings.budget:
            raise ConfigError(
                "auto_find_batch_size lowers a batch size, and dynamic_batching uses none.",
                "Set it to False, and lower max_tokens if memory runs out.",
            )

    def loader_around(self: Any, sampler: CurriculumSampler) -> TrainerLoader:
        """Make the loader that turns the sampler's ids into batches. Subclasses may replace it."""
        dataset = self.train_dataset
        collator = self.data_collator
        if not is_hugging_face_dataset(dataset):
            collator = self._get_collator_with_removed_columns(collator, description="Training")
        elif not keeps_all_columns(self):
            dataset = self._remove_unused_columns(dataset, description="Training")
        return TrainerLoader(dataset, sampler, collate_fn=collator, **self.loader_keywords())

    def loader_keywords(self: Any) -> dict[str, Any]:
        args = self.args
        return {
            "post_process": self._curriculum_post_process,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        }

    def sampler_keywords(self: Any, settings: Settings) -> dict[str, Any]:
        """Give the keywords that shape the sampler's batches. Subclasses may replace it."""
        args = self.args
        micro = self._train_batch_size
        _, world_size = data_parallel_placement(self.accelerator)
        if hasattr(args, "steps_per_generation") or kind_of(self).takes != "micro-batches":
            raise ConfigError(
                f"{trl_name(self) or type(self).__name__} needs each prompt several times, and CurriculumTrainerMixin "
                "gives it once.",
                "Use CurriculumGRPOTrainer, CurriculumRLOOTrainer, CurriculumDistillationTrainer or "
                "CurriculumGroupsMixin, from curriculum_sampler.integrations.trl.",
            )
        if self.accelerator.split_batches and settings.budget is None:
            if micro % world_size:
                raise ConfigError(
                    f"split_batches is on, and {world_size} ranks cannot share a batch of {micro}.",
                    f"Make per_device_train_batch_size a multiple of {world_size}.",
                )
            micro //= world_size
        return {
            "micro_batch_size": micro,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "drop_last": args.dataloader_drop_last or None,
        }

    def num_tokens(self, train_dl: Any, max_steps: int | None = None) -> Any:
        """Transformers 4 reads through the loader for `include_tokens_per_second`. It gets an epoch of another."""
        loader = self.get_train_dataloader()
        return super().num_tokens(islice(loader, len(loader)), max_steps)  # type: ignore[misc]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is in place already, so nothing is skipped."""
        return dataloader

    def log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        loader = our_loader(self.callback_handler.train_dataloader)
        if "loss" in logs and loader is not None:
            logs.update(loader.binding.view.figures_at(loader.binding.progress.position))
            logs.update({} if loader.training.recorder is None else loader.training.recorder.take_figures())
        if logs.get("train_runtime") and loader is not None and loader.binding.view.has_uneven_steps:
            samples = loader.binding.progress.samples_trained - loader.training.samples_at_start
            logs["train_samples_per_second"] = round(samples / logs["train_runtime"], 3)
        super().log(logs, *args, **kwargs)  # type: ignore[misc]


class CurriculumTrainer(CurriculumTrainerMixin, Trainer):
    """A Trainer with the keywords of `CurriculumTrainerMixin`."""


def _refuse_idle_keywords(**keywords: Any) -> None:
    for keyword, value in keywords.items():
        if value is not None:
            raise ConfigError(
                f"{keyword} is given with no curriculum_config, so this would be a plain shuffle.",
                f'Pass one, such as curriculum_config=one_pass("NAME"). For a baseline, leave {keyword} out.',
            )


def _sampler_state_in(checkpoint: str | None) -> Mapping[str, Any] | None:
    if not checkpoint:
        return None
    file = Path(checkpoint, TRAINER_STATE_NAME)
    return find_state(TrainerState.load_from_json(str(file)).stateful_callbacks) if file.is_file() else None
