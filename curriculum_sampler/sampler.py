"""The sampler: this rank's view of the stream, epoch by epoch, and saving and loading."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

from curriculum_sampler.checkpoint.changes import allowed_changes
from curriculum_sampler.checkpoint.envelope import encode
from curriculum_sampler.checkpoint.migrate import pickles
from curriculum_sampler.checkpoint.restore import add_late_feedback, restore, saved_run_steps
from curriculum_sampler.config.batch import MAX_GLOBAL_BATCH, BatchShape, resolve_batch
from curriculum_sampler.config.settings import ConfigLike, Settings, load_settings
from curriculum_sampler.config.values import Number
from curriculum_sampler.errors import CheckpointError, Wording, whole_number
from curriculum_sampler.pool.arguments import curriculum_arguments
from curriculum_sampler.pool.coverage import has_short_run_warning, short_run_warning
from curriculum_sampler.pool.data import GivenData
from curriculum_sampler.pool.opening import open_curriculum
from curriculum_sampler.pool.plan import ScheduleFunctions
from curriculum_sampler.pool.truncation import Truncation
from curriculum_sampler.stream.batchers.batcher import Counts
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.ending import Ending, dry_words
from curriculum_sampler.stream.feedback import reporting, sample_reports
from curriculum_sampler.stream.feedback.prefetch import ForeignReader
from curriculum_sampler.stream.outlook import estimate
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run import Run
from curriculum_sampler.stream.run_length import FrameworkRun
from curriculum_sampler.stream.sources.blended import as_blended
from curriculum_sampler.stream.sources.learning import sizes_by_class
from curriculum_sampler.support.callers import (
    is_loaded_by_torchdata,
    lookahead_of_caller,
    make_caller_copy_its_states,
    refuse_second_split,
)
from curriculum_sampler.support.limits import MAX_SAMPLES, MAX_STEPS
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.ranks import Job, Placement

# Set by an adapter around code that makes a sampler: its framework's count of steps, or MAX_STEPS if that is to follow.
FRAMEWORK_STEPS: ContextVar[int | None] = ContextVar("framework_steps", default=None)
# Where such samplers are noted, since the adapter may not find each again.
MADE_FOR_FRAMEWORK: ContextVar["list[CurriculumSampler]"] = ContextVar("made_for_framework")


def _framework_run(followed: Mapping[str, Any]) -> FrameworkRun | None:
    steps = followed.get("framework_steps")
    return None if steps is None else FrameworkRun(steps, followed.get("framework_epochs"))


class CurriculumSampler:
    """A batch sampler: iterating gives this rank's micro-batches, as lists of ids, for the rest of the epoch.

    Args:
        config: A path or dict: a whole DeepSpeed config, or its `data_efficiency` section. None is a plain shuffle.
        num_samples: The dataset's size. A mixture's sources can supply it.
        micro_batch_size, gradient_accumulation_steps: They replace the config's batch keys.
        rank, world_size: Data-parallel. By default from torch.distributed, else the launcher, else 0 and 1.
        scores: For each metric's name, one number per sample. They replace its index files.
        seed, num_epochs, drop_last: They replace the config's `seed`, `num_epochs` and `dataloader_drop_last`.
        total_steps: It replaces the config's, and ends the run, inside an epoch if need be.
        lengths: Each sample's number of tokens. A token budget and all counts of tokens need them.
        sources: For a mixture: the sizes (or datasets) by name, in the dataset's order, or one label per sample.
        num_generations: For GRPO. Each prompt comes this many times in a row. A step then has one batch, which is
            given `gradient_accumulation_steps` times.
        strict, recover, allow_changes: The defaults of `load_state_dict`, for when a framework calls it.
        framework_steps: For adapters: the run's length by the framework's count. Marks such as "40%" refer to it.
    """

    # For adapters: whether one iteration goes on through all epochs, and who speaks where the job has no global rank.
    whole_run = False
    global_rank: int | None = None
    _followed: Mapping[str, Any] = {}
    _has_begun = False

    def __init__(
        self,
        config: ConfigLike,
        num_samples: int | None = None,
        micro_batch_size: int | None = None,
        gradient_accumulation_steps: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        scores: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
        num_epochs: int | None = None,
        drop_last: bool | None = None,
        strict: bool = True,
        recover: bool = False,
        total_steps: int | None = None,
        lengths: Any = None,
        sources: Any = None,
        allow_changes: Collection[str] = (),
        num_generations: int | None = None,
        framework_steps: int | None = None,
    ) -> None:
        settings = load_settings(config).overridden(seed, num_epochs, drop_last, total_steps)
        if framework_steps is None:
            framework_steps = FRAMEWORK_STEPS.get()
        if framework_steps is not None:
            self._followed = {"framework_steps": framework_steps}
        self.arguments: dict[str, Any] = {
            "micro_batch_size": micro_batch_size,
            "gradient_accumulation_steps": gradient_accumulation_steps,
            "rank": rank,
            "world_size": world_size,
            "strict": strict,
            "recover": recover,
        }
        if num_generations is not None:
            self.arguments["num_generations"] = whole_number("num_generations", num_generations, 1, MAX_GLOBAL_BATCH)
        self._loads = 0  # counted, so that iterators notice them
        if sources is None and settings.mixture is None:
            whole_number("num_samples", num_samples, 1, MAX_SAMPLES)
        self._build(settings, GivenData(num_samples, scores, lengths, sources))
        self.arguments["allow_changes"] = sorted(allowed_changes(allow_changes, self.cursor.curriculum))
        self._comment_on_config(settings)
        self.run.check_start()
        MADE_FOR_FRAMEWORK.get([]).append(self)

    def _build(self, settings: Settings, given: GivenData, job: Job | None = None) -> None:
        self._placement, shape = self._place(settings, self._followed, job)
        messenger = Messenger(shape.rank if self.global_rank is None else self.global_rank)
        curriculum = open_curriculum(settings, given, messenger, self.arguments.get("num_generations"))
        self.run = Run(curriculum, shape, _framework_run(self._followed))
        self.cursor = self.run.cursor

    def _comment_on_config(self, settings: Settings) -> None:
        for warning in self.run.warnings():
            self.messenger.warn(warning)
        budget = self.run.budget
        if budget is not None and budget.keys.verbose:
            self.messenger.info(budget.describe(self._shape.batches_per_step, self._counts.steps_per_epoch))
        has_global_batch = budget is None and "num_generations" not in self.arguments
        configured = settings.whole.train_batch_size
        if has_global_batch and configured not in (None, "auto", self.global_batch_size):
            self.messenger.warn(
                f"{settings.origin} has train_batch_size {configured}, but the batch sizes given as arguments make a "
                f"global batch of {self.global_batch_size}. The arguments count."
            )

    def _place(self, settings: Settings, followed: Mapping[str, Any], job: Job | None) -> tuple[Placement, BatchShape]:
        sizes = {**self.arguments, **followed}
        placement = Placement(sizes["rank"], sizes["world_size"], job)
        return placement, self._resolve_shape(settings, followed, placement.current())

    def _resolve_shape(self, settings: Settings, followed: Mapping[str, Any], placement: tuple[int, int]) -> BatchShape:
        sizes = {**self.arguments, **followed}
        return resolve_batch(settings, sizes["micro_batch_size"], sizes["gradient_accumulation_steps"], *placement)

    def _warn_if_short(self) -> None:
        """Before the first batch, when an adapter has supplied the run's length. A resumed run is past the advice."""
        position = self.cursor.position
        if position.step or self._has_begun or not has_short_run_warning(position.curriculum):
            return
        if self.run.has_regular_steps:
            steps = self.run.steps(position)
        else:
            steps = estimate(position, self.cursor.ending).last_step
        if not steps:
            return
        self._has_begun = True
        warning = short_run_warning(position.curriculum, steps, float(position.batcher.counts.samples_per_step))
        if warning:
            self.messenger.warn(warning)

    @property
    def _shape(self) -> BatchShape:
        """As the job stands now. It is the cursor's, unless a process group has started since the last `bind`."""
        bound = self.cursor.shape
        placement = self._placement.current()
        if placement == (bound.rank, bound.world_size):
            return bound
        return self._resolve_shape(self.cursor.curriculum.settings, self._followed, placement)

    @property
    def _position(self) -> Position:
        """The cursor's, as the job stands now. It is only good for counting."""
        if not self.run.has_regular_steps:  # to count those, the run has to look ahead
            return self.bind().position
        position = self.cursor.position
        shape = self._shape
        return position if shape is self.cursor.shape else position._replace(batcher=position.batcher.resized(shape))

    @property
    def _counts(self) -> Counts:
        return self._position.batcher.counts

    def bind(self) -> Cursor:
        """The cursor, on the rank and world that the job has by now. Whatever uses the position goes through here."""
        shape = self._shape
        if shape is not self.cursor.shape:
            self.cursor.seek(self.run.reshaped(self.cursor.position, shape))
        return self.cursor

    def follow(self, **sizes: int) -> None:
        """For adapters: a framework's rank and batch sizes, in place of the constructor's arguments of those names."""
        cursor = self.cursor
        followed = {**self._followed, **sizes}
        placement, shape = self._place(cursor.curriculum.settings, followed, self._placement.job)
        if shape != cursor.shape:
            cursor.seek(self.run.reshaped(cursor.position, shape, is_asked_for="rank" not in sizes))
        self._followed = followed
        self._placement = placement

    def follow_run(self, steps: int | None, is_in_epochs: bool = False, epochs: Fraction | None = None) -> None:
        """For adapters: the framework's count of steps, which the config's shares are then shares of."""
        steps_per_epoch = self.bind().position.batcher.counts.steps_per_epoch
        if epochs is None and steps and is_in_epochs:
            epochs = Fraction(steps, steps_per_epoch)
        followed = {**self._followed, "framework_steps": steps, "framework_epochs": epochs}
        self.run.follow_run(_framework_run(followed))
        self._followed = followed

    def follow_truncation(self, truncation: Truncation | None) -> None:
        """For loaders: how they cut samples. Without a cut of theirs, the config's `truncated_by` holds."""
        self.run.follow_truncation(truncation or self.cursor.curriculum.configured_truncation)

    @property
    def messenger(self) -> Messenger:
        return self.cursor.curriculum.messenger

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0. One that `total_steps` has cut short counts as done."""
        return self.num_epochs if self._is_cut_short else self.cursor.position.batcher.epoch

    @property
    def _is_cut_short(self) -> bool:
        return self.cursor.ending.is_cut_short(self.cursor.position)

    @property
    def num_epochs(self) -> int:
        """The number of epochs in the run. Under `total_steps` or `total_tokens`, the last may be cut short."""
        return self.run.epochs(self._position)

    @property
    def total_steps(self) -> int | None:
        """The run's length in steps. None if neither the config nor a framework gives a length."""
        return self.run.steps(self._position)

    @property
    def num_samples(self) -> int:
        """The size of the dataset."""
        return self.cursor.curriculum.data.num_samples

    @property
    def curriculum_step(self) -> int:
        """The step of the last batch, from 1; 0 before the first."""
        return self.cursor.position.step

    @property
    def consumed_samples(self) -> int:
        """Samples handed out so far, by all ranks together."""
        return self.cursor.position.batcher.counts.consumed_samples

    @property
    def samples_in_step(self) -> int:
        """The samples in the last batch's step, on all ranks together."""
        if self.cursor.curriculum.settings.has_uneven_steps:
            return self._in_training.samples_in_step
        return self.cursor.position.batcher.counts.samples_in_step

    @property
    def _in_training(self) -> Counts:
        """A loader that is not ours may have read on."""
        cursor = self.cursor
        position = cursor.position if cursor.reader is None else cursor.reader.delivered(cursor)
        return position.batcher.counts

    @property
    def tokens_in_step(self) -> int | None:
        """The tokens in the last batch's step, on all ranks and without padding. None without lengths."""
        return None if self.cursor.curriculum.data.lengths is None else self._in_training.tokens_in_step

    @property
    def consumed_tokens(self) -> int | None:
        """The tokens handed out so far, by all ranks and without padding. None without lengths."""
        return (
            None if self.cursor.curriculum.data.lengths is None else self.cursor.position.batcher.counts.consumed_tokens
        )

    @property
    def lr_scale(self) -> float:
        """What `lr_scaling_method` multiplies the learning rate by, in the last batch's step; 1 without that key."""
        settings = self.cursor.curriculum.settings
        method = settings.lr_scaling_method
        if method is None or not self.samples_in_step:
            return 1.0
        configured = settings.whole.train_batch_size
        base = configured if isinstance(configured, int) else max(settings.batch_sizes, default=self.global_batch_size)
        ratio = self.samples_in_step / base
        return ratio if method == "linear" else math.sqrt(ratio)

    @property
    def batches_done_in_epoch(self) -> int:
        """This rank's micro-batches that are done in the current epoch."""
        return 0 if self._is_cut_short else self._counts.batches_done_in_epoch

    @property
    def current_difficulties(self) -> dict[str, Number]:
        """The thresholds of the last batch. Before the first, those of step 1, or a custom schedule's minimum."""
        return dict(self.cursor.position.source.difficulties)

    @property
    def current_weights(self) -> dict[str, float]:
        """Each source's share in the last batch's step, or else in step 1. Empty without a mixture."""
        blended = as_blended(self.cursor.position.source)
        return {} if blended is None else blended.shares_by_name

    @property
    def consumed_by_source(self) -> dict[str, int]:
        """The samples handed out so far from each source. Empty without a mixture."""
        position = self.cursor.position
        blended = as_blended(position.source)
        return {} if blended is None else blended.consumed_by_name(position.batcher.held)

    @property
    def micro_batch_size(self) -> int:
        """The samples in one of this rank's batches. A token budget does not use it."""
        return self._shape.micro

    @property
    def gradient_accumulation_steps(self) -> int:
        """This rank's micro-batches in one step."""
        return self._shape.accumulation

    @property
    def global_batch_size(self) -> int:
        """The samples in a full step, on all ranks together. Where steps vary, see `samples_in_step`."""
        return self._shape.total

    @property
    def rank(self) -> int:
        """This process's data-parallel rank."""
        return self._shape.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._shape.world_size

    def __len__(self) -> int:
        """This rank's micro-batches in one epoch. Where epochs differ in length, it is the current one."""
        position = self._position
        if not self.whole_run:
            steps = self.run.steps_in_this_epoch(position)
        elif self.run.has_regular_steps:
            steps = self.cursor.ending.total_steps or position.batcher.counts.steps_per_epoch * self.num_epochs
        else:
            steps = position.step + self.run.steps_left()
        return steps * self._shape.accumulation

    def __iter__(self) -> "SamplerIterator":
        refuse_second_split(self.world_size)
        return SamplerIterator(self, self._foreign_reader())

    def _foreign_reader(self) -> ForeignReader | None:
        """For a caller that reads ahead of training, where that matters."""
        curriculum = self.cursor.curriculum
        takes_feedback = self.cursor.position.pace is not None
        steps_differ = curriculum.data.lengths is not None or curriculum.settings.has_uneven_steps
        if not takes_feedback and not steps_differ:
            return None
        if takes_feedback:
            make_caller_copy_its_states()
        lookahead = lookahead_of_caller()
        if lookahead is None:
            return None
        reader = ForeignReader(lookahead)
        if curriculum.plan.adaptive or curriculum.order.learns_from_results:
            reader.check(self.cursor)
        return reader

    def report(self, values: Mapping[str, Any], step: int | None = None, group: Any = None) -> None:
        """Give each named `adaptive` metric a reward or a loss. It counts `feedback_delay` steps after its step.

        Args:
            step: By default, that of the last batch delivered. One step's reports are averaged.
            group: With torch.distributed, every rank of this group (by default, all) calls, and their mean counts.
        """
        reporting.report(self.bind(), values, step, group)

    def set_weights(self, weights: Mapping[Any, Any], step: int | None = None, group: Any = None) -> None:
        """Replace a mixture's weights until the next call. A source that is left out is paused.

        `step` and `group` are as for `report`, and so is the delay.
        """
        reporting.set_weights(self.bind(), weights, step, group)

    def report_samples(self, ids: Any, values: Any, step: int | None = None, group: Any = None) -> None:
        """Under `sample_results`: give a result for each row of a batch. A sample's mean in a step decides its class.

        Args:
            ids: The rows' samples, repeated as they are in the batch.
            values: One number per row. Higher is better.
            step: As for `report`.
            group: With torch.distributed, every rank of this group (by default, all) calls, with its own rows.
        """
        sample_reports.report_samples(self.bind(), ids, values, step, group)

    def exclude(self, ids: Any, step: int | None = None, group: Any = None) -> None:
        """Under `sample_results`: never draw these samples again, from `feedback_delay` steps after this step."""
        sample_reports.exclude(self.bind(), ids, step, group)

    @property
    def samples_by_result(self) -> dict[str, int]:
        """How many samples are unseen, failed, mixed, solved and excluded. Empty without `sample_results`."""
        return sizes_by_class(self.cursor.position.source)

    def set_epoch(self, epoch: int) -> None:
        """Accepted for frameworks that call it. The sampler counts its own epochs, so this changes nothing."""

    def set_custom_curriculum_learning_schedule(self, schedule_func_dict: ScheduleFunctions) -> None:
        """Give each `custom` metric its function from a step, counted from 1, to a difficulty."""
        self.run.set_functions(schedule_func_dict)

    def skip(self, steps: int) -> None:
        """Move on by whole global batches, reading no data."""
        cursor = self.bind()
        steps = whole_number("The number of steps to skip", steps, 0, MAX_STEPS)
        goal = self.curriculum_step + steps
        cursor.seek(cursor.skipped(cursor.position, steps * cursor.shape.accumulation))
        cursor.reader = None
        if self.curriculum_step < goal:
            self.messenger.warn(f"skip({steps}) stopped at the end of the run, step {self.curriculum_step}.")

    def state_dict(self) -> dict[str, Any]:
        """The position, as a fresh dict of plain values that is the same on every rank."""
        return encode(self.bind().position)

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        strict: bool | None = None,
        *,
        recover: bool | None = None,
        allow_changes: Collection[str] | None = None,
    ) -> None:
        """Go on from one of our states or one of DeepSpeed's. A refused load changes nothing.

        Args:
            strict: False accepts a state from another seed, schedule or dataset: it keeps the step and the
                generator, and starts new passes.
            recover: Replay a DeepSpeed checkpoint from the seed, however long, to get its exact order back.
            allow_changes: With "schedule", go on under this config's schedules, each cluster from its place. With
                "mixture", under its weights and sources, each from its place.
        """
        if state_dict is None and is_loaded_by_torchdata():  # saved with a sampler that kept no state
            self.messenger.warn_no_saved_position("of this StatefulDataLoader")
            return
        before = self.state_dict()
        strict = self.arguments["strict"] if strict is None else strict
        recover = self.arguments["recover"] if recover is None else recover
        changes = self.arguments.get("allow_changes", ()) if allow_changes is None else allow_changes
        allowed = allowed_changes(changes, self.cursor.curriculum)
        with self._in_run_of(state_dict) if "schedule" not in allowed else nullcontext():
            self.cursor.seek(restore(self.run, state_dict, strict, recover, allowed))
        if self.state_dict() != before:
            self._loads += 1
            self.cursor.reader = None

    @contextmanager
    def _in_run_of(self, state_dict: object) -> Iterator[None]:
        """Where a framework had not given the run's length, at the save or by now, load under the saved length."""
        plan = self.cursor.curriculum.plan
        own = plan.timeline.run_steps
        saved = saved_run_steps(state_dict) if self.curriculum_step == 0 and plan.relative_marks else None
        if saved in (None, own) or MAX_STEPS not in (saved, own):
            yield
            return
        followed = self._followed
        self.follow_run(saved)
        keeps_saved_length = False
        try:
            yield
            keeps_saved_length = own == MAX_STEPS
        finally:
            if not keeps_saved_length:
                self.run.follow_run(_framework_run(followed))
                self._followed = followed

    def __getstate__(self) -> dict[str, Any]:
        curriculum = self.cursor.curriculum
        rebuilt = {"arguments", "_placement", "run", "cursor"}
        return {
            "arguments": self.arguments | curriculum_arguments(curriculum),
            "state": self.state_dict(),
            "job": self._placement.job,
            "truncation": tuple(curriculum.rules.truncation or ()),
            "schedules": curriculum.plan.functions,
            "attributes": {key: vars(self)[key] for key in vars(self).keys() - rebuilt},
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if pickles.is_of_first_release(pickled):
            pickled = pickles.upgrade(pickled)
        vars(self).update(pickled["attributes"])
        self.arguments = dict(pickled["arguments"])
        settings = load_settings(self.arguments.pop("config"))
        given = GivenData(*(self.arguments.pop(field, None) for field in GivenData._fields))
        self._build(settings, given, pickled["job"])
        self.run.set_functions(pickled["schedules"])
        if pickled.get("truncation"):
            self.follow_truncation(Truncation(*pickled["truncation"]))
        try:
            self.cursor.seek(restore(self.run, pickled["state"]))
        except CheckpointError as error:
            raise CheckpointError(
                f"This pickled or copied sampler cannot go on here. {error.cause}",
                "Put its files back as they were, and use the same number of ranks. Or make a new sampler.",
            ) from None


class SamplerIterator:
    """Runs to the end of the epoch that the sampler is in at its first batch, or that a later load puts it in."""

    def __init__(self, sampler: CurriculumSampler, reader: ForeignReader | None = None) -> None:
        self._sampler = sampler
        self._reader = reader
        self._epoch: int | None = None
        self._loads = sampler._loads
        self._stopped = False

    def __iter__(self) -> "SamplerIterator":
        return self

    def __next__(self) -> list[int]:
        cursor = self._sampler.cursor
        cursor.reader = self._reader
        before = cursor.position
        try:
            self.stop_if_done()
            ids, after = cursor.peek(cursor.position)
            cursor.commit(after)
        finally:
            if self._reader is not None:
                self._reader.note_request(before, cursor.position)
        return ids

    @property
    def _has_begun(self) -> bool:
        return self._epoch is not None and self._loads == self._sampler._loads

    def stop_if_done(self) -> None:
        cursor = self._sampler.cursor
        if not self._stopped and not self._has_begun:
            self._begin()
        self._stopped = self._stopped or not self.reaches(cursor.position)
        if not self._stopped:
            return
        if cursor.ending.is_dry(cursor.position):
            cause, remedy = dry_words(cursor.curriculum)
            self._sampler.messenger.warn_once_in_run(
                f"The run ends after step {cursor.position.step:,}: {cause}, and cannot fill another step. "
                f"{remedy} to go on."
            )
        raise StopIteration

    def _begin(self) -> None:
        sampler = self._sampler
        position = sampler.bind().position
        sampler._placement.require_rank()
        sampler._warn_if_short()
        self._epoch = sampler.epoch
        self._loads = sampler._loads
        ending = sampler.cursor.ending
        if ending.is_over(position) and not ending.is_dry(position):
            sampler.messenger.warn_once(_finished_warning(ending, sampler.messenger.wording))

    def reaches(self, position: Position) -> bool:
        """Whether the batch that follows `position` belongs to this iteration."""
        sampler = self._sampler
        is_in_span = sampler.whole_run or position.batcher.epoch == self._epoch
        return is_in_span and not sampler.cursor.ending.is_over(position)

    # StatefulDataLoader saves these beside the sampler's state. Restored at an epoch's end, it prefetches from an
    # iterator that it then throws away, which must not take batches from the next epoch.
    def state_dict(self) -> dict[str, Any]:
        cursor = self._sampler.cursor
        is_at_end = self._has_begun and not self.reaches(cursor.position)
        state: dict[str, Any] = {"stopped": self._stopped or is_at_end}
        if self._reader is not None and cursor.position.pace is not None:
            state["late_feedback"] = self._reader.open_entries(cursor)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        add_late_feedback(self._sampler.cursor.position, state_dict.get("late_feedback"))
        self._stopped = bool(state_dict.get("stopped", False))


def _finished_warning(ending: Ending, wording: Wording) -> str:
    if ending.total_tokens is not None:
        run = f"{ending.total_tokens:,} tokens"
        key = "total_tokens"
    elif ending.total_steps is not None:
        run = f"{ending.total_steps} steps"
        key = wording.total_steps_key
    else:
        run = f"{ending.num_epochs} epochs"
        key = "num_epochs"
    return f"The sampler has run all of its {run}, so it gives no more batches. Raise {key} to go on."
