"""The checks of samples that are too long for the budget, alone or `min_batch_size` at a time."""

from dataclasses import dataclass

import numpy as np

from curriculum_sampler.batching.budget.packing import Packer
from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array


def roomy_length(packer: Packer) -> int:
    """The longest that samples may be for the smallest batch of them to fit."""
    per_sample = packer.budget // packer.fewest
    return per_sample - per_sample % packer.multiple


@dataclass(frozen=True)
class LongSamples:
    curriculum: Curriculum
    packer: Packer
    lengths: Array
    admitted: Array | None  # flags for the samples that are ever admitted; None flags all

    @property
    def keys(self) -> DynamicBatching:
        return self.curriculum.settings.sampling.dynamic_batching

    def check(self) -> list[str]:
        """Raises for what cannot be batched. Returns a note on what will be skipped, if anything is."""
        is_long = self._among_admitted(self.lengths > self.packer.budget)
        count = int(np.count_nonzero(is_long))
        if count and self.keys.too_long == "error":
            raise ConfigError(f"{self._finding(is_long, count)}.", self._remedy())
        self._check_smallest_batch(is_long)
        if not count or self.keys.too_long != "skip":
            return []
        outcome = f'As too_long is "skip", {count:,} of the samples will never be trained on.'
        return [f"{self._finding(is_long, count)}. {outcome}"]

    def _check_smallest_batch(self, is_long: Array) -> None:
        packer = self.packer
        if packer.fewest == 1:
            return
        lengths = self.lengths
        is_crowded = self._among_admitted(lengths > roomy_length(packer))
        if self.keys.too_long == "skip":
            is_crowded &= ~is_long
        sample = int(is_crowded.argmax())
        if is_crowded[sample]:
            raise ConfigError(
                f"min_batch_size is {packer.fewest}, but that many like sample {sample}, with {lengths[sample]} "
                f"tokens, are over {self._budget_in_words()}.",
                "Lower min_batch_size or raise max_tokens.",
            )

    def _among_admitted(self, flags: Array) -> Array:
        return flags if self.admitted is None else flags & self.admitted

    def _finding(self, is_long: Array, count: int) -> str:
        sample = int(is_long.argmax())
        how_many = f"{count:,} in all" if count > 1 else "the only one"
        return f"Sample {sample} has {self.lengths[sample]} tokens, over {self._budget_in_words()} ({how_many})"

    def _budget_in_words(self) -> str:
        words = f"max_tokens {self.keys.max_tokens}"
        if self.keys.pad_to_multiple_of > 1:
            words += f" once padded to a multiple of {self.keys.pad_to_multiple_of}"
        return words

    def _remedy(self) -> str:
        remedy = 'Raise max_tokens, shorten such samples, or set too_long to "skip" or "alone".'
        if self.curriculum.plan.metrics and self.curriculum.rules.truncation is None:
            remedy += " If they will be cut to a metric's threshold, name it in data_sampling.truncated_by."
        return remedy
