"""Mends a state of format 1 whose generator was replaced by NumPy's global one. That format has no second copy."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from curriculum_sampler.config.orders import ORDERS
from curriculum_sampler.order.journal import Journal
from curriculum_sampler.order.shuffle.generator import RngState, advanced, seed_state


def is_plausible(state: Mapping[str, Any]) -> bool:
    """Tell whether one of our states hangs together. Its checksum cannot tell, since that covers the generator."""
    schedules = json.loads(state["fingerprint"]["schedules"])
    indexes = json.loads(state["fingerprint"]["indexes"])
    return (
        _counts_are_plausible(state)
        and _difficulties_are_plausible(state["current_difficulties"], schedules, indexes)
        and _clusters_are_plausible(state, cuts_at_once=max(1, len(indexes)))
        and _order_is_plausible(state)
    )


def _counts_are_plausible(state: Mapping[str, Any]) -> bool:
    counts = [state[key] for key in ("curriculum_step", "epoch", "epoch_samples", "step_samples")]
    step_size = state["global_batch_size"]
    # With no cluster yet, no step can have begun.
    step_samples_bound = step_size if len(state["cluster_sizes"]) else min(1, step_size)
    return bool(
        0 <= min(counts) <= max(counts) <= state["consumed_samples"] < 2**62
        and state["fingerprint"]["seed"] >= 0
        and state["step_samples"] < step_samples_bound
    )


def _difficulties_are_plausible(
    difficulties: Mapping[str, Any], schedules: Mapping[str, Any], indexes: Mapping[str, Any]
) -> bool:
    names_agree = schedules.keys() == difficulties.keys() and indexes.keys() <= difficulties.keys()
    return names_agree and all(abs(value) <= 2**63 for value in difficulties.values())


def _clusters_are_plausible(state: Mapping[str, Any], cuts_at_once: int) -> bool:
    cuts = state["cluster_cuts"]
    draws = state["cluster_draws"]
    return bool(
        max(cuts, default=0) <= state["fingerprint"]["num_samples"]
        and len(cuts) % cuts_at_once == 0
        and max(draws, default=0) <= state["consumed_samples"] + state["global_batch_size"]
        and len(draws) == len(state["cluster_sizes"])
    )


def _order_is_plausible(state: Mapping[str, Any]) -> bool:
    """The "keyed" order has a key per cluster, and the "deepspeed" order a journal instead."""
    journal = state["journal"]
    key_count = len(state["cluster_keys"])
    order = ORDERS.get(state["order"])
    if order is None or not order.is_in_deepspeed_configs:
        return False
    if not journal:
        return not order.is_deepspeeds and key_count == len(state["cluster_sizes"])
    return order.is_deepspeeds and key_count == 0 and bool(Journal.parse(journal).text == journal)


def keyed_generators(state: Mapping[str, Any]) -> Iterator[RngState]:
    """Yield where a keyed run's generator may stand, the likeliest first: it has drawn once per slot and per key.

    A plain shuffle draws a key per epoch. Otherwise a new cluster draws one, and a split, which adds one cluster,
    draws two. Each cut in the history brought at most one cluster that was no split.
    """
    left_in_step = -state["step_samples"] % state["global_batch_size"]  # drawn, but not yet delivered
    slots = state["consumed_samples"] + left_in_step
    if state["current_difficulties"]:
        clusters = len(state["cluster_sizes"])
        most_keys = 2 * clusters
        fewest_keys = max(clusters, most_keys - len(state["cluster_cuts"]))
    else:
        epochs_begun = state["epoch"] + 1 if state["epoch_samples"] else state["epoch"]
        fewest_keys = most_keys = epochs_begun
    start = seed_state(state["fingerprint"]["seed"])
    return (advanced(start, slots + keys) for keys in range(fewest_keys, most_keys + 1))
