"""Works out what the sampler hears of a generation's rewards."""

from collections.abc import Sequence

import torch

from curriculum_sampler.errors import ConfigError, show, suggest
from curriculum_sampler.integrations.common import SamplerView


def check_reward_name(name: object, known: Sequence[str]) -> None:
    if known.count(name) > 1:
        raise ConfigError(f"curriculum_reward is {show(name)}, and several rewards go by that name.", "Rename one.")
    if name not in known:
        raise ConfigError(f"curriculum_reward is {show(name)}, which is no reward function.", suggest(name, known))


def combined_rewards(by_function: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Give each row's reward. It is NaN where no function gave one."""
    rewards = (by_function * factors.to(by_function.device)).nansum(dim=1)
    return rewards.masked_fill(by_function.isnan().all(dim=1), torch.nan)


def mean_rewards(view: SamplerView, rewards: torch.Tensor, ids: Sequence[int] | None) -> dict[str, float]:
    """Give the mean for each metric. Given the rows' ids, a source's own metric hears only its rows, if it has any."""
    means = dict.fromkeys(view.adaptive_metrics, rewards.nanmean().item())
    if ids is None:
        return means
    for metric, source in view.sources_of_adaptive_metrics.items():
        is_own = torch.as_tensor(view.are_from(source, ids), device=rewards.device)
        if is_own.any():
            means[metric] = rewards[is_own].nanmean().item()
        else:
            del means[metric]
    return means


def share_of_equal_groups(rewards: torch.Tensor, generations: int) -> float:
    """Give the share of prompts whose completions all got one reward, and so give no gradient."""
    by_prompt = rewards.view(-1, generations)
    lowest = by_prompt.nan_to_num(torch.inf).amin(dim=1)
    highest = by_prompt.nan_to_num(-torch.inf).amax(dim=1)
    return (lowest >= highest).float().mean().item()
