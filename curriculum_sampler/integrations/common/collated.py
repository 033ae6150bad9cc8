"""Measuring the batch that a collator made against the token budget. Collators pad, double and add tokens."""

import math
from collections.abc import Mapping
from typing import Any

from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.errors import ConfigError

COUNT_ALL_TOKENS = "If the collator adds tokens, count them in lengths, or set dynamic_batching.pad_to_multiple_of."
_IGNORED_LABEL = -100
_SIDES_OF_A_PAIR = ("chosen_input_ids", "rejected_input_ids")


def over_budget(
    batch: Any, budget: DynamicBatching, most_tokens: int, remedy: str, has_pairs: bool = False
) -> ConfigError | None:
    """Give the error for a batch whose `input_ids`, with a decoder's `labels`, hold more than `most_tokens`."""
    shape = _shape_of_tokens(batch)
    if shape is None:
        return None
    labels_shape = _shape_of_decoders_labels(batch, shape, has_pairs)
    tokens = math.prod(shape) + (0 if labels_shape is None else math.prod(labels_shape))
    if tokens <= most_tokens:
        return None
    made = f"input_ids of {_in_words(shape)}"
    if labels_shape is not None:
        made += f" and labels of {_in_words(labels_shape)}"
    problem = f"The collator made {made}, which is {tokens:,} tokens, and max_tokens is {budget.max_tokens:,}."
    if labels_shape is not None and not has_pairs:
        return ConfigError(problem, "An encoder and a decoder cost both. Give a pair of lengths for each sample.")
    has_several_rows = len(shape) > 1 and shape[0] > 1
    if budget.cost == "packed" and has_several_rows:
        return ConfigError(problem, 'The cost "packed" needs a padding-free collator. Use one, or the cost "padded".')
    return ConfigError(
        problem, f"The lengths must be those of the rows that are trained on, special tokens included. {remedy}"
    )


def _in_words(shape: tuple[int, ...]) -> str:
    return " x ".join(f"{size:,}" for size in shape)


def _shape_of_decoders_labels(batch: Any, inputs_shape: tuple[int, ...], has_pairs: bool) -> tuple[int, ...] | None:
    """Labels of the inputs' own tokens have their shape, and those of classes are not padded."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if labels is None or getattr(labels, "ndim", 0) != 2:
        return None
    shape = tuple(labels.shape)
    is_padded_by_itself = shape != inputs_shape and bool((labels == _IGNORED_LABEL).any())
    return shape if has_pairs or "decoder_input_ids" in batch or is_padded_by_itself else None


def _shape_of_tokens(batch: Any) -> tuple[int, ...] | None:
    """Give the shape of `input_ids`, the only name that says "tokens". Of `(inputs, labels)`, the inputs count."""
    if isinstance(batch, tuple | list) and batch and not hasattr(batch, "input_ids"):
        batch = batch[0]
    if isinstance(batch, Mapping) and all(hasattr(batch.get(key), "shape") for key in _SIDES_OF_A_PAIR):
        sides = [batch[key] for key in _SIDES_OF_A_PAIR]  # which are stacked before the model gets them
        return sum(len(side) for side in sides), max(side.shape[-1] for side in sides)
    input_ids = batch.get("input_ids") if isinstance(batch, Mapping) else getattr(batch, "input_ids", None)
    if input_ids is None or getattr(input_ids, "is_nested", False):  # a nested tensor has no one shape
        return None
    return tuple(input_ids.shape) if hasattr(input_ids, "shape") else None
