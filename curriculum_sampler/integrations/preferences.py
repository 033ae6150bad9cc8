"""TRL's trainers on preferences, with micro-batches that differ in size, as under a token budget or in a short step.

TRL takes the mean over a micro-batch's samples, and gathers figures per row from every rank. Both assume equal sizes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.integrations.columns import lengths_in
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.files import Array

ROWS_PER_PAIR = 2
_ROWS_PER_SAMPLE = {"DPOTrainer": ROWS_PER_PAIR, "RewardTrainer": ROWS_PER_PAIR, "KTOTrainer": 1}

# Each of these mixes the pairs of a micro-batch, so no weight per micro-batch gives the loss of the whole step.
_LOSSES_OVER_A_BATCH = ("aot", "aot_unpaired", "sft")


def rows_per_preference(trainer: object) -> int | None:
    """In a collated batch. None for a trainer of another kind."""
    names = [base.__name__ for base in type(trainer).__mro__ if base.__module__.startswith("trl.")]
    return next((rows for name, rows in _ROWS_PER_SAMPLE.items() if name in names), None)


def pair_lengths(dataset: Any, max_length: int | None) -> Array | None:
    """What each pair costs: two rows, padded to the longer. There are none where only the collator makes tokens."""
    if "chosen_ids" not in dataset.column_names:
        return None
    longer_answer = np.maximum(lengths_in(dataset, "chosen_ids"), lengths_in(dataset, "rejected_ids"))
    prompt = lengths_in(dataset, "prompt_ids") if "prompt_ids" in dataset.column_names else 0
    longer_row = np.clip(prompt + longer_answer, 0, max_length)
    costs: Array = ROWS_PER_PAIR * longer_row.astype(np.int64)
    return costs


def check_losses_are_per_pair(loss_types: list[str]) -> None:
    for loss_type in loss_types:
        if loss_type in _LOSSES_OVER_A_BATCH:
            raise ConfigError(
                f"loss_type {loss_type!r} is no mean over pairs, so it needs micro-batches of one size.",
                'Use another loss, or batches of a fixed size with last_step "fill".',
            )


def weight_of(samples: int, sampler: CurriculumSampler) -> float:
    """For a mean over this many samples, in a step whose micro-batches are then averaged."""
    return samples * sampler.gradient_accumulation_steps * sampler.world_size / sampler.samples_in_step


@contextmanager
def gathering_uneven_rows(accelerator: Any) -> Iterator[None]:
    """In here, the ranks may give `accelerator.gather` different numbers of rows."""
    gather: Callable[[Any], Any] = accelerator.gather

    def gather_rows(figures: Any) -> Any:
        if accelerator.num_processes == 1 or not torch.is_tensor(figures) or figures.ndim == 0:
            return gather(figures)
        counts = gather(torch.tensor([len(figures)], device=figures.device)).tolist()
        filler = figures.new_zeros(max(counts) - len(figures), *figures.shape[1:])
        padded = torch.cat([figures, filler])
        by_rank = gather(padded).split(max(counts))
        return torch.cat([rows[:count] for rows, count in zip(by_rank, counts, strict=True)])

    accelerator.gather = gather_rows
    try:
        yield
    finally:
        del accelerator.gather
