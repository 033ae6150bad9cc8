"""The "deepspeed" order: the batches of DeepSpeed 0.20.3, from the same calls to the generator.

Each shuffle starts from the one before, so a cluster's order cannot be worked out from a few numbers. A state
therefore keeps a journal: where the run began, and the steps at which the cuts or the global batch changed. A load
replays it, from the last milestone in the cache.
"""

import bisect
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import CheckpointError, IndexFileError
from curriculum_sampler.index.binidx import open_rows, smallest_dtype
from curriculum_sampler.pool.clusters import Clusters, Cuts
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.progress_bars import progress_bar

# A milestone holds all ids, so they are at least an epoch apart, and at least this many steps.
MILESTONE_STEPS = 20_000


@dataclass(frozen=True)
class Origin:
    """Where a replay begins: the seed, a restart, or DeepSpeed's cluster files."""

    rng_state: dict[str, Any]
    step: int = 0
    history: tuple[Cuts, ...] = ()
    files: tuple[str, ...] = ()
    file_digests: tuple[str, ...] = ()
    draws: tuple[int, ...] = ()
    pending: tuple[int, ...] = ()
    # Up to this step DeepSpeed itself ran, which wraps a cluster once at most and may leave a batch short.
    stock_until: int = 0


@dataclass(frozen=True)
class Journal:
    origin: Origin
    entries: tuple[tuple[int, int, Cuts], ...] = ()  # (first step, global batch, cuts)

    @cached_property
    def text(self) -> str:
        return json.dumps({"origin": vars(self.origin), "entries": self.entries}, sort_keys=True)

    @classmethod
    def parse(cls, text: str) -> "Journal":
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        content = json.loads(text)
        origin = Origin(**{key: frozen(value) for key, value in content["origin"].items()})
        return cls(origin, frozen(content["entries"]))

    def until(self, step: int) -> "Journal":
        return replace(
            self, entries=self.entries[: bisect.bisect_right(self.entries, step, key=lambda entry: entry[0])]
        )


class ShuffledState(NamedTuple):
    rng_state: dict[str, Any]
    orders: tuple[Array, ...]  # never changed in place, so earlier states stay valid
    draws: Array  # samples taken from each cluster's current order
    journal: Journal
    batch: Array  # the last global batch


_NOTHING = np.zeros(0, np.int64)


def shuffled_start(origin: Origin) -> ShuffledState:
    return ShuffledState(origin.rng_state, (), _NOTHING, Journal(origin), _NOTHING)


def read_cluster_file(folder: Path | None, name: str) -> tuple[Array, str]:
    """A copy of one of DeepSpeed's cluster files, which a stock run may rewrite at any time, and its digest."""
    if folder is None:
        raise CheckpointError(
            f"This run needs DeepSpeed's cluster file {name}.", "Set data_cluster_path to its folder."
        )
    try:
        ids = np.array(open_rows(folder / name).data)
    except IndexFileError as error:
        raise CheckpointError(
            f"This run needs DeepSpeed's cluster file {folder / name}. {error.cause}",
            "Put it back as it was, or run `curriculum-sampler recover` on DeepSpeed's checkpoint, which needs no "
            "cluster files.",
        ) from None
    return ids, digest(ids.astype("<i8"))


def with_progress(steps: range, show: bool) -> Iterable[int]:
    bar: Iterable[int] = progress_bar("Replaying the data order", "steps", show, iterable=steps, leave=False)
    return bar


