"""Turns a saved state into a position: decode, check, build. No cursor moves, so a refused load changes nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from curriculum_sampler.batching.batcher import Batcher
from curriculum_sampler.checkpoint import deepspeed_state, envelope
from curriculum_sampler.checkpoint.changes import (
    changes_from,
    check_custom_schedules,
    deepspeed_order_faults,
    outdates_set_weights,
    under_changes,
)
from curriculum_sampler.checkpoint.legacy import OUR_LEGACY_WARNING, is_global_rng_state
from curriculum_sampler.checkpoint.repairs import check_exclusions_follow, check_skips_lie_ahead, growth_since
from curriculum_sampler.checkpoint.search import find_late_feedback, find_state, is_stateful_dataloaders
from curriculum_sampler.checkpoint.takeover import batcher_state, take_over
from curriculum_sampler.data.contents import Contents
from curriculum_sampler.errors import CheckpointError, mismatch_error, show, whole_number
from curriculum_sampler.order.deepspeed import DeepSpeedOrder
from curriculum_sampler.order.kinds import excluded_ids
from curriculum_sampler.order.shuffle.generator import RngState, seed_state
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.builder import (
    RunLength,
    decoded,
    has_same_marks,
    new_batcher,
    on_clock,
    replanned,
    restarted,
    saved_steps_per_epoch,
    with_saved_cut,
)
from curriculum_sampler.stream.feedback.late import add_late_feedback
from curriculum_sampler.stream.feedback.state import no_feedback, without_set_weights
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run import Run
from curriculum_sampler.support.limits import MAX_STEPS


def restore(
    run: Run,
    state: object,
    strict: bool = True,
    recover: bool | None = None,
    allowed: frozenset[str] = frozenset(),
    checks_functions: bool = True,
) -> Position:
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The sampler state is {show(state)}.", "Give the dict that state_dict() returned.")
    run.curriculum.check_files()
    if is_stateful_dataloaders(state):
        return _from_stateful_dataloader(run, state, strict, recover, allowed)
    if envelope.is_ours(state):
        position = _from_ours(run, state, strict, allowed)
    else:
        position = _from_deepspeeds(run, state, strict, recover)
    if strict and "schedule" not in allowed and checks_functions:
        check_custom_schedules(position, run.curriculum.plan.functions)
    position = _with_exclusions_of(run.cursor.position, position)
    for note in unknown_key_notes(state):
        run.curriculum.messenger.warn(note)
    return position


def _with_exclusions_of(before: Position, loaded: Position) -> Position:
    """Keep what was excluded before the first batch, which is meant for the loaded run too. Later calls are undone."""
    excluded = np.concatenate([excluded_ids(before.order), before.pending_exclusions])
    if len(excluded) == len(before.curriculum.excluded):
        return loaded
    if before.step:
        lost = np.setdiff1d(excluded, np.concatenate([excluded_ids(loaded.order), loaded.pending_exclusions]))
        if len(lost):
            loaded.curriculum.messenger.warn(
                f"The loaded state is from before {show(lost.tolist())} were excluded, so those may come again. Call "
                "exclude after the load."
            )
        return loaded
    if isinstance(loaded.order, DeepSpeedOrder):
        raise mismatch_error(['the checkpoint is in the "deepspeed" order, which has no exclude'])
    return loaded.excluding(excluded)


def unknown_key_notes(state: Mapping[str, Any]) -> list[str]:
    unknown = (envelope if envelope.is_ours(state) else deepspeed_state).unknown_keys(state)
    note = f"The sampler state has keys that this release does not know, which are ignored: {show(unknown)}."
    return [note] if unknown else []


def _from_ours(run: Run, state: Mapping[str, Any], strict: bool, allowed: frozenset[str]) -> Position:
    saved = envelope.decode(state)
    curriculum = with_saved_cut(saved, _with_seed_of(saved, run.curriculum))
    batcher = new_batcher(curriculum, run.cursor.shape, run.cursor.position)
    try:
        position = _going_on(run, saved, on_clock(curriculum, run.length, batcher), batcher, strict, allowed)
    except CheckpointError as mismatch:
        if strict:
            raise
        step = saved["cursor"]["curriculum_step"]
        rng_state = saved["source"]["np_rng_state"]
        position = _restart(run, mismatch, step, saved["batcher"], rng_state, saved["cursor"])
    if is_global_rng_state(state["np_rng_state"]):
        curriculum.messenger.warn_once(OUR_LEGACY_WARNING)
    return position


def _going_on(
    run: Run, saved: dict[str, Any], curriculum: Curriculum, batcher: Batcher, strict: bool, allowed: frozenset[str]
) -> Position:
    messenger = curriculum.messenger
    growth = growth_since(saved, curriculum)
    has_other_size = growth is not None or saved["cursor"]["excluded_by_config"] != len(curriculum.excluded)
    as_saved = _on_saved_clock(run, saved, curriculum if growth is None else growth.before, batcher, has_other_size)
    changes = changes_from(saved, as_saved, allowed, [] if growth is None else growth.words)
    check_skips_lie_ahead(saved, curriculum)
    if outdates_set_weights(saved, as_saved):
        saved["cursor"] = without_set_weights(saved["cursor"])

    curriculum = _with_contents_of(saved, curriculum, checks_later=strict)
    curriculum = replace(curriculum, is_resized=has_other_size or saved["cursor"]["is_resized"])
    with messenger.expecting_changes(bool(changes) or has_other_size):
        position = decoded(saved, curriculum, batcher, strict, growth and growth.before)
    check_exclusions_follow(saved, position)
    position = position.excluding(curriculum.excluded)
    if changes:
        messenger.note_change(
            f"The run goes on after step {position.step:,} {under_changes(changes)}, and every cluster keeps its "
            f"place: {'; '.join(each for found in changes.values() for each in found)}."
        )
    if saved["source"]["order"] != curriculum.order_name:
        messenger.info(f'The run goes on in the "{saved["source"]["order"]}" order of its checkpoint.')
    return replanned(position) if changes or not has_same_marks(as_saved, curriculum) else position


def _on_saved_clock(
    run: Run, saved: Mapping[str, Any], curriculum: Curriculum, batcher: Batcher, has_other_size: bool
) -> Curriculum:
    """Resolve its marks as the saved run would have. Where they still differ, the user has changed them.

    Shares of a run in epochs are compared in steps of the saved size, and for the saved number of samples.
    """
    length = run.length
    goes_by_data = length.epochs is not None or length.is_frameworks
    if saved["cursor"]["run_steps"] == MAX_STEPS:  # a run that had no length has none to keep
        length = RunLength(MAX_STEPS)
    elif has_other_size and goes_by_data:
        length = RunLength.saved(saved["cursor"], curriculum) or length
    return on_clock(curriculum, length, batcher, saved_steps_per_epoch(saved["batcher"], curriculum))


def _with_seed_of(saved: Mapping[str, Any], curriculum: Curriculum) -> Curriculum:
    """Take the checkpoint's seed over any that the user did not name, where a framework chose one, then or now."""
    settings = curriculum.settings
    is_frameworks = settings.is_frameworks_seed or saved["cursor"]["is_frameworks_seed"]
    return (
        curriculum.with_seed(saved["fingerprint"]["seed"])
        if is_frameworks and not settings.has_own_seed
        else curriculum
    )


