"""Decides which batches a report can know of a run that takes feedback."""

from curriculum_sampler.data.layout import listing
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.feedback.state import has_set_weights
from curriculum_sampler.stream.position import Position


def use_of_feedback(curriculum: Curriculum) -> str | None:
    """Say what makes the run's batches depend on reports."""
    if curriculum.plan.adaptive:
        return f"The level of {listing(curriculum.plan.adaptive)} is adaptive"
    return "sample_results is enabled" if curriculum.order_kind.learns_from_results else None


def notes_on_weights(curriculum: Curriculum) -> list[str]:
    """A config that names a delay is meant for feedback."""
    names_a_delay = "feedback_delay" in curriculum.settings.sampling.model_fields_set
    if curriculum.data.layout is None or not names_a_delay:
        return []
    return ["The sources' shares are the config's. They hold only if the run never calls set_weights."]


def check_batches_are_known(position: Position, last: int) -> None:
    feedback = position.feedback
    if feedback is None:
        return
    curriculum = position.curriculum
    reported = use_of_feedback(curriculum)
    takes_feedback = bool(reported) or has_set_weights(feedback.encode(curriculum, position.step))
    last_known = position.step + feedback.log.delay
    if takes_feedback and last > last_known:
        cause = reported or "This run sets its weights"
        raise ConfigError(
            f"{cause}, so the batches after step {last_known:,} depend on feedback that is not known here.",
            f"Ask for steps up to {last_known:,}, or give a checkpoint from at most feedback_delay steps before yours.",
        )
    doubts = [] if reported else notes_on_weights(curriculum)
    if takes_feedback and position.step:
        doubts = [
            f"These batches hold only if the run gave no more feedback on the steps up to {position.step:,} after this "
            "checkpoint was saved."
        ]
    for doubt in doubts:
        curriculum.messenger.warn(doubt)
