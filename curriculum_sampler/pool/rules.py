"""What decides a run's batches besides its config and its data."""

from typing import NamedTuple

from curriculum_sampler.plans.truncation import Truncation


class Rules(NamedTuple):
    truncation: Truncation | None = None
    generations: int | None = None  # the rows that a batch has of each prompt
