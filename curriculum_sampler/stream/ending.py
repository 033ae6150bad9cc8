"""Says where a run ends: after its epochs, at `total_steps` or `total_tokens`, or where its samples run out."""

from typing import NamedTuple

from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.numbers import divided_up


class Ending(NamedTuple):
    num_epochs: int = MAX_STEPS
    total_steps: int | None = None  # it counts in place of the epochs
    may_run_dry: bool = False
    total_tokens: int | None = None  # so does this
    total_samples: int | None = None  # for looking ahead to a part of an epoch

    @classmethod
    def of(cls, curriculum: Curriculum, has_default_cap: bool = False) -> "Ending":
        """Make the ending that the config gives. With `has_default_cap`, DeepSpeed's default of epochs counts too."""
        sampling = curriculum.settings.sampling
        num_epochs = sampling.num_epochs if sampling.has_given_epochs or has_default_cap else MAX_STEPS
        return cls(num_epochs, sampling.total_steps, curriculum.plan.may_run_dry, sampling.total_tokens)

    @property
    def is_in_epochs(self) -> bool:
        return self.total_steps is None and self.total_tokens is None

    @property
    def key(self) -> str:
        """Name the key of the config that sets this ending."""
        if self.total_tokens is not None:
            return "total_tokens"
        return "num_epochs" if self.total_steps is None else "total_steps"

    def is_over(self, position: Position) -> bool:
        if self.is_in_epochs and position.settled().progress.epoch >= self.num_epochs:
            return True
        return self.is_cut_short(position)

    def is_cut_short(self, position: Position) -> bool:
        """Tell whether the run ends here, wherever that is in its epoch."""
        if self.total_steps is not None and position.step >= self.total_steps:
            return not position.batches_left
        if self.total_tokens is not None and position.progress.tokens >= self.total_tokens:
            return not position.batches_left
        if self.total_samples is not None and position.progress.samples >= self.total_samples:
            return not position.batches_left
        return self.may_run_dry and self.is_dry(position)

    def is_dry(self, position: Position) -> bool:
        """Tell whether too few samples are left for the next step."""
        return self.may_run_dry and position.settled().is_dry

    def steps_left(self, position: Position) -> int:
        """Count the steps that have not begun, unless the samples run out sooner. Steps and epochs must be regular."""
        if self.total_steps is not None:
            return max(0, self.total_steps - position.step)
        later_epochs = self.num_epochs - position.progress.epoch - 1
        if later_epochs < 0:
            return 0
        return position.batcher.steps_left_in_epoch(position) + later_epochs * position.batcher.steps_per_epoch

    def epochs_in_run(self, position: Position) -> int:
        """Count the run's epochs. Under `total_steps`, those that it begins count."""
        if self.total_steps is None:
            return self.num_epochs
        steps_left = self.steps_left(position)
        if not steps_left:
            return epochs_begun(position)
        steps_in_later_epochs = max(0, steps_left - position.batcher.steps_left_in_epoch(position))
        return position.progress.epoch + 1 + divided_up(steps_in_later_epochs, position.batcher.steps_per_epoch)

    def steps_of_size(self, position: Position, samples: float, tokens: float) -> int:
        """Count the steps of this size that reach the end, as far as that is no number of epochs."""
        progress = position.progress
        steps = [MAX_STEPS if self.total_steps is None else self.total_steps - progress.step]
        if self.total_samples is not None:
            steps.append(divided_up(self.total_samples - progress.samples, max(1, round(samples))))
        if self.total_tokens is not None:
            steps.append(divided_up(self.total_tokens - progress.tokens, max(1, round(tokens))))
        return min(steps)


def epochs_begun(position: Position) -> int:
    return position.progress.epoch + (1 if position.progress.epoch_steps else 0)


class DryWords(NamedTuple):
    """Holds the words for a run whose samples have run out."""

    cause: str
    remedy: str


def dry_words(curriculum: Curriculum) -> DryWords:
    blend = curriculum.plan.blend
    if curriculum.settings.results is None:
        return DryWords("the sources that have a weight have reached their max_epochs", "Raise those")
    within_caps = " or past their source's max_epochs" if blend is not None and blend.has_caps else ""
    return DryWords(f"the samples that are not excluded{within_caps} are too few", "Make a step smaller")
