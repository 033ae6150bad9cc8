"""What each adaptive metric hears of a generation's rewards."""

from collections.abc import Sequence

import numpy as np
import torch

from curriculum_sampler.errors import ConfigError, show, suggest
from curriculum_sampler.pool.curriculum import Curriculum


def check_reward_name(name: object, known: Sequence[str]) -> None:
    if known.count(name) > 1:
        raise ConfigError(f"curriculum_reward is {show(name)}, and several rewards go by that name.", "Rename one.")
    if name not in known:
        raise ConfigError(f"curriculum_reward is {show(name)}, which is no reward function.", suggest(name, known))


def weighted_rewards(by_function: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Per row. It is NaN where no function gave one."""
    rewards = (by_function * weights.to(by_function.device)).nansum(dim=1)
    return rewards.masked_fill(by_function.isnan().all(dim=1), torch.nan)


def sources_of_adaptive_metrics(curriculum: Curriculum) -> dict[str, str]:
    """For those that belong to one source."""
    mixture = curriculum.settings.mixture
    if mixture is None:
        return {}
    owners = {metric: source for source in mixture.sources for metric in mixture.own_metrics(source) or ()}
    return {metric: source for metric, source in owners.items() if metric in curriculum.adaptive}


def mean_rewards(curriculum: Curriculum, rewards: torch.Tensor, ids: Sequence[int] | None) -> dict[str, float]:
    """By metric. Given the rows' ids, a source's own metric hears only its rows, and nothing if it has none."""
    means = dict.fromkeys(curriculum.adaptive, rewards.nanmean().item())
    layout = curriculum.layout
    if ids is None or layout is None:
        return means
    row_sources = layout.sources_of(np.array(ids))
    for metric, source in sources_of_adaptive_metrics(curriculum).items():
        is_own = torch.as_tensor(row_sources == layout.numbers[source], device=rewards.device)
        if is_own.any():
            means[metric] = rewards[is_own].nanmean().item()
        else:
            del means[metric]
    return means
