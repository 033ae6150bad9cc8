"""The sampler: a position on the stream, this rank's view of it, and saving and loading."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.checkpoint import pickles  # noqa: F401
from curriculum_sampler.checkpoint.envelope import encode
from curriculum_sampler.checkpoint.restore import restore
from curriculum_sampler.config.batch import BatchShape, resolve_batch
from curriculum_sampler.config.schema import Number
from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.errors import ConfigError, whole_number
from curriculum_sampler.pool.clusters import NO_CLUSTERS
from curriculum_sampler.pool.curriculum import MAX_SAMPLES, MAX_STEPS, Curriculum, ScheduleFunctions
from curriculum_sampler.stream.cursor import Position, Stream
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.ranks import called_from, process_group_placement, resolve_placement


class CurriculumSampler:
    """A batch sampler: iterating gives this rank's micro-batches, as lists of ids, for the rest of the epoch.

    Args:
        config: A path or dict: a whole DeepSpeed config, or its `data_efficiency` section. None is a plain shuffle.
        num_samples: The dataset's size.
        micro_batch_size, gradient_accumulation_steps: In place of the config's batch keys.
        rank, world_size: Data-parallel. By default from torch.distributed, else the launcher, else 0 and 1.
        scores: One number per sample for a metric, in place of its index files.
        seed, num_epochs, drop_last: In place of the config's `seed`, `num_epochs` and `dataloader_drop_last`.
        strict, recover: The defaults of `load_state_dict`, for when a framework calls it.
    """

    # Whether one iteration goes on through all epochs. Integrations set it.
    _whole_run = False

    def __init__(
        self,
        config: ConfigLike,
        num_samples: int,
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
    ) -> None:
        settings = load_settings(config).overridden(seed, num_epochs, drop_last)
        self._batch_arguments = micro_batch_size, gradient_accumulation_steps
        self._follows_process_group = rank is None and world_size is None
        self._strict, self._recover = strict, recover
        shape = resolve_batch(settings, *self._batch_arguments, *resolve_placement(rank, world_size))
        self._messenger = self._make_messenger(shape.rank)
        for warning in settings.warnings():
            self._messenger.warn(warning)
        if settings.whole.train_batch_size not in (None, "auto", shape.total):
            self._messenger.warn(
                f"{settings.source} has train_batch_size {settings.whole.train_batch_size}, but the batch sizes given "
                f"as arguments make a global batch of {shape.total}. The arguments count."
            )
        size = whole_number("num_samples", num_samples, 1, MAX_SAMPLES)
        curriculum = Curriculum(settings, size, scores, self._messenger)
        self._stream = Stream(curriculum, shape)
        self._position = self._stream.start()
        # Counts loads and schedule changes, so that iterators notice them.
        self._loads = self._schedule_changes = 0
        first = self._position.step.difficulties
        if not curriculum.filters_by_custom_schedule:
            clusters = curriculum.grouping.refine(NO_CLUSTERS, curriculum.cuts(first))
            if clusters.pool_size == 0:
                raise curriculum.empty_pool_error(1, first)

    def _make_messenger(self, rank: int) -> Messenger:
        return Messenger(rank)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._position.progress.epoch

    @property
    def num_epochs(self) -> int:
        return self._stream.num_epochs

    @property
    def num_samples(self) -> int:
        return self._stream.curriculum.num_samples

    @property
    def curriculum_step(self) -> int:
        """The step of the last batch, from 1; 0 before the first."""
        return self._position.step.number

    @property
    def consumed_samples(self) -> int:
        """Samples handed out so far, by all ranks together."""
        return self._position.progress.consumed

    @property
    def batches_done_in_epoch(self) -> int:
        """This rank's micro-batches that are done in the current epoch."""
        return self._position.progress.in_epoch // self._shape.stride

    @property
    def current_difficulties(self) -> dict[str, Number]:
        """The thresholds of the last batch. Before the first, those of step 1, or a custom schedule's minimum."""
        return self._stream.curriculum.by_name(self._position.step.difficulties)

    @property
    def micro_batch_size(self) -> int:
        return self._shape.micro

    @property
    def gradient_accumulation_steps(self) -> int:
        return self._shape.accumulation

    @property
    def global_batch_size(self) -> int:
        return self._shape.total

    @property
    def rank(self) -> int:
        return self._shape.rank

    @property
    def world_size(self) -> int:
        return self._shape.world_size

    @property
    def _shape(self) -> BatchShape:
        self._follow_process_group()
        return self._stream.shape

    def __len__(self) -> int:
        """This rank's micro-batches in one epoch."""
        accumulation = self._shape.accumulation
        return accumulation * self._stream.steps_per_epoch * (self.num_epochs if self._whole_run else 1)

    def __iter__(self) -> "SamplerIterator":
        if self._shape.world_size > 1 and called_from("accelerate.data_loader"):
            raise ConfigError(
                "accelerator.prepare would shard this sampler a second time, so training would see only part of the "
                "stream.",
                "Make a CurriculumLoader and pass it to curriculum_sampler.integrations.accelerate.prepare.",
            )
        return SamplerIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Accepted for frameworks that call it. The sampler counts its own epochs, so this changes nothing."""

    def set_custom_curriculum_learning_schedule(self, schedule_func_dict: ScheduleFunctions) -> None:
        """Give each `custom` metric its function from a step, counted from 1, to a difficulty."""
        self._stream.curriculum.set_custom_schedules(schedule_func_dict)
        self._schedule_changes += 1

    def skip(self, steps: int) -> None:
        """Move on by whole global batches, reading no data."""
        shape = self._shape
        steps = whole_number("The number of steps to skip", steps, 0, MAX_STEPS)
        goal = self.consumed_samples + steps * shape.total
        self._position = self._stream.skip(self._position, steps * shape.accumulation)
        if self.consumed_samples < goal:
            self._messenger.warn(f"skip({steps}) stopped at the end of the run, step {self.curriculum_step}.")

    def state_dict(self) -> dict[str, Any]:
        """The position, as a fresh dict of plain values that is the same on every rank."""
        self._follow_process_group()
        return encode(self._stream, self._position)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool | None = None, *, recover: bool | None = None
    ) -> None:
        """Go on from one of our states or one of DeepSpeed's. A refused load changes nothing.

        Args:
            strict: False accepts a state from another seed, schedule or dataset: it keeps the step and the
                generator, and starts new passes.
            recover: Replay a DeepSpeed checkpoint from the seed, however long, to get its exact order back.
        """
        if state_dict is None and called_from("torchdata.", within=3):  # saved with a sampler that kept no state
            self._messenger.warn_no_saved_position("of this StatefulDataLoader")
            return
        before = self.state_dict()
        strict, recover = self._strict if strict is None else strict, self._recover if recover is None else recover
        self._position = restore(self._stream, state_dict, strict, recover)
        if self.state_dict() != before:
            self._loads += 1

    def _follow_process_group(self) -> None:
        """Take the rank from a process group that began after this sampler was made, as under Lightning's launcher."""
        placement = process_group_placement() if self._follows_process_group else None
        old = self._stream
        if placement is None or placement == (old.shape.rank, old.shape.world_size):
            return
        stream = Stream(old.curriculum, resolve_batch(old.curriculum.settings, *self._batch_arguments, *placement))
        position = restore(stream, encode(old, self._position)) if self.curriculum_step else stream.start()
        self._stream, self._position = stream, position

    def __getstate__(self) -> dict[str, Any]:
        stream = self._stream
        return {**vars(self), "_stream": (stream.curriculum, stream.shape), "_position": encode(stream, self._position)}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled)
        self._stream = Stream(*pickled["_stream"])
        self._position = restore(self._stream, pickled["_position"])