def _with_contents_of(saved: Mapping[str, Any], curriculum: Curriculum, checks_later: bool) -> Curriculum:
    """Keep what only the state knows of the data, for a loader that is yet to bring that data."""
    own = curriculum.contents.only(is_from_a_state=False)
    return curriculum.knowing(own.over(Contents.decode(saved["contents"])) if checks_later else own)


def _from_deepspeeds(run: Run, state: Mapping[str, Any], strict: bool, recover: bool | None) -> Position:
    theirs = deepspeed_state.parse_deepspeed_state(state)
    try:
        faults = deepspeed_order_faults(run.curriculum)
        if faults:
            raise mismatch_error(faults)
        return take_over(run.cursor, theirs, recover)
    except CheckpointError as mismatch:
        if strict or recover:
            raise
        return _restart(run, mismatch, theirs.step, batcher_state(run.cursor, theirs), theirs.rng_state, no_feedback())


def _restart(
    run: Run,
    mismatch: CheckpointError,
    step: int,
    batcher: Mapping[str, Any],
    rng_state: RngState | None,
    feedback: Mapping[str, Any],
) -> Position:
    curriculum = run.curriculum
    rest = " The rest of the saved step is skipped." if batcher["step_samples"] or batcher.get("repeats_left") else ""
    curriculum.messenger.note_change(
        f"{curriculum.messenger.wording.strict_keyword}=False: keeping the step and the generator, starting new "
        f"passes.{rest} {mismatch.cause}"
    )
    rng_state = rng_state or seed_state(curriculum.settings.seed)
    like = run.cursor.position.rebound(curriculum.knowing(curriculum.contents.only(is_from_a_state=False)))
    return restarted(like, step, batcher, rng_state, feedback)


