"""Decides how many samples a step takes, where no budget decides that."""

from typing import NamedTuple

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.plans.plan import Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up


class SizeRule(NamedTuple):
    """Every step is full, except that `last_step` may shrink those at the end of an epoch or of the data."""

    shape: BatchShape
    epoch_size: int
    last_step: str
    drop_last: bool

    @classmethod
    def of(cls, curriculum: Curriculum, shape: BatchShape) -> "SizeRule":
        settings = curriculum.settings
        rule = cls(shape, curriculum.epoch_size, curriculum.last_step, settings.whole.dataloader_drop_last)
        if rule.drop_last and settings.last_step != "fill":
            raise ConfigError(
                f'{settings.origin}: last_step is "{settings.last_step}", which keeps the samples of an epoch\'s last '
                "step, and drop_last drops them.",
                "Leave one of the two out.",
            )
        rule._check_no_batch_is_empty()
        return rule

    def _check_no_batch_is_empty(self) -> None:
        total = self.shape.total
        fewest = self.fewest
        rest = self.epoch_size % total
        can_share = self.epoch_size > total and total + rest >= 2 * fewest
        if self.last_step == "short" and 0 < rest < fewest and not can_share:
            raise ConfigError(
                f'last_step is "short", but an epoch of {self.epoch_size:,} samples leaves {rest} for a last step of '
                f"{fewest} micro-batches (accumulation x ranks), and the step before has none to spare.",
                'Use a larger micro-batch or fewer of them, or set last_step to "fill".',
            )

    @property
    def fewest(self) -> int:
        """The samples that must be left for a run to make another step."""
        return self.shape.batches_per_step if self.last_step == "short" else self.shape.total

    @property
    def steps_per_epoch(self) -> int:
        return max(1, self.steps_for(self.epoch_size))

    def steps_for(self, samples: int) -> int:
        return samples // self.shape.total if self.drop_last else divided_up(samples, self.shape.total)

    def full_steps_in(self, left_in_epoch: int) -> int:
        """Count the next steps of the epoch that are sure to be full."""
        if self.last_step == "fill":
            return max(1, self.steps_for(left_in_epoch))
        return max(0, left_in_epoch // self.shape.total - 1)

    def samples_per_epoch(self, is_a_pass: bool) -> int:
        if self.last_step == "short":
            return self.epoch_size
        if self.last_step == "even" and is_a_pass:
            return divided_up(self.epoch_size, self.shape.batches_per_step) * self.shape.batches_per_step
        return self.steps_per_epoch * self.shape.total

    def take(self, left_in_epoch: int, order: Order, targets: Targets) -> tuple[Array, Order]:
        """Draw the ids of the next step."""
        if self.last_step == "short":
            return order.take(targets, self._next_short_size(left_in_epoch, order, targets))
        # An "even" step draws a full one too, so that later passes do not depend on how it was split.
        ids, order = order.take(targets, self.shape.total)
        if self.last_step == "even" and order.epoch_is_a_pass:
            batches = self.shape.batches_per_step
            ids = ids[: divided_up(left_in_epoch, batches) * batches]
        return ids, order

    def _next_short_size(self, left_in_epoch: int, order: Order, targets: Targets) -> int:
        size = self._short_size(left_in_epoch)
        if size < self.fewest:
            order.curriculum.messenger.info_once_in_run(
                f"Since the batch size changed, an epoch has {size} samples left for {self.fewest} micro-batches. So "
                "this once, its last step is filled up."
            )
            size = self.fewest
        if not order.curriculum.plan.may_run_dry:
            return size
        left_in_run = order.left_in_run(targets)
        return size if left_in_run >= size + self.fewest else self._short_size(left_in_run)

    def _short_size(self, left: int) -> int:
        """Give the next step's size. The last two share their samples if the last would have too few."""
        total = self.shape.total
        must_share = total < left < total + self.fewest and left >= 2 * self.fewest
        return divided_up(left, 2) if must_share else min(left, total)

    def can_deal(self, samples: int, batches: int) -> bool:
        """Tell whether this rule could have left that many samples for a step's last micro-batches."""
        if self.last_step == "short":
            return samples >= batches
        if self.last_step == "even":
            return samples % batches == 0
        return samples == batches * self.shape.micro
