"""The faults of format 2. A run that none of them touches keeps that format's batches, and writes it."""

from collections.abc import Iterator
from typing import NamedTuple

from curriculum_sampler.errors import Wording
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.batchers.budget.budget import Budget
from curriculum_sampler.stream.batchers.budget.spans import shows_rises_late
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run_length import RunLength, drift

KEEPS_ITS_BATCHES = "This run goes on with the batches of format 2"
# A drift of less than this part of the run is within the rounding of a share.
_RUN_OVER_DRIFT = 100


class Review(NamedTuple):
    """Of a run that goes on under the rules of format 2."""

    faults: list[str]
    has_misplaced_marks: bool  # an earlier change of batch size has left them at other places in the data
    needs_shift: bool  # a change of batch size moves them now, which format 2 cannot hold

    @property
    def needs_format_3(self) -> bool:
        return bool(self.faults) or self.needs_shift

    def keeping_warning(self, wording: Wording) -> str:
        return (
            f"{KEEPS_ITS_BATCHES}, in which {', and '.join(self.faults)}. To have that corrected, "
            f'with no sample lost or repeated, {wording.load_allowing}{{"format"}}.'
        )


def review(position: Position, budget: Budget | None, run: RunLength, is_resized: bool) -> Review:
    plan = position.curriculum.plan
    marks_are_in_data = bool(plan.relative_marks) and run.epochs is not None
    has_misplaced_marks = False
    if marks_are_in_data and not is_resized:
        tolerance = max(1, plan.timeline.run_steps // _RUN_OVER_DRIFT)
        has_misplaced_marks = abs(drift(position) - plan.timeline.shift) > tolerance

    faults = list(faults_of_a_fresh_run(position, budget))
    if has_misplaced_marks:
        faults.append("the config's shares of the run moved with an earlier change of batch size")
    needs_shift = is_resized and marks_are_in_data and drift(position) != 0
    return Review(faults, has_misplaced_marks, needs_shift)


def faults_of_a_fresh_run(position: Position, budget: Budget | None) -> Iterator[str]:
    curriculum = position.curriculum
    if curriculum.rules.truncation is not None:
        yield "it was planned with the lengths of samples before they are cut"
    if budget is not None:
        yield from _budget_faults(curriculum, budget, position.batcher.shape.batches_per_step)


def _budget_faults(curriculum: Curriculum, budget: Budget, per_step: int) -> Iterator[str]:
    if curriculum.data.layout is not None:
        yield "samples that wait for a batch keep the mix in which they were drawn"
    if curriculum.plan.can_exclude:
        yield "samples that wait for a batch are trained on after the thresholds have shut them out"
    elif shows_rises_late(budget, per_step, curriculum):
        yield "a rise of the thresholds shows late in what is trained on"
    if not budget.packer.is_padded:
        return
    if not budget.is_pass:
        yield "a batch may hold copies of one sample"
    elif budget.fits_one_window(per_step):
        yield "every epoch has the same batches"
