"""The weight of a micro-batch's mean loss, such that the average over a step is the mean of one whole batch."""

import numpy as np

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.source import delivered_lengths
from curriculum_sampler.stream.position import Position


def loss_scale(position: Position) -> float:
    """Give the size of the last micro-batch over the average size in its step."""
    settings = position.curriculum.settings
    unit = settings.sampling.loss
    batches = position.batcher.shape.batches_per_step
    differ_in_size = unit == "tokens" or settings.has_uneven_batches
    if unit == "weighted" or batches == 1 or not differ_in_size or not position.last_batch:
        return 1.0
    if unit is None:
        raise unnamed_loss_error(settings.origin, batches)
    counts = position.batcher.counts
    if unit == "rows":
        return len(position.last_batch) * batches / counts.samples_in_step
    tokens = int(delivered_lengths(position.source, np.array(position.last_batch)).sum())
    return tokens * batches / counts.tokens_in_step if counts.tokens_in_step else 1.0


def unnamed_loss_error(origin: str, batches: int) -> ConfigError:
    return ConfigError(
        f"{origin} has no data_sampling.loss, and a step's {batches} micro-batches differ in size. An average of "
        "their mean losses would favour the small ones.",
        'Set loss to what yours is a mean over: "rows" or "tokens". If you weight it yourself, set "weighted".',
    )
