"""The faults of format 2. A run that none of them touches keeps that format's batches, and writes it."""

from collections.abc import Iterator

from curriculum_sampler.errors import Wording
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.batchers.budget.budget import Budget
from curriculum_sampler.stream.batchers.budget.spans import shows_rises_late
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run_length import RunLength, drift

KEEPS_ITS_BATCHES = "This run goes on with the batches of format 2"
# A smaller drift is within the rounding of a share.
_RUN_OVER_DRIFT = 100


def format_2_faults(position: Position, budget: Budget | None) -> Iterator[str]:
    """Those that a fresh run like this one would have."""
    curriculum, shape = position.source.curriculum, position.batcher.shape
    if curriculum.rules.truncation is not None:
        yield "it was planned with the lengths of samples before they are cut"
    if budget is not None:
        yield from _budget_faults(curriculum, budget, shape.accumulation * shape.world_size)


def _budget_faults(curriculum: Curriculum, budget: Budget, per_step: int) -> Iterator[str]:
    if curriculum.layout is not None:
        yield "samples that wait for a batch keep the mix in which they were drawn"
    if curriculum.can_exclude:
        yield "samples that wait for a batch are trained on after the thresholds have shut them out"
    elif shows_rises_late(budget, per_step, curriculum):
        yield "a rise of the thresholds shows late in what is trained on"
    if not budget.packer.is_padded:
        return
    if not budget.is_pass:
        yield "a batch may hold copies of one sample"
    elif budget.fits_one_window(per_step):
        yield "every epoch has the same batches"


def has_misplaced_shares(position: Position, run: RunLength) -> bool:
    """Whether a change of batch size has left them at other places in the data."""
    curriculum = position.source.curriculum
    if not curriculum.has_shares or run.epochs is None:
        return False
    return abs(drift(position) - curriculum.shift) > max(1, curriculum.run_steps // _RUN_OVER_DRIFT)


def keeping_warning(faults: list[str], wording: Wording) -> str:
    return (
        f"{KEEPS_ITS_BATCHES}, in which {', and '.join(faults)}. To have that corrected, "
        f'with no sample lost or repeated, {wording.load_allowing}{{"format"}}.'
    )
