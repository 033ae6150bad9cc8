"""Short forms of common configs. Each gives a plain dict, to print, save or edit."""

from typing import Any

from curriculum_sampler.config.orders import ONCE, SORTED, OrderKind
from curriculum_sampler.config.settings import load_settings
from curriculum_sampler.errors import ConfigError, show


def one_pass(
    *metrics: str,
    easy: str = "low",
    start: float = 0.5,
    ramp: int | str = "20%",
    num_epochs: int = 1,
    seed: int | None = None,
    max_tokens: int | None = None,
    cost: str | None = None,
) -> dict[str, Any]:
    """A config that visits every sample in each epoch, the easy ones sooner.

    Args:
        metrics: The names under which the sampler gets its `scores`.
        easy: "low" or "high": which scores come first.
        start: The fraction of the samples that is admitted at the first step.
        ramp: The step, or the share of the run, by which all are admitted.
        num_epochs: The length of the run, where no framework has a count of its own.
        seed: Without one, a framework's seed or the default decides the order.
        max_tokens: A token budget for each micro-batch, in place of a batch size. The sampler then needs `lengths`.
        cost: What a batch costs of that budget: "padded", the default, or "packed".
    """
    if not metrics or not all(isinstance(name, str) for name in metrics):
        raise ConfigError(f"one_pass got {show(metrics)}.", 'Give the name of each metric, as in one_pass("length").')
    ramps = {name: _quantile_ramp(easy, start, ramp) for name in metrics}
    return _checked_config("one_pass", ONCE, ramps, num_epochs, seed, _budget(max_tokens, cost))


def sorted_pass(
    metric: str,
    easy: str = "low",
    num_epochs: int = 1,
    seed: int | None = None,
    *,
    max_tokens: int | None = None,
    cost: str | None = None,
) -> dict[str, Any]:
    """A config that visits every sample in each epoch, in the order of its score. Ties are shuffled, anew each time.

    Args:
        metric: The name under which the sampler gets its `scores`.
        easy: "low" or "high": which scores come first.
        num_epochs: The length of the run, where no framework has a count of its own.
        seed: Without one, a framework's seed or the default decides the order of ties.
        max_tokens, cost: As for `one_pass`.
    """
    if not isinstance(metric, str):
        raise ConfigError(f"sorted_pass got {show(metric)}.", 'Give the name of a metric, as in sorted_pass("level").')
    all_admitted = {
        "difficulty_type": "quantile",
        "easy": easy,
        "min_difficulty": 1,
        "max_difficulty": 1,
        "schedule_type": "fixed_discrete",
        "schedule_config": {"difficulty": [1], "max_step": []},
    }
    return _checked_config("sorted_pass", SORTED, {metric: all_admitted}, num_epochs, seed, _budget(max_tokens, cost))


def _budget(max_tokens: int | None, cost: str | None) -> dict[str, Any]:
    """Give the keys that it adds to `data_sampling`."""
    if max_tokens is None:
        if cost is not None:
            raise ConfigError(f"cost is {show(cost)}, and there is no max_tokens.", "Give both, or neither.")
        return {}
    keys = {"enabled": True, "max_tokens": max_tokens}
    return {"dynamic_batching": keys if cost is None else keys | {"cost": cost}}


def _checked_config(
    origin: str, order: OrderKind, metrics: dict[str, Any], num_epochs: int, seed: int | None, budget: dict[str, Any]
) -> dict[str, Any]:
    learning = {"enabled": True, "order": order.name, "curriculum_metrics": metrics}
    section: dict[str, Any] = {"enabled": True}
    if seed is not None:
        section["seed"] = seed
    section["data_sampling"] = {"enabled": True, "num_epochs": num_epochs, "curriculum_learning": learning, **budget}
    config = {"data_efficiency": section}
    load_settings(config, origin)  # so that a bad argument fails here
    return config


def _quantile_ramp(easy: str, start: float, ramp: int | str) -> dict[str, Any]:
    return {
        "difficulty_type": "quantile",
        "easy": easy,
        "min_difficulty": start,
        "max_difficulty": 1,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": ramp, "difficulty_step": 0.01},
    }
