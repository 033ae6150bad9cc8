"""From a saved state to a position. Nothing here changes a sampler, so a refused load leaves it as it was."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from curriculum_sampler.checkpoint.deepspeed_state import parse_stock
from curriculum_sampler.checkpoint.envelope import check_intact, check_rng_state, is_ours
from curriculum_sampler.checkpoint.mismatch import OVERRIDE, check_remainder, mismatch_error, warn_new_passes
from curriculum_sampler.checkpoint.takeover import take_over
from curriculum_sampler.errors import CheckpointError, show
from curriculum_sampler.stream.cursor import OrderState, Position, Progress, Step, Stream
from curriculum_sampler.stream.deepspeed import Journal
from curriculum_sampler.stream.keyed import KeyedState


def restore(stream: Stream, state: object, strict: bool = True, recover: bool = False) -> Position:
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The sampler state is {show(state)}.", "Give the dict that state_dict() returned.")
    if not is_ours(state):
        return take_over(stream, parse_stock(state), strict, recover)
    check_intact(state)
    rng_state = check_rng_state(state["np_rng_state"], "np_rng_state")
    progress = Progress(state["consumed_samples"], state["epoch"], state["epoch_samples"], state["step_samples"])
    try:
        if found := differences(state["fingerprint"], stream.curriculum.fingerprint):
            raise mismatch_error(found)
        progress = _fit_progress(stream, progress, state["global_batch_size"], strict)
        step = _restore_step(stream, state, rng_state, mid_step=progress.in_step > 0)
    except CheckpointError as error:
        if strict:
            raise
        warn_new_passes(stream, error)
        return stream.restart(state["curriculum_step"], rng_state, progress._replace(in_step=0))
    _report_changes(stream, state)
    return Position(step, progress)


def differences(saved: Mapping[str, Any], here: Mapping[str, Any]) -> list[str]:
    """How two fingerprints differ, in words."""
    found = [
        f"{label} is {saved[key]} in the checkpoint and {here[key]} here"
        for key, label in (("seed", "the seed"), ("num_samples", "the dataset's size (num_samples)"))
        if saved[key] != here[key]
    ]
    old, new = json.loads(saved["schedules"]), json.loads(here["schedules"])
    if old.keys() != new.keys():
        return [*found, f"the scheduled metrics are {list(old)} in the checkpoint and {list(new)} here"]
    for name in old:
        found += [
            f"the schedule of {name!r} has {key} {show(old[name].get(key))} in the checkpoint and "
            f"{show(new[name].get(key))} here"
            for key in {**old[name], **new[name]}
            if old[name].get(key) != new[name].get(key)
        ]
    old, new = json.loads(saved["indexes"]), json.loads(here["indexes"])
    return found + [f"the index (scores) of {name!r} has other content" for name in old if old[name] != new.get(name)]


def _fit_progress(stream: Stream, progress: Progress, saved_batch: int, strict: bool) -> Progress:
    if progress.in_step:
        try:
            check_remainder(stream, saved_batch - progress.in_step, saved_batch)
        except CheckpointError:
            if strict:
                raise
            left = saved_batch - progress.in_step
            stream.curriculum.messenger.warn(f"strict=False: the last {left} samples of the saved step are skipped.")
            progress = Progress(progress.consumed + left, progress.epoch, progress.in_epoch + left, 0)
    return stream.consume(progress, 0)


def _restore_step(stream: Stream, state: Mapping[str, Any], rng_state: dict[str, Any], mid_step: bool) -> Step:
    curriculum, number = stream.curriculum, state["curriculum_step"]
    difficulties = tuple(state["current_difficulties"][name] for name in curriculum.metrics)
    order: OrderState
    if state["order"] == "keyed":
        width, flat = max(1, len(curriculum.filters)), state["cluster_cuts"]
        clusters = curriculum.grouping.rebuild([tuple(flat[at : at + width]) for at in range(0, len(flat), width)])
        keys, draws = np.array(state["cluster_keys"], np.uint64), np.array(state["cluster_draws"], np.int64)
        order = KeyedState(rng_state, keys, draws)
    else:
        order, clusters = stream.shuffled.replay(Journal.parse(state["journal"]), number)
        if order.rng_state != rng_state or order.draws.tolist() != state["cluster_draws"]:
            raise CheckpointError(
                'Replaying the "deepspeed" order does not reach the saved state: the index differs, or NumPy '
                f"{np.__version__} shuffles differently from the release that ran it.",
                f"Install that release. {OVERRIDE}",
            )
    if len(clusters) and clusters.cuts != curriculum.cuts(difficulties):
        clusters = curriculum.grouping.refine(clusters, curriculum.cuts(difficulties))
    if clusters.sizes.tolist() != state["cluster_sizes"]:
        raise mismatch_error(["the index gives clusters of other sizes"])
    own_ids = None
    if mid_step:
        own_ids = (
            stream.keyed.last_ids(order, clusters) if isinstance(order, KeyedState) else stream.own_share(order.batch)
        )
    return Step(number, difficulties, clusters, order, own_ids, state["undershoot"])


def _report_changes(stream: Stream, state: Mapping[str, Any]) -> None:
    curriculum = stream.curriculum
    if state["global_batch_size"] != stream.shape.total:
        curriculum.messenger.warn(
            f"The global batch size changed from {state['global_batch_size']} to {stream.shape.total}. The run goes on "
            f"from step {state['curriculum_step']} and the same place in every cluster, but its batches now differ."
        )
    if not curriculum.is_plain and state["order"] != curriculum.settings.learning.order:
        curriculum.messenger.info(f'The run goes on in the "{state["order"]}" order of its checkpoint.')
