"""The keyed order, frozen as format 1.

At each step, new clusters take one raw 64-bit draw each as their key, in layout order. Then each slot of the global
batch takes one raw draw, whose upper 63 bits pick a cluster. A cluster's n-th sample stands at place
`permute(n % size)` of its stretch, under the key `derive(cluster key, n // size)`.

NumPy's cost per call outweighs its cost per element, so several steps are worked out at once, on the guess that the
clusters stay as they are. A wrong guess is thrown away; the result never depends on it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.pool.clusters import Clusters, Grouping
from curriculum_sampler.stream.permutation import derive, permute
from curriculum_sampler.support.files import Array

_BLOCK_SLOTS = 2**14
_BLOCK_STEPS = 256
_BLOCK_COUNTERS = 2**17
_GUIDE_BITS = 13
_TICKETS = 2**63 - 1


class _Lottery:
    """From raw draws to clusters, each with a chance in proportion to its size."""

    def __init__(self, clusters: Clusters) -> None:
        self.clusters = clusters
        weights = np.where(clusters.admitted, clusters.sizes, 0)
        self._last_tickets = np.cumsum(weights) * (_TICKETS // clusters.pool_size) - 1
        self._last_tickets[np.flatnonzero(clusters.admitted)[-1] :] = _TICKETS
        self._guide: Array | None = None

    def pick(self, raw: Array) -> Array:
        tickets = (raw >> np.uint64(1)).view(np.int64)
        if len(tickets) < 2 ** (_GUIDE_BITS - 1):
            return np.searchsorted(self._last_tickets, tickets)
        # A table by the leading bits settles most tickets without a search.
        if self._guide is None:
            firsts = np.arange(2**_GUIDE_BITS, dtype=np.int64) << (63 - _GUIDE_BITS)
            self._guide = np.searchsorted(self._last_tickets, firsts)
        picks: Array = self._guide.take(tickets >> (63 - _GUIDE_BITS))
        unsettled = np.flatnonzero(tickets > self._last_tickets.take(picks))
        picks[unsettled] = np.searchsorted(self._last_tickets, tickets[unsettled])
        return picks


@dataclass(frozen=True)
class _Block:
    """Steps worked out ahead: a row each."""

    owner: "KeyedOrder"  # the rows hold for its batch size and rank only
    lottery: _Lottery
    rng_states: list[dict[str, Any]]
    draws: Array
    own_ids: Array | None


class KeyedState(NamedTuple):
    rng_state: dict[str, Any]
    keys: Array
    draws: Array  # samples taken from each cluster, over all of its passes
    block: _Block | None = None
    row: int = 0


def keyed_start(rng_state: dict[str, Any]) -> KeyedState:
    return KeyedState(rng_state, np.zeros(0, np.uint64), np.zeros(0, np.int64))


class KeyedOrder:
    def __init__(self, generator: np.random.Generator, shape: BatchShape, grouping: Grouping, one_pass: bool) -> None:
        """With `one_pass`, a cluster that runs out starts the same pass again."""
        self._bits: Any = generator.bit_generator
        self._batch = shape.total
        self._own_slots = None if shape.world_size == 1 else shape.own_slots()
        self._grouping = grouping
        self._one_pass = one_pass

    def step(
        self, state: KeyedState, before: Clusters, clusters: Clusters, read: bool
    ) -> tuple[KeyedState, Array | None]:
        if clusters is not before:
            state = self.regroup(state, before, clusters)
        block = state.block if state.block is not None and state.block.owner is self else None
        row = state.row + 1
        if block is None or row == len(block.rng_states) or (read and block.own_ids is None):
            lottery = _Lottery(clusters) if block is None else block.lottery
            limit = min(_BLOCK_SLOTS // self._batch, _BLOCK_COUNTERS // len(clusters), _BLOCK_STEPS)
            steps = 1 if block is None else max(1, min(4 * len(block.rng_states), limit))
            block, row = self._work_out(state, lottery, steps, read), 0
        after = KeyedState(block.rng_states[row], state.keys, block.draws[row], block, row)
        return after, None if block.own_ids is None else block.own_ids[row]

    def regroup(self, state: KeyedState, before: Clusters, clusters: Clusters) -> KeyedState:
        """Unchanged clusters go on. The others get keys and start a pass."""
        parents, unchanged = clusters.descent(before)
        keys, draws = np.empty(len(clusters), np.uint64), np.zeros(len(clusters), np.int64)
        keys[unchanged], draws[unchanged] = state.keys[parents[unchanged]], state.draws[parents[unchanged]]
        self._bits.state = state.rng_state
        keys[~unchanged] = self._bits.random_raw(len(clusters) - int(unchanged.sum()))
        return KeyedState(self._bits.state, keys, draws)

    def last_ids(self, state: KeyedState, clusters: Clusters) -> Array | None:
        """This rank's ids of the step that led to `state`, by drawing it again."""
        self._bits.state = state.rng_state
        self._bits.advance(2**128 - self._batch)
        earlier = state._replace(rng_state=self._bits.state)
        lottery = _Lottery(clusters)
        taken = np.bincount(lottery.pick(self._bits.random_raw(self._batch)), minlength=len(clusters))
        return self.step(earlier._replace(draws=state.draws - taken, block=None), clusters, clusters, read=True)[1]

    def _work_out(self, state: KeyedState, lottery: _Lottery, steps: int, read: bool) -> _Block:
        self._bits.state = state.rng_state
        raw, rng_states = np.empty((steps, self._batch), np.uint64), []
        for row in raw:
            row[:] = self._bits.random_raw(self._batch)
            rng_states.append(self._bits.state)
        count = len(lottery.clusters)
        picks = lottery.pick(raw.ravel())
        cells = picks.reshape(steps, -1) + np.arange(0, steps * count, count)[:, None]
        taken = np.bincount(cells.ravel(), minlength=steps * count).reshape(steps, count).cumsum(axis=0)
        own_ids = self._read(state, lottery.clusters, picks, taken[-1]).reshape(steps, -1) if read else None
        return _Block(self, lottery, rng_states, state.draws + taken, own_ids)

    def _read(self, state: KeyedState, clusters: Clusters, picks: Array, taken: Array) -> Array:
        # Slots by cluster, and in slot order within one. On narrow integers NumPy's stable sort is a radix sort.
        slots = np.argsort(picks.astype(np.min_scalar_type(len(clusters))), kind="stable")
        lead = state.draws - (np.cumsum(taken) - taken)
        if self._own_slots is None:
            turns = np.arange(len(slots))
        else:
            is_own = np.zeros((len(picks) // self._batch, self._batch), bool)
            is_own[:, self._own_slots] = True
            turns = np.flatnonzero(is_own.ravel().take(slots))
            slots = slots[turns]
        cluster = picks.take(slots)
        sizes = clusters.sizes.take(cluster)
        passes, places = np.divmod(turns + lead.take(cluster), sizes)
        keys = derive(state.keys.take(cluster), np.zeros_like(passes) if self._one_pass else passes)
        ids = permute(places, sizes, keys) + clusters.edges.take(cluster)
        if clusters.layout is not None:
            ids = clusters.layout.take(ids)
            self._grouping.check(ids)
        if self._own_slots is not None:
            return ids[np.argsort(slots)]
        in_slot_order = np.empty_like(ids)
        in_slot_order[slots] = ids
        return in_slot_order
