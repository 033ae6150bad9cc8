"""Measuring the batch that a collator made against the token budget. Collators pad, double and add tokens."""

import math
from collections.abc import Mapping
from typing import Any

from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.errors import ConfigError

COUNT_ALL_TOKENS = "If the collator adds tokens, count them in lengths, or set dynamic_batching.pad_to_multiple_of."
_SIDES_OF_A_PAIR = ("chosen_input_ids", "rejected_input_ids")


def over_budget(batch: Any, budget: DynamicBatching, most_tokens: int, remedy: str) -> ConfigError | None:
    """What to say of a batch whose `input_ids` hold more than `most_tokens`."""
    shape = _shape_of_tokens(batch)
    if shape is None or math.prod(shape) <= most_tokens:
        return None
    sizes = " x ".join(f"{size:,}" for size in shape)
    problem = (
        f"The collator made input_ids of {sizes}, which is {math.prod(shape):,} tokens, "
        f"and max_tokens is {budget.max_tokens:,}."
    )
    has_several_rows = len(shape) > 1 and shape[0] > 1
    if budget.cost == "packed" and has_several_rows:
        return ConfigError(problem, 'The cost "packed" needs a padding-free collator. Use one, or the cost "padded".')
    return ConfigError(
        problem, f"The lengths must be those of the rows that are trained on, special tokens included. {remedy}"
    )


def _shape_of_tokens(batch: Any) -> tuple[int, ...] | None:
    """Only the name `input_ids` says that a tensor holds tokens. Of `(inputs, labels)`, the inputs are looked at."""
    if isinstance(batch, tuple | list) and batch and not hasattr(batch, "input_ids"):
        batch = batch[0]
    if isinstance(batch, Mapping) and all(hasattr(batch.get(key), "shape") for key in _SIDES_OF_A_PAIR):
        sides = [batch[key] for key in _SIDES_OF_A_PAIR]  # which are stacked before the model gets them
        return sum(len(side) for side in sides), max(side.shape[-1] for side in sides)
    input_ids = batch.get("input_ids") if isinstance(batch, Mapping) else getattr(batch, "input_ids", None)
    if input_ids is None or getattr(input_ids, "is_nested", False):  # a nested tensor has no one shape
        return None
    return tuple(input_ids.shape) if hasattr(input_ids, "shape") else None
