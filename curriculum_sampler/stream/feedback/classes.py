"""Turns the results of a step's rows into each sample's class."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from curriculum_sampler.config.results import SampleResults
from curriculum_sampler.order.learning import FAILED, MIXED, SOLVED, Outcomes
from curriculum_sampler.support.files import Array

# A result that equals a bound counts as at it, even if it was a float32 or is a mean of several.
_ROUNDING = 2.0**-23


def classes_of(results: Array, bounds: SampleResults) -> Array:
    classes = np.full(len(results), MIXED, np.uint8)
    classes[results <= bounds.failed_at + _ROUNDING * abs(bounds.failed_at)] = FAILED
    classes[results >= bounds.solved_at - _ROUNDING * abs(bounds.solved_at)] = SOLVED
    return classes


class Judged(NamedTuple):
    """The distinct samples of a step, ascending."""

    samples: Array
    means: Array
    classes: Array


def judge(ids: ArrayLike, results: ArrayLike, bounds: SampleResults) -> Judged:
    """Rows that differ have a gradient, whatever their mean. Rows that are equal have none."""
    samples, sample_of_row, rows = np.unique(np.asarray(ids, np.int64), return_inverse=True, return_counts=True)
    values = np.asarray(results, np.float64)
    means = np.bincount(sample_of_row, values) / rows
    classes = classes_of(means, bounds)

    own_means = means[sample_of_row]
    is_off_its_mean = np.abs(values - own_means) > _ROUNDING * np.abs(own_means)
    differs = np.bincount(sample_of_row, is_off_its_mean) > 0
    classes[(rows > 1) & ~differs & (classes == MIXED)] = FAILED
    if not bounds.has_given_bounds:
        classes[differs] = MIXED
    return Judged(samples, means, classes)


def outcomes_on(step: int, ids: ArrayLike, results: ArrayLike, excluded: ArrayLike, bounds: SampleResults) -> Outcomes:
    judged = judge(ids, results, bounds)
    return Outcomes(step, judged.samples, judged.classes, np.asarray(excluded, np.int64))
