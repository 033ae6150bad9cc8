"""Holds what feedback has made of a run: the adaptive metrics' levels, the weights that were set, and samples' results.

Feedback on step s counts from step s + delay, so the stream is a pure function of the feedback, whenever that came in.
A position holds what has counted. What is yet to count is in a log that all positions of a run share, since a report
comes after its step's position was made, and maybe after a loader has peeked past it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.batching.step import Step
from curriculum_sampler.config.values import Number
from curriculum_sampler.order.learning import as_learning
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.feedback.classes import outcomes_on
from curriculum_sampler.stream.feedback.level_watch import LevelWatch
from curriculum_sampler.stream.feedback.result_watch import ResultWatch
from curriculum_sampler.support.files import Array

# A framework may hold a position from this many steps ago, and go back to it.
_KEPT_STEPS = 4096
_KEPT_STEPS_OF_RESULTS = 32  # since each has a value per row


class Entry(NamedTuple):
    """The feedback on one step. Its lists change in place as more comes in.

    A state holds it as a list of lists, which torch.distributed.checkpoint keeps whole.
    """

    step: int
    reports: list[list[Any]]  # [metric, sum, count]
    shares: list[list[Any]]  # [source, share]
    ids: list[int]  # of the rows that have a result, ascending
    results: list[float]  # of those rows
    excluded: list[int]

    @classmethod
    def new(cls, step: int) -> "Entry":
        return cls(step, reports=[], shares=[], ids=[], results=[], excluded=[])

    @classmethod
    def decode(cls, saved: Sequence[Any]) -> "Entry":
        step, reports, shares, *of_samples = saved
        ids, results, excluded = map(list, of_samples or ((), (), ()))
        return cls(
            step, [list(report) for report in reports], [list(share) for share in shares], ids, results, excluded
        )

    @property
    def is_on_samples(self) -> bool:
        return bool(self.ids or self.excluded)

    def encode(self) -> list[Any]:
        """Give a copy, without the fields for samples if they are empty."""
        fields = list(Entry.decode(self))
        return fields if self.is_on_samples else fields[:3]

    def with_ids(self, translate: Callable[[list[int]], list[int]]) -> "Entry":
        """An id that becomes -1 is left out."""
        if not self.is_on_samples:
            return self
        rows = sorted(row for row in zip(translate(self.ids), self.results, strict=True) if row[0] >= 0)
        return self._replace(
            ids=[sample for sample, _ in rows],
            results=[result for _, result in rows],
            excluded=sorted(sample for sample in translate(self.excluded) if sample >= 0),
        )


def no_feedback() -> dict[str, Any]:
    return {"feedback_delay": 0, "levels": [], "set_weights": [], "pending": []}


class _Hearing(NamedTuple):
    before: Order
    question: tuple[int, int, int]
    after: Order


class FeedbackLog:
    def __init__(self, delay: int, saved_entries: Iterable[Sequence[Any]] = ()) -> None:
        self.delay = delay
        self.entries: dict[int, Entry] = {}
        self.edits = 0  # so that whoever has peeked ahead can tell if that still holds
        self.has_heard = False  # of any feedback
        self.exclusions = 0  # counted, since each may change how long the run is
        self.last_settled: Any = None  # a position's, which is often asked for
        self.watch = LevelWatch(delay)
        self.result_watch = ResultWatch(delay)
        self._kept_steps = _KEPT_STEPS + delay
        self._last_hearing: _Hearing | None = None
        self.restore(saved_entries)

    def restore(self, saved_entries: Iterable[Sequence[Any]]) -> None:
        for entry in map(Entry.decode, saved_entries):
            self.entries[entry.step] = entry
            self.exclusions += bool(entry.excluded)
        self.edits += 1

    def entry(self, step: int) -> Entry:
        kept = self._kept_steps
        if len(self.entries) > 2 * kept:
            self.entries = {at: entry for at, entry in self.entries.items() if at > step - kept}
        return self.entries.setdefault(step, Entry.new(step))

    def add_report(self, step: int, values: Mapping[str, float]) -> None:
        reports = self.entry(step).reports
        sums = {name: (total, count) for name, total, count in reports}
        for name, value in values.items():
            total, count = sums.get(name, (0.0, 0))
            sums[name] = total + value, count + 1
        reports[:] = [[name, *sums[name]] for name in sorted(sums)]
        self.watch.heard.update(values)
        self._note_feedback()

    def _note_feedback(self) -> None:
        self.has_heard = True
        self.edits += 1

    def set_shares(self, step: int, shares: Mapping[str, float]) -> None:
        self.entry(step).shares[:] = _listed_shares(shares)
        self._note_feedback()

    def add_results(self, step: int, ids: Array, results: Array) -> None:
        """Add results and keep them sorted, so that a state is the same however ranks and calls have split the rows."""
        self._kept_steps = _KEPT_STEPS_OF_RESULTS + self.delay
        entry = self.entry(step)
        ids = np.concatenate([np.array(entry.ids, np.int64), ids])
        results = np.concatenate([entry.results, results])
        ascending = np.lexsort((results, ids))
        entry.ids[:] = ids[ascending].tolist()
        entry.results[:] = results[ascending].tolist()
        self._note_feedback()

    def add_exclusions(self, step: int, ids: Array) -> None:
        entry = self.entry(step)
        entry.excluded[:] = sorted({*entry.excluded, *ids.tolist()})
        self.exclusions += 1
        self._note_feedback()

    def excluded_between(self, after: int, last: int) -> Array:
        return np.array([sample for entry in self.between(after, last) for sample in entry.excluded], np.int64)

    def told(self, order: Order, after: int, last: int) -> Order:
        """Give a learning order with these steps' results. Each step asks often, so the last answer is kept."""
        learning = as_learning(order)
        bounds = order.curriculum.settings.results
        if learning is None or bounds is None:
            return order
        known = self._last_hearing
        if known is None or known.before is not order or known.question != (after, last, self.edits):
            entries = (entry for entry in self.between(after, last) if entry.is_on_samples)
            outcomes = [outcomes_on(each.step, each.ids, each.results, each.excluded, bounds) for each in entries]
            known = _Hearing(order, (after, last, self.edits), learning.hearing(outcomes, last))
            self._last_hearing = known
        return known.after

    def note_step(self, order: Order, step: Step) -> None:
        curriculum = order.curriculum
        if curriculum.plan.adaptive:
            self.watch.note_step(order, step)
        if curriculum.order_kind.learns_from_results:
            self.result_watch.note_step(order)

    def forget_after(self, step: int) -> None:
        self.entries = {at: entry for at, entry in self.entries.items() if at <= step}
        self.edits += 1

    def between(self, after: int, last: int) -> list[Entry]:
        """Give the entries that hold any feedback."""
        steps: Iterable[int] = range(after + 1, last + 1)
        if last - after > len(self.entries):
            steps = sorted(step for step in self.entries if after < step <= last)
        found = (self.entries[step] for step in steps if step in self.entries)
        return [entry for entry in found if entry.reports or entry.shares or entry.is_on_samples]


