"""Describing an index, a checkpoint or a record."""

import math
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from curriculum_sampler.checkpoint.changes import allowed_changes
from curriculum_sampler.checkpoint.deepspeed_state import parse_deepspeed_state
from curriculum_sampler.checkpoint.envelope import decode, is_ours
from curriculum_sampler.checkpoint.files import CheckpointLike, read_state
from curriculum_sampler.checkpoint.legacy import OUR_LEGACY_WARNING, is_global_rng_state
from curriculum_sampler.checkpoint.restore import restore, unknown_key_notes
from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.data.data import GivenData
from curriculum_sampler.errors import CheckpointError, ConfigError, speaking
from curriculum_sampler.index.audit import check_against_siblings
from curriculum_sampler.index.binidx import prefix_of
from curriculum_sampler.index.reader import Index, open_with_siblings
from curriculum_sampler.order.journal import Journal
from curriculum_sampler.order.learning import CLASS_NAMES
from curriculum_sampler.report.opening import FLAG_WORDING, Sizes, open_run
from curriculum_sampler.report.record import is_record
from curriculum_sampler.report.record_summary import describe_record
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.messages import Messenger

_PERCENTS = (0, 1, 10, 25, 50, 75, 90, 99, 100)
_ORDERING_SUFFIX = "_index_to_sample"


