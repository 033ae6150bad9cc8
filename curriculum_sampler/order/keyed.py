"""The keyed order, frozen as format 1. With no curriculum it is a plain shuffle: one cluster, and a new key per epoch.

New clusters take one raw 64-bit draw each as their key, in the ordering's order. Then each slot takes one raw draw,
which picks a cluster, and gets that cluster's next sample. So the ids do not depend on how many are taken at a time.

NumPy's cost per call outweighs its cost per element, so a block of slots is worked out at once, on the guess that the
clusters stay as they are. A wrong guess is thrown away; the result never depends on it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.orders import KEYED
from curriculum_sampler.order.protocol import ENDLESS
from curriculum_sampler.order.shuffle.generator import RngState, advanced, new_generator
from curriculum_sampler.order.shuffle.lottery import Lottery
from curriculum_sampler.order.shuffle.passes import are_given, read_picks
from curriculum_sampler.order.weighted.keyed import WeighedClusters
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters, unflattened
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array

# A block fits the processor's cache, but grows to some slots per cluster, since a tiny one is permuted whole each time.
_BLOCK_SLOTS = 2**14
_SLOTS_PER_CLUSTER = 8
_MOST_SLOTS = 2**18
_NOTHING = np.zeros(0, np.int64)
_NO_KEYS = np.zeros(0, np.uint64)


class _Block(NamedTuple):
    """A place in the order, and the slots after it that are worked out."""

    clusters: Clusters
    keys: Array
    draws: Array  # samples taken from each cluster, over all of its passes
    rng_state: RngState
    lifespan: int = 0  # the slots that the previous clusters lasted, which is the guess for these
    age: int = 0  # the slots that these have lasted
    lottery: Lottery | None = None
    picks: Array = _NOTHING  # a cluster per slot
    ids: Array = _NOTHING

    def after(self, used: int) -> "_Block":
        """The place that `used` slots lead to."""
        draws = self.draws
        if len(draws) == 1:
            draws = draws + used
        elif used:
            draws = draws + np.bincount(self.picks[:used], minlength=len(draws))
        rng_state = advanced(self.rng_state, used)
        return _Block(self.clusters, self.keys, draws, rng_state, self.lifespan, self.age + used, self.lottery)


class KeyedOrder(NamedTuple):
    curriculum: Curriculum
    generator: np.random.Generator
    difficulties: Difficulties
    block: _Block
    used: int = 0  # slots of the block
    has_own_cuts: bool = False  # since a change of schedule, those in force are not what `difficulties` give

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "KeyedOrder":
        pool = curriculum.pool
        difficulties = curriculum.plan.fixed_difficulties(Reading.of_step(max(1, step)))
        block = _Block(NO_CLUSTERS, _NO_KEYS, _NOTHING, rng_state)
        order = cls(curriculum, new_generator(), difficulties, block)
        if step == 0 or pool.is_plain or not pool.is_foreseeable:
            return order
        return order._regrouped(difficulties, pool.grouping.widen(NO_CLUSTERS, pool.cuts(difficulties)))

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> "KeyedOrder":
        pool = curriculum.pool
        difficulties = curriculum.plan.as_listed(saved["current_difficulties"])
        own_cuts = tuple(saved["own_cuts"])
        cuts = own_cuts or pool.cuts(difficulties)
        clusters = pool.grouping.rebuild(unflattened(saved["cluster_cuts"], len(cuts)))
        block = _Block(
            clusters=pool.check_clusters(clusters, cuts, saved["cluster_sizes"]),
            keys=np.array(saved["cluster_keys"], np.uint64),
            draws=np.array(saved["cluster_draws"], np.int64),
            rng_state=saved["np_rng_state"],
        )
        return cls(curriculum, new_generator(), difficulties, block, has_own_cuts=bool(own_cuts))

    def rebound(self, curriculum: Curriculum) -> "KeyedOrder":
        return self._replace(curriculum=curriculum)

    def rescheduled(self, curriculum: Curriculum, step: int) -> "KeyedOrder":
        cuts = curriculum.pool.cuts(self.difficulties)
        place = self.block.after(self.used)
        clusters = place.clusters.padded(len(cuts), curriculum.data.num_samples)
        has_own_cuts = clusters.cuts not in (None, cuts)
        block = place._replace(clusters=clusters)
        return self._replace(curriculum=curriculum, block=block, used=0, has_own_cuts=has_own_cuts)

    def encode(self) -> dict[str, Any]:
        place = self.block.after(self.used)
        return {
            "order": KEYED.name,
            "np_rng_state": place.rng_state,
            "current_difficulties": dict(self.difficulties),
            **place.clusters.encode(),
            "cluster_keys": place.keys.tolist(),
            "cluster_draws": place.draws.tolist(),
            "own_cuts": list(place.clusters.cuts or ()) if self.has_own_cuts else [],
        }

    @property
    def epoch_is_a_pass(self) -> bool:
        return self.curriculum.pool.is_plain

    @property
    def left_in_pass(self) -> int:
        return max(0, self.curriculum.data.num_samples - int(self.block.draws.sum()) - self.used)

    @property
    def left_before_repeats(self) -> None:
        return None

    @property
    def ever_admitted(self) -> int:
        return int(self.block.clusters.edges[-1])

    @property
    def pool_size(self) -> int:
        return self.block.clusters.pool_size

    @property
    def rng_state(self) -> RngState:
        return advanced(self.block.rng_state, self.used)

    def left_in_run(self, targets: Targets) -> int:
        return ENDLESS

    def begin_epoch(self) -> "KeyedOrder":
        if not self.epoch_is_a_pass:
            return self
        block = _Block(NO_CLUSTERS, _NO_KEYS, _NOTHING, self.rng_state, age=self.block.age + self.used)
        return self._replace(block=block, used=0)

    def take(self, targets: Targets, count: int) -> tuple[Array, "KeyedOrder"]:
        order = self.at(targets)
        curriculum, generator, difficulties, block, used, has_own_cuts = order
        if used + count > len(block.picks) or not len(block.ids):
            block = order._work_out(count)
            block = block._replace(ids=order._read(block))
            used = 0
        after = KeyedOrder(curriculum, generator, difficulties, block, used + count, has_own_cuts)
        return block.ids[used : used + count], after

    def skip(self, targets: Targets, count: int, steps: int) -> "KeyedOrder":
        order = self.at(targets)
        left = count * steps
        while left:
            if order.used == len(order.block.picks):
                order = order._replace(block=order._work_out(min(left, _BLOCK_SLOTS)), used=0)
            passed = min(left, len(order.block.picks) - order.used)
            order = order._replace(used=order.used + passed)
            left -= passed
        return order

    def has_given(self, ids: Array) -> Array:
        place = self.block.after(self.used)
        clusters = place.clusters
        passes, given = (0, place.draws) if self.epoch_is_a_pass else np.divmod(place.draws, clusters.sizes)
        return are_given(clusters, place.keys, passes, given, self.curriculum.pool.grouping.places_of(clusters, ids))

    def last_taken(self, count: int) -> Array:
        # Wind the generator back and draw the picks again. Less those, the clusters' places are the earlier ones.
        now = self.block.after(self.used)
        picks = self._lottery(now.clusters).pick(self._raw(advanced(now.rng_state, -count), count))
        draws = now.draws - np.bincount(picks, minlength=len(now.draws))
        return self._read(now._replace(draws=draws, picks=picks))

    def at(self, targets: Targets) -> "KeyedOrder":
        before = self.block.clusters
        if targets.difficulties == self.difficulties and before.pool_size and not self.has_own_cuts:
            return self
        pool = self.curriculum.pool
        clusters = pool.admit(before, targets.step, targets.difficulties)
        order = self
        if self.has_own_cuts:
            order = self._replace(has_own_cuts=clusters.cuts != pool.cuts(targets.difficulties))
        if clusters is before:
            return order._replace(difficulties=targets.difficulties)
        return order._regrouped(targets.difficulties, clusters)

    def _regrouped(self, difficulties: Difficulties, clusters: Clusters) -> "KeyedOrder":
        """Unchanged clusters go on. The others get keys and start a pass."""
        before = self.block.after(self.used)
        fresh = clusters.fresh(before.clusters)
        keys = clusters.inherit(before.keys)
        keys[fresh] = self._raw(before.rng_state, len(fresh))
        draws = clusters.inherit(before.draws)
        draws[fresh] = 0
        block = _Block(clusters, keys, draws, advanced(before.rng_state, len(fresh)), before.age)
        return self._replace(difficulties=difficulties, block=block, used=0)

    def _raw(self, rng_state: RngState, count: int) -> Array:
        self.generator.bit_generator.state = rng_state
        return self.generator.bit_generator.random_raw(count)

    def _work_out(self, count: int) -> _Block:
        """The picks of some whole takes. Past the guessed lifespan, blocks start small and grow fourfold."""
        place = self.block.after(self.used)
        limit = min(max(_BLOCK_SLOTS, _SLOTS_PER_CLUSTER * len(place.clusters)), _MOST_SLOTS)
        overdue = place.age - place.lifespan
        wanted_slots = -overdue if overdue < 0 else 3 * overdue + count
        takes = max(1, min(wanted_slots, limit) // count)
        if len(place.clusters) == 1:  # the generator moves on as ever, but its draws decide nothing
            return place._replace(picks=np.zeros(takes * count, np.uint8))
        lottery = place.lottery or self._lottery(place.clusters)
        picks = lottery.pick(self._raw(place.rng_state, takes * count))
        return place._replace(lottery=lottery, picks=picks)

    def _lottery(self, clusters: Clusters) -> Lottery:
        pool = self.curriculum.pool
        return Lottery(clusters.pool_sizes if pool.data.weights is None else WeighedClusters.of(clusters, pool).chances)

    def _read(self, block: _Block) -> Array:
        pool = self.curriculum.pool
        if pool.data.weights is not None:
            return WeighedClusters.of(block.clusters, pool).read(block.keys, block.draws, block.picks)
        counts_passes = not self.epoch_is_a_pass  # a plain shuffle fills its last batch from the start of the same pass
        ids = read_picks(block.clusters, block.keys, block.draws, block.picks, counts_passes)
        self.curriculum.pool.grouping.check(ids)
        return ids
