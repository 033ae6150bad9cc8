"""Measuring the batch that a collator made against the token budget. Collators pad, double and add tokens."""

from collections.abc import Mapping
from typing import Any

import torch

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.stream.batchers.budget.budget import Budget
from curriculum_sampler.support.numbers import divided_up


def over_budget(batch: Any, budget: Budget) -> ConfigError | None:
    """What to say of a batch whose `input_ids` cost more than the budget allows."""
    input_ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(input_ids, torch.Tensor) or input_ids.numel() <= _most_cells(budget):
        return None
    shape = " x ".join(f"{size:,}" for size in input_ids.shape)
    problem = (
        f"The collator made input_ids of {shape}, which is {input_ids.numel():,} tokens, "
        f"and max_tokens is {budget.keys.max_tokens:,}."
    )
    if not budget.packer.is_padded and input_ids.ndim > 1 and len(input_ids) > 1:
        return ConfigError(problem, 'The cost "packed" needs a padding-free collator. Use one, or the cost "padded".')
    return ConfigError(
        problem,
        "The lengths must be those of the rows that are trained on, special tokens included. "
        "Leave out curriculum_lengths and metrics_path, so that the trainer's own rows are measured. "
        "If the collator adds tokens, count them in curriculum_lengths, or set dynamic_batching.pad_to_multiple_of.",
    )


def _most_cells(budget: Budget) -> int:
    if budget.keys.too_long != "alone":
        return budget.keys.max_tokens or 0
    multiple = budget.keys.pad_to_multiple_of
    return max(budget.keys.max_tokens or 0, divided_up(budget.longest, multiple) * multiple)
