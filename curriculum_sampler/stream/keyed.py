"""The keyed order, frozen as format 1. With no curriculum it is a plain shuffle: one cluster, and a new key per epoch.

New clusters take one raw 64-bit draw each as their key, in layout order. Then each slot takes one raw draw, which
picks a cluster. A cluster's n-th sample stands at place `permute(n % size)` of its stretch, under the key
`derive(cluster key, n // size)`. So the ids do not depend on how many are taken at a time.

NumPy's cost per call outweighs its cost per element, so a block of slots is worked out at once, on the guess that the
clusters stay as they are. A wrong guess is thrown away; the result never depends on it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.curriculum import Curriculum, Difficulties
from curriculum_sampler.stream.generator import RngState, advanced, new_generator
from curriculum_sampler.stream.lottery import Lottery
from curriculum_sampler.stream.permutation import SORTED_UP_TO, derive, permute
from curriculum_sampler.stream.source import Thresholds
from curriculum_sampler.stream.tables import Tables
from curriculum_sampler.support.files import Array

# A block fits the processor's cache, but grows to some slots per cluster, since a tiny one is permuted whole each time.
_BLOCK_SLOTS, _SLOTS_PER_CLUSTER, _MOST_SLOTS = 2**14, 8, 2**18
_NOTHING, _NO_KEYS = np.zeros(0, np.int64), np.zeros(0, np.uint64)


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
    slots: Array | None = None  # those of each take that were read
    ids: Array = _NOTHING
    counted: list[tuple[int, Array]] | None = None  # the last (slots used, draws) that `after` has worked out

    def after(self, used: int) -> "_Block":
        """The place that `used` slots lead to. States are often saved at every step, so it counts on from the last."""
        draws = self.draws
        if used and self.counted:
            since, draws = self.counted[0] if self.counted[0][0] <= used else (0, draws)
            if since < used:
                draws = draws + np.bincount(self.picks[since:used], minlength=len(draws))
                self.counted[0] = used, draws
        rng_state = advanced(self.rng_state, used)
        return _Block(self.clusters, self.keys, draws, rng_state, self.lifespan, self.age + used, self.lottery)


class KeyedSource(NamedTuple):
    curriculum: Curriculum
    generator: np.random.Generator
    tables: Tables
    difficulties: Difficulties
    block: _Block
    used: int = 0  # slots of the block

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "KeyedSource":
        difficulties = curriculum.fixed_difficulties(max(1, step))
        source = cls(
            curriculum, new_generator(), Tables(), difficulties, _Block(NO_CLUSTERS, _NO_KEYS, _NOTHING, rng_state)
        )
        if step == 0 or curriculum.is_plain or curriculum.filters_by_custom_schedule:
            return source
        return source._regrouped(difficulties, curriculum.grouping.restart(curriculum.cuts(difficulties)))

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> "KeyedSource":
        difficulties, flat = curriculum.in_order(saved["current_difficulties"]), saved["cluster_cuts"]
        width = max(1, len(curriculum.filters))
        clusters = curriculum.grouping.rebuild([tuple(flat[at : at + width]) for at in range(0, len(flat), width)])
        clusters = curriculum.check_clusters(clusters, difficulties, saved["cluster_sizes"])
        keys, draws = np.array(saved["cluster_keys"], np.uint64), np.array(saved["cluster_draws"], np.int64)
        return cls(
            curriculum, new_generator(), Tables(), difficulties, _Block(clusters, keys, draws, saved["np_rng_state"])
        )

    def encode(self) -> dict[str, Any]:
        place = self.block.after(self.used)
        return {
            "order": "keyed",
            "np_rng_state": place.rng_state,
            "current_difficulties": dict(self.difficulties),
            **place.clusters.encode(),
            "cluster_keys": place.keys.tolist(),
            "cluster_draws": place.draws.tolist(),
        }

    @property
    def epoch_is_a_pass(self) -> bool:
        return self.curriculum.is_plain

    def begin_epoch(self) -> "KeyedSource":
        if not self.epoch_is_a_pass:
            return self
        rng_state, age = advanced(self.block.rng_state, self.used), self.block.age + self.used
        return self._replace(block=_Block(NO_CLUSTERS, _NO_KEYS, _NOTHING, rng_state, age=age), used=0)

    def take(self, thresholds: Thresholds, count: int, slots: Array | None) -> tuple[Array, "KeyedSource"]:
        source = self._under(thresholds)
        block, used = source.block, source.used
        if used + count > len(block.picks) or block.slots is not slots or not len(block.ids):
            block, used = source._work_out(count), 0
            block = block._replace(slots=slots, ids=source._read(block, count, slots))
        read = count if slots is None else len(slots)
        first = used * read // count
        return block.ids[first : first + read], KeyedSource(*source[:4], block, used + count)

    def skip(self, thresholds: Thresholds, count: int, steps: int) -> "KeyedSource":
        source, left = self._under(thresholds), count * steps
        while left:
            if source.used == len(source.block.picks):
                source = source._replace(block=source._work_out(min(left, _BLOCK_SLOTS)), used=0)
            passed = min(left, len(source.block.picks) - source.used)
            source, left = source._replace(used=source.used + passed), left - passed
        return source

    def last_taken(self, count: int, slots: Array | None) -> Array:
        # Wind the generator back and draw the picks again. Less those, the clusters' places are the earlier ones.
        now = self.block.after(self.used)
        picks = Lottery(now.clusters).pick(self._raw(advanced(now.rng_state, -count), count))
        draws = now.draws - np.bincount(picks, minlength=len(now.draws))
        return self._read(now._replace(draws=draws, picks=picks), count, slots)

    def _under(self, thresholds: Thresholds) -> "KeyedSource":
        before = self.block.clusters
        if thresholds.values == self.difficulties and before.pool_size:
            return self
        clusters = self.curriculum.admit(before, *thresholds)
        if clusters is before:
            return self._replace(difficulties=thresholds.values)
        return self._regrouped(thresholds.values, clusters)

    def _regrouped(self, difficulties: Difficulties, clusters: Clusters) -> "KeyedSource":
        """Unchanged clusters go on. The others get keys and start a pass."""
        before = self.block.after(self.used)
        keys, draws = clusters.inherit(before.keys), clusters.inherit(before.draws)
        fresh = clusters.fresh(before.clusters)
        keys[fresh], draws[fresh] = self._raw(before.rng_state, len(fresh)), 0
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
        takes = max(1, min(-overdue if overdue < 0 else 3 * overdue + count, limit) // count)
        lottery = place.lottery or Lottery(place.clusters)
        picks = lottery.pick(self._raw(place.rng_state, takes * count))
        return place._replace(lottery=lottery, picks=picks, counted=[(0, place.draws)])

    def _read(self, block: _Block, count: int, slots: Array | None) -> Array:
        """The ids in `slots` of each take in the block.

        A slot gets its cluster's n-th sample, where n counts the cluster's earlier draws and its earlier slots in the
        block. A stable sort by cluster lines those slots up, so that the second count is a distance in the queue.
        """
        clusters, picks = block.clusters, block.picks
        # On narrow integers NumPy's stable sort is a radix sort.
        queue = np.argsort(picks.astype(np.min_scalar_type(len(clusters))), kind="stable")
        taken = np.bincount(picks, minlength=len(clusters))
        first_turns = np.cumsum(taken) - taken
        if slots is None:
            turns = np.arange(len(queue))
        else:  # other ranks' slots hold their turns in the queue, but are neither permuted nor read
            is_own = np.zeros((len(picks) // count, count), bool)
            is_own[:, slots] = True
            turns = np.flatnonzero(is_own.ravel().take(queue))
            queue = queue[turns]
            taken = np.bincount(picks.take(queue), minlength=len(clusters))
        # The queue has a run of slots for each cluster that was picked. Most runs stay within their cluster's pass.
        picked = np.flatnonzero(taken > 0)
        runs, own_sizes, own_keys = taken.take(picked), clusters.sizes.take(picked), block.keys.take(picked)
        passes, first_places = np.divmod(block.draws.take(picked), own_sizes)
        places, sizes = turns + (first_places - first_turns.take(picked)).repeat(runs), own_sizes.repeat(runs)
        counts_passes = not self.epoch_is_a_pass  # a plain shuffle fills its last batch from the start of the same pass
        keys = derive(own_keys, passes * counts_passes).repeat(runs)
        if (places >= sizes).any():
            further, places = np.divmod(places, sizes)
            keys = derive(own_keys.repeat(runs), (passes.repeat(runs) + further) * counts_passes)
        # Kept tables pay where tiny clusters outnumber the slots, and no split has just renumbered them.
        if len(places) < len(clusters) and not len(clusters.split) and own_sizes.min() <= SORTED_UP_TO:
            ids = self.tables.permute(picked.repeat(runs), places, sizes, keys)
        else:
            ids = permute(places, sizes, keys)
        ids += clusters.edges.take(picked).repeat(runs)
        if clusters.layout is not None:
            ids = clusters.layout.take(ids)
            self.curriculum.grouping.check(ids)
        if slots is not None:
            return ids[np.argsort(queue)]
        in_slot_order = np.empty_like(ids)
        in_slot_order[queue] = ids
        return in_slot_order
