"""Transformers: a Trainer that takes its training batches from a curriculum, and resumes them exactly."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from curriculum_sampler.errors import ConfigError, Wording, needing, speaking

with needing("transformers"):
    import accelerate
    import transformers
    from accelerate.utils import broadcast_object_list, send_to_device
    from transformers import Trainer, TrainerCallback, TrainerState
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import ExportableState

from curriculum_sampler.checkpoint.search import find_state
from curriculum_sampler.config.settings import ConfigLike, Settings, load_settings
from curriculum_sampler.integrations import preferences
from curriculum_sampler.integrations.accelerate import data_parallel_placement, gathering_ranks
from curriculum_sampler.integrations.binding import Binding, counting_steps, require_floor, steps_per_epoch_after_load
from curriculum_sampler.integrations.collated import over_budget
from curriculum_sampler.integrations.columns import check_rows_follow, is_hugging_face_dataset, with_columns_read
from curriculum_sampler.integrations.learning_rate import SCALING_METHODS, scale_each_update
from curriculum_sampler.integrations.skipping import Skippable
from curriculum_sampler.integrations.trainer_signal import Signal, SignalReporter
from curriculum_sampler.loader import CurriculumLoader, PostProcess
from curriculum_sampler.pool.curriculum import ScheduleFunctions
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.dataset import dataset_size
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.numbers import divided_up

_WORDING = Wording(
    scores_keyword="curriculum_scores",
    lengths_keyword="curriculum_lengths",
    sources_keyword="curriculum_sources",
    strict_keyword="curriculum_strict",
    epochs_keyword="num_train_epochs",
    total_steps_key="the config's total_steps",
    load_not_strictly="pass curriculum_strict=False",
    load_allowing="pass curriculum_allow_changes=",
    give_schedules="Pass curriculum_schedules={schedules} to the trainer",
    give_feedback="Pass curriculum_signal to the trainer",
    skip_steps="call train_dataloader.sampler.skip(steps) in a callback's on_train_begin",
)


@dataclass
class _Feedback:
    """Each call of `get_train_dataloader` makes a loader. Feedback to any of them is for the one that is trained on."""

    in_training: CurriculumSampler | None = None
    first_weights: dict[Any, Any] | None = None  # set before `train`
    rate_hooks: Collection[Any] = ()  # on the optimizer, for the time of a `train`
    pools_rewards: bool = False  # as the run did whose checkpoint has no such entry


class _TrainerLoader(Skippable, CurriculumLoader):
    """The Trainer counts out each epoch itself, so an iteration must not end before the Trainer stops asking."""

    feedback: "_Feedback"
    keeps_old_batches = False  # those of a checkpoint of format 2, even if they are over the budget

    def set_weights(self, weights: Mapping[Any, Any], step: int | None = None, group: Any = None) -> None:
        self._sampler_for_feedback.set_weights(weights, step, group)
        if self.feedback.in_training is None:
            self.feedback.first_weights = dict(weights)

    def report(self, values: Mapping[str, Any], step: int | None = None, group: Any = None) -> None:
        self._sampler_for_feedback.report(values, step, group)

    @property
    def _sampler_for_feedback(self) -> CurriculumSampler:
        return self.sampler if self.feedback.in_training is None else self.feedback.in_training

    def attach(self, accelerator: Any, seed: int, batches_per_epoch: int) -> None:
        self.binding, self.seed = Binding(self.sampler, "the Trainer", _WORDING), seed
        self.binding.follow_seed(seed)
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking
        self._gathering = gathering_ranks(accelerator)
        self.binding.check_gathering(self._gathering)
        self._turn = accelerator.process_index % self._gathering
        self._length = -(-batches_per_epoch // self._gathering)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        while not self.sampler.cursor.is_over(self.sampler.cursor.position):
            # A sequence-parallel group trains on its ranks' batches in turn, so each supplies one of the next few.
            batch = [self.binding.fetch(batches) for _ in range(self._gathering)][self._turn]
            self._measure(batch)
            yield batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)

    def _measure(self, batch: Any) -> None:
        budget = self.sampler.cursor.budget
        if budget is None or (error := over_budget(batch, budget)) is None:
            return
        if not self.keeps_old_batches:
            raise error
        self.sampler.messenger.warn_once(
            f"The collator makes batches of more than max_tokens {budget.keys.max_tokens:,}. "
            "The run goes on with them, since they are those of its checkpoint. A new run is held to the budget."
        )

    def begin_at(self, number: int) -> Iterator[Any]:
        """The loader is in place already, so nothing is skipped."""
        return iter(self)


def our_loader(loader: Any) -> _TrainerLoader | None:
    loader = getattr(loader, "dl", loader)  # under DeepSpeed's adapter for sequence parallelism
    return loader if isinstance(loader, _TrainerLoader) else None


class CurriculumState(TrainerCallback, ExportableState):
    """Carries the sampler's state in `trainer_state.json`."""

    def __init__(self) -> None:
        self.loader: _TrainerLoader | None = None

    def state(self) -> dict[str, Any]:
        saved = None if self.loader is None else self.loader.binding.state_dict()
        pools_rewards = self.loader is not None and self.loader.feedback.pools_rewards
        return {"args": {}, "attributes": {}, "sampler": saved, "pools_rewards": pools_rewards}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.loader = loader = our_loader(kwargs["train_dataloader"])
        if loader is None:
            raise ConfigError(
                "The training loader is not the curriculum's.", "Put CurriculumTrainerMixin first among the bases."
            )
        binding, accumulation = loader.binding, args.gradient_accumulation_steps
        binding.trained = lambda: state.global_step * accumulation
        binding.follow_seed(broadcast_object_list([loader.seed])[0])  # scripts may give each rank a seed of its own
        # At step 0 the entry is not from a checkpoint, but from this trainer's last run.
        feedback = loader.feedback
        feedback.pools_rewards = False
        if state.global_step:
            entry = state.stateful_callbacks.get(type(self).__name__, {})
            binding.load(loader, entry.get("sampler"), f"of step {state.global_step}")
            keeps_its_batches = "sampler" in entry and "format" not in loader.sampler.arguments["allow_changes"]
            feedback.pools_rewards = keeps_its_batches and entry.get("pools_rewards", True)
        feedback.in_training = loader.sampler
        budget = loader.sampler.cursor.budget
        if budget is not None and budget.keys.lr_scaling_method in SCALING_METHODS:
            feedback.rate_hooks = scale_each_update(kwargs["optimizer"], lambda: loader.sampler.lr_scale)
        if feedback.first_weights is not None:
            loader.sampler.set_weights(feedback.first_weights)
            feedback.first_weights = None
        self.on_step_end(args, state, control)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A callback may have ended the last epoch inside a step."""
        if self.loader is not None and our_loader(kwargs["train_dataloader"]) is kwargs["train_dataloader"]:
            self.loader.binding.rewind()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The Trainer writes only into entries that exist, and `save_state` and Ray Tune's saves ask no callback."""
        state.stateful_callbacks[type(self).__name__] = self.state()
        if self.loader is not None and self.loader.sampler.cursor.is_over(self.loader.binding.position):
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"  # as at the Trainer's own last step


