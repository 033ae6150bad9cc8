"""States that hold NumPy's global generator where the sampler's should be, as DeepSpeed's did before 0.20.2."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from curriculum_sampler.stream.shuffle.generator import RngState, advanced, seed_state
from curriculum_sampler.stream.sources.journal import Journal

OUR_LEGACY_WARNING = (
    "This legacy checkpoint holds NumPy's global RNG state as np_rng_state, not the sampler's generator. The step and "
    "the cluster positions are restored, and the generator is worked out again from the seed. The order from here on "
    "may differ only if the run was ever loaded with strict=False, or the state is damaged, which cannot be ruled out "
    "without its generator. Checkpoints saved from now on resume exactly."
)


def is_global_rng_state(value: object) -> bool:
    """Whether this is what `np.random.get_state` returns, in either of its forms."""
    if isinstance(value, Mapping):
        return str(value.get("bit_generator")) == "MT19937"
    return isinstance(value, list | tuple) and len(value) == 5 and str(value[0]) == "MT19937"


def is_plausible(state: Mapping[str, Any]) -> bool:
    """Whether one of our states hangs together. Its checksum cannot tell, since that covers the generator."""
    fingerprint, journal, clusters = state["fingerprint"], state["journal"], len(state["cluster_sizes"])
    schedules, indexes = json.loads(fingerprint["schedules"]), json.loads(fingerprint["indexes"])
    consumed, total = state["consumed_samples"], state["global_batch_size"]
    counts = [state[key] for key in ("curriculum_step", "epoch", "epoch_samples", "step_samples")]
    return (
        0 <= min(counts) <= max(counts) <= consumed < 2**62
        and fingerprint["seed"] >= 0
        and state["step_samples"] < (total if clusters else min(1, total))
        and schedules.keys() == state["current_difficulties"].keys() >= indexes.keys()
        and all(abs(value) <= 2**63 for value in state["current_difficulties"].values())
        and max(state["cluster_cuts"], default=0) <= fingerprint["num_samples"]
        and len(state["cluster_cuts"]) % max(1, len(indexes)) == 0
        and max(state["cluster_draws"], default=0) <= consumed + total
        and (len(state["cluster_draws"]), len(state["cluster_keys"])) == (clusters, 0 if journal else clusters)
        and state["order"] == ("deepspeed" if journal else "keyed")
        and (not journal or Journal.parse(journal).text == journal)
    )


def keyed_generators(state: Mapping[str, Any]) -> Iterator[RngState]:
    """Where the generator of a keyed run may stand, the likeliest first: it has drawn once per slot and per key.

    A plain shuffle draws a key per epoch. Otherwise a new cluster draws one, and a split, which adds one cluster,
    draws two. Each cut in the history brought at most one cluster that was no split.
    """
    slots = state["consumed_samples"] + -state["step_samples"] % state["global_batch_size"]
    clusters = len(state["cluster_sizes"])
    if state["current_difficulties"]:
        keys = range(max(clusters, 2 * clusters - len(state["cluster_cuts"])), 2 * clusters + 1)
    else:
        keys = range(begun := state["epoch"] + bool(state["epoch_samples"]), begun + 1)
    start = seed_state(state["fingerprint"]["seed"])
    return (advanced(start, slots + count) for count in keys)
