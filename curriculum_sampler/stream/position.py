"""A place on the stream of batches."""

from typing import Any, NamedTuple

from curriculum_sampler.batching.batcher import Batcher
from curriculum_sampler.order.learning import sizes_by_class
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.plans.timetable import Reading
from curriculum_sampler.plans.warp import Readings
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.feedback.pace import Pace, no_feedback


class Position(NamedTuple):
    step: int  # the last that was begun
    batcher: Batcher
    source: Source
    pace: Pace | None = None  # in a run that can take feedback
    last_batch: tuple[int, ...] = ()  # this rank's; empty after a jump

    @property
    def curriculum(self) -> Curriculum:
        return self.source.curriculum

    def rebound(self, curriculum: Curriculum) -> "Position":
        """In a curriculum under which the run has come the same way."""
        return self if curriculum is self.curriculum else self._replace(source=self.source.rebound(curriculum))

    @property
    def readings(self) -> Readings:
        """For the next step, from between two steps."""
        counts = self.batcher.counts
        now = Reading(self.step + 1, counts.consumed_samples, counts.consumed_tokens)
        at_last_step = Reading(self.step, now.samples - counts.samples_in_step, now.tokens - counts.tokens_in_step)
        return Readings(now, at_last_step)

    def next_thresholds(self) -> tuple[Thresholds, Pace | None]:
        """As `in_force`, for the next step."""
        curriculum = self.source.curriculum
        plan = curriculum.plan
        step = self.step + 1
        if not plan.has_clock:
            return in_force(curriculum, self.pace, step, plan.difficulties(step))

        readings = self.readings
        plan_steps = {name: warp.plan_step(readings) for name, warp in plan.warps.items()}
        thresholds, pace = in_force(curriculum, self.pace, step, plan.difficulties_at(step, plan_steps))
        shares = thresholds.shares
        if shares is None and plan.blend is not None and plan.blend.warp is not None:
            shares = plan.blend.shares_at(plan.blend.warp.plan_step(readings))
        return thresholds._replace(shares=shares, plan_steps=plan_steps or None), pace

    @property
    def informed_source(self) -> Source:
        """For the next step: with the samples' results that count by then."""
        pace = self.pace
        return self.source if pace is None else pace.log.told(self.source, pace.counted, self.step + 1 - pace.log.delay)

    def advanced(self, batches: int = 1) -> tuple[list[int], "Position"]:
        """This rank's next micro-batch, or several of one step, and the position after that."""
        step, batcher, source, pace, _ = self
        if not batcher.in_step:
            step += 1
            source.curriculum.check_files()
            thresholds, pace = self.next_thresholds()
            batcher, source = batcher.draw(self.informed_source, thresholds)
        ids, batcher = batcher.hand_out(batches)
        return ids, Position(step, batcher, source, pace, tuple(ids))

    def after_step(self) -> "Position":
        """At the end of the step that is under way, or else of the next."""
        batches = self.batcher.counts.batches_left_in_step if self.batcher.in_step else self.batcher.shape.accumulation
        _, after = self.advanced(batches)
        return after

    def encode(self) -> dict[str, dict[str, Any]]:
        curriculum = self.curriculum
        timeline = curriculum.plan.timeline
        truncation = curriculum.rules.truncation
        results = curriculum.settings.results
        layout = curriculum.data.layout
        cursor: dict[str, Any] = {
            "curriculum_step": self.step,
            "run_steps": timeline.run_steps if curriculum.plan.relative_marks else 0,
            "is_frameworks_run": curriculum.is_frameworks_run,
            "is_frameworks_seed": curriculum.settings.is_frameworks_seed,
            "layout": None if layout is None or layout.is_interleaved else list(layout.listed.items()),
            "shift": timeline.shift,
            "truncation": None if truncation is None else truncation._asdict(),
            "truncated_by": curriculum.settings.sampling.truncated_by,
            "run_samples": timeline.run_data.number if timeline.run_data and curriculum.plan.relative_marks else None,
            "timetable": timeline.timetable.encode() if curriculum.plan.has_clock else None,
            "sample_results": None if results is None else results.described,
            "samples_by_result": sizes_by_class(self.source),
            "batch_schedule": curriculum.plan.listed_size_changes,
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