class Feedback(NamedTuple):
    log: FeedbackLog
    counted: int  # the last step whose feedback has counted
    levels: Mapping[str, Number]
    difficulties: Difficulties  # the levels, rounded
    shares: Array | None = None

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any], in_force: Difficulties) -> "Feedback":
        """A metric that has become adaptive starts where it is `in_force`."""
        known = {**(in_force if step else {}), **dict(saved["levels"])}
        levels = {
            name: schedule.bounded(known.get(name, curriculum.plan.metrics[name].easiest))
            for name, schedule in curriculum.plan.adaptive.items()
        }
        log = FeedbackLog(curriculum.settings.sampling.feedback_delay, saved["pending"])
        counted = min([max(-1, step - log.delay), *(at - 1 for at in log.entries)])
        return cls(log, counted, levels, _rounded(curriculum, levels), _by_number(curriculum, saved["set_weights"]))

    def encode(self, curriculum: Curriculum, step: int) -> dict[str, Any]:
        layout = curriculum.data.layout
        shares = {} if self.shares is None or layout is None else layout.by_name(self.shares)
        pending = self.log.between(self.counted, step)
        return {
            "feedback_delay": self.log.delay,
            "levels": [[name, level] for name, level in sorted(self.levels.items())],
            "set_weights": _listed_shares(shares),
            "pending": [entry.with_ids(curriculum.data.to_portable).encode() for entry in pending],
        }

    def at(self, curriculum: Curriculum, step: int) -> "Feedback":
        """Give the feedback with all that counts by `step`."""
        log, counted, levels, difficulties, shares = self
        if not log.entries:
            return self
        for entry in log.between(counted, step - log.delay):
            moved = {
                name: curriculum.plan.adaptive[name].moved(levels[name], total / count)
                for name, total, count in entry.reports
                if name in levels
            }
            levels = {**levels, **moved}
            difficulties = {**difficulties, **_rounded(curriculum, moved)}
            if entry.shares:
                shares = _by_number(curriculum, entry.shares)
        return Feedback(log, max(counted, step - log.delay), levels, difficulties, shares)

    def holds_until(self, last: int) -> int:
        """The last step, up to `last`, before more feedback counts."""
        coming = self.log.between(self.counted, last - self.log.delay)
        return coming[0].step + self.log.delay - 1 if coming else last

    def over(self, scheduled: Targets) -> Targets:
        if not self.difficulties and self.shares is None:
            return scheduled
        shares = scheduled.shares if self.shares is None else self.shares
        return scheduled._replace(difficulties={**scheduled.difficulties, **self.difficulties}, shares=shares)


def has_set_weights(saved: Mapping[str, Any]) -> bool:
    return bool(saved["set_weights"]) or any(Entry.decode(entry).shares for entry in saved["pending"])


def without_set_weights(saved: Mapping[str, Any]) -> dict[str, Any]:
    pending = [Entry.decode(entry)._replace(shares=[]).encode() for entry in saved["pending"]]
    return {**saved, "set_weights": [], "pending": pending}


def with_pending_ids(saved: Mapping[str, Any], translate: Callable[[list[int]], list[int]]) -> dict[str, Any]:
    return {**saved, "pending": [Entry.decode(entry).with_ids(translate).encode() for entry in saved["pending"]]}


def _listed_shares(shares: Mapping[str, float]) -> list[list[Any]]:
    return [[name, share] for name, share in sorted(shares.items()) if share]


def _rounded(curriculum: Curriculum, levels: Mapping[str, Number]) -> Difficulties:
    return {name: curriculum.plan.adaptive[name].threshold(level) for name, level in levels.items()}


def _by_number(curriculum: Curriculum, pairs: list[list[Any]]) -> Array | None:
    if not pairs or curriculum.data.layout is None:
        return None
    shares = np.zeros(len(curriculum.data.layout.names))
    for name, share in pairs:
        shares[curriculum.data.layout.numbers[name]] = share
    return shares
