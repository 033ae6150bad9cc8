"""What feedback has made of a run: the adaptive metrics' levels, and the weights that were set.

Feedback on step s counts from step s + delay, so the stream is a pure function of the feedback, whenever that came in.
A position holds what has counted. What is yet to count is in a log that all positions of a run share, since a report
comes after its step's position was made, and maybe after a loader has peeked past it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.values import Number
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.plan import Difficulties
from curriculum_sampler.stream.feedback.level_watch import LevelWatch
from curriculum_sampler.stream.sources.source import Thresholds
from curriculum_sampler.support.files import Array

# A framework may hold a position from this many steps ago, and go back to it.
_KEPT_STEPS = 4096


class Entry(NamedTuple):
    """The feedback on one step. Its lists change in place as more comes in.

    A state holds it as a list of lists, which torch.distributed.checkpoint keeps whole.
    """

    step: int
    reports: list[list[Any]]  # [metric, sum, count]
    shares: list[list[Any]]  # [source, share]

    @classmethod
    def decode(cls, saved: Sequence[Any]) -> "Entry":
        step, reports, shares = saved
        return cls(step, [list(report) for report in reports], [list(share) for share in shares])

    def encode(self) -> list[Any]:
        return list(Entry.decode(self))


def no_feedback() -> dict[str, Any]:
    return {"feedback_delay": 0, "levels": [], "set_weights": [], "pending": []}


class FeedbackLog:
    def __init__(self, delay: int, saved_entries: Iterable[Sequence[Any]] = ()) -> None:
        self.delay = delay
        self.entries: dict[int, Entry] = {}
        self.edits = 0  # so that whoever has peeked ahead can tell if that still holds
        self.watch = LevelWatch(delay)
        self.restore(saved_entries)

    def restore(self, saved_entries: Iterable[Sequence[Any]]) -> None:
        for entry in map(Entry.decode, saved_entries):
            self.entries[entry.step] = entry
        self.edits += 1

    def entry(self, step: int) -> Entry:
        kept = _KEPT_STEPS + self.delay
        if len(self.entries) > 2 * kept:
            self.entries = {at: entry for at, entry in self.entries.items() if at > step - kept}
        return self.entries.setdefault(step, Entry(step, [], []))

    def add_report(self, step: int, values: Mapping[str, float]) -> None:
        reports = self.entry(step).reports
        sums = {name: (total, count) for name, total, count in reports}
        for name, value in values.items():
            total, count = sums.get(name, (0.0, 0))
            sums[name] = total + value, count + 1
        reports[:] = [[name, *sums[name]] for name in sorted(sums)]
        self.watch.heard.update(values)
        self.edits += 1

    def set_shares(self, step: int, shares: Mapping[str, float]) -> None:
        self.entry(step).shares[:] = _listed_shares(shares)
        self.edits += 1

    def forget_after(self, step: int) -> None:
        self.entries = {at: entry for at, entry in self.entries.items() if at <= step}
        self.edits += 1

    def between(self, after: int, last: int) -> list[Entry]:
        """Those that hold any feedback."""
        steps: Iterable[int] = range(after + 1, last + 1)
        if last - after > len(self.entries):
            steps = sorted(step for step in self.entries if after < step <= last)
        found = (self.entries[step] for step in steps if step in self.entries)
        return [entry for entry in found if entry.reports or entry.shares]


class Pace(NamedTuple):
    log: FeedbackLog
    counted: int  # the last step whose feedback has counted
    levels: Mapping[str, Number]
    difficulties: Difficulties  # the levels, rounded
    shares: Array | None = None

    @classmethod
    def decode(
        cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any], in_force: Difficulties
    ) -> "Pace | None":
        """None for a run that takes no feedback. A metric that has become adaptive starts where it is `in_force`."""
        if not curriculum.plan.adaptive and curriculum.data.layout is None:
            return None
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
        return {
            "feedback_delay": self.log.delay,
            "levels": [[name, level] for name, level in sorted(self.levels.items())],
            "set_weights": _listed_shares(shares),
            "pending": [entry.encode() for entry in self.log.between(self.counted, step)],
        }

    def at(self, curriculum: Curriculum, step: int) -> "Pace":
        """With all that counts by `step`."""
        log, counted, levels, difficulties, shares = self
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
        return Pace(log, max(counted, step - log.delay), levels, difficulties, shares)

    def holds_until(self, last: int) -> int:
        """The last step, up to `last`, before more feedback counts."""
        coming = self.log.between(self.counted, last - self.log.delay)
        return coming[0].step + self.log.delay - 1 if coming else last

    def thresholds(self, step: int, scheduled: Difficulties) -> Thresholds:
        return Thresholds(step, {**scheduled, **self.difficulties}, self.shares)


def has_set_weights(saved: Mapping[str, Any]) -> bool:
    return bool(saved["set_weights"]) or any(Entry.decode(entry).shares for entry in saved["pending"])


def without_set_weights(saved: Mapping[str, Any]) -> dict[str, Any]:
    pending = [Entry.decode(entry)._replace(shares=[]).encode() for entry in saved["pending"]]
    return {**saved, "set_weights": [], "pending": pending}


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
