"""A place on the stream of batches, and the move to the next."""

from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.batching.batcher import Batcher
from curriculum_sampler.batching.budget.waiting import Waiting
from curriculum_sampler.batching.step import NO_IDS, Progress, Step, Thrown
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.order import kinds
from curriculum_sampler.order.learning import sizes_by_class
from curriculum_sampler.order.mixture import as_mixture
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.order.sieve import has_usual_passes
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.feedback.state import Feedback, no_feedback
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

ID_KEYS = ("handed_out", "samples")  # of the counts in a state


class _Settled(NamedTuple):
    before: "Position"
    edits: int  # of the feedback
    after: "Position"


class Position(NamedTuple):
    batcher: Batcher
    progress: Progress
    order: Order
    waiting: Waiting
    feedback: Feedback | None  # None in a walk that only counts
    current: Step  # the last that was begun
    done: int = 0  # of its batches, those that all ranks have had

    @property
    def curriculum(self) -> Curriculum:
        return self.order.curriculum

    @property
    def shape(self) -> BatchShape:
        return self.batcher.shape

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def difficulties(self) -> Difficulties:
        return self.current.difficulties

    @property
    def batches_left(self) -> int:
        """Count the batches left in this step, for all ranks. It is 0 between steps."""
        return len(self.current.batches.starts) - 1 - self.done

    def rebound(self, curriculum: Curriculum) -> "Position":
        """Give this position in a curriculum under which the run has come the same way."""
        return self if curriculum is self.curriculum else self._replace(order=self.order.rebound(curriculum))

    # The next step, from between two steps.

    @property
    def reading(self) -> Reading:
        progress = self.progress
        last = self.current
        curriculum = self.order.curriculum
        scale = curriculum.rules.scale
        if scale.amounts > 1:  # that of the middle of the steps that it stands for
            step = progress.step * scale.steps + 1
            amounts = (progress.samples * scale.amounts, progress.tokens * scale.amounts)
            first = Reading(
                step, step, *amounts, last.samples * scale.batch, last.tokens * scale.batch, progress.passed
            )
            return first.later(scale.steps // 2) if progress.step else first
        step = progress.step + 1
        goes_by_data = curriculum.plan.clock.length.unit == "data_step"
        data_step = self.steps_into_data - progress.thrown.steps + 1 if goes_by_data else step
        return Reading(step, data_step, progress.samples, progress.tokens, last.samples, last.tokens, progress.passed)

    @property
    def steps_into_data(self) -> int:
        """Count the steps that would have led here, had all been of today's size."""
        return (self.progress.epoch + 1) * self.batcher.steps_per_epoch - self.batcher.steps_left_in_epoch(self)

    @property
    def next_size(self) -> int | None:
        plan = self.curriculum.plan
        return plan.size_at(self.reading) if plan.size_points else None

    def next_targets(self) -> tuple[Targets, Feedback | None]:
        """Give what the plan and the feedback make of it, and the feedback that counts by then."""
        curriculum = self.order.curriculum
        plan = curriculum.plan
        reading = self.reading
        targets = plan.at(reading.noting(plan.points_to_note) if plan.points_to_note else reading)
        if self.feedback is None:
            return targets, None
        feedback = self.feedback.at(curriculum, self.progress.step + 1)
        return feedback.over(targets), feedback

    @property
    def informed_order(self) -> Order:
        """Give the order with the samples' results that count by then."""
        feedback = self.feedback
        return (
            self.order
            if feedback is None
            else feedback.log.told(self.order, feedback.counted, self.step + 1 - feedback.log.delay)
        )

    def settled(self) -> "Position":
        """Give the position from which the next step is drawn: after the exclusions and the skip that come before it.

        Either may end the epoch.
        """
        log = None if self.feedback is None else self.feedback.log
        may_change = self.order.curriculum.plan.skips or (log is not None and log.exclusions)
        if not may_change or self.batches_left:
            return self
        if log is None:
            return self._after_skip()
        known: _Settled | None = log.last_settled
        if known is None or known.before is not self or known.edits != log.edits:
            known = log.last_settled = _Settled(self, log.edits, self._after_exclusions()._after_skip())
        return known.after

    def _informed(self) -> "Position":
        """Let the feedback count that does by the next step."""
        feedback = self.feedback and self.feedback.at(self.curriculum, self.step + 1)
        return self._replace(order=self.informed_order, feedback=feedback)

    def _after_exclusions(self) -> "Position":
        feedback = cast(Feedback, self.feedback)
        ids = feedback.log.excluded_between(feedback.counted, self.step + 1 - feedback.log.delay)
        return self._informed().excluding(ids) if len(ids) else self

    @property
    def pending_exclusions(self) -> Array:
        feedback = self.feedback
        if feedback is None or not feedback.log.exclusions:
            return NO_IDS
        return feedback.log.excluded_between(feedback.counted, self.step)

    def excluding(self, ids: Array) -> "Position":
        """Keep these samples out of every step that has not begun."""
        if not len(ids):
            return self
        places = np.flatnonzero(np.isin(self.waiting.ids, ids))
        order = kinds.not_counting(kinds.excluding(self.order, ids), self.waiting.ids[places])
        return self._replace(order=order, waiting=self.waiting.without(places)).in_its_epoch()

    def _after_skip(self) -> "Position":
        progress = self.progress
        steps = self.curriculum.plan.skips.get(progress.step + 1, 0)
        skip = [progress.step + 1, steps]
        if not steps or skip in progress.thrown.skips:
            return self
        thrown = progress.thrown._replace(skips=[*progress.thrown.skips, skip])
        position = self._informed()._replace(progress=progress._replace(thrown=thrown))
        for _ in range(steps):
            if position.is_dry:
                break
            position = position._with_a_step_thrown_away()
        return position

    def _with_a_step_thrown_away(self) -> "Position":
        drawn = self._with_next_step()
        before = self.progress
        step = drawn.current
        room = drawn.progress.epoch_room - before.epoch_room
        skips, steps, epoch_steps, epoch_room = before.thrown
        progress = drawn.progress._replace(
            step=before.step,
            epoch_samples=before.epoch_samples + step.samples,
            passed=before.passed,
            thrown=Thrown(skips, steps + 1, epoch_steps + 1, epoch_room + room),
        )
        order = kinds.not_counting(drawn.order, step.ids)
        return self._replace(progress=progress, order=order, waiting=drawn.waiting).in_its_epoch()

    @property
    def is_dry(self) -> bool:
        """Tell whether too few samples are left for the next step."""
        if not self.curriculum.plan.may_run_dry or self.batches_left:
            return False
        targets, _ = self.next_targets()
        return not self.batcher.can_draw(self, self.informed_order, targets)

    @property
    def has_usual_epochs(self) -> bool:
        """Tell whether no skip, exclusion or growth gives this epoch or a later one another number of steps."""
        if self.curriculum.plan.skips or self.progress.thrown.epoch_steps:
            return False
        if not self.order.epoch_is_a_pass:
            return True
        is_open = self.waiting.open_epoch == self.progress.epoch
        return not is_open and has_usual_passes(self.order) and not len(self.pending_exclusions)

    def _with_next_step(self) -> "Position":
        self.order.curriculum.check_files()
        batcher = self.batcher
        targets, feedback = self.next_targets()
        step, order, waiting = batcher.draw(self, self.informed_order, targets)
        before = self.progress
        # Fields in their order, since keywords or `_replace` would slow down every step.
        progress = Progress(
            before.step + 1,
            before.samples,
            before.tokens,
            before.epoch,
            before.epoch_steps + 1,
            before.epoch_samples,
            before.epoch_room + batcher.room_at(targets.size),
            targets.reading.passed,
            before.thrown,
        )
        return Position(batcher, progress, order, waiting, feedback, step)

    def advanced(self) -> tuple[list[int], "Position"]:
        """Give this rank's next micro-batch, and the position after it."""
        position = self if self.batches_left else self.settled()._with_next_step()
        shape = position.batcher.shape
        ids = position.current.batches.ids_of(position.done + shape.rank).tolist()
        return ids, position._handed_out(position.done + shape.world_size)

    def after_step(self) -> "Position":
        """Give the position at the end of the step that is under way, or else of the next."""
        position = self if self.batches_left else self.settled()._with_next_step()
        return position._handed_out(position.done + position.batches_left)

    def _handed_out(self, done: int) -> "Position":
        batcher, before, order, waiting, feedback, step, done_before = self
        _, starts, samples_before, tokens_before = step.batches
        samples = samples_before[done] - samples_before[done_before]
        tokens = 0 if tokens_before is None else tokens_before[done] - tokens_before[done_before]
        progress = Progress(
            before.step,
            before.samples + samples,
            before.tokens + tokens,
            before.epoch,
            before.epoch_steps,
            before.epoch_samples + samples,
            before.epoch_room,
            before.passed,
            before.thrown,
        )
        after = Position(batcher, progress, order, waiting, feedback, step, done)
        return after.in_its_epoch() if done == len(starts) - 1 else after

    def in_its_epoch(self) -> "Position":
        """Begin the next epoch, if this is the end of one."""
        if self.batches_left or not self.batcher.is_epoch_over(self):
            return self
        return self._replace(progress=self.progress.in_next_epoch())

    # This rank's share.

    @property
    def own_batches_left(self) -> int:
        return self.batches_left // self.shape.world_size

    @property
    def accumulation(self) -> int:
        """Give the accumulation of the step that is under way, or else of the next."""
        return self.batcher.shape_at(self.current.size if self.batches_left else self.next_size).accumulation

    @property
    def own_batches_done_in_epoch(self) -> int:
        sampling = self.curriculum.settings.sampling
        accumulation = self.shape.accumulation
        thrown = self.progress.thrown
        if sampling.varies_accumulation:
            room = self.progress.epoch_room - thrown.epoch_room
            begun = divided_up(room * accumulation, self.batcher.room_at(None))
        elif sampling.has_uneven_epochs:
            begun = (self.progress.epoch_steps - thrown.epoch_steps) * accumulation
        else:
            begun = (self.batcher.steps_begun_in_epoch(self) - thrown.epoch_steps) * accumulation
        return begun - self.own_batches_left

    @property
    def own_last_batch(self) -> int | None:
        """Give the number of this rank's last batch among its step's, or None after a load or a jump."""
        return self.done - self.shape.world_size + self.shape.rank if self.done >= self.shape.world_size else None

    @property
    def seed_place(self) -> int:
        """A number for this rank's last micro-batch, the same on any ranks that make the same step."""
        generations = self.curriculum.rules.generations
        if generations is not None:  # each repeat of a step has the same
            micro = self.batcher.shape_at(self.current.size).micro
            return (self.progress.samples - self.current.samples) * generations + self.shape.rank * micro
        samples_before = self.current.batches.samples_before
        return self.progress.samples - samples_before[self.done] + samples_before[self.own_last_batch or 0]

    # A mixture's figures. They are empty without one.

    @property
    def shares_by_source(self) -> dict[str, float]:
        mixture = as_mixture(self.order)
        return {} if mixture is None else mixture.curriculum.layout.by_name(mixture.shares)

    @property
    def current_source(self) -> str | None:
        mixture = as_mixture(self.order)
        if mixture is None or mixture.last_source is None:
            return None
        return mixture.curriculum.layout.names[mixture.last_source]

    @property
    def consumed_by_source(self) -> dict[str, int]:
        mixture = as_mixture(self.order)
        return {} if mixture is None else mixture.consumed_by_name(self._undelivered)

    @property
    def _undelivered(self) -> Array:
        batches = self.current.batches
        counted = batches.samples_before[-1] == batches.samples_before[self.done]
        rest = batches.ids[len(batches.ids) if counted else batches.starts[self.done] :]
        return np.concatenate([rest, self.waiting.ids], dtype=np.int64)

    def encode(self) -> dict[str, dict[str, Any]]:
        return {"cursor": self._encode_run(), "batcher": self.encode_counts(), "source": self.order.encode()}

    def encode_counts(self) -> dict[str, Any]:
        progress = self.progress
        step = self.current
        samples_before = step.batches.samples_before
        samples_left = samples_before[-1] - samples_before[self.done]
        saved = {
            "consumed_samples": progress.samples,
            "consumed_tokens": progress.tokens,
            "epoch": progress.epoch,
            "epoch_steps": progress.epoch_steps,
            "epoch_samples": progress.epoch_samples,
            "epoch_room": progress.epoch_room,
            "passed": progress.passed,
            "thrown": list(progress.thrown) if progress.thrown.skips else [],
            "scheduled_size": step.size,
            "step_size": step.samples,
            "tokens_in_step": step.tokens,
            "step_samples": step.samples - samples_left if self.batches_left else 0,
            **self.batcher.encode(self),
        }
        return saved | {key: self.curriculum.data.to_portable(saved[key]) for key in ID_KEYS}

    def _encode_run(self) -> dict[str, Any]:
        curriculum = self.curriculum
        length = curriculum.plan.clock.length if curriculum.plan.relative_marks else None
        truncation = curriculum.rules.truncation
        results = curriculum.settings.results
        layout = curriculum.data.layout
        return {
            "curriculum_step": self.step,
            "current_difficulties": dict(self.difficulties),
            "run_steps": length.number if length is not None and length.is_a_step else 0,
            "run_samples": length.number if length is not None and not length.is_a_step else None,
            "listed_thresholds": curriculum.plan.listed,
            "is_frameworks_run": curriculum.is_frameworks_run,
            "is_frameworks_seed": curriculum.settings.is_frameworks_seed,
            "listed_sources": [] if layout is None or layout.is_interleaved else list(layout.listed),
            "excluded_by_config": len(curriculum.excluded),
            "is_resized": curriculum.is_resized,
            "truncation": None if truncation is None else truncation._asdict(),
            "truncated_by": curriculum.settings.sampling.truncated_by,
            "sample_results": None if results is None else results.described,
            "samples_by_result": sizes_by_class(self.order),
            "batch_schedule": curriculum.plan.listed_size_changes,
            **(no_feedback() if self.feedback is None else self.feedback.encode(curriculum, self.step)),
        }
