"""The visits that `sample_weights` lead to, over the whole run."""

from typing import Any

import numpy as np

from curriculum_sampler.support.files import Array

_MOST_GROUPS = 10


def visits_by_weight(weights: Array, visits: Array, num_samples: int) -> list[dict[str, Any]]:
    """Give a row for each weight, or for each tenth of the samples where there are many weights.

    The arrays may be those of a scaled-down copy of data that has `num_samples`.
    """
    highest = np.unique(weights)
    if len(highest) > _MOST_GROUPS:
        tenths = np.quantile(weights, np.arange(1, _MOST_GROUPS + 1) / _MOST_GROUPS, method="inverted_cdf")
        highest = np.union1d(tenths, highest[highest == 0])
    groups = highest.searchsorted(weights)
    rows = []
    for number, weight in enumerate(highest.tolist()):
        is_own = groups == number
        own_visits = visits[is_own]
        rows.append(
            {
                "lowest_weight": weights[is_own].min().item(),
                "highest_weight": weight,
                "samples": round(len(own_visits) * num_samples / len(weights)),
                "mean_visits": float(own_visits.mean()),
                "most_visits": float(own_visits.max()),
            }
        )
    return rows