class CurriculumTrainerMixin:
    """For subclasses of Trainer: `class Mine(CurriculumTrainerMixin, Seq2SeqTrainer)`.

    Batch sizes, the length of the run and, unless the config names one, the seed come from the training arguments.

    Args:
        curriculum_config: As `CurriculumSampler`'s config. None is a plain shuffle.
        curriculum_scores: The sampler's `scores`. In place of a metric's numbers it takes the name of a column.
        curriculum_strict, curriculum_allow_changes: The sampler's arguments of those names.
        curriculum_lengths: The sampler's `lengths`, or the name of a column that holds each row's length or tokens.
        curriculum_sources: The sampler's `sources`, or the name of a column of labels.
        curriculum_signal: For `adaptive` metrics: "loss", a function of the step, or a dict of these by metric.
        curriculum_schedules: Functions for `custom` schedules.
        curriculum_post_process: The loader's `post_process`.
    """

    _moved_rows: tuple[str, bool] | None = None  # how TRL has moved the training set's rows, and if by packing
    _state_to_resume: Mapping[str, Any] | None = None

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
        **kwargs: Any,
    ) -> None:
        require_floor(transformers)
        require_floor(accelerate)
        super().__init__(*args, **kwargs)
        self._curriculum_settings = load_settings(curriculum_config)
        self._curriculum_options = {"strict": curriculum_strict, "allow_changes": curriculum_allow_changes}
        self._curriculum_data = {
            "scores": curriculum_scores,
            "lengths": curriculum_lengths,
            "sources": curriculum_sources,
        }
        self._curriculum_schedules = curriculum_schedules or {}
        self._curriculum_post_process = curriculum_post_process
        self.curriculum_feedback = _Feedback()
        self.signal_reporter = None if curriculum_signal is None else SignalReporter(curriculum_signal)
        self.callback_handler.callbacks[:0] = filter(None, [self.signal_reporter])
        self.add_callback(CurriculumState())

    def _prepare_dataset(self: Any, *given: Any, **named: Any) -> Any:
        """TRL's hook. It is here so that the guard holds for whoever mixes this class with any of TRL's trainers."""
        prepared = super()._prepare_dataset(*given, **named)  # type: ignore[misc]
        if len(given) < 3 or not is_hugging_face_dataset(given[0]) or named.get("dataset_name", given[-1]) != "train":
            return prepared
        dataset, _, args, *_ = given
        if getattr(args, "packing", False):
            self._moved_rows = "packing=True joins the rows", True
        elif getattr(args, "shuffle_dataset", False):
            self._moved_rows = "shuffle_dataset=True moves the rows", False
        elif any(base.__name__ == "KTOTrainer" for base in type(self).__mro__):
            self._moved_rows = "KTOTrainer always shuffles the rows", False
        elif len(prepared) != len(dataset):
            self._moved_rows = f"TRL has filtered {len(dataset):,} rows to {len(prepared):,} (see max_length)", False
        return prepared

    def _inner_training_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        """No public hook sees the checkpoint before the Trainer has counted its steps."""
        file = Path(kwargs.get("resume_from_checkpoint") or "", TRAINER_STATE_NAME)
        if kwargs.get("resume_from_checkpoint") and file.is_file():
            self._state_to_resume = find_state(TrainerState.load_from_json(str(file)).stateful_callbacks)
        try:
            return super()._inner_training_loop(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._state_to_resume = None
            self.curriculum_feedback.in_training = None
            for hook in self.curriculum_feedback.rate_hooks:
                hook.remove()

    def set_weights(self: Any, weights: Mapping[Any, Any], step: int | None = None, group: Any = None) -> None:
        """As the sampler's. Before `train`, it counts as given at the step from which that starts."""
        in_training = self.curriculum_feedback.in_training
        (self.get_train_dataloader() if in_training is None else in_training).set_weights(weights, step, group)

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)  # type: ignore[misc]
        if self.signal_reporter is not None:
            self.signal_reporter.loss += loss
        return loss

    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        own_loss: Any = super().compute_loss  # type: ignore[misc]
        sampler, rows = self.curriculum_feedback.in_training, preferences.rows_per_preference(self)
        if rows is None or sampler is None or not sampler.cursor.has_uneven_batches or not model.training:
            return own_loss(model, inputs, *args, **kwargs)
        with preferences.gathering_uneven_rows(self.accelerator):
            result = own_loss(model, inputs, *args, **kwargs)
        weight = preferences.weight_of(len(inputs["input_ids"]) // rows, sampler)
        return (result[0] * weight, *result[1:]) if isinstance(result, tuple) else result * weight

    def get_train_dataloader(self: Any) -> Any:
        args, dataset, collator = self.args, self.train_dataset, self.data_collator
        size = dataset_size(dataset)
        for option, harmless in (("train_sampling_strategy", "random"), ("group_by_length", False)):
            if (value := getattr(args, option, harmless)) != harmless:
                raise ConfigError(f"{option} is {value!r}, but the curriculum decides the order.", f"Use {harmless!r}.")
        if args.auto_find_batch_size and self._curriculum_settings.budget:
            raise ConfigError(
                "auto_find_batch_size lowers a batch size, and dynamic_batching uses none.",
                "Set it to False, and lower max_tokens if memory runs out.",
            )
        if is_hugging_face_dataset(dataset):
            dataset = self._remove_unused_columns(dataset, description="Training")
        else:
            collator = self._get_collator_with_removed_columns(collator, description="Training")
        sampler = self._curriculum_sampler(size)
        if sampler.cursor.has_uneven_batches and preferences.rows_per_preference(self):
            preferences.check_losses_are_per_pair(getattr(self, "loss_types", []))
        if self.signal_reporter is not None:
            self.signal_reporter.check(sampler)
        loader = _TrainerLoader(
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
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        )
        cursor, accumulation, own = (
            sampler.cursor,
            args.gradient_accumulation_steps,
            sampler.gradient_accumulation_steps,
        )
        batches = steps_per_epoch_after_load(sampler, self._state_to_resume) * own
        if args.dataloader_drop_last and cursor.curriculum.is_plain and not (cursor.budget or cursor.generations):
            # The Trainer's own loader drops only a last micro-batch, and makes a short step of what is left.
            whole = max(1, size // (sampler.micro_batch_size * sampler.world_size))
            batches = math.ceil(whole / accumulation) * accumulation
        loader.feedback = self.curriculum_feedback
        loader.keeps_old_batches = self._resumes_format_2
        loader.attach(self.accelerator, args.seed if args.data_seed is None else args.data_seed, batches)
        # Under GRPO, a curriculum step need not be an optimizer step, and an epoch's last optimizer step may be short.
        per_epoch = math.ceil(batches / accumulation)
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        micro_batches = steps // per_epoch * batches + steps % per_epoch * accumulation
        # The Trainer ends at its count of steps, whatever their size. Only a corrected format keeps it to its epochs.
        is_corrected = self._resumes_format_2 and "format" in sampler.arguments["allow_changes"]
        loader.binding.follow_run(divided_up(micro_batches, own), is_in_epochs=is_corrected and args.max_steps <= 0)
        return loader

    @property
    def _resumes_format_2(self) -> bool:
        return (self._state_to_resume or {}).get("format_version") == 2

    def _lengths_of_own_rows(self: Any) -> Any:
        if preferences.rows_per_preference(self) == preferences.ROWS_PER_PAIR:
            return preferences.pair_lengths(self.train_dataset, self.args.max_length)
        return "input_ids" if "input_ids" in (getattr(self.train_dataset, "column_names", None) or ()) else None

    def _with_collators_padding(self: Any, settings: Settings) -> Settings:
        """The config's `pad_to_multiple_of` wins, so that a run can move to a device with another default."""
        keys = settings.budget
        if keys is None:
            return settings
        if "pad_to_multiple_of" in keys.model_fields_set:
            multiple = keys.pad_to_multiple_of
        elif self._resumes_format_2 and "format" not in self._curriculum_options["allow_changes"]:
            multiple = 1  # as its batches were packed
        else:
            multiple = getattr(self.data_collator, "pad_to_multiple_of", None) or 1
        return (
            settings if multiple == 1 else settings.padded_to(multiple * (preferences.rows_per_preference(self) or 1))
        )

    def sampler_keywords(self: Any, settings: Settings) -> dict[str, Any]:
        """For subclasses: how the sampler's batches are shaped."""
        args, micro, (_, world_size) = self.args, self._train_batch_size, data_parallel_placement(self.accelerator)
        if hasattr(args, "steps_per_generation"):
            raise ConfigError(
                f"{type(self).__name__} needs each prompt several times, and CurriculumTrainerMixin gives it once.",
                "Use CurriculumGRPOTrainer, CurriculumRLOOTrainer or CurriculumGroupsMixin, from "
                "curriculum_sampler.integrations.trl.",
            )
        for base in type(self).__mro__:
            if base.__module__.startswith("trl.") and "get_train_dataloader" in vars(base):
                raise ConfigError(
                    f"{base.__name__} makes its training batches in its own way, which the curriculum's would replace.",
                    "Train it without CurriculumTrainerMixin.",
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

    def _curriculum_sampler(self: Any, size: int) -> CurriculumSampler:
        rank, world_size = data_parallel_placement(self.accelerator)
        gathering = gathering_ranks(self.accelerator)
        settings, data = self._curriculum_settings.overridden(num_epochs=MAX_STEPS), dict(self._curriculum_data)
        settings = self._with_collators_padding(settings)
        if self._moved_rows is not None:
            move, is_packed = self._moved_rows
            check_rows_follow(move, is_packed, settings, **data)
        if settings.budget and not settings.budget.metrics_path and data["lengths"] is None:
            data["lengths"] = self._lengths_of_own_rows()
        if not settings.metrics:  # so that a baseline needs no column
            data["scores"] = None
        options = self.sampler_keywords(settings) | with_columns_read(self.train_dataset, **data)
        options |= {"rank": rank // gathering, "world_size": world_size // gathering, **self._curriculum_options}
        with speaking(_WORDING), counting_steps():
            sampler = CurriculumSampler(settings, size, **options)
            sampler.set_custom_curriculum_learning_schedule(self._curriculum_schedules)
        sampler.whole_run = True
        return sampler

    def num_tokens(self, train_dl: Any, max_steps: int | None = None) -> Any:
        """Transformers 4 reads through the loader for `include_tokens_per_second`. It gets an epoch of another."""
        loader = self.get_train_dataloader()
        return super().num_tokens(islice(loader, len(loader)), max_steps)  # type: ignore[misc]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is in place already, so nothing is skipped."""
        return dataloader

    def log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (loader := our_loader(self.callback_handler.train_dataloader)) is not None:
            position = loader.binding.position
            logs.update({f"difficulty/{name}": value for name, value in position.source.difficulties.items()})
            if position.blended is not None:
                logs.update({f"weight/{name}": share for name, share in position.blended.weights.items()})
        super().log(logs, *args, **kwargs)  # type: ignore[misc]


class CurriculumTrainer(CurriculumTrainerMixin, Trainer):
    """A Trainer with the keywords of `CurriculumTrainerMixin`."""
