"""A token budget joined to a dataset: what an epoch holds, and how many steps it has."""

import copy
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from curriculum_sampler.batching.budget.long_samples import LongSamples, roomy_length
from curriculum_sampler.batching.budget.packing import Packer
from curriculum_sampler.batching.budget.trial import Trial
from curriculum_sampler.batching.budget.windows import SMALLEST_WINDOW, Windows
from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.errors import ConfigError, wording_in_force
from curriculum_sampler.plans.truncation import LengthLimit
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array, pieces
from curriculum_sampler.support.numbers import divided_up

DEFAULT_LOOKAHEAD = 2048
_WINDOWS_PER_PASS = 8
_WHOLE = Fraction(1)


class _Totals(NamedTuple):
    samples: int
    tokens: int  # their cost
    padding: int  # the part of that which `pad_to_multiple_of` adds


class Budget(Windows):
    def __init__(self, curriculum: Curriculum, keys: DynamicBatching, fraction: Fraction = _WHOLE) -> None:
        """Under a `fraction` of the keys' budget, a sample that only fits the whole one goes alone."""
        longest_fitting = keys.usable_tokens
        keys = keys.scaled(fraction)
        whole = curriculum.data.lengths
        if whole is None:
            raise ConfigError(
                f"{curriculum.settings.origin}: dynamic_batching needs each sample's length, and has no metrics_path.",
                f"Add it, or pass {wording_in_force().lengths_keyword}=.",
            )
        self.curriculum = curriculum
        self.keys = keys
        self.whole_lengths = whole.values
        limit = curriculum.longest_limit()
        self.longest = whole.longest if limit is None else min(whole.longest, limit.tokens)
        super().__init__(
            lengths=np.minimum(whole.values, self.longest) if self.longest < whole.longest else whole.values,
            packer=_packer_of(keys),
            lookahead=keys.lookahead or _default_lookahead(curriculum),
            skips=keys.too_long == "skip",
        )
        self.longest_fitting = longest_fitting

        pool = curriculum.pool
        self.is_pass = pool.is_plain or pool.runs_ahead
        has_long_samples = self.longest > roomy_length(self.packer)
        admitted = pool.ever_admitted() if has_long_samples or pool.runs_ahead else None
        self.notes = LongSamples(curriculum, keys, self, admitted).check() if has_long_samples else []
        self._held = self._held_by_an_epoch(admitted, has_long_samples)
        self.samples, self.tokens, self.padding = self._totals(has_long_samples)
        self.fingerprint = curriculum.data.lengths_fingerprint
        self._steps: dict[int, int] = {}
        self._lost: dict[int, int] = {}

    def _held_by_an_epoch(self, admitted: Array | None, has_long_samples: bool) -> Array | None:
        """Flags for the samples that an epoch is measured by. None flags all."""
        held = admitted if self.is_pass else None
        if not has_long_samples or self.keys.too_long == "alone":
            return held
        fits = self.lengths <= self.longest_fitting
        return fits if held is None else fits & held

    def _totals(self, has_long_samples: bool) -> _Totals:
        is_rounded_up = self.packer.multiple > 1
        samples = tokens = padding = 0
        for start, piece in pieces(self.lengths):
            lengths = piece if self._held is None else piece[self._held[start : start + len(piece)]]
            if has_long_samples or is_rounded_up:
                cost = int(self.packer.costs(lengths).sum())
            else:  # quicker: a sample costs its length, or 1 if it is empty
                cost = int(lengths.sum(dtype=np.int64) + len(lengths) - np.count_nonzero(lengths))
            samples += len(lengths)
            tokens += cost
            if is_rounded_up:
                unpadded = np.minimum(lengths.astype(np.int64), self.max_tokens)
                padding += cost - int(unpadded.sum())
        return _Totals(samples, tokens, padding)

    @property
    def real_tokens(self) -> int:
        """An epoch's, without what `pad_to_multiple_of` adds."""
        return self.tokens - self.padding

    @property
    def signature(self) -> list[int | str]:
        """All that the packing depends on."""
        keys = self.keys
        packer = self.packer
        return [keys.cost, keys.too_long, self.lookahead, packer.fewest, packer.most, self.samples, self.tokens]

    def cut_to(self, limit: LengthLimit | None) -> "Budget":
        other = copy.copy(self)
        other.limit = limit
        return other

    def fits_one_window(self, per_step: int) -> bool:
        batches = 2 * per_step
        is_under_two_steps = self.tokens < batches * self.max_tokens and self.samples < batches * self.packer.most
        return self.is_pass and (self.curriculum.pool.epoch_size <= self.lookahead or is_under_two_steps)

    def describe(self, batches_per_step: int, steps: int) -> str:
        fill = self.real_tokens / (steps * batches_per_step * self.max_tokens)
        return (
            f"An epoch has {steps:,} steps of {batches_per_step} micro-batches, with {self.samples / steps:,.1f} "
            f"samples a step on average. They use {fill:.1%} of the budget."
        )

    def most_steps(self, batches_per_step: int) -> int:
        """That an epoch has samples for."""
        return self.samples // self.packer.fewest // batches_per_step

    def steps_per_epoch(self, batches_per_step: int) -> int:
        if batches_per_step not in self._steps:
            self._steps[batches_per_step] = self._count_steps(batches_per_step)
        return self._steps[batches_per_step]

    def _count_steps(self, per_step: int) -> int:
        most = self.most_steps(per_step)
        if not most:
            raise ConfigError(
                f"A step has {per_step} micro-batches (accumulation x ranks) of {self.packer.fewest} or "
                f"more samples, so {self.samples} samples are too few to give each rank a batch.",
                "Use more data, fewer ranks or less accumulation.",
            )
        if self.fits_one_window(per_step):
            batches = self._trial().batches_in_one_window()
        else:
            batches = self._trial().batches_in_many_windows(per_step)
        return min(most, divided_up(batches, per_step))

    def batches_lost_to(self, window: int) -> int:
        """How many more an epoch may need in windows of this many samples."""
        if window not in self._lost:
            self._lost[window] = self._trial().batches_lost_to(window)
        return self._lost[window]

    def _trial(self) -> Trial:
        return Trial(
            windows=self,
            pool=self.curriculum.pool,
            is_pass=self.is_pass,
            held=self._held,
            samples=self.samples,
            tokens=self.tokens,
        )


def _packer_of(keys: DynamicBatching) -> Packer:
    budget = keys.usable_tokens
    is_padded = keys.cost == "padded"
    return Packer(
        budget=budget,
        is_padded=is_padded,
        fewest=max(1, keys.min_batch_size),
        most=min(keys.max_batch_size or budget, budget),
        multiple=keys.pad_to_multiple_of if is_padded else 1,  # a packed batch is padded as a whole
    )


def _default_lookahead(curriculum: Curriculum) -> int:
    if curriculum.order.is_sorted:  # a window still holds two steps, and in a pass it stays among equal scores
        return DEFAULT_LOOKAHEAD if curriculum.pool.runs_ahead else 1
    if not curriculum.order.gives_unseen_first:
        return DEFAULT_LOOKAHEAD
    # A window's batches are shuffled, so a large window would blur a pass from easy to hard.
    part_of_pass = max(SMALLEST_WINDOW, curriculum.pool.epoch_size // _WINDOWS_PER_PASS)
    return int(min(DEFAULT_LOOKAHEAD, part_of_pass))
