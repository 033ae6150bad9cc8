"""The sampler: this rank's view of the stream, epoch by epoch, and saving and loading."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

from curriculum_sampler.checkpoint.changes import CHANGES, allowed_changes, check_custom_schedules
from curriculum_sampler.checkpoint.envelope import encode
from curriculum_sampler.checkpoint.migrate import pickles
from curriculum_sampler.checkpoint.restore import restore, without_state
from curriculum_sampler.config.batch import MAX_GLOBAL_BATCH
from curriculum_sampler.config.settings import ConfigLike, Settings, load_settings
from curriculum_sampler.config.values import Number
from curriculum_sampler.data.data import GivenData
from curriculum_sampler.data.ids import Numbering
from curriculum_sampler.errors import LOADED_FOR_YOU, speaking, whole_number
from curriculum_sampler.order.learning import sizes_by_class
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.sampler.following import Following
from curriculum_sampler.sampler.pickling import go_to_pickled_state, pickled_run, unpickled_run
from curriculum_sampler.stream.builder import RunLength
from curriculum_sampler.stream.coverage import short_run_warning
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.ending import Ending, epochs_begun
from curriculum_sampler.stream.epochs import EpochRequests
from curriculum_sampler.stream.feedback import exclusions, reporting, sample_reports
from curriculum_sampler.stream.feedback.prefetch import ForeignReader
from curriculum_sampler.stream.iteration import SamplerIterator
from curriculum_sampler.stream.loss import loss_scale
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.record import Record, ids_of_step
from curriculum_sampler.support.callers import (
    dataset_of_caller,
    is_called_by_torchdata,
    lookahead_of_caller,
    make_caller_copy_its_states,
    refuse_second_split,
)
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.limits import MAX_SAMPLES, MAX_STEPS
from curriculum_sampler.support.messages import Messenger

Batch = TypeVar("Batch")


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
        sample_weights: How often each sample comes, relative to the others: numbers, or the path of an .npy file.
        num_generations: For GRPO. Each prompt comes this many times in a row. A step then has one batch, which is
            given `gradient_accumulation_steps` times.
        record: A file to which one rank appends a line for each step, with its ids.
        strict, recover, allow_changes: The defaults of `load_state_dict`, for when a framework calls it.
        framework_steps: For adapters: the run's length by the framework's count. Marks such as "40%" refer to it.
    """

    global_rank: int | None = None  # for adapters: who speaks where the job has no global rank
    numbering: Numbering | None = None  # for adapters whose framework has moved the user's rows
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
        recover: bool | None = None,
        total_steps: int | None = None,
        lengths: Any = None,
        sources: Any = None,
        allow_changes: Collection[str] = (),
        num_generations: int | None = None,
        framework_steps: int | None = None,
        record: PathLike | None = None,
        sample_weights: Any = None,
    ) -> None:
        settings = load_settings(config).overridden(seed, num_epochs, drop_last, total_steps)
        self.arguments: dict[str, Any] = {
            "micro_batch_size": micro_batch_size,
            "gradient_accumulation_steps": gradient_accumulation_steps,
            "rank": rank,
            "world_size": world_size,
            "strict": strict,
            "recover": recover,
        }
        if record is not None:
            settings.refuse_under_deepspeed_order(["record"])
            self.arguments["record"] = str(Record(record).path)
        if num_generations is not None:
            self.arguments["num_generations"] = whole_number("num_generations", num_generations, 1, MAX_GLOBAL_BATCH)
        if sources is None and settings.mixture is None:
            whole_number("num_samples", num_samples, 1, MAX_SAMPLES)
        given = GivenData(num_samples, scores, lengths, sources, sample_weights)
        followed = {} if framework_steps is None else {"framework_steps": framework_steps}
        self._take(Following(settings, given, self.arguments, followed, None, self.global_rank))
        self.arguments["allow_changes"] = sorted(allowed_changes(allow_changes, self.cursor.curriculum))
        self._comment_on_config(settings)
        self.run.check_start()

    def _take(self, following: Following) -> None:
        self.following = following
        self.run = following.run
        self.cursor = self.run.cursor
        self.epoch_requests = EpochRequests()
        self.record = Record(self.arguments["record"]) if "record" in self.arguments else None
        self.whole_run = self.whole_run

    @property
    def whole_run(self) -> bool:
        """Tell adapters whether one iteration goes on through all epochs, as in DeepSpeed."""
        return bool(vars(self).get("whole_run"))  # the name under which pickles hold it

    @whole_run.setter
    def whole_run(self, is_whole: bool) -> None:
        vars(self)["whole_run"] = is_whole
        self.cursor.ending = Ending.of(self.cursor.curriculum, has_default_cap=is_whole)

    def _comment_on_config(self, settings: Settings) -> None:
        for warning in settings.warnings():
            self.messenger.warn(warning)
        budget = self.run.budget
        for note in () if budget is None else budget.notes:
            self.messenger.info(note)
        if budget is not None and budget.keys.verbose:
            self.messenger.info(
                budget.describe(self.following.shape.batches_per_step, self._position.batcher.steps_per_epoch)
            )
        has_global_batch = budget is None and "num_generations" not in self.arguments
        configured = settings.whole.train_batch_size
        if has_global_batch and configured not in (None, "auto", self.global_batch_size):
            self.messenger.info(
                f"{settings.origin} has train_batch_size {configured}, but the batch sizes given as arguments make a "
                f"global batch of {self.global_batch_size}. The arguments count."
            )

    def _warn_if_short(self) -> None:
        """Warn before the first batch, once an adapter has supplied the run's length.

        A resumed run is past the advice.
        """
        if self.cursor.position.step or self._has_begun:
            return
        warning = short_run_warning(self.run)
        self._has_begun = self.run.length != RunLength() or self.cursor.ending.total_tokens is not None
        if warning:
            self.messenger.warn(warning)

    @property
    def _position(self) -> Position:
        """The cursor's, as the job stands now. It is only good for counting."""
        if not self.run.has_regular_steps:  # to count those, the run has to look ahead
            return self.bind().position
        return self.following.resized(self.cursor.position)

    def bind(self) -> Cursor:
        """Give adapters the cursor, on the rank and world that the job has by now."""
        return self.following.bind()

    def _placed(self) -> Cursor:
        """Give the bound cursor, in the epoch that `set_epoch` has asked for."""
        cursor = self.bind()
        self.epoch_requests.fulfil(cursor)
        return cursor

    @property
    def _delivered(self) -> Position:
        """The position after the last batch that training got, as far as a loader that reads ahead shows that."""
        cursor = self._placed() if self.epoch_requests.is_pending else self.cursor
        reader = cursor.reader
        if isinstance(reader, ForeignReader) and reader.knows_what_is_delivered:
            return reader.delivered(cursor)
        return cursor.position

    @property
    def messenger(self) -> Messenger:
        return self.cursor.curriculum.messenger

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0. One that `total_steps` has cut short counts as done."""
        return self.num_epochs if self._is_cut_short else self._delivered.progress.epoch

    @property
    def _is_cut_short(self) -> bool:
        return self.cursor.ending.is_cut_short(self._delivered)

    @property
    def num_epochs(self) -> int:
        """The number of epochs in the run. Under `total_steps` or `total_tokens`, the last may be cut short.

        Where it is an estimate, it is too large rather than too small, and the further epochs are empty.
        A run that was given no length has no end. For it this is 1,000, or as many as it has begun.
        """
        ending = self.cursor.ending
        sampling = self.cursor.curriculum.settings.sampling
        if not ending.is_in_epochs or sampling.has_given_epochs:
            return self.run.epochs(self._position)
        return max(sampling.num_epochs, epochs_begun(self._delivered))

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
        return self._delivered.step

    @property
    def consumed_samples(self) -> int:
        """Samples handed out so far, by all ranks together."""
        return self._delivered.progress.samples

    @property
    def samples_in_step(self) -> int:
        """The samples in the last batch's step, on all ranks together."""
        if self.cursor.curriculum.has_uneven_steps:
            return self._in_training.current.samples
        return self._delivered.current.samples

    @property
    def _in_training(self) -> Position:
        """Do as `_delivered`, but it is an error if the loader does not show that."""
        cursor = self.cursor
        return cursor.position if cursor.reader is None else cursor.reader.delivered(cursor)

    @property
    def ends_step(self) -> bool:
        """True if the last batch was its step's last on this rank."""
        position = self._in_training
        return position.step > 0 and not position.batches_left

    @property
    def step_ids(self) -> list[int]:
        """The samples in the last batch's step, on all ranks together. With `num_generations`, each prompt once."""
        return ids_of_step(self._in_training, self.numbering)

    @property
    def current_source(self) -> str | None:
        """The source of the last batch's step, under `"batches": "one_source"`. Else it is None."""
        return self._in_training.current_source

    @property
    def loss_scale(self) -> float:
        """Multiply the last batch's mean loss by this, and average as usual. It goes by the config's key `loss`."""
        return loss_scale(self._in_training)

    @property
    def tokens_in_step(self) -> int | None:
        """The tokens in the last batch's step, on all ranks and without padding. None without lengths."""
        return None if self.cursor.curriculum.data.lengths is None else self._in_training.current.tokens

    @property
    def consumed_tokens(self) -> int | None:
        """The tokens handed out so far, by all ranks and without padding. None without lengths."""
        return None if self.cursor.curriculum.data.lengths is None else self._delivered.progress.tokens

    @property
    def lr_scale(self) -> float:
        """The factor of the learning rate under `lr_scaling_method`, in the last batch's step; 1 without that key."""
        settings = self.cursor.curriculum.settings
        method = settings.lr_scaling_method
        if method is None or not self.samples_in_step:
            return 1.0
        configured = None if "num_generations" in self.arguments else settings.whole.train_batch_size
        base = configured if isinstance(configured, int) else max(settings.batch_sizes, default=self.global_batch_size)
        ratio = self.samples_in_step / base
        return ratio if method == "linear" else math.sqrt(ratio)

    @property
    def batches_done_in_epoch(self) -> int:
        """The number of this rank's micro-batches that are done in the current epoch."""
        return 0 if self._is_cut_short else self.following.resized(self._delivered).own_batches_done_in_epoch

    @property
    def current_difficulties(self) -> dict[str, Number]:
        """The thresholds of the last batch. Before the first, those of step 1, or a custom schedule's minimum."""
        return dict(self._delivered.difficulties)

    @property
    def current_weights(self) -> dict[str, float]:
        """The share of each source in the last batch's step, or else in step 1. Empty without a mixture."""
        return self._delivered.shares_by_source

    @property
    def consumed_by_source(self) -> dict[str, int]:
        """The samples handed out so far from each source. Empty without a mixture."""
        return self._delivered.consumed_by_source

    @property
    def micro_batch_size(self) -> int:
        """The samples in one of this rank's batches. A token budget does not use it."""
        return self.following.shape.micro

    @property
    def gradient_accumulation_steps(self) -> int:
        """The number of this rank's micro-batches in one step.

        Where `batch_schedule` varies them, in the last batch's step.
        """
        if not self.cursor.curriculum.settings.sampling.varies_accumulation:
            return self.following.shape.accumulation
        self.bind()
        position = self._in_training
        return position.batcher.shape_at(position.current.size).accumulation if position.step else position.accumulation

    @property
    def global_batch_size(self) -> int:
        """The samples in a full step, on all ranks together. Where steps vary, see `samples_in_step`."""
        return self.following.shape.total

    @property
    def rank(self) -> int:
        """The data-parallel rank of this process."""
        return self.following.shape.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self.following.shape.world_size

    def __len__(self) -> int:
        """Count this rank's micro-batches in one epoch. Where epochs differ in length, it is the current one."""
        if self.cursor.curriculum.settings.sampling.has_uneven_epochs:
            self._placed()
        if self.whole_run:
            return self.run.batches_in_run(self._position)
        return self.run.batches_in_this_epoch(self._position)

    def __iter__(self) -> SamplerIterator:
        refuse_second_split(self.world_size)
        dataset = dataset_of_caller()
        if isinstance(dataset, Sized) and len(dataset) == self.num_samples:
            self.following.follow_dataset(dataset)
        return self.iteration(self._foreign_reader())

    def iteration(self, reader: ForeignReader | None = None) -> SamplerIterator:
        """Begin an iteration for a loader, after the last batch that training got."""
        self._take_back_unread()
        return SamplerIterator(self.cursor, self._prepare_iteration, self.note_delivery, self.whole_run, reader)

    def note_delivery(self, position: Position) -> None:
        """Note that a loader has given training the batch that ends at this position."""
        if self.record is not None and not self.record.is_deferred:
            self.record.write(position, self.numbering)

    def _take_back_unread(self) -> None:
        reader = self.cursor.reader
        if isinstance(reader, ForeignReader):
            reader.take_back(self.cursor)

    def _prepare_iteration(self) -> None:
        self.bind()
        self.following.placement.require_rank()
        self.run.check_has_length()
        self._warn_if_short()
        self._placed()

    def _foreign_reader(self) -> ForeignReader | None:
        """Describe the caller, if it reads ahead of training."""
        curriculum = self.cursor.curriculum
        make_caller_copy_its_states()
        lookahead = lookahead_of_caller()
        if lookahead is None:
            return None
        reader = ForeignReader(lookahead)
        if curriculum.plan.adaptive or curriculum.order_kind.learns_from_results:
            reader.check(self.cursor)
        return reader

    def until_done(self) -> Iterator[list[int]]:
        """Iterate over the rest of the run, across epochs. A run that was given no length has no end."""
        return self.across_epochs(self)

    def across_epochs(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Iterate over a loader's `batches` again and again, until the run is done."""
        self._take_back_unread()
        while not self.cursor.ending.is_over(self._placed().position):
            yield from batches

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
        """Give `sample_results` a result for each row of a batch. A sample's mean in a step decides its class.

        Args:
            ids: The rows' samples, repeated as they are in the batch.
            values: One number per row. Higher is better.
            step: As for `report`.
            group: With torch.distributed, every rank of this group (by default, all) calls, with its own rows.
        """
        sample_reports.report_samples(self.bind(), ids, values, step, group)

    def exclude(self, ids: Any, step: int | None = None, group: Any = None) -> None:
        """Keep these samples out for good, from `feedback_delay` steps after this step.

        Before the first batch it counts at once. So it does right after a load, without `step` or `sample_results`.
        `step` and `group` are as for `report_samples`.
        """
        exclusions.exclude(self.bind(), ids, step, group, self.numbering)

    @property
    def samples_by_result(self) -> dict[str, int]:
        """The numbers of unseen, failed, mixed, solved and excluded samples. Empty without `sample_results`."""
        return sizes_by_class(self._delivered.order)

    def set_epoch(self, epoch: int) -> None:
        """Skip ahead to this epoch, if your loop leaves epochs out. A loop that counts up by one needs no such call.

        It never goes back, and a loaded state wins over it.
        """
        self.epoch_requests.note(whole_number("epoch", epoch, 0, MAX_STEPS))

    def set_custom_curriculum_learning_schedule(self, schedule_func_dict: ScheduleFunctions) -> None:
        """Give each `custom` metric its function from a step, counted from 1, to a difficulty."""
        plan = self.cursor.curriculum.plan
        self.cursor.curriculum.settings.check_metric_names("The custom schedule", schedule_func_dict)
        if "schedule" in self.following.refused_changes and plan.metrics:
            first_set = {name: each for name, each in schedule_func_dict.items() if name not in plan.functions}
            check_custom_schedules(self.cursor.position, first_set)
        self.run.set_functions(schedule_func_dict)

    def skip(self, steps: int) -> None:
        """Move on by whole global batches, reading no data."""
        steps = whole_number("The number of steps to skip", steps, 0, MAX_STEPS)
        reader = self.cursor.reader
        if isinstance(reader, ForeignReader) and not reader.is_in_use:
            reader.take_back(self.cursor)
        cursor = self._placed()
        goal = cursor.position.step + steps
        self.run.check_has_length()
        if steps:  # from inside a step, it ends as far inside a later one
            batches_done = (
                cursor.position.accumulation - cursor.position.own_batches_left if cursor.position.batches_left else 0
            )
            position = cursor.after_step(cursor.position, goal - 1 if batches_done else goal)
            cursor.seek(cursor.after_batches(position, batches_done))
        cursor.reader = None
        if self.curriculum_step < goal:
            self.messenger.info(f"skip({steps}) stopped at the end of the run, step {self.curriculum_step}.")

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that training got, as a fresh dict that is the same on every rank."""
        reader = self.cursor.reader
        if not isinstance(reader, ForeignReader):
            return encode(self._placed().position)
        if is_called_by_torchdata():  # it saves at each request, and keeps each state until its batch is delivered
            return encode(self.bind().position)
        return encode(reader.position_to_save(self.bind()))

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
            recover: A DeepSpeed checkpoint is replayed from the seed to get its exact order back, if that is quick
                and reaches it. True lifts the limit, and refuses one that it does not reach. False goes on from a
                legacy one as DeepSpeed does.
            allow_changes: With "schedule", go on under this config's schedules, each cluster from its place. With
                "mixture", under its weights, `sample_weights` and sources. With "content", on samples that were
                edited in place. With "grow", on data that has further samples at its end, or at that of a source.
        """
        strict = self.arguments["strict"] if strict is None else strict
        if state_dict is None and is_called_by_torchdata():  # saved with a sampler that kept no state
            with speaking(LOADED_FOR_YOU):
                self.cursor.seek(without_state(self.run, "of this StatefulDataLoader", strict))
            return
        before = encode(self.bind().position)
        recover = self.arguments["recover"] if recover is None else recover
        changes = self.arguments.get("allow_changes", ()) if allow_changes is None else allow_changes
        allowed = allowed_changes(changes, self.cursor.curriculum)
        with self.following.in_run_of(state_dict):
            self.cursor.seek(restore(self.run, state_dict, strict, recover, allowed))
        self.cursor.loads += encode(self.cursor.position) != before
        self.following.refused_changes = sorted(set(CHANGES) - allowed) if strict else ()
        self._note_load()

    def _note_load(self) -> None:
        cursor = self.cursor
        cursor.reader = None
        cursor.is_freshly_loaded = True
        if cursor.position.step:
            self.epoch_requests.give_way_to_load()

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = {"arguments", "following", "run", "cursor", "epoch_requests", "record", "numbering"}
        attributes = {key: value for key, value in vars(self).items() if key not in rebuilt}
        state = self.state_dict()
        numbering = tuple(self.numbering or ())
        return {**pickled_run(self.following, self.arguments, attributes), "state": state, "numbering": numbering}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = pickles.upgrade(pickled)
        following, self.arguments, attributes = unpickled_run(pickled)
        vars(self).update(attributes)
        self._take(following)
        if pickled.get("numbering"):
            self.numbering = Numbering(*pickled["numbering"])
        go_to_pickled_state(self.run, pickled["state"])
        self._note_load()
