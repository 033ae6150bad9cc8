"""A place on the stream of batches."""

from typing import Any, NamedTuple

from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.plan import Difficulties
from curriculum_sampler.stream.batchers.batcher import Batcher
from curriculum_sampler.stream.feedback.pace import Pace, no_feedback
from curriculum_sampler.stream.sources.source import Source, Thresholds


class Position(NamedTuple):
    step: int  # the last that was begun
    batcher: Batcher
    source: Source
    pace: Pace | None = None  # in a run that can take feedback

    @property
    def curriculum(self) -> Curriculum:
        return self.source.curriculum

    def rebound(self, curriculum: Curriculum) -> "Position":
        """In a curriculum under which the run has come the same way."""
        return self if curriculum is self.curriculum else self._replace(source=self.source.rebound(curriculum))

    def encode(self) -> dict[str, dict[str, Any]]:
        curriculum = self.curriculum
        timeline = curriculum.plan.timeline
        truncation = curriculum.rules.truncation
        cursor: dict[str, Any] = {
            "curriculum_step": self.step,
            "run_steps": timeline.run_steps if curriculum.plan.relative_marks else 0,
            "is_frameworks_run": curriculum.is_frameworks_run,
            "shift": timeline.shift,
            "truncation": None if truncation is None else truncation._asdict(),
            "truncated_by": curriculum.settings.sampling.truncated_by,
        }
        cursor |= no_feedback() if self.pace is None else self.pace.encode(curriculum, self.step)
        batcher = self.batcher.encode()
        batcher["samples"] = curriculum.data.to_portable(batcher["samples"])
        return {"cursor": cursor, "batcher": batcher, "source": self.source.encode()}


def in_force(
    curriculum: Curriculum, pace: Pace | None, step: int, scheduled: Difficulties
) -> tuple[Thresholds, Pace | None]:
    """What the plan and the feedback make of a step, and the pace with that feedback counted."""
    if pace is None:
        return Thresholds(step, scheduled), None
    pace = pace.at(curriculum, step)
    return pace.thresholds(step, scheduled), pace
