"""The "sorted" order: an epoch gives the admitted samples from the easiest score to the hardest.

Samples that tie are read through a permutation of their own, whose key derives from the epoch's first raw draw. So a
place in the pass is a count. The generator moves on by a draw per slot, as in the other orders.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.config.orders import SORTED
from curriculum_sampler.data.filters import Filter
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.protocol import ENDLESS
from curriculum_sampler.order.shuffle.generator import RngState, advanced, first_draw
from curriculum_sampler.order.shuffle.permutation import derive, permute, unpermute
from curriculum_sampler.order.weighted.sorted import SortedCopies
from curriculum_sampler.order.weighted.visits import Visits
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array

_BLOCK_SLOTS = 2**13


class _Block(NamedTuple):
    """Ids that are worked out ahead, since NumPy's cost per call outweighs its cost per element."""

    first_slot: int = 0
    ids: Array = np.zeros(0, np.int64)


class SortedOrder(NamedTuple):
    curriculum: Curriculum
    difficulties: Difficulties
    rng_at_start: RngState  # of this pass
    slots: int = 0  # taken in this pass, repeats too
    block: _Block = _Block()
    visits: Visits | None = None  # under weights. Its slots then hold copies, which tie as their samples do.

    @classmethod
    def start(
        cls, curriculum: Curriculum, step: int, rng_state: RngState, visits: Visits | None = None
    ) -> "SortedOrder":
        _check_metrics(curriculum)
        difficulties = curriculum.plan.fixed_difficulties(Reading.of_step(max(1, step)))
        return cls(curriculum, difficulties, rng_state, visits=visits or Visits.of_a_pass(curriculum.pool, rng_state))

    @classmethod
    def decode(
        cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any], visits: Visits | None = None
    ) -> "SortedOrder":
        difficulties = curriculum.plan.as_listed(saved["current_difficulties"])
        rng_at_start = advanced(saved["np_rng_state"], -saved["slots"])
        return cls(curriculum, difficulties, rng_at_start, saved["slots"], visits=visits)

    def encode(self) -> dict[str, Any]:
        saved = {
            "order": SORTED.name,
            "np_rng_state": self.rng_state,
            "current_difficulties": dict(self.difficulties),
            "cluster_sizes": [self.pool_size],
            "slots": self.slots,
        }
        return saved if self.visits is None else saved | self.visits.encode(self.left_in_pass)

    def rebound(self, curriculum: Curriculum) -> "SortedOrder":
        return self._replace(curriculum=curriculum)

    def rescheduled(self, curriculum: Curriculum, step: int) -> "SortedOrder":
        return self._replace(curriculum=curriculum, block=_Block())

    @property
    def epoch_is_a_pass(self) -> bool:
        return True

    @property
    def left_in_pass(self) -> int:
        return max(0, self.pool_size - self.slots)

    @property
    def left_before_repeats(self) -> int:
        return self.left_in_pass

    @property
    def pool_size(self) -> int:
        return self.curriculum.pool.epoch_size if self.visits is None else self.visits.size

    @property
    def ever_admitted(self) -> int:
        return self.pool_size

    @property
    def rng_state(self) -> RngState:
        return advanced(self.rng_at_start, self.slots)

    def reach_among_ties(self, waiting: int) -> int:
        """Count the next ids that may be mixed up with so many that wait.

        They tie, and are no more than those of their score that were delivered. So a sample that has waited from an
        easier score is soon delivered.
        """
        if not self.left_in_pass:
            return 0
        (metric,) = self.curriculum.pool.filters
        start, end = metric.ties_at(self.slots) if self.visits is None else self._sorted_copies.ties_at(self.slots)
        return max(0, min(self.slots - start - 2 * waiting, end - self.slots))

    def left_in_run(self, targets: Targets) -> int:
        return ENDLESS

    def begin_epoch(self) -> "SortedOrder":
        visits = Visits.of_a_pass(self.curriculum.pool, self.rng_state)
        return SortedOrder(self.curriculum, self.difficulties, self.rng_state, visits=visits)

    def at(self, targets: Targets) -> "SortedOrder":
        return self._replace(difficulties=targets.difficulties)

    def take(self, targets: Targets, count: int) -> tuple[Array, "SortedOrder"]:
        block = self.block
        if self.slots + count > block.first_slot + len(block.ids):
            length = max(count, min(_BLOCK_SLOTS, self.left_in_pass))
            block = _Block(self.slots, self._ids_from(self.slots, length))
        first = self.slots - block.first_slot
        ids = block.ids[first : first + count]
        slots = self.slots + count
        return ids, SortedOrder(self.curriculum, targets.difficulties, self.rng_at_start, slots, block, self.visits)

    def skip(self, targets: Targets, count: int, steps: int) -> "SortedOrder":
        return self.at(targets)._replace(slots=self.slots + count * steps)

    def has_given(self, ids: Array) -> Array:
        if not self.slots or not self.left_in_pass:
            return np.full(len(ids), self.slots > 0)
        (metric,) = self.curriculum.pool.filters
        places = metric.places_of(ids).astype(np.int64)
        start, end = metric.ties_at(self.slots)
        is_tied = (start <= places) & (places < end)
        start_in_index = len(metric.index) - end if metric.is_high_first else start
        key = derive(np.array([first_draw(self.rng_at_start)], np.uint64), np.array([start_in_index]))
        count = np.count_nonzero(is_tied)
        turns = unpermute(places[is_tied] - start, np.full(count, end - start), key.repeat(count))
        places[is_tied] = end - 1 - turns if metric.is_high_first else start + turns
        return np.asarray(places < self.slots)

    def times_given(self, ids: Array) -> Array:
        return self._sorted_copies.times_given(ids, self.slots)

    @property
    def _sorted_copies(self) -> SortedCopies:
        return SortedCopies.of(cast(Visits, self.visits), first_draw(self.rng_at_start))

    def _ids_from(self, first_slot: int, count: int) -> Array:
        """Past the end of the pass, they are repeats from its start."""
        (metric,) = self.curriculum.pool.filters
        key = first_draw(self.rng_at_start)
        parts = []
        while count:
            first = first_slot % self.pool_size
            length = min(count, self.pool_size - first)
            if self.visits is None:
                parts.append(_with_ties_shuffled(metric, first, length, key))
            else:
                parts.append(self._sorted_copies.ids_at(np.arange(first, first + length)))
            first_slot += length
            count -= length
        return np.concatenate(parts, dtype=np.int64)


