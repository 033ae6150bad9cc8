"""Holds what a token budget keeps from one step to the next."""

from typing import NamedTuple

import numpy as np

from curriculum_sampler.batching.budget.horizon import lag_at
from curriculum_sampler.batching.step import NO_IDS
from curriculum_sampler.support.files import Array


class Waiting(NamedTuple):
    ids: Array = NO_IDS  # drawn and not delivered, the most overdue first
    are_admitted: bool = True  # false while some may have been drawn under another config
    thresholds_moved_at: int = 0  # a step
    outdated_since: int = 0  # the step of the first move since the lists were last topped up, or 0
    were_unseen: bool = True  # false where the last that were drawn are known to be repeats
    leading_repeats: int = 0  # so many of the first ids are repeats, which hurry once a rise admits others

    # Where an epoch is a pass.
    pass_number: int = 0  # it is that of the epoch, unless a pass has not fitted into one
    drawn_samples: int = 0
    drawn_cost: int = 0
    open_epoch: int = -1  # one that ends with its pass, since the size of a step has changed in it

    def after_a_move(self, step: int) -> "Waiting":
        is_earlier_move_due = self.outdated_since and step - self.outdated_since <= lag_at(step)
        outdated_since = self.outdated_since if is_earlier_move_due else step
        return self._replace(thresholds_moved_at=step, outdated_since=outdated_since)

    def encode_figures(self) -> dict[str, int]:
        """Give the fields beside the ids, where they differ from their defaults. So those are part of format 4."""
        figures = self._asdict()
        del figures["ids"]
        return {name: value for name, value in figures.items() if value != self._field_defaults[name]}

    def without(self, places: Array) -> "Waiting":
        """Take the ids at these places out of the line."""
        repeats_taken = int(np.count_nonzero(places < self.leading_repeats))
        return self._replace(ids=np.delete(self.ids, places), leading_repeats=self.leading_repeats - repeats_taken)