class SamplerIterator:
    """Runs to the end of the epoch that the sampler is in at its first batch, or that a later load puts it in."""

    def __init__(self, sampler: CurriculumSampler) -> None:
        self._sampler = sampler
        self._epoch: int | None = None
        self._loads = sampler._loads
        self._stopped = False

    def __iter__(self) -> "SamplerIterator":
        return self

    def __next__(self) -> list[int]:
        sampler = self._sampler
        self.stop_if_done()
        ids, sampler._position = sampler._stream.next_micro_batch(sampler._position)
        return ids

    def stop_if_done(self) -> None:
        sampler = self._sampler
        if not self._stopped and (self._epoch is None or self._loads != sampler._loads):
            sampler._follow_process_group()
            self._epoch, self._loads = sampler.epoch, sampler._loads
            if sampler._stream.is_over(sampler._position):
                sampler._messenger.warn_once(
                    f"The sampler has run all of its {sampler.num_epochs} epochs, so it gives no more batches. Raise "
                    "num_epochs to go on."
                )
        self._stopped = self._stopped or not self.reaches(sampler._position)
        if self._stopped:
            raise StopIteration

    def reaches(self, position: Position) -> bool:
        """Whether the batch that follows `position` belongs to this iteration."""
        sampler = self._sampler
        return (sampler._whole_run or position.progress.epoch == self._epoch) and not sampler._stream.is_over(position)

    # StatefulDataLoader saves these beside the sampler's state. Restored at an epoch's end, it prefetches from an
    # iterator that it then throws away, which must not take batches from the next epoch.
    def state_dict(self) -> dict[str, bool]:
        begun = self._epoch is not None and self._loads == self._sampler._loads
        return {"stopped": self._stopped or (begun and not self.reaches(self._sampler._position))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._stopped = bool(state_dict.get("stopped", False))
