"""The state that the batchers of a fixed size have in common, so that each can go on from the others."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from curriculum_sampler.errors import CheckpointError, mismatch_error
from curriculum_sampler.stream.sources.source import Source
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger


def fixed_size_state(
    *,
    consumed_samples: int,
    consumed_tokens: int,
    tokens_in_step: int,
    epoch: int,
    epoch_samples: int,
    step_samples: int,
    global_batch_size: int,
    drop_last: bool,
    step_ids: Array,
) -> dict[str, Any]:
    return {
        "kind": "fixed",
        "consumed_samples": consumed_samples,
        "consumed_tokens": consumed_tokens,
        "tokens_in_step": tokens_in_step,
        "epoch": epoch,
        "epoch_samples": epoch_samples,
        "step_samples": step_samples,
        "global_batch_size": global_batch_size,
        "drop_last": drop_last,
        "samples": step_ids.tolist(),
    }


def check_fixed_size(saved: Mapping[str, Any]) -> None:
    if saved["kind"] != "fixed":
        raise mismatch_error(["its batches have a budget of tokens, and here dynamic_batching is not enabled"])
    if "repeats" in saved:
        raise mismatch_error(["it was saved with num_generations, which repeats each prompt, and here there is none"])


def warn_of_another_size(saved: Mapping[str, Any], total: int, messenger: Messenger) -> None:
    if saved["global_batch_size"] != total and saved["consumed_samples"]:
        messenger.warn(
            f"The global batch size changed from {saved['global_batch_size']} to {total}. The run goes on from the "
            "same step and the same place in every cluster, but its batches now differ."
        )


def note_skipped_rest(samples: int, messenger: Messenger) -> None:
    messenger.note_change(
        f"{messenger.wording.strict_keyword}=False: the last {samples} samples of the saved step are skipped."
    )


def check_rest_has_its_sources(saved: Mapping[str, Any]) -> None:
    if -1 in saved["samples"][saved["step_samples"] :]:
        raise CheckpointError(
            "The sampler state was saved in the middle of a step, whose rest has samples of a source that is gone.",
            "Use a checkpoint from the end of a step, or keep that source with a weight of 0.",
        )


def saved_step_ids(saved: Mapping[str, Any], source: Source) -> Array:
    """Of a step that is not done. One that was delivered may be of a source that is gone."""
    if len(saved["samples"]):
        return np.asarray(np.maximum(saved["samples"], 0))
    return source.last_taken(saved["global_batch_size"], None)