def inspect(
    path: CheckpointLike,
    config: ConfigLike = None,
    *,
    num_samples: int | None = None,
    global_batch_size: int | None = None,
    world_size: int | None = None,
    scores: Mapping[str, Any] | None = None,
    total_steps: int | None = None,
    lengths: Any = None,
    sources: Any = None,
    sample_weights: Any = None,
    allow_changes: Collection[str] = (),
    num_generations: int | None = None,
    plot: PathLike | None = None,
) -> dict[str, Any]:
    """Describe an index, a checkpoint or a record. An index is checked whole.

    Args:
        path: An index's folder, a record, a framework's checkpoint, or a state, saved or as a dict.
        config: With it, the load is tried. The result's `loads` says whether it works.
        num_samples, global_batch_size, world_size, scores, lengths, sources: As for `plan`.
        sample_weights, num_generations: As for `plan`.
        total_steps, allow_changes: As for `CurriculumSampler`.
        plot: For a record: a .png or .svg file to draw it into.
    """
    if is_record(path):
        if config is not None:
            raise ConfigError(f"{path} is a record, and --config applies to checkpoints.", "Leave it out.")
        return describe_record(cast(PathLike, path), plot)
    if plot is not None:
        raise ConfigError("--plot draws a record, and this is none.", "Leave it out, or use `plan`.")
    prefix = None if isinstance(path, Mapping) else _index_prefix(path)
    if prefix is not None:
        if config is not None:
            raise ConfigError(
                f"{path} is an index, and --config applies to checkpoints.", "Leave it out, or use `plan`."
            )
        index = open_with_siblings(prefix, whole=True)
        return {**describe_index(index), "agrees_with": check_against_siblings(index)}

    file, state, _ = read_state(path)
    description = _describe_ours(state) if is_ours(state) else _describe_deepspeeds(state)
    report = {"kind": "checkpoint", "path": file and str(file), **description}
    report["notes"] += unknown_key_notes(state)
    if config is None:
        return report

    settings = load_settings(config).overridden(total_steps=total_steps)
    given = GivenData(num_samples, scores, lengths, sources, sample_weights)
    sizes = Sizes(global_batch_size, world_size, num_generations=num_generations)
    listener = _Listener()
    run = open_run(settings, given, sizes, state=state, messenger=listener, allow_changes=allow_changes)
    try:
        with speaking(FLAG_WORDING):
            position = restore(run, state, allowed=allowed_changes(allow_changes, run.curriculum))
    except CheckpointError as error:
        return {**report, "loads": False, "resumes_exactly": False, "notes": [str(error)]}

    keeps_its_notes = is_ours(state) and not listener.heard
    return {
        **report,
        "epoch": position.progress.epoch,
        "loads": True,
        "resumes_exactly": listener.heard == unknown_key_notes(state),
        "notes": report["notes"] if keeps_its_notes else listener.heard,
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
        report["score_dtype"] = index.values.dtype.name
        report["distinct_scores"] = len(index.values)
        # JSON has no infinity.
        report["quantiles"] = {key: value if math.isfinite(value) else str(value) for key, value in quantiles.items()}
    return report


def _index_prefix(path: PathLike) -> str | None:
    """Give the prefix of an index's files, or None if the path is no index."""
    if Path(path).is_dir():
        return _index_in_folder(path)
    prefix = prefix_of(path)
    for sibling in ("_index_to_metric", "_sample_to_metric"):
        if prefix.endswith(sibling):
            return prefix.removesuffix(sibling) + _ORDERING_SUFFIX
    is_index = (
        Path(f"{prefix}.idx").exists() or _ORDERING_SUFFIX in Path(prefix).name or os.fspath(path).endswith(".idx")
    )
    return prefix if is_index else None


def _index_in_folder(path: PathLike) -> str | None:
    """Find an index in the folder, or one folder further down unless that is hidden."""
    pattern = f"*{_ORDERING_SUFFIX}.idx"
    found = sorted(Path(path).glob(pattern))
    found += sorted(file for file in Path(path).glob(f"*/{pattern}") if not file.parent.name.startswith("."))
    if len(found) > 1:
        folders = ", ".join(str(file.parent) for file in found)
        raise ConfigError(f"{path} holds several indexes.", f"Give one of: {folders}.")
    return prefix_of(found[0]) if found else None


def _describe_ours(state: Mapping[str, Any]) -> dict[str, Any]:
    is_legacy = is_global_rng_state(state["np_rng_state"])
    parts = decode(state)
    source = parts["source"]
    report = {
        "written_by": f"curriculum_sampler, format {state['format_version']}",
        "order": state["order"],
        "step": state["curriculum_step"],
        "epoch": state["epoch"],
        "consumed_samples": state["consumed_samples"],
        **_step_sizes(parts["batcher"]),
        **_mixture_figures(source),
        **_feedback_figures(parts["cursor"]),
        "difficulties": dict(state["current_difficulties"]),
    }
    if "cluster_sizes" in source:
        report["clusters"] = len(source["cluster_sizes"])
    notes = [OUR_LEGACY_WARNING] if is_legacy else []
    notes += _needs_of_a_resume(parts["batcher"], source)
    return {**report, "resumes_exactly": not is_legacy, "notes": notes}


def _step_sizes(batcher: Mapping[str, Any]) -> dict[str, Any]:
    of_a_step = ("max_tokens", "batches_per_step") if "max_tokens" in batcher else ("global_batch_size",)
    return {key: batcher[key] for key in ("consumed_tokens", *of_a_step) if batcher.get(key)}


def _mixture_figures(source: Mapping[str, Any]) -> dict[str, Any]:
    if "given" not in source:
        return {}
    return {
        "drawn_by_source": dict(zip(source["names"], source["given"], strict=True)),
        "weights": dict(zip(source["names"], source["shares"], strict=True)),
    }


def _feedback_figures(cursor: Mapping[str, Any]) -> dict[str, Any]:
    if cursor["samples_by_result"]:
        sizes = {name: cursor["samples_by_result"][name] for name in CLASS_NAMES}
        return {"samples_by_result": sizes, "steps_with_pending_feedback": len(cursor["pending"])}
    if not cursor["levels"] and not cursor["pending"]:
        return {}
    return {"levels": dict(cursor["levels"]), "steps_with_pending_feedback": len(cursor["pending"])}


def _needs_of_a_resume(batcher: Mapping[str, Any], source: Mapping[str, Any]) -> Iterator[str]:
    if batcher["step_samples"]:
        yield "It was saved in the middle of a step, so it needs the same global batch size."
    repeats_left = batcher.get("repeats_left")
    if repeats_left:
        yield f"It was saved inside a step whose prompts come {repeats_left} more times, so it needs the same sizes."
    if source.get("journal"):
        files = Journal.parse(source["journal"]).origin.files
        if files:
            yield f"It needs {len(files)} of DeepSpeed's cluster files, unchanged, in data_cluster_path."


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

    def warn(self, message: str, subject: str | None = None) -> None:
        self.heard.append(message)

    warn_once = warn
    note_change = warn
