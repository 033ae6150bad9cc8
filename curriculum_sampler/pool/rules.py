"""What decides a run's batches besides its config and its data."""

from typing import NamedTuple

from curriculum_sampler.pool.truncation import Truncation


class Rules(NamedTuple):
    is_corrected: bool = False  # it follows the rules of format 3, and writes that format
    keeps_old_batches: bool = False  # it goes on from an older format, and nobody has asked for the corrections
    truncation: Truncation | None = None
    generations: int | None = None  # the rows that a batch has of each prompt
