"""The "deepspeed" order: the batches of DeepSpeed 0.20.3, from the same calls to the generator.

Each take is one of DeepSpeed's steps. A load replays the journal, from the last milestone in the cache.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import CheckpointError, ConfigError, override_remedy
from curriculum_sampler.index.binidx import smallest_dtype
from curriculum_sampler.order.journal import Journal, Origin, read_cluster_file
from curriculum_sampler.order.protocol import ENDLESS
from curriculum_sampler.order.shuffle.generator import RngState, advanced, new_generator
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.pool.curriculum import Curriculum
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


def _unchanged_cluster_files(folder: Path | None, origin: Origin) -> tuple[Array, ...]:
    orders = []
    for name, expected in zip(origin.files, origin.file_digests, strict=True):
        ids, found = read_cluster_file(folder, name)
        if found != expected:
            raise CheckpointError(
                f"DeepSpeed's cluster file {name} in {folder} was changed after this run was taken over from it.",
                lambda wording: f"Put it back as it was, or {wording.load_not_strictly} to start new passes.",
            )
        orders.append(ids)
    return tuple(orders)


class DeepSpeedOrder(NamedTuple):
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
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "DeepSpeedOrder":
        return cls.from_origin(curriculum, Origin(rng_state, step))

    @classmethod
    def from_origin(cls, curriculum: Curriculum, origin: Origin) -> "DeepSpeedOrder":
        if curriculum.data.num_samples > MAX_SAMPLES:
            raise _too_large(curriculum, f"over its limit of {MAX_SAMPLES:,}")
        orders = _unchanged_cluster_files(curriculum.pool.cache.folder, origin)
        return cls(
            curriculum=curriculum,
            generator=new_generator(),
            difficulties=curriculum.plan.fixed_difficulties(Reading.of_step(max(1, origin.step))),
            clusters=curriculum.pool.grouping.rebuild(origin.history),
            rng_state=origin.rng_state,
            orders=orders,
            draws=np.array(origin.draws, np.int64),
            journal=Journal(origin),
            batch=np.array(origin.pending, np.int64),
        )

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> "DeepSpeedOrder":
        journal = Journal.parse(saved["journal"])
        difficulties = curriculum.plan.as_listed(saved["current_difficulties"])
        order = cls.from_origin(curriculum, journal.origin)._replayed(journal, step)
        if saved["np_rng_state"] not in (None, order.rng_state) or order.draws.tolist() != saved["cluster_draws"]:
            raise CheckpointError(
                'Replaying the "deepspeed" order does not reach the saved state: the index differs, or NumPy '
                f"{np.__version__} shuffles differently from the release that ran it.",
                lambda wording: f"Install that release. {override_remedy(wording)}",
            )
        cuts = curriculum.pool.cuts(difficulties)
        clusters = curriculum.pool.check_clusters(order.clusters, cuts, saved["cluster_sizes"])
        return order._replace(difficulties=difficulties, clusters=clusters, undershoot=saved["undershoot"])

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
    def ever_admitted(self) -> int:
        return int(self.clusters.edges[-1])

    @property
    def pool_size(self) -> int:
        return self.clusters.pool_size

    def at(self, targets: Targets) -> "DeepSpeedOrder":
        # Each of DeepSpeed's steps is a take, and nothing moves between them.
        return self

    def rebound(self, curriculum: Curriculum) -> "DeepSpeedOrder":
        return self._replace(curriculum=curriculum)

    def rescheduled(self, curriculum: Curriculum, step: int) -> "DeepSpeedOrder":
        raise CheckpointError(
            'The checkpoint is in the "deepspeed" order, which gives DeepSpeed\'s own batches and so takes no change '
            "of schedule.",
            override_remedy,
        )

    def left_in_run(self, targets: Targets) -> int:
        return ENDLESS

    def begin_epoch(self) -> "DeepSpeedOrder":
        return self

    def take(self, targets: Targets, count: int) -> tuple[Array, "DeepSpeedOrder"]:
        after = self.stepped(targets.step, self.rounded(targets.step, targets.difficulties), count, read=True)
        return after.batch, after

    def skip(self, targets: Targets, count: int, steps: int) -> "DeepSpeedOrder":
        order = self
        for step in range(targets.step, targets.step + steps):
            order = order.stepped(step, self.rounded(step, targets.difficulties), count, read=False)
        return order

    def last_taken(self, count: int) -> Array:
        """DeepSpeed's own checkpoints hold only the rest of a step. Any id may stand in a slot that was handed out."""
        handed_out = count - len(self.batch)
        return self.batch.take(np.arange(count) - handed_out, mode="clip")

    def under_both_roundings(self) -> tuple["DeepSpeedOrder", "DeepSpeedOrder"]:
        """Give this order with today's rounding and with the old one. DeepSpeed's states do not say which ran."""
        return self._replace(undershoot=False), self._replace(undershoot=True)

    def rounded(self, step: int, difficulties: Difficulties) -> Difficulties:
        """The schedules' `difficulties` at `step`, as this run rounds them."""
        if not self.undershoot:
            return difficulties
        rounded_down = {
            name: ramp.rounded_down(Reading.of_step(step)) for name, ramp in self.curriculum.plan.ramps.items()
        }
        return {**difficulties, **rounded_down}

    def stepped(self, step: int, difficulties: Difficulties, count: int, read: bool) -> "DeepSpeedOrder":
        """Make a step. Without `read`, the generator and the clusters move the same, but `batch` holds no real ids."""
        clusters = self.clusters
        if difficulties != self.difficulties or not clusters.pool_size:
            clusters = self.curriculum.pool.admit(clusters, step, difficulties)
        return self._drawn(step, difficulties, clusters, count, read)

    def _drawn(
        self, step: int, difficulties: Difficulties, clusters: Clusters, count: int, read: bool
    ) -> "DeepSpeedOrder":
        self.generator.bit_generator.state = self.rng_state
        journal = self.journal
        if clusters.cuts is not None:
            journal = journal.noting(step, count, clusters.cuts)
        if clusters is self.clusters:
            orders = list(self.orders)
            draws = self.draws
        else:
            orders, draws = self._regroup(clusters)

        counts = self._counts_by_cluster(clusters, count)
        ends = draws + counts
        wraps = (counts > 0) & (ends > clusters.sizes)
        visited = np.flatnonzero(counts if read else wraps)
        parts, short_by = self._read(visited, orders, draws, ends, wraps_once=step <= journal.origin.stock_until)
        if read:
            batch = np.concatenate(parts, dtype=np.int64, casting="unsafe")
        else:
            batch = np.empty(count - short_by, np.int64)
        self.generator.shuffle(batch)

        after = DeepSpeedOrder(
            curriculum=self.curriculum,
            generator=self.generator,
            difficulties=difficulties,
            clusters=clusters,
            rng_state=dict(self.generator.bit_generator.state),
            orders=tuple(orders),
            draws=ends,
            journal=journal,
            batch=batch,
            undershoot=self.undershoot,
        )
        if self.curriculum.pool.cache.folder is not None and step % self._milestone_interval(count) == 0:
            after._publish_milestone(step)
        return after

    def _counts_by_cluster(self, clusters: Clusters, count: int) -> Array:
        """Count each cluster's slots. A slot picks an admitted cluster, by its size."""
        admitted = np.flatnonzero(clusters.admitted)
        chances = clusters.sizes.take(admitted) / clusters.pool_size
        picks = self.generator.choice(len(admitted), count, p=chances)
        return np.bincount(admitted.take(picks), minlength=len(clusters))

    def _read(
        self, visited: Array, orders: list[Array], starts: Array, ends: Array, wraps_once: bool
    ) -> tuple[list[Array], int]:
        """The ids of these clusters between their starts and ends, and how many are lacking.

        A cluster that runs out is shuffled and read on from its front, which changes `orders` and `ends` in place.
        """
        parts = []
        short_by = 0
        for cluster, start, end in zip(visited.tolist(), starts[visited].tolist(), ends[visited].tolist(), strict=True):
            part = orders[cluster][start:end]
            parts.append(part)
            missing = end - start - len(part)
            while missing:
                orders[cluster] = self.generator.permutation(orders[cluster])
                part = orders[cluster][:missing]
                parts.append(part)
                ends[cluster] = missing
                missing -= len(part)
                if wraps_once:
                    short_by += missing
                    break
        return parts, short_by

    def _regroup(self, clusters: Clusters) -> tuple[list[Array], Array]:
        orders = list(self.orders)
        draws = clusters.inherit(self.draws)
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

    def _replayed(self, journal: Journal, last_step: int) -> "DeepSpeedOrder":
        """Replay from the journal's origin to `last_step`, with that step's batch."""
        order, done = self._last_milestone(journal, last_step)
        for step in replay_bar(range(done + 1, last_step + 1), self.curriculum.messenger.speaks):
            entry = journal.entry_at(step)
            clusters = order.clusters
            if entry.cuts != clusters.cuts:
                clusters = self.curriculum.pool.grouping.refine(clusters, entry.cuts)
            order = order._drawn(step, order.difficulties, clusters, entry.global_batch, read=step == last_step)
        return order

    def _last_milestone(self, journal: Journal, last_step: int) -> tuple["DeepSpeedOrder", int]:
        intervals = {self._milestone_interval(entry.global_batch) for entry in journal.entries}
        steps = {step for interval in intervals for step in range(interval, last_step, interval)}
        for step in sorted(steps, reverse=True):
            order = self._at_milestone(journal.until(step), step)
            if order is not None:
                return order, step
        return self, journal.origin.step

    def _publish_milestone(self, step: int) -> None:
        rng_text = np.frombuffer(json.dumps(self.rng_state).encode(), np.uint8)
        arrays = [rng_text, self.clusters.flat_history, self.draws, *self.orders]
        self.curriculum.pool.cache.publish(self._milestone_name(self.journal, step), lambda: arrays)

    def _at_milestone(self, journal: Journal, step: int) -> "DeepSpeedOrder | None":
        """Read the order at this step from the cache, or give None if that has none."""
        if not journal.entries:
            return None
        arrays = self.curriculum.pool.cache.read(self._milestone_name(journal, step))
        if not arrays:
            return None
        rng_text, flat_history, draws, *orders = arrays
        width = len(journal.entries[0].cuts)
        history = [tuple(cuts) for cuts in flat_history.reshape(-1, width).tolist()]
        return self._replace(
            clusters=self.curriculum.pool.grouping.rebuild(history),
            rng_state=json.loads(rng_text.tobytes()),
            orders=tuple(orders),
            draws=draws,
            journal=journal,
        )
