"""What feedback has made of a run: the adaptive metrics' levels, and the weights that were set.

Feedback on step s counts from step s + delay, so the stream is a pure function of the feedback, whenever that came in.
A position holds what has counted. What is yet to count is in a log that all positions of a run share, since a report
comes after its step's position was made, and maybe after a loader has peeked past it.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.values import Number
from curriculum_sampler.pool.curriculum import Curriculum, Difficulties
from curriculum_sampler.stream.feedback.level_watch import LevelWatch
from curriculum_sampler.stream.sources.source import Thresholds
from curriculum_sampler.support.files import Array

# A framework may hold a position from this many steps ago, and go back to it.
_KEPT_STEPS = 4096

# [step, [[metric, sum, count], ...], [[source, share], ...]]: lists, which torch.distributed.checkpoint keeps whole.
Entry = list[Any]


def no_feedback() -> dict[str, Any]:
    return {"feedback_delay": 0, "levels": [], "set_weights": [], "pending": []}


class FeedbackLog:
    def __init__(self, delay: int, entries: Iterable[Entry] = ()) -> None:
        self.delay, self.entries = delay, dict[int, Entry]()
        self.edits = 0  # so that whoever has peeked ahead can tell if that still holds
        self.watch = LevelWatch(delay)
        self.restore(entries)

    def restore(self, entries: Iterable[Entry]) -> None:
        self.entries |= {entry[0]: copy.deepcopy(entry) for entry in entries}
        self.edits += 1

    def entry(self, step: int) -> Entry:
        """It is changed in place by later feedback on that step."""
        if len(self.entries) > 2 * (kept := _KEPT_STEPS + self.delay):
            self.entries = {at: entry for at, entry in self.entries.items() if at > step - kept}
        return self.entries.setdefault(step, [step, [], []])

    def add_report(self, step: int, values: Mapping[str, float]) -> None:
        entry = self.entry(step)
        sums = {name: (total, count) for name, total, count in entry[1]}
        for name, value in values.items():
            total, count = sums.get(name, (0.0, 0))
            sums[name] = total + value, count + 1
        entry[1] = [[name, *sums[name]] for name in sorted(sums)]
        self.watch.heard.update(values)
        self.edits += 1

    def set_shares(self, step: int, shares: Mapping[str, float]) -> None:
        self.entry(step)[2] = [[name, share] for name, share in sorted(shares.items()) if share]
        self.edits += 1

    def forget_after(self, step: int) -> None:
        self.entries = {at: entry for at, entry in self.entries.items() if at <= step}
        self.edits += 1

    def between(self, after: int, last: int) -> list[Entry]:
        steps = range(after + 1, last + 1)
        listed = steps if last - after <= len(self.entries) else sorted(filter(steps.__contains__, self.entries))
        return [entry for step in listed if (entry := self.entries.get(step)) and (entry[1] or entry[2])]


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
        if not curriculum.adaptive and curriculum.layout is None:
            return None
        known = {**(in_force if step else {}), **dict(saved["levels"])}
        levels = {
            name: schedule.bounded(known.get(name, curriculum.metrics[name].easiest))
            for name, schedule in curriculum.adaptive.items()
        }
        log = FeedbackLog(curriculum.settings.sampling.feedback_delay, saved["pending"])
        counted = min([max(-1, step - log.delay), *(at - 1 for at in log.entries)])
        return cls(log, counted, levels, _rounded(curriculum, levels), _by_number(curriculum, saved["set_weights"]))

    def encode(self, curriculum: Curriculum, step: int) -> dict[str, Any]:
        shares = {} if self.shares is None or curriculum.layout is None else curriculum.layout.by_name(self.shares)
        return {
            "feedback_delay": self.log.delay,
            "levels": [[name, level] for name, level in sorted(self.levels.items())],
            "set_weights": [[name, share] for name, share in sorted(shares.items()) if share],
            "pending": copy.deepcopy(self.log.between(self.counted, step)),
        }

    def at(self, curriculum: Curriculum, step: int) -> "Pace":
        """With all that counts by `step`."""
        log, counted, levels, difficulties, shares = self
        for _, reports, weights in log.between(counted, step - log.delay):
            moved = {
                name: curriculum.adaptive[name].moved(levels[name], total / count)
                for name, total, count in reports
                if name in levels
            }
            levels, difficulties = {**levels, **moved}, {**difficulties, **_rounded(curriculum, moved)}
            shares = _by_number(curriculum, weights) if weights else shares
        return Pace(log, max(counted, step - log.delay), levels, difficulties, shares)

    def holds_until(self, last: int) -> int:
        """The last step, up to `last`, before more feedback counts."""
        coming = self.log.between(self.counted, last - self.log.delay)
        return int(coming[0][0]) + self.log.delay - 1 if coming else last

    def thresholds(self, step: int, scheduled: Difficulties) -> Thresholds:
        return Thresholds(step, {**scheduled, **self.difficulties}, self.shares)


def has_set_weights(saved: Mapping[str, Any]) -> bool:
    return bool(saved["set_weights"]) or any(weights for _, _, weights in saved["pending"])


def without_set_weights(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {**saved, "set_weights": [], "pending": [[step, reports, []] for step, reports, _ in saved["pending"]]}


def _rounded(curriculum: Curriculum, levels: Mapping[str, Number]) -> Difficulties:
    return {name: curriculum.adaptive[name].threshold(level) for name, level in levels.items()}


def _by_number(curriculum: Curriculum, pairs: list[list[Any]]) -> Array | None:
    if not pairs or curriculum.layout is None:
        return None
    shares = np.zeros(len(curriculum.layout.names))
    for name, share in pairs:
        shares[curriculum.layout.numbers[name]] = share
    return shares
