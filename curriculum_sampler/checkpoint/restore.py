"""From a saved state to a position: decode, check, build. No cursor moves here, so a refused load changes nothing."""

from collections.abc import Mapping

from curriculum_sampler.checkpoint.deepspeed_state import parse_deepspeed_state
from curriculum_sampler.checkpoint.envelope import check_fingerprint, decode, is_ours
from curriculum_sampler.checkpoint.takeover import batcher_state, take_over
from curriculum_sampler.errors import CheckpointError, show
from curriculum_sampler.stream.cursor import Cursor, Position
from curriculum_sampler.stream.generator import seed_state


def restore(cursor: Cursor, state: object, strict: bool = True, recover: bool = False) -> Position:
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The sampler state is {show(state)}.", "Give the dict that state_dict() returned.")
    curriculum = cursor.curriculum
    curriculum.check_files()
    if is_ours(state):
        saved = decode(state)
        try:
            check_fingerprint(saved["fingerprint"], curriculum.fingerprint)
            position = cursor.decode(saved, strict)
        except CheckpointError as error:
            _allow(cursor, error, strict)
            return cursor.restarted(state["curriculum_step"], saved["batcher"], saved["source"]["np_rng_state"])
        if state["order"] != curriculum.order:
            curriculum.messenger.info(f'The run goes on in the "{state["order"]}" order of its checkpoint.')
        return position
    theirs = parse_deepspeed_state(state)
    try:
        return take_over(cursor, theirs, recover)
    except CheckpointError as error:
        _allow(cursor, error, strict or recover)
        rng_state = theirs.rng_state or seed_state(curriculum.settings.seed)
        return cursor.restarted(theirs.step, batcher_state(cursor, theirs), rng_state)


def _allow(cursor: Cursor, mismatch: CheckpointError, strict: bool) -> None:
    if strict:
        raise mismatch
    cursor.curriculum.messenger.warn(
        f"strict=False: keeping the step and the generator, starting new passes. {mismatch.cause}"
    )
