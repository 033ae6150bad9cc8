"""Holds what decides a run's batches besides its config and its data."""

from typing import NamedTuple

from curriculum_sampler.plans.truncation import Truncation


class Scale(NamedTuple):
    """Says how much of a run each part of its scaled-down copy stands for."""

    steps: int = 1
    batch: int = 1

    @property
    def amounts(self) -> int:
        """Give the scale of samples and tokens."""
        return self.steps * self.batch


class Rules(NamedTuple):
    truncation: Truncation | None = None
    generations: int | None = None  # the rows that a batch has of each prompt
    scale: Scale = Scale()
