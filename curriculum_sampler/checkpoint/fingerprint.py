"""Saying how the run of a saved state differs from this one, and whether the user has allowed that."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from curriculum_sampler.errors import OVERRIDE, CheckpointError, ConfigError, mismatch_error, show, suggest
from curriculum_sampler.pool.curriculum import Curriculum

CHANGES = ("schedule", "mixture")
# These say what a metric's thresholds mean, so they are no part of its schedule.
_MEANING = {"difficulty_type": None, "clustering_type": None, "easy": "low"}


def allowed_changes(words: object, curriculum: Curriculum) -> frozenset[str]:
    words = [words] if isinstance(words, str) else words
    if not isinstance(words, Iterable) or isinstance(words, Mapping):
        raise ConfigError(f"allow_changes is {show(words)}.", 'Give a set of words, such as {"schedule"}.')
    for word in (listed := list(words)):
        if not isinstance(word, str) or word not in CHANGES:
            raise ConfigError(f"allow_changes has {show(word)}, which is no known change.", suggest(word, CHANGES))
    curriculum.settings.refuse_under_deepspeed_order(["allow_changes"] * bool(listed))
    return frozenset(listed)


def schedule_changes(saved: Mapping[str, Any], curriculum: Curriculum, allowed: frozenset[str]) -> list[str]:
    """From a decoded state. Any other difference is an error, and so are these unless they are allowed."""
    there, here = saved["fingerprint"], curriculum.fingerprint
    refused = [
        f"{label} is {there[key]} in the checkpoint and {here[key]} here"
        for key, label in (("seed", "the seed"), ("num_samples", "the dataset's size (num_samples)"))
        if there[key] != here[key]
    ]
    refused += _order_faults(saved["source"]["order"], curriculum)
    old, new = json.loads(there["schedules"]), json.loads(here["schedules"])
    if old.keys() != new.keys():
        raise mismatch_error(
            [*refused, f"the scheduled metrics are {list(old)} in the checkpoint and {list(new)} here"]
        )
    changes: list[str] = []
    for name in old:
        before, now = _MEANING | old[name], _MEANING | new[name]
        for key in before | now:
            if before.get(key) != now.get(key):
                (refused if key in _MEANING else changes).append(
                    f"the schedule of {name!r} has {key} {show(before.get(key))} in the checkpoint and "
                    f"{show(now.get(key))} here"
                )
    if changes and curriculum.has_shares and (run := saved["cursor"]["run_steps"]) not in (0, curriculum.run_steps):
        changes.append(f"shares are of a run of {run:,} steps in the checkpoint and {curriculum.run_steps:,} here")
    old, new = json.loads(there["indexes"]), json.loads(here["indexes"])
    refused += [f"the index (scores) of {name!r} has other content" for name in old if old[name] != new.get(name)]
    if refused or (changes and saved["source"]["order"] == "deepspeed" and "schedule" not in allowed):
        raise mismatch_error(refused + changes)
    if changes and "schedule" not in allowed:
        remedy = 'To go on under the new schedule, each cluster from its place, load with allow_changes={"schedule"}.'
        raise CheckpointError(mismatch_error(changes).cause, f"{remedy} {OVERRIDE}")
    return changes


def _order_faults(saved: str, curriculum: Curriculum) -> Iterator[str]:
    """A run keeps the order of its checkpoint, where that order keeps what the config asks for."""
    if saved != curriculum.order and "once" in (saved, curriculum.order):
        yield f'the order is "{saved}" in the checkpoint and "{curriculum.order}" here'
    elif saved == "deepspeed":
        yield from deepspeed_order_faults(curriculum)


def deepspeed_order_faults(curriculum: Curriculum) -> list[str]:
    additions = ", ".join(curriculum.additions)
    return [f'the checkpoint is in the "deepspeed" order, which has no {additions}'] * bool(additions)
