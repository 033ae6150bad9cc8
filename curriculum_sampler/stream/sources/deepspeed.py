"""The "deepspeed" order: the batches of DeepSpeed 0.20.3, from the same calls to the generator.

Each take is one of DeepSpeed's steps. A load replays the journal, from the last milestone in the cache.
"""

import bisect
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import CheckpointError, ConfigError, override_remedy, wording_in_force
from curriculum_sampler.index.binidx import smallest_dtype
from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.plan import Difficulties
from curriculum_sampler.stream.shuffle.generator import RngState, advanced, new_generator
from curriculum_sampler.stream.sources.journal import Journal, Origin, read_cluster_file
from curriculum_sampler.stream.sources.source import ENDLESS, Thresholds
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.progress_bars import replay_bar

# A milestone holds all ids, so they are at least an epoch apart, and at least this many steps.
MILESTONE_STEPS = 20_000
# Each rank holds every id, which is 16 GiB at this size.
MAX_SAMPLES = 2**32


def _too_large(curriculum: Curriculum, problem: str) -> ConfigError:
    return ConfigError(
        f'The "deepspeed" order holds every id in memory, and {curriculum.data.num_samples:,} samples are {problem}.',
        'Set "order" to "keyed", which holds none.',
    )


class DeepSpeedSource(NamedTuple):
    curriculum: Curriculum
    generator: np.random.Generator
    difficulties: Difficulties
    clusters: Clusters
    rng_state: RngState
    orders: tuple[Array, ...]  # never changed in place, so earlier places stay valid
    draws: Array  # samples taken from each cluster's current order
    journal: Journal
    batch: Array  # the last global batch, or the end of it that DeepSpeed had not handed out
    undershoot: bool = False  # ramps round down even below min_difficulty, as in DeepSpeed before 0.20

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "DeepSpeedSource":
        return cls.from_origin(curriculum, Origin(rng_state, step))

    @classmethod
    def from_origin(cls, curriculum: Curriculum, origin: Origin) -> "DeepSpeedSource":
        if curriculum.data.num_samples > MAX_SAMPLES:
            raise _too_large(curriculum, f"over its limit of {MAX_SAMPLES:,}")
        folder, orders = curriculum.pool.cache.folder, []
        for name, expected in zip(origin.files, origin.file_digests, strict=True):
            ids, found = read_cluster_file(folder, name)
            if found != expected:
                raise CheckpointError(
                    f"DeepSpeed's cluster file {name} in {folder} was changed after this run was taken over from it.",
                    f"Put it back as it was, or {wording_in_force().load_not_strictly} to start new passes.",
                )
            orders.append(ids)
        pool = curriculum.plan.fixed_difficulties(max(1, origin.step)), curriculum.pool.grouping.rebuild(origin.history)
        draws, pending = np.array(origin.draws, np.int64), np.array(origin.pending, np.int64)
        return cls(curriculum, new_generator(), *pool, origin.rng_state, tuple(orders), draws, Journal(origin), pending)

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> "DeepSpeedSource":
        journal, difficulties = Journal.parse(saved["journal"]), curriculum.plan.in_order(saved["current_difficulties"])
        source = cls.from_origin(curriculum, journal.origin)._replayed(journal, step)
        if saved["np_rng_state"] not in (None, source.rng_state) or source.draws.tolist() != saved["cluster_draws"]:
            raise CheckpointError(
                'Replaying the "deepspeed" order does not reach the saved state: the index differs, or NumPy '
                f"{np.__version__} shuffles differently from the release that ran it.",
                f"Install that release. {override_remedy()}",
            )
        clusters = curriculum.pool.check_clusters(
            source.clusters, curriculum.pool.cuts(difficulties), saved["cluster_sizes"]
        )
        return source._replace(difficulties=difficulties, clusters=clusters, undershoot=saved["undershoot"])

    def encode(self) -> dict[str, Any]:
        return {
            "order": "deepspeed",
            "np_rng_state": advanced(self.rng_state, 0),  # a copy
            "current_difficulties": dict(self.difficulties),
            **self.clusters.encode(),
            "cluster_draws": self.draws.tolist(),
            "journal": self.journal.text,
            "undershoot": self.undershoot,
        }

    @property
    def epoch_is_a_pass(self) -> bool:
        return False

    @property
    def left_in_pass(self) -> int:
        return 0

    @property
    def left_before_repeats(self) -> None:
        return None

    @property
    def recalls_last_take(self) -> bool:
        return True

    @property
    def ever_admitted(self) -> int:
        return int(self.clusters.edges[-1])

    @property
    def pool_size(self) -> int:
        return self.clusters.pool_size

    def at(self, thresholds: Thresholds) -> "DeepSpeedSource":
        """Each of DeepSpeed's steps is a take, and nothing moves between them."""
        return self

    def rebound(self, curriculum: Curriculum) -> "DeepSpeedSource":
        return self._replace(curriculum=curriculum)

    def rescheduled(self, curriculum: Curriculum, step: int) -> "DeepSpeedSource":
        raise CheckpointError(
            'The checkpoint is in the "deepspeed" order, which gives DeepSpeed\'s own batches and so takes no change '
            "of schedule.",
            override_remedy(),
        )

    def left_in_run(self, thresholds: Thresholds) -> int:
        return ENDLESS

    def begin_epoch(self) -> "DeepSpeedSource":
        return self

    def take(self, thresholds: Thresholds, count: int, slots: Array | None) -> tuple[Array, "DeepSpeedSource"]:
        after = self.stepped(thresholds.step, self.rounded(thresholds.step, thresholds.values), count, read=True)
        return after.last_taken(count, slots), after

    def skip(self, thresholds: Thresholds, count: int, steps: int) -> "DeepSpeedSource":
        for step in range(thresholds.step, thresholds.step + steps):
            self = self.stepped(step, self.rounded(step, thresholds.values), count, read=False)
        return self

    def last_taken(self, count: int, slots: Array | None) -> Array:
        if slots is None and len(self.batch) == count:
            return self.batch
        # Slots before the batch's end were handed out already, so any id may stand in them.
        return self.batch.take((np.arange(count) if slots is None else slots) - (count - len(self.batch)), mode="clip")

    def under_both_roundings(self) -> tuple["DeepSpeedSource", "DeepSpeedSource"]:
        """With today's rounding and with the old one. DeepSpeed's states do not say which ran."""
        return self._replace(undershoot=False), self._replace(undershoot=True)

    def rounded(self, step: int, difficulties: Difficulties) -> Difficulties:
        """The schedules' `difficulties` at `step`, as this run rounds them."""
        if not self.undershoot:
            return difficulties
        return {**difficulties, **{name: ramp.rounded_down(step) for name, ramp in self.curriculum.plan.ramps.items()}}

    def stepped(self, step: int, difficulties: Difficulties, count: int, read: bool) -> "DeepSpeedSource":
        """Without `read`, the generator and the clusters move just the same, but `batch` holds no real ids."""
        clusters = self.clusters
        if difficulties != self.difficulties or not clusters.pool_size:
            clusters = self.curriculum.pool.admit(clusters, step, difficulties)
        return self._drawn(step, difficulties, clusters, count, read)

    def _drawn(
        self, step: int, difficulties: Difficulties, clusters: Clusters, count: int, read: bool
    ) -> "DeepSpeedSource":
        generator, journal = self.generator, self.journal
        generator.bit_generator.state = self.rng_state
        if clusters.cuts is not None and (not journal.entries or journal.entries[-1][1:] != (count, clusters.cuts)):
            journal = replace(journal, entries=(*journal.entries, (step, count, clusters.cuts)))
        orders, draws = (list(self.orders), self.draws) if clusters is self.clusters else self._regroup(clusters)

        pool = np.flatnonzero(clusters.admitted)
        picks = generator.choice(len(pool), count, p=clusters.sizes.take(pool) / clusters.pool_size)
        counts = np.bincount(pool.take(picks), minlength=len(clusters))
        ends = draws + counts
        wraps = (counts > 0) & (ends > clusters.sizes)
        parts, short_by, visited = [], 0, np.flatnonzero(counts if read else wraps)
        for cluster, start, end in zip(visited.tolist(), draws[visited].tolist(), ends[visited].tolist(), strict=True):
            parts.append(orders[cluster][start:end])
            missing = end - start - len(parts[-1])
            while missing:
                orders[cluster] = generator.permutation(orders[cluster])
                parts.append(orders[cluster][:missing])
                ends[cluster] = missing
                missing -= len(parts[-1])
                if step <= journal.origin.stock_until:
                    short_by, missing = short_by + missing, 0
        batch = np.concatenate(parts, dtype=np.int64, casting="unsafe") if read else np.empty(count - short_by, "i8")
        generator.shuffle(batch)

        rng_state, cache = dict(generator.bit_generator.state), self.curriculum.pool.cache
        if cache.folder is not None and step % self._milestone_interval(count) == 0:
            arrays = [np.frombuffer(json.dumps(rng_state).encode(), np.uint8), clusters.flat_history, ends, *orders]
            cache.publish(self._milestone_name(journal, step), lambda: arrays)
        moved = difficulties, clusters, rng_state, tuple(orders), ends, journal, batch
        return DeepSpeedSource(self.curriculum, generator, *moved, self.undershoot)

    def _regroup(self, clusters: Clusters) -> tuple[list[Array], Array]:
        orders, draws = list(self.orders), clusters.inherit(self.draws)
        for cluster in clusters.split[::-1].tolist():
            del orders[cluster]
        for cluster in clusters.fresh(self.clusters).tolist():
            try:
                members = clusters.members(cluster)
                order = members.astype(smallest_dtype(0, self.curriculum.data.num_samples - 1))
            except MemoryError:
                raise _too_large(self.curriculum, "more than fit into this machine's") from None
            self.curriculum.pool.grouping.check(members)
            if len(self.curriculum.pool.filters) > 1:
                order.sort()
            self.generator.shuffle(order)
            orders.insert(cluster, order)
            draws[cluster] = 0
        return orders, draws

    def _milestone_interval(self, count: int) -> int:
        return max(MILESTONE_STEPS, self.curriculum.data.num_samples // count)

    def _milestone_name(self, journal: Journal, step: int) -> str:
        return digest("milestone", np.__version__, self.curriculum.data.whole_digest, journal.text, step)

    def _replayed(self, journal: Journal, last_step: int) -> "DeepSpeedSource":
        """From the journal's origin to `last_step`, with that step's batch."""
        source, done = self._last_milestone(journal, last_step)
        first_steps = [first for first, _, _ in journal.entries]
        for step in replay_bar(range(done + 1, last_step + 1), self.curriculum.messenger.speaks):
            _, count, cuts = journal.entries[bisect.bisect_right(first_steps, step) - 1]
            clusters = source.clusters
            clusters = clusters if cuts == clusters.cuts else self.curriculum.pool.grouping.refine(clusters, cuts)
            source = source._drawn(step, source.difficulties, clusters, count, read=step == last_step)
        return source

    def _last_milestone(self, journal: Journal, last_step: int) -> tuple["DeepSpeedSource", int]:
        intervals = {self._milestone_interval(count) for _, count, _ in journal.entries}
        steps = {step for interval in intervals for step in range(interval, last_step, interval)}
        for step in sorted(steps, reverse=True):
            so_far = journal.until(step)
            if so_far.entries and (arrays := self.curriculum.pool.cache.read(self._milestone_name(so_far, step))):
                rng_text, flat_history, draws, *orders = arrays
                history = [tuple(cuts) for cuts in flat_history.reshape(-1, len(so_far.entries[0][2])).tolist()]
                source = self._replace(
                    clusters=self.curriculum.pool.grouping.rebuild(history), journal=so_far, draws=draws
                )
                return source._replace(rng_state=json.loads(rng_text.tobytes()), orders=tuple(orders)), step
        return self, journal.origin.step
