"""The loader that the Trainer iterates."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from accelerate.utils import send_to_device

from curriculum_sampler.errors import Wording
from curriculum_sampler.integrations.accelerate.loader import gathering_ranks
from curriculum_sampler.integrations.accelerate.skipping import Skippable
from curriculum_sampler.integrations.common import Binding, SamplerView
from curriculum_sampler.loader import CurriculumLoader
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

TRAINER_WORDING = Wording(
    scores_keyword="curriculum_scores",
    lengths_keyword="curriculum_lengths",
    sources_keyword="curriculum_sources",
    strict_keyword="curriculum_strict",
    epochs_keyword="num_train_epochs",
    load_not_strictly="pass curriculum_strict=False",
    load_allowing="pass curriculum_allow_changes=",
    give_schedules="Pass curriculum_schedules={schedules} to the trainer",
    give_feedback="Pass curriculum_signal to the trainer",
)
_MEASURE_OWN_ROWS = (
    "Leave out curriculum_lengths and metrics_path, so that the trainer's own rows are measured. "
    "If the collator adds tokens, count them in curriculum_lengths, or set dynamic_batching.pad_to_multiple_of."
)


@dataclass
class Training:
    """Knows which loader is trained on.

    Each call of `get_train_dataloader` makes one, and feedback to any goes there.
    """

    in_training: CurriculumSampler | None = None
    first_weights: dict[Any, Any] | None = None  # set before `train`
    first_exclusions: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # made outside `train`
    skipped_early: CurriculumSampler | None = None  # one that was told to skip while it was not trained on
    epochs: float | None = None  # the length of a `train`, if that is in epochs
    samples_at_start: int = 0  # of a `train`
    recorder: Any = None  # for the time of a `train` with a record
    rate_hooks: Collection[Any] = ()  # on the optimizer, for the time of a `train`


class TrainerSampler(CurriculumSampler):
    """`train` makes a sampler of its own. So what is asked of an earlier one is passed on, or refused."""

    training: Training | None = None

    def skip(self, steps: int) -> None:
        super().skip(steps)
        if self.training is not None and self.training.in_training is None and steps:
            self.training.skipped_early = self

    def exclude(self, ids: Any, step: int | None = None, group: Any = None) -> None:
        training = self.training
        if training is None or training.in_training is self:
            super().exclude(ids, step, group)
        elif training.in_training is not None:
            training.in_training.exclude(ids, step, group)
        else:
            super().exclude(ids, step, group)
            training.first_exclusions = np.union1d(training.first_exclusions, SamplerView(self).excluded_samples)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["attributes"].pop("training", None)
        return state


class TrainerLoader(Skippable, CurriculumLoader):
    """The Trainer counts out each epoch itself, so an iteration must not end before the Trainer stops asking."""

    joined_batches = 1  # for subclasses: this many of the sampler's micro-batches make one batch of the Trainer's

    def attach(self, accelerator: Any, training: Training, seed: int, wording: Wording) -> None:
        self.training = training
        self.seed = seed
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking
        self._gathering = gathering_ranks(accelerator)
        self._turn = accelerator.process_index % self._gathering
        self.binding = Binding(self.sampler, "the Trainer", wording)
        self.binding.follow_seed(seed)
        self.binding.ignore_set_epoch()
        self.binding.progress.defer_record()
        self.binding.progress.leave_out(training.first_exclusions)
        self.binding.check_gathering(self._gathering)

    def set_length(self, batches_per_epoch: int) -> None:
        self._length = divided_up(batches_per_epoch, self._gathering * self.joined_batches)

    def set_weights(self, weights: Mapping[Any, Any], step: int | None = None, group: Any = None) -> None:
        self._sampler_for_feedback.set_weights(weights, step, group)
        if self.training.in_training is None:
            self.training.first_weights = dict(weights)

    def report(self, values: Mapping[str, Any], step: int | None = None, group: Any = None) -> None:
        self._sampler_for_feedback.report(values, step, group)

    def report_samples(self, ids: Any, values: Any, step: int | None = None, group: Any = None) -> None:
        self._sampler_for_feedback.report_samples(ids, values, step, group)

    def exclude(self, ids: Any, step: int | None = None, group: Any = None) -> None:
        self._sampler_for_feedback.exclude(ids, step, group)

    @property
    def samples_by_result(self) -> dict[str, int]:
        return self._sampler_for_feedback.samples_by_result

    @property
    def _sampler_for_feedback(self) -> CurriculumSampler:
        return self.sampler if self.training.in_training is None else self.training.in_training

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        while not self.binding.view.has_run_out:
            batch = self.next_batch(batches)
            yield batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)

    def next_batch(self, batches: Iterator[Any]) -> Any:
        """A sequence-parallel group trains on its ranks' batches in turn, so each supplies one of the next few."""
        of_group = [self.binding.progress.fetch(batches) for _ in range(self._gathering)]
        batch = of_group[self._turn]
        self.binding.check_collated(batch, _MEASURE_OWN_ROWS)
        return batch

    def begin_at(self, number: int) -> Iterator[Any]:
        """The loader is in place already, so nothing is skipped."""
        return iter(self)


def our_loader(loader: Any) -> TrainerLoader | None:
    loader = getattr(loader, "dl", loader)  # under DeepSpeed's adapter for sequence parallelism
    return loader if isinstance(loader, TrainerLoader) else None
