"""A source of a mixture that does not filter, as an order of its own. It needs one to leave samples out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.order.protocol import ENDLESS
from curriculum_sampler.order.shuffle.generator import RngState, first_draw, seed_state
from curriculum_sampler.order.shuffle.permutation import derive, permute, unpermute
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array

PLAIN = "plain"
_BLOCK_SLOTS = 2**12


class PlainOrder(NamedTuple):
    """Gives what `Members` gives for such a source with this key."""

    curriculum: Curriculum
    key: int
    pass_number: int = 0
    slots: int = 0  # taken in this pass
    ahead: Array = np.zeros(0, np.int64)  # the next ids, as far as they are worked out

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "PlainOrder":
        return cls(curriculum, first_draw(rng_state))

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> "PlainOrder":
        return cls(curriculum, saved["key"], saved["pass_number"], saved["slots"])

    def encode(self) -> dict[str, Any]:
        return {"order": PLAIN, "key": self.key, "pass_number": self.pass_number, "slots": self.slots}

    def rebound(self, curriculum: Curriculum) -> "PlainOrder":
        return self._replace(curriculum=curriculum)

    def rescheduled(self, curriculum: Curriculum, step: int) -> "PlainOrder":
        return self.rebound(curriculum)

    @property
    def difficulties(self) -> Difficulties:
        return {}

    @property
    def epoch_is_a_pass(self) -> bool:
        return True

    @property
    def left_in_pass(self) -> int:
        return self.pool_size - self.slots

    @property
    def left_before_repeats(self) -> int:
        return self.left_in_pass

    @property
    def pool_size(self) -> int:
        return self.curriculum.data.num_samples

    @property
    def ever_admitted(self) -> int:
        return self.pool_size

    @property
    def rng_state(self) -> RngState:
        return seed_state(self.key)

    def left_in_run(self, targets: Targets) -> int:
        return ENDLESS

    def begin_epoch(self) -> "PlainOrder":
        return PlainOrder(self.curriculum, self.key, self.pass_number + 1)

    def at(self, targets: Targets) -> "PlainOrder":
        return self

    def take(self, targets: Targets, count: int) -> tuple[Array, "PlainOrder"]:
        """A mixture asks for no more than the pass has left."""
        ahead = self.ahead
        if count > len(ahead):
            end = min(self.slots + max(count, _BLOCK_SLOTS), self.pool_size)
            ahead = permute(np.arange(self.slots, end), np.array([self.pool_size]), self._pass_key)
        return ahead[:count], PlainOrder(self.curriculum, self.key, self.pass_number, self.slots + count, ahead[count:])

    def skip(self, targets: Targets, count: int, steps: int) -> "PlainOrder":
        return PlainOrder(self.curriculum, self.key, self.pass_number, self.slots + count * steps)

    def has_given(self, ids: Array) -> Array:
        turns = unpermute(ids, np.full(len(ids), self.pool_size), self._pass_key.repeat(len(ids)))
        return np.asarray(turns < self.slots)

    @property
    def _pass_key(self) -> Array:
        return derive(np.array([self.key], np.uint64), np.array([self.pass_number]))
