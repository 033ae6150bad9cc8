"""The weight of a micro-batch's mean loss, such that the average over a step is the mean of one whole batch."""

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.stream.position import Position


def loss_scale(position: Position) -> float:
    """Give the size of the last micro-batch over the average size in its step."""
    settings = position.curriculum.settings
    unit = settings.sampling.loss
    step = position.current
    own = position.own_last_batch
    differ_in_size = unit == "tokens" or settings.has_uneven_batches
    if unit == "weighted" or step.batch_count == 1 or not differ_in_size or own is None:
        return 1.0
    if unit is None:
        raise unnamed_loss_error(settings.origin, step.batch_count)
    before = step.batches.starts if unit == "rows" else step.batches.tokens_before
    in_step = step.samples if unit == "rows" else step.tokens
    return (before[own + 1] - before[own]) * step.batch_count / in_step if before and in_step else 1.0


def unnamed_loss_error(origin: str, batches: int) -> ConfigError:
    return ConfigError(
        f"{origin} has no data_sampling.loss, and a step's {batches} micro-batches differ in size. An average of "
        "their mean losses would favour the small ones.",
        'Set loss to what yours is a mean over: "rows" or "tokens". If you weight it yourself, set "weighted".',
    )
