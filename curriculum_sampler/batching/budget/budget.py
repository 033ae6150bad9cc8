"""A token budget joined to a dataset: what each sample costs, and what an epoch holds."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from curriculum_sampler.batching.budget.long_samples import LongSamples, roomy_length
from curriculum_sampler.batching.budget.packing import Packer
from curriculum_sampler.batching.budget.widths import widths_of
from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.weighted.visits import typical_visits
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.plans.truncation import limited
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array, pieces

DEFAULT_LOOKAHEAD = 2048


class _Totals(NamedTuple):
    samples: int
    cost: int
    tokens: int  # without what `pad_to_multiple_of` adds


class Budget:
    def __init__(self, curriculum: Curriculum, keys: DynamicBatching) -> None:
        whole = curriculum.data.lengths
        if whole is None:
            raise ConfigError(
                f"{curriculum.settings.origin}: dynamic_batching needs each sample's length, and has no metrics_path.",
                lambda wording: f"Add it, or pass {wording.lengths_keyword}=.",
            )
        self.curriculum = curriculum
        self.keys = keys
        self.max_tokens = keys.usable_tokens
        self.packer = self.packer_at(Fraction(1))
        self.lookahead = keys.lookahead or DEFAULT_LOOKAHEAD
        self.skips = keys.too_long == "skip"
        limit = curriculum.longest_limit()
        if whole.are_pairs and curriculum.rules.truncation is not None:
            raise ConfigError(
                "The lengths are pairs, for an encoder and a decoder, and a length curriculum cuts only the inputs.",
                "Do without the cut, or without dynamic_batching.",
            )
        widths = widths_of(whole, keys)
        widest = int(widths.max()) if whole.widths else whole.longest
        self.longest = widest if limit is None else min(widest, limit.tokens)
        self.lengths = np.minimum(widths, self.longest) if self.longest < widest else widths

        pool = curriculum.pool
        self.is_pass = pool.epoch_is_a_pass
        has_long_samples = self.longest > roomy_length(self.packer)
        admitted = self._without_excluded(pool.ever_admitted() if has_long_samples or pool.runs_ahead else None)
        self._visits = typical_visits(pool)
        admitted = self._without_weightless(admitted)
        self.notes = LongSamples(curriculum, self.packer, self.lengths, admitted).check() if has_long_samples else []
        self.in_epoch = self._flags_of_an_epoch(admitted, has_long_samples)
        self.samples, self.cost, self.tokens = self._totals(has_long_samples)

    def packer_at(self, fraction: Fraction) -> Packer:
        """Give the packer for a fraction of the budget. A sample that only fits the whole budget goes alone."""
        keys = self.keys.scaled(fraction)
        is_padded = keys.cost == "padded"
        return Packer(
            budget=keys.usable_tokens,
            is_padded=is_padded,
            fewest=max(1, keys.min_batch_size),
            most=min(keys.max_batch_size or self.max_tokens, self.max_tokens),
            multiple=keys.pad_to_multiple_of if is_padded else 1,  # a packed batch is padded as a whole
        )

    def _without_excluded(self, flags: Array | None) -> Array | None:
        """Clear the flags of the excluded samples. None flags all samples."""
        if len(self.curriculum.excluded):
            flags = np.ones(len(self.lengths), bool) if flags is None else flags
            flags[self.curriculum.excluded] = False
        return flags

    def _without_weightless(self, flags: Array | None) -> Array | None:
        weights = self.curriculum.data.weights
        if weights is None:
            return flags
        return np.asarray(weights.values > 0 if flags is None else flags & (weights.values > 0))

    def ids_of_an_epoch(self) -> Array | None:
        """Give the samples that an epoch is measured by, each as often as it comes. None stands for each one once."""
        if self._visits is None:
            return None if self.in_epoch is None else np.flatnonzero(self.in_epoch)
        visits = self._visits if self.in_epoch is None else self._visits * self.in_epoch
        return np.arange(len(visits)).repeat(visits)

    def _flags_of_an_epoch(self, admitted: Array | None, has_long_samples: bool) -> Array | None:
        """Flag the samples that an epoch is measured by. None flags all."""
        flags = admitted if self.is_pass else self._without_excluded(None)
        if not has_long_samples or self.keys.too_long == "alone":
            return flags
        fits = self.lengths <= self.max_tokens
        return fits if flags is None else fits & flags

    def _totals(self, has_long_samples: bool) -> _Totals:
        samples = cost = tokens = 0
        for start, piece in pieces(self.lengths):
            own = slice(start, start + len(piece))
            kept = slice(None) if self.in_epoch is None else self.in_epoch[own]
            lengths = piece[kept] if self._visits is None else piece[kept].repeat(self._visits[own][kept])
            own_tokens = int(lengths.sum(dtype=np.int64))
            samples += len(lengths)
            tokens += own_tokens
            if has_long_samples or self.packer.multiple > 1:
                cost += int(self.packer.costs(lengths).sum())
            else:  # quicker: a sample costs its length, or 1 if it is empty
                cost += own_tokens + len(lengths) - int(np.count_nonzero(lengths))
        return _Totals(samples, cost, tokens)

    def usable(self, ids: Array) -> Array:
        return ids[self.lengths.take(ids) <= self.max_tokens] if self.skips else ids

    def widths_at(self, ids: Array, difficulties: Difficulties) -> Array:
        """Give the room that these samples take under a step's cut."""
        return limited(self.lengths.take(ids), self.curriculum.length_limit(difficulties))

    def costs(self, ids: Array) -> Array:
        """Give the samples' costs at the longest cut of the run."""
        return self.packer.costs(self.lengths.take(ids))

    @property
    def signature(self) -> list[int | str]:
        """Give all that the packing depends on."""
        packer = self.packer
        return [self.keys.cost, self.keys.too_long, self.lookahead, packer.fewest, packer.most, self.samples, self.cost]

    def describe(self, batches_per_step: int, steps: int) -> str:
        fill = self.tokens / (steps * batches_per_step * self.max_tokens)
        return (
            f"An epoch has {steps:,} steps of {batches_per_step} micro-batches, with {self.samples / steps:,.1f} "
            f"samples a step on average. They use {fill:.1%} of the budget."
        )
