"""Making positions: a run's start, and the same place under another shape, run length or rule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.kinds import Batchers
from curriculum_sampler.batching.scheduled import at_step
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError, wording_in_force
from curriculum_sampler.order.kinds import SOURCES
from curriculum_sampler.order.learning import as_learning
from curriculum_sampler.order.orders import rescheduled
from curriculum_sampler.order.shuffle.generator import RngState, seed_state
from curriculum_sampler.order.source import Source
from curriculum_sampler.plans.plan import size_changes
from curriculum_sampler.plans.timeline import Timeline
from curriculum_sampler.plans.timetable import START, Amount, Timetable
from curriculum_sampler.plans.truncation import Truncation
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.feedback.pace import Pace, no_feedback, with_pending_ids, without_set_weights
from curriculum_sampler.stream.outlook import timetable_of
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run_length import FrameworkRun, RunLength, drift, saved_steps_per_epoch, step_size
from curriculum_sampler.support.messages import SILENT, Messenger


@dataclass(frozen=True)
class Builder:
    """It moves no cursor, so whatever it refuses has changed nothing."""

    framework_run: FrameworkRun | None = None
    batchers: Batchers = field(default_factory=Batchers)

    def following(self, framework_run: FrameworkRun | None) -> "Builder":
        return replace(self, framework_run=framework_run)

    def run_length(self, curriculum: Curriculum) -> RunLength:
        return RunLength.of(curriculum.settings, self.framework_run)

    def budget(self, curriculum: Curriculum) -> Budget | None:
        return self.batchers.budget(curriculum)

    def start(self, curriculum: Curriculum, shape: BatchShape, pace: Pace | None = None) -> Position:
        batcher = self.batchers.new(curriculum, shape)
        timeline = self._timeline(curriculum, batcher.counts.steps_per_epoch, shift=0)
        if curriculum.plan.has_clock:
            changes = size_changes(curriculum.settings, timeline)
            first_thresholds = curriculum.plan.fixed_difficulties(1)
            timeline = timeline._replace(timetable=timetable_of(curriculum, batcher, changes, START, first_thresholds))
        curriculum = self._on_timeline(curriculum, timeline)
        source = self._new_source(curriculum, 0, seed_state(curriculum.settings.seed))
        if curriculum.plan.size_changes:  # so that it takes the first size
            batcher = batcher.decode(batcher.encode(), source, SILENT, strict=True)
        return Position(0, batcher, source, pace or Pace.decode(curriculum, 0, no_feedback(), {}))

    def _new_source(self, curriculum: Curriculum, step: int, rng_state: RngState) -> Source:
        source = SOURCES[curriculum.source_kind].start(curriculum, step, rng_state)
        learning = as_learning(source)
        budget = self.budget(curriculum)
        if learning is None or budget is None or not budget.skips:
            return source
        return learning.excluding(np.flatnonzero(budget.lengths > budget.longest_fitting))

    def _in_run(self, curriculum: Curriculum, steps_per_epoch: int, shift: int) -> Curriculum:
        """Place its relative marks in this run. It keeps its plan where they fall as before."""
        before = curriculum.plan.timeline
        timeline = self._timeline(curriculum, steps_per_epoch, shift)
        is_the_same_data = timeline.run_data is not None and timeline.run_data == before.run_data
        return self._on_timeline(curriculum, before if is_the_same_data else timeline)

    def _timeline(self, curriculum: Curriculum, steps_per_epoch: int, shift: int) -> Timeline:
        plan = curriculum.plan
        if not plan.relative_marks:
            return plan.timeline
        length = self.run_length(curriculum)
        run_steps = length.in_steps(steps_per_epoch)
        if run_steps is None:
            raise ConfigError(
                f"{plan.origin}: {plan.relative_marks[0]}, a share of the run, but the run has no length.",
                f"{wording_in_force().give_run_length}, or give steps in place of shares.",
            )
        run_data = None
        # Steps are no measure of the data where epochs differ in length.
        if curriculum.settings.sampling.has_uneven_epochs and length.epochs is not None:
            run_data = Amount(math.ceil(length.epochs * curriculum.pool.epoch_size), "samples")
        return Timeline(run_steps, shift, run_data, plan.timeline.timetable)

    def _on_timeline(self, curriculum: Curriculum, timeline: Timeline) -> Curriculum:
        if timeline != curriculum.plan.timeline:
            curriculum = curriculum.with_plan(curriculum.plan.in_run(timeline))
        is_frameworks_run = bool(curriculum.plan.relative_marks) and self.run_length(curriculum).is_frameworks
        if is_frameworks_run != curriculum.is_frameworks_run:
            curriculum = replace(curriculum, is_frameworks_run=is_frameworks_run)
        return curriculum

    def in_new_run(self, position: Position) -> Position:
        """After the run's length has changed."""
        before = position.curriculum
        steps_per_epoch = position.batcher.counts.steps_per_epoch
        curriculum = self._in_run(before, steps_per_epoch, before.plan.timeline.shift)
        if curriculum.plan is before.plan:
            return position.rebound(curriculum)
        if position.step == 0:
            return self.start(curriculum, position.batcher.shape, position.pace)
        if self.run_length(before).epochs is None:
            curriculum = self._in_run(curriculum, steps_per_epoch, shift=0)
        curriculum.messenger.note_change(
            f"The run now has {curriculum.plan.timeline.run_steps:,} steps, not {before.plan.timeline.run_steps:,}, so "
            f"the config's shares of it are other steps. It goes on after step {position.step:,} under those, and "
            "every cluster keeps its place."
        )
        return self.with_marks_in_place(_rescheduled(position, curriculum), realigns=False)

    def reshaped(self, position: Position, shape: BatchShape, messenger: Messenger) -> Position:
        saved = position.batcher.encode()
        batcher = position.batcher.resized(shape).decode(saved, position.source, messenger, strict=True)
        curriculum = position.curriculum
        if position.step == 0 and curriculum.plan.has_clock:
            return self.start(curriculum, shape, position.pace)
        if step_size(saved) == step_size(batcher.encode()):
            return position._replace(batcher=batcher)
        start_depends_on_size = curriculum.plan.relative_marks or curriculum.settings.budget is not None
        if position.step == 0 and start_depends_on_size:
            return self.start(curriculum, shape, position.pace)
        return self.with_marks_in_place(position._replace(batcher=batcher), realigns=True)

    def truncating(self, position: Position, truncation: Truncation | None) -> Position:
        rules = position.curriculum.rules._replace(truncation=truncation)
        curriculum = position.curriculum.under(rules)
        if position.step == 0:
            position = self.start(curriculum, position.batcher.shape, position.pace)
        else:
            position = self._under_new_rules(position, curriculum)
        return self.with_marks_in_place(position, realigns=False)

    def curriculum_of(self, saved: Mapping[str, Any], curriculum: Curriculum) -> Curriculum:
        """This config as the saved run had it: with its cut, and with shares in steps of its size."""
        cursor = saved["cursor"]
        rules = curriculum.rules
        was_cut_by_a_loader = cursor["truncation"] is not None and cursor["truncated_by"] is None
        if rules.truncation is None and was_cut_by_a_loader:  # which may be yet to be made
            rules = rules._replace(truncation=curriculum.if_it_cuts(Truncation(**cursor["truncation"])))
        curriculum = curriculum.under(rules)
        if curriculum.plan.has_clock and cursor["timetable"] is not None:  # it stays, whatever the batch is now
            timetable = Timetable.decode(cursor["timetable"])
            curriculum = self._on_timeline(curriculum, curriculum.plan.timeline._replace(timetable=timetable))
        if not curriculum.plan.relative_marks:
            return curriculum
        length = self.run_length(curriculum)
        saved_shift = cursor["shift"] or 0
        keeps_shift = length.epochs is not None or length.steps == cursor["run_steps"]
        steps_per_epoch = saved_steps_per_epoch(saved["batcher"], curriculum)
        return self._in_run(curriculum, steps_per_epoch, saved_shift if keeps_shift else 0)

    def decode(
        self, saved: Mapping[str, Any], shape: BatchShape, strict: bool, saved_under: Curriculum, curriculum: Curriculum
    ) -> Position:
        """From what a position's `encode` gave, maybe under other schedules. It keeps the order of its checkpoint."""
        step = saved["cursor"]["curriculum_step"]
        source = SOURCES[saved["source"]["order"]].decode(saved_under, step, saved["source"])
        saved_pace = with_pending_ids(saved["cursor"], lambda ids: curriculum.data.from_portable(ids, saved["source"]))
        pace = Pace.decode(curriculum, step, saved_pace, source.difficulties)
        batcher = self.batchers.new(curriculum, shape)
        if saved_under.plan is curriculum.plan:
            source = source.rebound(curriculum)
        else:
            source = rescheduled(batcher.settled(saved["batcher"], source), curriculum, step)
        held = curriculum.data.from_portable(saved["batcher"]["samples"], saved["source"])
        saved_batcher = at_step({**saved["batcher"], "samples": held}, step)
        batcher = batcher.decode(saved_batcher, source, curriculum.messenger, strict)
        return Position(step, batcher, source, pace)

    def with_marks_in_place(self, position: Position, realigns: bool) -> Position:
        """Give a run that was loaded or resized the shares that it goes on with."""
        before = position.curriculum
        steps_per_epoch = position.batcher.counts.steps_per_epoch
        curriculum = self._in_run(before, steps_per_epoch, before.plan.timeline.shift)
        has_moved = curriculum.plan is not before.plan
        if self.run_length(before).epochs is not None and (realigns or has_moved):
            curriculum = self._in_run(before, steps_per_epoch, drift(position))
        if curriculum.plan is before.plan:
            return position.rebound(curriculum)
        return _rescheduled(position, curriculum)

    def _under_new_rules(self, position: Position, curriculum: Curriculum) -> Position:
        position = position.rebound(curriculum)
        batcher = self.batchers.new(curriculum, position.batcher.shape)
        batcher = batcher.decode(position.batcher.encode(), position.source, SILENT, strict=True)
        return position._replace(batcher=batcher.replanned())

    def restarted(
        self, like: Position, step: int, saved_batcher: Mapping[str, Any], rng_state: RngState, saved_pace: Any
    ) -> Position:
        """After `step`, with every pass still to begin, in the config's order and at its weights."""
        fresh = self.start(like.curriculum, like.batcher.shape)
        curriculum = fresh.curriculum
        source = self._new_source(curriculum, step, rng_state)
        without_samples = with_pending_ids(saved_pace, lambda ids: [-1] * len(ids))
        pace = Pace.decode(curriculum, step, without_set_weights(without_samples), {})
        return Position(step, fresh.batcher.restart(at_step(saved_batcher, step), source), source, pace)


def _rescheduled(position: Position, curriculum: Curriculum) -> Position:
    saved = position.batcher.encode()
    source = rescheduled(position.batcher.settled(saved, position.source), curriculum, position.step)
    batcher = position.batcher.decode(saved, source, SILENT, strict=True).replanned()
    return position._replace(batcher=batcher, source=source)