class DeepSpeedOrder:
    def __init__(self, generator: np.random.Generator, curriculum: Curriculum) -> None:
        self._generator = generator
        self._curriculum = curriculum
        self._id_dtype = smallest_dtype(0, curriculum.num_samples - 1)

    def step(
        self, state: ShuffledState, before: Clusters, clusters: Clusters, step: int, batch_size: int, read: bool
    ) -> ShuffledState:
        """Without `read`, the generator and the clusters move just the same, but `batch` holds no real ids."""
        generator, journal = self._generator, state.journal
        generator.bit_generator.state = state.rng_state
        if clusters.cuts is not None and (
            not journal.entries or journal.entries[-1][1:] != (batch_size, clusters.cuts)
        ):
            journal = replace(journal, entries=(*journal.entries, (step, batch_size, clusters.cuts)))
        orders, draws = (
            (list(state.orders), state.draws) if clusters is before else self._regroup(state, before, clusters)
        )

        pool = np.flatnonzero(clusters.admitted)
        picks = generator.choice(len(pool), batch_size, p=clusters.sizes[pool] / clusters.pool_size)
        counts = np.bincount(pool[picks], minlength=len(clusters))
        ends = draws + counts
        wraps = (counts > 0) & (ends > clusters.sizes)
        parts, short_by = [], 0
        for cluster in np.flatnonzero(counts if read else wraps).tolist():
            parts.append(orders[cluster][draws[cluster] : ends[cluster]])
            missing = counts[cluster] - len(parts[-1])
            while missing:
                orders[cluster] = generator.permutation(orders[cluster])
                parts.append(orders[cluster][:missing])
                ends[cluster] = missing
                missing -= len(parts[-1])
                if step <= journal.origin.stock_until:
                    short_by, missing = short_by + missing, 0
        batch = (
            np.concatenate(parts, dtype=np.int64, casting="unsafe")
            if read
            else np.empty(batch_size - short_by, np.int64)
        )
        generator.shuffle(batch)

        after = ShuffledState(dict(generator.bit_generator.state), tuple(orders), ends, journal, batch)
        if step % self._milestone_interval(batch_size) == 0 and self._curriculum.cache.folder is not None:
            rng_text = np.frombuffer(json.dumps(after.rng_state).encode(), np.uint8)
            arrays = [rng_text, clusters.flat_history, ends, *orders]
            self._curriculum.cache.fetch(self._milestone_name(journal, step), lambda: arrays)
        return after

    def _regroup(self, state: ShuffledState, before: Clusters, clusters: Clusters) -> tuple[list[Array], Array]:
        orders, draws = [], np.zeros(len(clusters), np.int64)
        for cluster, (parent, unchanged) in enumerate(zip(*clusters.descent(before), strict=True)):
            if unchanged:
                orders.append(state.orders[parent])
                draws[cluster] = state.draws[parent]
                continue
            members = clusters.members(cluster)
            self._curriculum.grouping.check(members)
            order = members.astype(self._id_dtype)
            if len(self._curriculum.filters) > 1:
                order.sort()
            self._generator.shuffle(order)
            orders.append(order)
        return orders, draws

    def _milestone_interval(self, batch_size: int) -> int:
        return max(MILESTONE_STEPS, self._curriculum.num_samples // batch_size)

    @cached_property
    def _content(self) -> str:
        return digest(self._curriculum.num_samples, *(each.index.ids for each in self._curriculum.filters))

    def _milestone_name(self, journal: Journal, step: int) -> str:
        return digest("milestone", np.__version__, self._content, journal.text, step)

    def replay(self, journal: Journal, last_step: int) -> tuple[ShuffledState, Clusters]:
        """The state after `last_step`, with that step's batch."""
        grouping, origin = self._curriculum.grouping, journal.origin
        state, clusters, done = self._open(origin), grouping.rebuild(origin.history), origin.step
        state, clusters, done = self._last_milestone(journal, last_step) or (state, clusters, done)
        first_steps = [first for first, _, _ in journal.entries]
        for step in with_progress(range(done + 1, last_step + 1), self._curriculum.messenger.speaks):
            _, batch_size, cuts = journal.entries[bisect.bisect_right(first_steps, step) - 1]
            before, clusters = clusters, clusters if cuts == clusters.cuts else grouping.refine(clusters, cuts)
            state = self.step(state, before, clusters, step, batch_size, read=step == last_step)
        return state, clusters

    def _open(self, origin: Origin) -> ShuffledState:
        folder, orders = self._curriculum.cache.folder, []
        for name, expected in zip(origin.files, origin.file_digests, strict=True):
            ids, found = read_cluster_file(folder, name)
            if found != expected:
                raise CheckpointError(
                    f"DeepSpeed's cluster file {name} in {folder} was changed after this run was taken over from it.",
                    "Put it back as it was, or load with strict=False to start new passes.",
                )
            orders.append(ids)
        draws, pending = np.array(origin.draws, np.int64), np.array(origin.pending, np.int64)
        return ShuffledState(origin.rng_state, tuple(orders), draws, Journal(origin), pending)

    def _last_milestone(self, journal: Journal, last_step: int) -> tuple[ShuffledState, Clusters, int] | None:
        intervals = {self._milestone_interval(batch_size) for _, batch_size, _ in journal.entries}
        steps = {step for interval in intervals for step in range(interval, last_step, interval)}
        for step in sorted(steps, reverse=True):
            so_far = journal.until(step)
            if so_far.entries and (arrays := self._curriculum.cache.read(self._milestone_name(so_far, step))):
                rng_text, flat_history, draws, *orders = arrays
                width = len(so_far.entries[0][2])
                history = [tuple(cuts) for cuts in flat_history.reshape(-1, width).tolist()]
                state = ShuffledState(json.loads(rng_text.tobytes()), tuple(orders), draws, so_far, _NOTHING)
                return state, self._curriculum.grouping.rebuild(history), step
        return None
