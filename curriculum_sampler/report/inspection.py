"""Describing an index or a checkpoint."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curriculum_sampler.checkpoint.changes import allowed_changes
from curriculum_sampler.checkpoint.deepspeed_state import parse_deepspeed_state
from curriculum_sampler.checkpoint.envelope import decode, is_ours
from curriculum_sampler.checkpoint.files import read_state
from curriculum_sampler.checkpoint.legacy import OUR_LEGACY_WARNING, is_global_rng_state
from curriculum_sampler.checkpoint.restore import restore, unknown_key_notes
from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.errors import CheckpointError, ConfigError, speaking
from curriculum_sampler.index.audit import check_against_siblings
from curriculum_sampler.index.binidx import prefix_of
from curriculum_sampler.index.reader import Index, open_with_siblings
from curriculum_sampler.older.format_2 import KEEPS_ITS_BATCHES
from curriculum_sampler.pool.data import GivenData
from curriculum_sampler.report.global_cursor import FLAG_WORDING, Sizes, open_run
from curriculum_sampler.stream.sources.journal import Journal
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.messages import Messenger

_PERCENTS = (0, 1, 10, 25, 50, 75, 90, 99, 100)
_ORDER_SUFFIX = "_index_to_sample"


def inspect(
    path: PathLike,
    config: ConfigLike = None,
    *,
    num_samples: int | None = None,
    global_batch_size: int | None = None,
    world_size: int | None = None,
    scores: Mapping[str, Any] | None = None,
    total_steps: int | None = None,
    lengths: Any = None,
    sources: Any = None,
    allow_changes: Collection[str] = (),
    num_generations: int | None = None,
) -> dict[str, Any]:
    """Describe an index, after checking all of it, or a checkpoint, and whether `config` can load that."""
    if (prefix := _index_prefix(path)) is not None:
        if config is not None:
            raise ConfigError(
                f"{path} is an index, and --config applies to checkpoints.", "Leave it out, or use `plan`."
            )
        index = open_with_siblings(prefix, whole=True)
        return {**describe_index(index), "agrees_with": check_against_siblings(index)}
    file, state = read_state(path)
    report = {
        "kind": "checkpoint",
        "path": str(file),
        **(_describe_ours if is_ours(state) else _describe_deepspeeds)(state),
    }
    report["notes"] += unknown_key_notes(state)
    if config is None:
        return report
    listener, settings = _Listener(), load_settings(config).overridden(total_steps=total_steps)
    sizes = Sizes(global_batch_size, world_size, None, num_generations)
    run = open_run(settings, GivenData(num_samples, scores, lengths, sources), sizes, state=state, messenger=listener)
    try:
        with speaking(FLAG_WORDING):
            position = restore(run, state, allowed=allowed_changes(allow_changes, run.curriculum))
    except CheckpointError as error:
        return {**report, "loads": False, "resumes_exactly": False, "notes": [str(error)]}
    doubts = [note for note in listener.heard if not note.startswith(KEEPS_ITS_BATCHES)]
    notes = listener.heard or (report["notes"] if is_ours(state) else [])
    return {
        **report,
        "epoch": position.batcher.epoch,
        "loads": True,
        "resumes_exactly": doubts == unknown_key_notes(state),
        "notes": notes,
    }


def describe_index(index: Index) -> dict[str, Any]:
    report: dict[str, Any] = {
        "kind": "index",
        "path": index.origin,
        "samples": len(index),
        "id_dtype": index.ids.dtype.name,
    }
    if index.values is not None:
        quantiles = {f"{percent}%": index.score_at((len(index) - 1) * percent // 100) for percent in _PERCENTS}
        report["score_dtype"], report["distinct_scores"] = index.values.dtype.name, len(index.values)
        # JSON has no infinity.
        report["quantiles"] = {key: value if math.isfinite(value) else str(value) for key, value in quantiles.items()}
    return report


def _index_prefix(path: PathLike) -> str | None:
    if Path(path).is_dir():
        found = [file for depth in ("", "*/") for file in sorted(Path(path).glob(f"{depth}*{_ORDER_SUFFIX}.idx"))]
        found = [file for file in found if file.parent == Path(path) or not file.parent.name.startswith(".")]
        if len(found) > 1:
            raise ConfigError(
                f"{path} holds several indexes.", f"Give one of: {', '.join(str(f.parent) for f in found)}."
            )
        return prefix_of(found[0]) if found else None
    prefix = prefix_of(path)
    for sibling in ("_index_to_metric", "_sample_to_metric"):
        if prefix.endswith(sibling):
            return prefix.removesuffix(sibling) + _ORDER_SUFFIX
    is_index = Path(f"{prefix}.idx").exists() or _ORDER_SUFFIX in Path(prefix).name or os.fspath(path).endswith(".idx")
    return prefix if is_index else None


def _describe_ours(state: Mapping[str, Any]) -> dict[str, Any]:
    is_legacy = is_global_rng_state(state["np_rng_state"])
    notes = [OUR_LEGACY_WARNING] if is_legacy else []
    parts = decode(state)
    if state["step_samples"]:
        notes.append("It was saved in the middle of a step, so it needs the same global batch size.")
    # Under a budget, these stand for the global batch size.
    keys = [key for key in ("consumed_tokens", "max_tokens", "batches_per_step") if parts["batcher"].get(key)]
    sizes = {key: parts["batcher"][key] for key in keys + ["global_batch_size"] * ("max_tokens" not in keys)}
    source = parts["source"]
    if "given" in source:
        sizes["drawn_by_source"] = dict(zip(source["names"], source["given"], strict=True))
        sizes["weights"] = dict(zip(source["names"], source["shares"], strict=True))
    if (pace := parts["cursor"])["levels"] or pace["pending"]:
        sizes |= {"levels": dict(pace["levels"]), "steps_with_pending_feedback": len(pace["pending"])}
    if left := parts["batcher"].get("repeats_left"):
        notes.append(f"It was saved inside a step whose prompts come {left} more times, so it needs the same sizes.")
    if state.get("journal") and (files := Journal.parse(state["journal"]).origin.files):
        notes.append(f"It needs {len(files)} of DeepSpeed's cluster files, unchanged, in data_cluster_path.")
    return {
        "written_by": f"curriculum_sampler, format {state['format_version']}",
        "order": state["order"],
        "step": state["curriculum_step"],
        "epoch": state["epoch"],
        "consumed_samples": state["consumed_samples"],
        **sizes,
        "difficulties": dict(state["current_difficulties"]),
        **({"clusters": len(source["cluster_sizes"])} if "cluster_sizes" in source else {}),
        "resumes_exactly": not is_legacy,
        "notes": notes,
    }


def _describe_deepspeeds(state: Mapping[str, Any]) -> dict[str, Any]:
    theirs = parse_deepspeed_state(state)
    if theirs.rng_state is None:
        note = (
            "It lacks the sampler's generator. `curriculum-sampler recover` gets it back, if the run was never resumed."
        )
    else:
        note = "It is exact if a replay from the seed reaches it. Pass --config to try that."
    return {
        "written_by": theirs.writer,
        "order": "deepspeed",
        "step": theirs.step,
        "epoch": None,  # the state does not hold the dataset's size
        "consumed_samples": theirs.consumed,
        "difficulties": theirs.difficulties,
        "clusters": len(theirs.files),
        "resumes_exactly": theirs.rng_state is not None,
        "notes": [note],
    }


@dataclass
class _Listener(Messenger):
    """Keeps the warnings of a trial load, each of which means that it is not exact."""

    heard: list[str] = field(default_factory=list)

    def info(self, message: str) -> None:
        """A trial is no news."""

    def warn(self, message: str) -> None:
        self.heard.append(message)

    warn_once = warn
