"""From the results of a step's rows to each sample's class."""

import numpy as np
from numpy.typing import ArrayLike

from curriculum_sampler.config.results import SampleResults
from curriculum_sampler.stream.sources.learning import FAILED, MIXED, SOLVED, Verdicts
from curriculum_sampler.support.files import Array

# A result that equals a bound counts as at it, even if it was a float32 or is a mean of several.
_ROUNDING = 2.0**-23


def classes_of(results: Array, bounds: SampleResults) -> Array:
    classes = np.full(len(results), MIXED, np.uint8)
    classes[results <= bounds.failed_at + _ROUNDING * abs(bounds.failed_at)] = FAILED
    classes[results >= bounds.solved_at - _ROUNDING * abs(bounds.solved_at)] = SOLVED
    return classes


def means_by_sample(ids: ArrayLike, results: ArrayLike) -> tuple[Array, Array]:
    """The distinct ids, ascending, and the mean result of each."""
    samples, sample_of_row = np.unique(np.asarray(ids, np.int64), return_inverse=True)
    sums = np.bincount(sample_of_row, np.asarray(results, np.float64))
    return samples, sums / np.bincount(sample_of_row)


def verdicts_on(step: int, ids: ArrayLike, results: ArrayLike, excluded: ArrayLike, bounds: SampleResults) -> Verdicts:
    samples, means = means_by_sample(ids, results)
    return Verdicts(step, samples, classes_of(means, bounds), np.asarray(excluded, np.int64))
