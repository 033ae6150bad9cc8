"""A place on the stream of batches."""

from typing import Any, NamedTuple

from curriculum_sampler.stream.batchers.batcher import Batcher
from curriculum_sampler.stream.feedback.pace import Pace, no_feedback
from curriculum_sampler.stream.sources.source import Blended, Source, as_blended


class Position(NamedTuple):
    step: int  # the last that was begun
    batcher: Batcher
    source: Source
    pace: Pace | None = None  # in a run that can take feedback

    def encode(self) -> dict[str, dict[str, Any]]:
        curriculum = self.source.curriculum
        cursor: dict[str, Any] = {
            "curriculum_step": self.step,
            "run_steps": curriculum.run_steps if curriculum.has_shares else 0,
            "is_frameworks_run": curriculum.is_frameworks_run,
            "shift": curriculum.shift,
            "truncation": None if curriculum.rules.truncation is None else curriculum.rules.truncation._asdict(),
            "truncated_by": curriculum.settings.sampling.truncated_by,
        }
        cursor |= no_feedback() if self.pace is None else self.pace.encode(curriculum, self.step)
        batcher = self.batcher.encode()
        batcher["samples"] = curriculum.to_portable(batcher["samples"])
        return {"cursor": cursor, "batcher": batcher, "source": self.source.encode()}

    @property
    def blended(self) -> Blended | None:
        return as_blended(self.source)
