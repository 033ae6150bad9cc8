"""Saying how the run of a saved state differs from this one, and whether the user has allowed that."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

from curriculum_sampler.config.orders import SAVED_ORDERS
from curriculum_sampler.data.contents import Contents
from curriculum_sampler.data.layout import listing
from curriculum_sampler.errors import (
    CheckpointError,
    ConfigError,
    mismatch_error,
    override_remedy,
    show,
    suggest,
)
from curriculum_sampler.order.members import changed_sources, sources_with_other_lengths
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mixture import MIXTURE, MixedCurriculum
from curriculum_sampler.stream.feedback.state import has_set_weights
from curriculum_sampler.stream.position import Position

CHANGES = ("schedule", "mixture", "content", "grow", "format")  # the last names what every load does
# These say what a metric's thresholds mean, so they are no part of its schedule. Each stands with its default.
_MEANING = {"difficulty_type": None, "clustering_type": None, "easy": "low"}
_MIXTURE_LABELS = {
    "unit": "unit",
    "batches": "batches",
    "stages": "[from_step, ramp_steps]",
    "caps": "max_epochs, in samples,",
}


def allowed_changes(words: object, curriculum: Curriculum) -> frozenset[str]:
    words = [words] if isinstance(words, str) else words
    if not isinstance(words, Iterable) or isinstance(words, Mapping):
        raise ConfigError(f"allow_changes is {show(words)}.", 'Give a set of words, such as {"schedule"}.')
    listed = list(words)
    for word in listed:
        if not isinstance(word, str) or word not in CHANGES:
            raise ConfigError(f"allow_changes has {show(word)}, which is no known change.", suggest(word, CHANGES))
    if {"schedule", "mixture", "grow"}.intersection(listed):
        curriculum.settings.refuse_under_deepspeed_order(["allow_changes"])
    return frozenset(listed)


def changes_from(
    saved: Mapping[str, Any], curriculum: Curriculum, allowed: frozenset[str], growth: list[str]
) -> dict[str, list[str]]:
    """List the changes from a decoded state, by the word that allows them. Any that is not allowed is an error.

    Where the data has grown, `growth` says so, and the curriculum is without the new samples.
    """
    try:
        differences = _Differences(saved, curriculum)
    except _Refused as refusal:
        raise _refusal(list(refusal.args), growth) from None
    changes = ({"grow": growth} if growth else {}) | differences.by_word()
    listed = [change for found in differences.by_word().values() for change in found]
    is_unchangeable = _is_deepspeeds(saved["source"]["order"]) and ("schedule" not in allowed or growth)
    if differences.refused or (changes.keys() - {"content"} and is_unchangeable):
        raise _refusal(differences.refused + listed, growth)
    if "content" in changes.keys() - allowed:  # it stands alone, since other lengths also move the natural weights
        raise _not_allowed({word: changes[word] for word in ("grow", "content") if word in changes})
    if changes.keys() - allowed:
        raise _not_allowed(changes)
    return changes


class _Refused(Exception):
    """Carries differences beside which no other is worth naming."""


def _refusal(differences: list[str], growth: list[str]) -> CheckpointError:
    if growth and differences:
        first, *others = differences
        differences = [f"and it has not merely grown, since without the new samples {first}", *others]
    return mismatch_error(growth + differences)


def under_changes(changes: Collection[str]) -> str:
    """Say how a run goes on."""
    others = " and ".join(word for word in changes if word != "grow")
    ways = ["with the new samples" if "grow" in changes else "", f"under a new {others}" if others else ""]
    return " and ".join(filter(None, ways))


def _not_allowed(changes: Mapping[str, list[str]]) -> CheckpointError:
    listed = [change for found in changes.values() for change in found]
    words = ", ".join(f'"{word}"' for word in changes)
    go_on = f"To go on {under_changes(changes)}, each cluster from its place"
    caution = ""
    if "content" in changes:
        caution = (
            " Do so only if samples were edited in place: of other or reordered data, some would be lost or repeated."
        )
    elif "grow" in changes:
        caution = " Do so only if they were added at the end: if others have moved, some would be lost or repeated."
    return CheckpointError(
        mismatch_error(listed).cause,
        lambda wording: f"{go_on}, {wording.load_allowing}{{{words}}}.{caution} {override_remedy(wording)}",
    )


def check_same_data(contents: Contents, saved: Contents, allows_edits: bool) -> None:
    """Compare data that comes after the load with what the state kept of it."""
    differences = contents.differences_from(saved)
    words = [difference.words for difference in differences]
    if not all(difference.is_an_edit for difference in differences):
        raise mismatch_error(words)
    if differences and not allows_edits:
        raise _not_allowed({"content": words})


def check_custom_schedules(position: Position, functions: ScheduleFunctions) -> None:
    """A function has no fingerprint, but it must give the threshold that was in force at the saved step."""
    order = position.order
    if not position.step or not order.pool_size:  # no step was drawn since the passes began
        return
    plan = position.curriculum.plan.with_functions(functions)
    changes = []
    for name in functions:
        saved = position.difficulties[name]
        here = plan.schedules[name](Reading.of_step(position.step))
        # DeepSpeed's own sampler stays at the maximum once it is there.
        may_be_stuck = saved >= plan.metrics[name].max_difficulty and _is_deepspeeds(order.encode()["order"])
        if saved != here and not may_be_stuck:
            changes.append(
                f"at step {position.step:,} the custom schedule of {name!r} gives {saved} in the checkpoint and "
                f"{here} here"
            )
    if changes:
        raise _not_allowed({"schedule": changes})


class _Differences:
    def __init__(self, saved: Mapping[str, Any], curriculum: Curriculum) -> None:
        self._saved = saved
        self._curriculum = curriculum
        self._there = saved["fingerprint"]
        self._here = curriculum.fingerprint
        self.refused: list[str] = []
        self._of_schedule: list[str] = []
        self._of_mixture: list[str] = []
        self._of_content: list[str] = []

        has_results = curriculum.settings.results is not None
        if has_results != (saved["cursor"]["sample_results"] is not None):
            raise _Refused(f"only {'this run' if has_results else 'the checkpoint'} has sample_results")
        are_both_mixed = "mixture" in self._there and "mixture" in self._here
        self._refuse_another("seed", "the seed")
        if are_both_mixed:
            self._compare_mixtures()
        else:
            self._refuse_another("num_samples", "the dataset's size (num_samples)")
        self.refused += _order_faults(saved["source"]["order"], curriculum)
        self._compare_sample_weights()
        self._compare_schedules()
        self._compare_batch_schedules()
        self._compare_sample_results()
        self._compare_feedback()
        self._compare_run_lengths()
        self._compare_indexes()
        if not self.refused:
            self._compare_contents()

    def by_word(self) -> dict[str, list[str]]:
        changes = {"schedule": self._of_schedule, "mixture": self._of_mixture, "content": self._of_content}
        return {word: found for word, found in changes.items() if found}

    def _refuse_another(self, key: str, label: str) -> None:
        if self._there[key] != self._here[key]:
            self.refused.append(f"{label} is {self._there[key]} in the checkpoint and {self._here[key]} here")

    def _parsed(self, key: str) -> tuple[Any, Any]:
        return json.loads(self._there[key]), json.loads(self._here[key])

    def _compare_mixtures(self) -> None:
        """A source's changed data stands alone, since that also moves the natural weights and an epoch's length."""
        mixed = cast(MixedCurriculum, self._curriculum)
        faults = changed_sources(mixed, self._saved["source"])
        if faults:
            raise _Refused(*faults)
        self._of_content += sources_with_other_lengths(mixed, self._saved["source"])
        if self._there["mixture"] != self._here["mixture"]:
            self._of_mixture += _mixture_changes(*self._parsed("mixture"))

    def _compare_sample_weights(self) -> None:
        there, here = (each.get("sample_weights") for each in (self._there, self._here))
        if there is not None and here is None:
            self.refused.append("only the checkpoint has sample_weights (to end them, give each sample a weight of 1)")
        elif there != here:
            found = "only this run has sample_weights" if there is None else "the sample_weights differ"
            self._of_mixture.append(f"{found}, so they would share out the rest of the running pass anew")
        draws_there, draws_here = (each.get("samples_per_epoch") or None for each in (self._there, self._here))
        if draws_there != draws_here:
            self._of_mixture.append(f"samples_per_epoch is {draws_there} in the checkpoint and {draws_here} here")

    def _compare_schedules(self) -> None:
        old, new = self._parsed("schedules")
        if old.keys() != new.keys() and not self._of_mixture:
            fault = f"the scheduled metrics are {list(old)} in the checkpoint and {list(new)} here"
            raise _Refused(*self.refused, fault)
        for name in old:
            if name in new:
                self._compare_schedule(name, _MEANING | old[name], _MEANING | new[name])

    def _compare_schedule(self, name: str, old: dict[str, Any], new: dict[str, Any]) -> None:
        for key in old | new:
            if old.get(key) != new.get(key):
                found = self.refused if key in _MEANING else self._of_schedule
                found.append(
                    f"the schedule of {name!r} has {key} {show(old.get(key))} in the checkpoint and "
                    f"{show(new.get(key))} here"
                )

    def _compare_batch_schedules(self) -> None:
        there = self._saved["cursor"]["batch_schedule"]
        here = self._curriculum.plan.listed_size_changes
        if there != here:
            self._of_schedule.append(
                f"batch_schedule is {show(there or None)} in the checkpoint and {show(here or None)} here"
            )

    def _compare_sample_results(self) -> None:
        there = self._saved["cursor"]["sample_results"]
        results = self._curriculum.settings.results
        if there is None or results is None:
            return
        for key, here in results.described.items():
            if there[key] not in (None, here):  # an older state does not know all keys
                self._of_schedule.append(f"sample_results has {key} {there[key]} in the checkpoint and {here} here")

    def _compare_feedback(self) -> None:
        cursor = self._saved["cursor"]
        delay = self._curriculum.settings.sampling.feedback_delay
        if cursor["feedback_delay"] not in (0, delay):
            change = f"feedback_delay is {cursor['feedback_delay']} in the checkpoint and {delay} here"
            if cursor["levels"] or cursor["sample_results"]:
                self._of_schedule.append(change)
            elif has_set_weights(cursor):
                self._of_mixture.append(change)
        if outdates_set_weights(self._saved, self._curriculum):
            self._of_mixture.append("the config's weights replace those that set_weights gave")

    def _compare_run_lengths(self) -> None:
        """Another length is no change in itself. It may explain one."""
        plan = self._curriculum.plan
        length = plan.clock.length
        there = self._saved["cursor"]["run_steps" if length.is_a_step else "run_samples"]
        explained = self._of_schedule or self._of_mixture
        if explained and plan.relative_marks and there and there != length.number:
            unit = "steps" if length.is_a_step else "samples"
            explained.append(f"shares are of a run of {there:,} {unit} in the checkpoint and {length.number:,} here")

    def _compare_indexes(self) -> None:
        old, new = self._parsed("indexes")
        for name in old:
            if old[name] != new.get(name):
                self.refused.append(f"the index (scores) of {name!r} has other content")

    def _compare_contents(self) -> None:
        own = self._curriculum.contents.only(is_from_a_state=False)
        for difference in own.differences_from(Contents.decode(self._saved["contents"])):
            found = self._of_content if difference.is_an_edit else self.refused
            found.append(difference.words)
        packed_lengths = self._saved["batcher"].get("lengths")
        has_budget = self._curriculum.settings.budget is not None
        if has_budget and packed_lengths not in (None, self._curriculum.data.lengths_fingerprint):
            self._of_content.append("the samples have other lengths")


def outdates_set_weights(saved: Mapping[str, Any], curriculum: Curriculum) -> bool:
    """Tell whether the config has other sources or weights than the run that set its own."""
    if not has_set_weights(saved["cursor"]) or "mixture" not in curriculum.fingerprint:
        return False
    old = json.loads(saved["fingerprint"]["mixture"])
    new = json.loads(curriculum.fingerprint["mixture"])
    return any(old[key] != new[key] for key in ("sources", "weights", "unit"))


def _mixture_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    gone = sorted(set(old["sources"]) - set(new["sources"]))
    added = sorted(set(new["sources"]) - set(old["sources"]))
    if gone:
        yield f"source {listing(gone)} is gone"
    if added:
        yield f"source {listing(added)} is new"
    if old["sources"] == new["sources"]:
        if old["layout"] != new["layout"]:
            yield (
                "the sources lie elsewhere in the dataset (if only the keys of mixture.sources were reordered, put "
                "them back instead)"
            )
        if old["weights"] != new["weights"]:
            yield "the mixture's weights differ"
    if len(old["stages"]) == len(new["stages"]):  # a state need not know the length of each ramp
        pairs = zip(old["stages"], new["stages"], strict=True)
        old = {**old, "stages": [[start, here[1] if ramp is None else ramp] for (start, ramp), here in pairs]}
    for key, label in _MIXTURE_LABELS.items():
        if old.get(key) != new.get(key):
            yield f"the mixture's {label} is {show(old.get(key))} in the checkpoint and {show(new.get(key))} here"


def _order_faults(saved_kind: str, curriculum: Curriculum) -> Iterator[str]:
    """A run keeps the order of its checkpoint, where that order keeps what the config asks for."""
    own_kind = curriculum.order_name
    if MIXTURE in (saved_kind, own_kind):
        if saved_kind != own_kind:
            yield f"only {'the checkpoint' if saved_kind == MIXTURE else 'this run'} is a mixture of sources"
        return
    saved = SAVED_ORDERS[saved_kind]
    if not saved.stands_in_for(curriculum.order_kind):
        yield f'the order is "{saved_kind}" in the checkpoint and "{own_kind}" here'
    elif saved.is_deepspeeds:
        yield from deepspeed_order_faults(curriculum)


def _is_deepspeeds(order_name: str) -> bool:
    return order_name in SAVED_ORDERS and SAVED_ORDERS[order_name].is_deepspeeds


def deepspeed_order_faults(curriculum: Curriculum) -> list[str]:
    if not curriculum.additions:
        return []
    return [f'the checkpoint is in the "deepspeed" order, which has no {", ".join(curriculum.additions)}']
