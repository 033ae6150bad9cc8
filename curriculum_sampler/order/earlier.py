"""Holds what an order had seen when another took its place, because the data grew or the schedules gained a fall.

A state holds that order as it stood. So the state stays small, and a load works out again what it had seen.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.order.protocol import Order
from curriculum_sampler.support.files import Array

# What a run has made of a sample. One that is due was seen, but not in the pass that is under way.
UNSEEN, DUE, DONE = range(3)


class Earlier(NamedTuple):
    saved: Mapping[str, Any]
    standings: Array  # of each of today's samples. Under weights, it counts the sample's visits in this pass.

    @classmethod
    def of(cls, order: Order, standings: Array, num_samples: int) -> "Earlier":
        """The samples that the order did not have are unseen."""
        curriculum = order.curriculum
        saved = {"schedules": curriculum.fingerprint["schedules"], "num_samples": len(standings), **order.encode()}
        return cls(saved, np.pad(standings, (0, num_samples - len(standings)), constant_values=UNSEEN))

    @property
    def depth(self) -> int:
        """Count the orders that a load has to work through."""
        depth = 0
        saved: Mapping[str, Any] | None = self.saved
        while saved is not None:
            depth += 1
            saved = saved.get("earlier")
        return depth