def _with_ties_shuffled(metric: Filter, first: int, length: int, key: int) -> Array:
    """The ids at some places from the easy end."""
    index = metric.index
    places = np.arange(first, first + length)
    if metric.is_high_first:
        places = len(index) - 1 - places
    if len(index.offsets) < len(index):  # else no two scores are equal
        edges = index.edges_of_ties(int(places.min()), int(places.max()))
        ties = edges.searchsorted(places, "right") - 1
        starts = edges[ties]
        keys = derive(np.array([key], np.uint64), starts)
        places = starts + permute(places - starts, edges[ties + 1] - starts, keys)
    ids: Array = index.ids.take(places)
    index.check_range(ids)
    return ids


def _check_metrics(curriculum: Curriculum) -> None:
    filters = curriculum.pool.filters
    sorted_order = f'{curriculum.settings.origin}: order is "sorted"'
    if len(filters) != 1:
        raise ConfigError(
            f"{sorted_order}, which goes by one score, and {len(filters)} metrics{curriculum.data.of_source} filter.",
            'Keep one, or set order to "once".',
        )
    (metric,) = filters
    if metric.config.can_exclude or metric.config.can_admit_more:
        raise ConfigError(
            f"{sorted_order}, which follows the scores alone, and the threshold of metric {metric.name!r} moves.",
            'Use the config that sorted_pass gives, or set order to "once".',
        )
    if metric.config.difficulty_type == "percentile":
        raise ConfigError(
            f'{sorted_order}, which keeps ties together, and metric {metric.name!r} is a "percentile", which does not.',
            'Set its difficulty_type to "quantile".',
        )
