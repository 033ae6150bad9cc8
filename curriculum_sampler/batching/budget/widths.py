"""The room that each sample takes in a batch, where that is not its number of tokens.

An encoder-decoder batch costs its rows times the longest input plus the longest labels, and those may be of two
samples. So a row is split between the sides in one proportion, and a sample's width is that of the narrowest row that
holds both of its sides. The widest sample of a batch then covers both maxima.
"""

import numpy as np

from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.index.token_counts import TokenCounts
from curriculum_sampler.support.files import Array, spots

_PARTS = 64  # of a row
_MEASURED = 2**14  # samples, to choose the proportion
_RUN = 64


def widths_of(counts: TokenCounts, keys: DynamicBatching) -> Array:
    if not counts.are_pairs:
        return counts.of_inputs
    multiple = keys.pad_to_multiple_of if keys.cost == "padded" else 1
    inputs, labels = (side.astype(np.int64) + -side.astype(np.int64) % multiple for side in counts.widths)
    alone: Array = inputs + labels
    if keys.cost == "packed":
        return alone
    some_inputs, some_labels = (spots(side, _MEASURED, _RUN) for side in (inputs, labels))
    input_parts = min(range(1, _PARTS), key=lambda parts: _row_for(some_inputs, some_labels, parts).sum())
    among_others = np.minimum(_row_for(inputs, labels, input_parts), keys.usable_tokens)
    return np.asarray(np.maximum(alone, among_others))


def _row_for(inputs: Array, labels: Array, input_parts: int) -> Array:
    label_parts = _PARTS - input_parts
    for_inputs = (inputs * _PARTS + input_parts - 1) // input_parts
    for_labels = (labels * _PARTS + label_parts - 1) // label_parts
    return np.asarray(np.maximum(for_inputs, for_labels))