def _from_stateful_dataloader(
    run: Run, state: Mapping[str, Any], strict: bool, recover: bool | None, allowed: frozenset[str]
) -> Position:
    """Restore from torchdata with workers, which saves its last snapshot of the sampler and the batches since."""
    messenger = run.curriculum.messenger
    inner = find_state(state)
    if inner is None:
        snapshot_step = state.get("_snapshot", {}).get("_snapshot_step", 0)
        delivered = state.get("_num_yielded", snapshot_step + state.get("_steps_since_snapshot", 0))
        return without_state(run, "of a StatefulDataLoader", strict, delivered)
    since = whole_number("_steps_since_snapshot", state.get("_steps_since_snapshot", 0), 0, 2**31)
    position = restore(run, inner, strict, recover, allowed)
    add_late_feedback(position, find_late_feedback(state))
    if since and state.get("_snapshot", {}).get("_snapshot_step") != position.own_batches_done_in_epoch:
        messenger.warn(
            f"This StatefulDataLoader was {since} batches past its snapshot of the sampler, and does not say how large "
            "they were. The resume is exact only with the same micro-batch size and number of ranks."
        )
    return run.cursor.after_batches(position, since)


def saved_run_length(state: object, curriculum: Curriculum) -> RunLength | None:
    """Give the length that a saved run's shares were of. It is None if the run has no shares, or had not begun."""
    inner = find_state(state)
    if inner is None or not envelope.is_ours(inner):
        return None
    cursor = envelope.decode(inner)["cursor"]
    return RunLength.saved(cursor, curriculum) if cursor["curriculum_step"] else None


def without_state(run: Run, checkpoint: object, strict: bool, batches_done: int | None = None) -> Position:
    """Refuse a checkpoint with no sampler state, or go on after the micro-batches that its framework counts.

    Where the accumulation varies, each step counts with the full one.
    """
    cursor = run.cursor
    if strict:
        where = "where the sampler stands" if batches_done is None else "the checkpoint's step"
        raise CheckpointError(
            f"The checkpoint {checkpoint} has no sampler state, so it does not say which samples were trained on.",
            lambda wording: (
                f"{wording.start_from_weights} To go on from {where} all the same, {wording.load_not_strictly}. Some "
                "samples may then come twice, and others never.".lstrip()
            ),
        )
    position = cursor.position
    if batches_done is not None:
        start = run.start(cursor.curriculum, cursor.shape)
        batches_done = whole_number("The checkpoint's count of batches", batches_done, 0, MAX_STEPS)
        steps, further_batches = divmod(batches_done, cursor.shape.accumulation)
        position = cursor.after_batches(cursor.after_step(start, steps), further_batches)
    cursor.curriculum.messenger.note_change(
        f"The checkpoint {checkpoint} has no sampler state. The run goes on after step {position.step:,}."
    )
    return position
