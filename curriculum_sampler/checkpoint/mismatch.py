"""What a load says when a state does not fit the run."""

from curriculum_sampler.errors import CheckpointError
from curriculum_sampler.stream.cursor import Stream

OVERRIDE = "To go on regardless, load with strict=False, which keeps the step and the generator and starts new passes."


def mismatch_error(differences: list[str]) -> CheckpointError:
    return CheckpointError(
        f"The sampler state is from another run, so the batches would differ: {'; '.join(differences)}.", OVERRIDE
    )


def warn_new_passes(stream: Stream, error: CheckpointError) -> None:
    stream.curriculum.messenger.warn(
        f"strict=False: keeping the step and the generator, starting new passes. {error.cause}"
    )


def check_remainder(stream: Stream, left: int, saved_batch: int) -> None:
    """A state from the middle of a step needs the same global batch, and a rest that the ranks can share."""
    shape = stream.shape
    if saved_batch != shape.total or left % shape.stride:
        raise CheckpointError(
            f"The sampler state was saved in the middle of a step, with {left} samples left of a global batch of "
            f"{saved_batch}. This run has a global batch of {shape.total} and takes {shape.stride} at a time "
            f"(micro-batch {shape.micro} x {shape.world_size} ranks).",
            "Use the earlier sizes or a checkpoint from the end of a step, or load with strict=False to skip those "
            "samples.",
        )
