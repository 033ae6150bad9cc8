"""A token budget joined to a dataset: its checks, its windows, and how many steps an epoch has.

`len` is fixed before any epoch is drawn, so it must do for every order. An epoch that fits into one window is packed
here just as it will be. For a longer one, trial windows give the batches per token, and a margin covers their scatter.
Under "once" the trial is also run from easy to hard, since windows of like lengths pack worse than mixed ones. The
trial knows no seed and no schedule, and uses integers only, so a run has the same `len` wherever it resumes.
"""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.errors import ConfigError, wording_in_force
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.truncation import LengthLimit, limited
from curriculum_sampler.stream.batchers.budget.packing import Packer, TrimmingPacker
from curriculum_sampler.stream.shuffle.permutation import derive, permute
from curriculum_sampler.support.files import Array, pieces
from curriculum_sampler.support.numbers import divided_up

DEFAULT_LOOKAHEAD = 2048
# A window's batches come in any order, so by default a curriculum's window is a small part of its data, but not tiny.
_SMALLEST_WINDOW, _WINDOWS_PER_PASS = 256, 8
_TRIAL_WINDOWS, _TRIAL_SAMPLES, _MOST_TRIAL_SAMPLES = 16, 2**12, 2**18
_DEVIATIONS = 5


class Budget:
    limit: LengthLimit | None = None  # of one step, where that cuts samples shorter than `lengths` has them

    def __init__(self, curriculum: Curriculum, keys: DynamicBatching) -> None:
        if curriculum.data.lengths is None:
            raise ConfigError(
                f"{curriculum.settings.origin}: dynamic_batching needs each sample's length, and has no metrics_path.",
                f"Add it, or pass {wording_in_force().lengths_keyword}=.",
            )
        self.curriculum = curriculum
        self.keys = keys
        self.whole_lengths = self.lengths = curriculum.data.lengths.values
        longest = curriculum.data.lengths.longest
        if (limit := curriculum.longest_limit()) is not None and limit.tokens < longest:
            longest = limit.tokens
            self.lengths = np.minimum(self.whole_lengths, longest)
        self.longest = longest
        self.max_tokens, self.skips = keys.usable_tokens, keys.too_long == "skip"
        most = min(keys.max_batch_size or self.max_tokens, self.max_tokens)
        is_padded = keys.cost == "padded"
        multiple = keys.pad_to_multiple_of if is_padded else 1  # a packed batch is padded as a whole
        self.packer = Packer(self.max_tokens, is_padded, max(1, keys.min_batch_size), most, multiple)
        # The longest of which the fewest samples of a batch fit.
        self._roomy_length = self.max_tokens // self.packer.fewest // multiple * multiple
        self.is_pass = curriculum.pool.is_plain or curriculum.pool.runs_ahead
        is_once = curriculum.order.gives_unseen_first
        share = max(_SMALLEST_WINDOW, curriculum.pool.epoch_size // _WINDOWS_PER_PASS) if is_once else math.inf
        self.lookahead = keys.lookahead or int(min(DEFAULT_LOOKAHEAD, share))
        self.notes: list[str] = []
        is_roomy = longest <= self._roomy_length
        admitted = None if is_roomy and not curriculum.pool.runs_ahead else curriculum.pool.ever_admitted()
        if not is_roomy:
            self._check_long_samples(admitted)
        # Flags for the samples that an epoch is measured by, their number and their weight. None flags all.
        self._held = admitted if self.is_pass else None
        if not is_roomy and keys.too_long != "alone":
            self._held = (self.lengths <= self.max_tokens) & (True if self._held is None else self._held)
        self.samples = self.tokens = self.padding = 0
        for start, lengths in pieces(self.lengths):
            lengths = lengths if self._held is None else lengths[self._held[start : start + len(lengths)]]
            weight = lengths.sum(dtype=np.int64) + len(lengths) - np.count_nonzero(lengths)
            self.samples += len(lengths)
            self.tokens += int(weight if is_roomy and multiple == 1 else self.packer.weights(lengths).sum())
            if multiple > 1:
                unpadded = np.minimum(lengths.astype(np.int64), self.max_tokens)
                self.padding += int((self.packer.weights(lengths) - unpadded).sum())
        self.fingerprint = curriculum.data.lengths_fingerprint
        self._steps: dict[int, int] = {}
        self._lost: dict[int, int] = {}

    def _check_long_samples(self, admitted: Array | None) -> None:
        fewest, policy = self.packer.fewest, self.keys.too_long
        is_long = self.lengths > self.max_tokens
        is_crowded = (self.lengths > self._roomy_length) & ~(is_long & self.skips)
        if admitted is not None:
            is_long, is_crowded = is_long & admitted, is_crowded & admitted
        count, sample = int(np.count_nonzero(is_long)), int(is_long.argmax())
        found = f"{count:,} in all" if count > 1 else "the only one"
        limit = f"max_tokens {self.keys.max_tokens}"
        if (multiple := self.keys.pad_to_multiple_of) > 1:
            limit += f" once padded to a multiple of {multiple}"
        over = f"Sample {sample} has {self.lengths[sample]} tokens, over {limit} ({found})"
        if count and policy == "error":
            remedy = 'Raise max_tokens, shorten such samples, or set too_long to "skip" or "alone".'
            if self.curriculum.plan.metrics and self.curriculum.rules.truncation is None:
                remedy += " If they will be cut to a metric's threshold, name it in data_sampling.truncated_by."
            raise ConfigError(f"{over}.", remedy)
        if fewest > 1 and is_crowded[sample := int(is_crowded.argmax())]:
            raise ConfigError(
                f"min_batch_size is {fewest}, but that many like sample {sample}, with {self.lengths[sample]} tokens, "
                f"are over {limit}.",
                "Lower min_batch_size or raise max_tokens.",
            )
        if count and self.skips:
            self.notes.append(f'{over}. As too_long is "skip", {count:,} of the samples will never be trained on.')

    @property
    def real_tokens(self) -> int:
        """An epoch's, without what `pad_to_multiple_of` adds."""
        return self.tokens - self.padding

    @property
    def signature(self) -> list[int | str]:
        """All that the packing depends on."""
        keys, packer = self.keys, self.packer
        return [keys.cost, keys.too_long, self.lookahead, packer.fewest, packer.most, self.samples, self.tokens]

    def cut_to(self, limit: LengthLimit | None) -> "Budget":
        other = copy.copy(self)
        other.limit = limit
        return other

    def batches_lost_to(self, window: int) -> int:
        """How many more an epoch may need in windows of this many samples. It packs the same samples both ways."""
        if window not in self._lost:
            whole = min(self.samples, self.even_count(self.curriculum.pool.epoch_size, 0))
            length = whole * max(2, divided_up(max(_TRIAL_WINDOWS * window, _TRIAL_SAMPLES), whole))
            lost = max(self._lost_in(self.weights(ids), whole, window) for ids in self._trial_orders(length, whole))
            scatter = math.isqrt(divided_up(self.samples, window))
            self._lost[window] = max(0, lost) + 2 + scatter
        return self._lost[window]

    def _lost_in(self, weights: Array, whole: int, window: int) -> int:
        packer = TrimmingPacker(**vars(self.packer)) if self.packer.is_padded else self.packer
        in_whole = sum(packer.fewest_batches(weights[at : at + whole]) for at in range(0, len(weights), whole))
        in_short, waiting = 0, weights[:0]
        for at in range(0, len(weights), window):
            both = np.concatenate([waiting, weights[at : at + window]])
            packed, left = packer.pack_most(both, len(waiting))
            in_short += len(packed)
            waiting = both[left]
        return divided_up((in_short + 1 - in_whole) * self.samples, len(weights))

    def heaviest_mean(self, curriculum: Curriculum) -> int:
        """About the mean weight of a sample: in all, or in a metric's first pool, whichever is more."""
        means = [divided_up(self.tokens, self.samples)]
        first = curriculum.plan.fixed_difficulties(1)
        for each in curriculum.pool.filters:
            places = np.arange(_SMALLEST_WINDOW) * each.cut(first[each.name]) // _SMALLEST_WINDOW
            ids = each.easy_first.take(places)
            each.index.check_range(ids)
            means.append(divided_up(int(self.weights(ids).sum()), len(ids)))
        return max(means)

    def fits_one_window(self, per_step: int) -> bool:
        is_under_two_steps = (
            self.tokens < 2 * per_step * self.max_tokens and self.samples < 2 * per_step * self.packer.most
        )
        return self.is_pass and (self.curriculum.pool.epoch_size <= self.lookahead or is_under_two_steps)

    def all_too_long(self) -> ConfigError:
        return ConfigError(
            f"Every sample in the pool is over max_tokens {self.max_tokens}.",
            "Raise max_tokens, or let the schedule admit shorter samples.",
        )

    def describe(self, batches_per_step: int, steps: int) -> str:
        fill = self.real_tokens / (steps * batches_per_step * self.max_tokens)
        return (
            f"An epoch has {steps:,} steps of {batches_per_step} micro-batches, with {self.samples / steps:,.1f} "
            f"samples a step on average. They use {fill:.1%} of the budget."
        )

    def usable(self, ids: Array) -> Array:
        return ids[self.lengths.take(ids) <= self.max_tokens] if self.skips else ids

    def weights(self, ids: Array) -> Array:
        return self.packer.weights(limited(self.lengths.take(ids), self.limit))

    def even_count(self, left: int, waiting: int) -> int:
        """What to draw so that the rest of a pass makes windows of one size, and no small last one."""
        return -(-left // -(-left // max(1, self.lookahead - waiting))) if left else 0

    def count_from_pool(self, pool_size: int, waiting: int) -> int:
        """What to draw where there are no passes. More than the pool would put copies of a sample side by side."""
        return max(1, min(self.lookahead - waiting, max(pool_size, _SMALLEST_WINDOW)))

    def window(
        self, waiting: Array, count: int, take: Callable[[int], Array], batches_per_step: int
    ) -> tuple[Array, Array]:
        """Ids and weights: those waiting, `count` more, and more until they are two steps' worth or `take` runs dry."""
        ids, wanted, fruitless = waiting, 2 * batches_per_step, 0
        while True:
            drawn = take(count)
            kept = self.usable(drawn)
            ids, fruitless = np.concatenate([ids, kept], dtype=np.int64), 0 if len(kept) else fruitless + count
            weights = self.weights(ids)
            missing = wanted * self.max_tokens - (tokens := int(weights.sum()))
            if missing <= 0 or len(ids) >= wanted * self.packer.most or len(drawn) < count:
                return ids, weights
            if fruitless > 4 * len(self.lengths) + _SMALLEST_WINDOW:
                raise self.all_too_long()
            by_mean = -(-missing * len(ids) // tokens) if tokens else 1
            count = max(1, fruitless, min(by_mean, len(ids), wanted * self.packer.most - len(ids)))

    def most_steps(self, batches_per_step: int) -> int:
        """That an epoch has samples for."""
        return self.samples // self.packer.fewest // batches_per_step

    def steps_per_epoch(self, batches_per_step: int) -> int:
        if batches_per_step not in self._steps:
            most = self.most_steps(batches_per_step)
            if not most:
                raise ConfigError(
                    f"A step has {batches_per_step} micro-batches (accumulation x ranks) of {self.packer.fewest} or "
                    f"more samples, so {self.samples} samples are too few to give each rank a batch.",
                    "Use more data, fewer ranks or less accumulation.",
                )
            self._steps[batches_per_step] = min(most, -(-self._batches(batches_per_step) // batches_per_step))
        return self._steps[batches_per_step]

    def _batches(self, per_step: int) -> int:
        size = self.curriculum.pool.epoch_size
        if self.fits_one_window(per_step):
            return self.packer.fewest_batches(
                self.weights(np.arange(size) if self._held is None else np.flatnonzero(self._held))
            )
        count = self.even_count(size, 0) if self.is_pass else self.lookahead
        window = max(
            count, min(size, 2 * per_step * min(self.packer.most, self.max_tokens * self.samples // self.tokens))
        )
        length = max(_TRIAL_WINDOWS * window, _TRIAL_SAMPLES, min(size // 8, _MOST_TRIAL_SAMPLES))
        count = max(1, count * self.samples // size)  # less those that are skipped
        return max(self._tried(ids, count, per_step) for ids in self._trial_orders(length, window))

    def _trial_orders(self, length: int, window: int) -> Iterator[Array]:
        size, held = self.samples, self._held
        passes, places = np.divmod(np.arange(length), size)
        shuffled = permute(places, np.full(length, size), derive(np.zeros(length, np.uint64), passes))
        yield shuffled if held is None else np.flatnonzero(held).take(shuffled)
        for each in self.curriculum.pool.filters if self.curriculum.pool.runs_ahead else ():
            end = self.curriculum.pool.widest_cut(each)
            runs = length // window
            starts = np.arange(runs) * (end - window) // (runs - 1)
            ids = each.easy_first.take(
                np.add.outer(starts, np.arange(window)).ravel() if end > length else np.arange(end)
            )
            if len(ids := ids if held is None else ids[held[ids]]):
                yield np.tile(ids, max(1, length // len(ids)))

    def _tried(self, order: Array, count: int, per_step: int) -> int:
        """The batches of an epoch, going by windows of this order."""
        batches, tokens, waiting, rest = list[int](), list[int](), order[:0], [order]

        def take(wanted: int) -> Array:
            ids, rest[0] = rest[0][:wanted], rest[0][wanted:]
            return ids

        while len(rest[0]) >= count or (len(rest[0]) and not batches):
            ids, weights = self.window(waiting, max(1, min(count, self.lookahead - len(waiting))), take, per_step)
            packed, left = self.packer.pack_most(weights, len(waiting))
            waiting = ids[left]
            batches.append(len(packed))
            tokens.append(int(weights.sum() - weights[left].sum()))
        tried, all_batches, all_tokens = len(batches), sum(batches), sum(tokens)
        if not all_tokens:
            return 1
        mean = -(-all_batches * self.tokens // all_tokens)
        if not self.is_pass:
            return mean
        # Residuals, times `all_tokens`. Their steps from window to window leave out a trend from easy to hard.
        residuals = [b * all_tokens - all_batches * t for b, t in zip(batches, tokens, strict=True)]
        scatter = sum((late - early) ** 2 for early, late in pairwise(residuals)) // (2 * max(1, tried - 1))
        # The epoch's own scatter, and the error of the trial's mean over as many windows as an epoch has.
        variance = scatter * tried * self.tokens * (all_tokens + self.tokens) // all_tokens**2
        margin = _DEVIATIONS * math.isqrt(variance) // all_tokens
        # One more for the epoch's last batch, and one per trial's length for what was too rare to show in it.
        return mean + margin + 1 + self.tokens // all_tokens
