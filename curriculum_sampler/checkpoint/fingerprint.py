"""Saying how the run of a saved state differs from this one, and whether the user has allowed that."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from curriculum_sampler.errors import (
    CheckpointError,
    ConfigError,
    mismatch_error,
    override_remedy,
    show,
    suggest,
    wording_in_force,
)
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.layout import listing
from curriculum_sampler.pool.mixture import MixedCurriculum
from curriculum_sampler.stream.feedback.pace import has_set_weights
from curriculum_sampler.stream.sources.members import changed_sources

CHANGES = ("schedule", "mixture", "format")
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


def changes_from(saved: Mapping[str, Any], curriculum: Curriculum, allowed: frozenset[str]) -> dict[str, list[str]]:
    """From a decoded state, by the word that allows them. Any other difference is an error, as are those not allowed.

    A source's changed data comes first, since that also moves the natural weights and an epoch's length.
    """
    there, here = saved["fingerprint"], curriculum.fingerprint
    is_mixed = "mixture" in there and "mixture" in here
    if is_mixed and (faults := changed_sources(cast(MixedCurriculum, curriculum), saved["source"])):
        raise mismatch_error(faults)
    labels = {"seed": "the seed"} | ({} if is_mixed else {"num_samples": "the dataset's size (num_samples)"})
    refused = [
        f"{label} is {there[key]} in the checkpoint and {here[key]} here"
        for key, label in labels.items()
        if there[key] != here[key]
    ]
    refused += _order_faults(saved["source"]["order"], curriculum)
    changes = {"schedule": [], "mixture": list(_mixture_changes(there["mixture"], here["mixture"])) if is_mixed else []}
    old, new = json.loads(there["schedules"]), json.loads(here["schedules"])
    if old.keys() != new.keys() and not changes["mixture"]:
        raise mismatch_error(
            [*refused, f"the scheduled metrics are {list(old)} in the checkpoint and {list(new)} here"]
        )
    for name in filter(new.__contains__, old):
        before, now = _MEANING | old[name], _MEANING | new[name]
        for key in before | now:
            if before.get(key) != now.get(key):
                (refused if key in _MEANING else changes["schedule"]).append(
                    f"the schedule of {name!r} has {key} {show(before.get(key))} in the checkpoint and "
                    f"{show(now.get(key))} here"
                )
    then, delay = saved["cursor"]["feedback_delay"], curriculum.settings.sampling.feedback_delay
    if then not in (0, delay) and (saved["cursor"]["levels"] or has_set_weights(saved["cursor"])):
        word = "schedule" if saved["cursor"]["levels"] else "mixture"
        changes[word].append(f"feedback_delay is {then} in the checkpoint and {delay} here")
    if outdates_set_weights(saved, curriculum):
        changes["mixture"].append("the config's weights replace those that set_weights gave")
    changes = {word: found for word, found in changes.items() if found}
    if changes and curriculum.has_shares and (run := saved["cursor"]["run_steps"]) not in (0, curriculum.run_steps):
        changes[max(changes)].append(
            f"shares are of a run of {run:,} steps in the checkpoint and {curriculum.run_steps:,} here"
        )
    old, new = json.loads(there["indexes"]), json.loads(here["indexes"])
    refused += [f"the index (scores) of {name!r} has other content" for name in old if old[name] != new.get(name)]
    listed = [each for found in changes.values() for each in found]
    if refused or (changes and saved["source"]["order"] == "deepspeed" and "schedule" not in allowed):
        raise mismatch_error(refused + listed)
    if changes.keys() - allowed:
        words = ", ".join(f'"{word}"' for word in changes)
        go_on = f"To go on under the new {' and '.join(changes)}, each cluster from its place"
        remedy = f"{go_on}, {wording_in_force().load_allowing}{{{words}}}. {override_remedy()}"
        raise CheckpointError(mismatch_error(listed).cause, remedy)
    return changes


def outdates_set_weights(saved: Mapping[str, Any], curriculum: Curriculum) -> bool:
    """Whether the config has other sources or weights than the run that set its own."""
    if not has_set_weights(saved["cursor"]) or "mixture" not in curriculum.fingerprint:
        return False
    old, new = (json.loads(each["mixture"]) for each in (saved["fingerprint"], curriculum.fingerprint))
    return any(old[key] != new[key] for key in ("sources", "weights", "unit"))


def _mixture_changes(saved: str, own: str) -> Iterator[str]:
    if saved == own:
        return
    old, new = json.loads(saved), json.loads(own)
    for names, others, verdict in ((old, new, "is gone"), (new, old, "is new")):
        if changed := sorted({*names["sources"]} - {*others["sources"]}):
            yield f"source {listing(changed)} {verdict}"
    if old["sources"] == new["sources"]:
        if old["layout"] != new["layout"]:
            yield "the sources lie elsewhere in the dataset"
        if old["weights"] != new["weights"]:
            yield "the mixture's weights differ"
    for key, label in (("unit", "unit"), ("stages", "[from_step, ramp_steps]"), ("caps", "max_epochs, in samples,")):
        if old[key] != new[key]:
            yield f"the mixture's {label} is {show(old[key])} in the checkpoint and {show(new[key])} here"


def _order_faults(saved: str, curriculum: Curriculum) -> Iterator[str]:
    """A run keeps the order of its checkpoint, where that order keeps what the config asks for."""
    if saved != curriculum.order and "mixture" in (saved, curriculum.order):
        yield f"only {'the checkpoint' if saved == 'mixture' else 'this run'} is a mixture of sources"
    elif saved != curriculum.order and "once" in (saved, curriculum.order):
        yield f'the order is "{saved}" in the checkpoint and "{curriculum.order}" here'
    elif saved == "deepspeed":
        yield from deepspeed_order_faults(curriculum)


def deepspeed_order_faults(curriculum: Curriculum) -> list[str]:
    additions = ", ".join(curriculum.additions)
    return [f'the checkpoint is in the "deepspeed" order, which has no {additions}'] * bool(additions)
