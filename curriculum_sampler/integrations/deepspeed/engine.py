"""DeepSpeed: its `initialize` with our loader, whose position travels in the engine's checkpoints.

Only the given engine object is changed. DeepSpeed's classes and modules stay as they are.
"""

import copy
import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from curriculum_sampler.errors import ConfigError, needing

with needing("deepspeed"):
    import deepspeed
    import torch

from curriculum_sampler.config.file import read_config_file
from curriculum_sampler.config.settings import load_settings
from curriculum_sampler.integrations.common.floors import require_floor
from curriculum_sampler.integrations.deepspeed.hooks import EngineHooks
from curriculum_sampler.integrations.deepspeed.loader import EngineLoader, build_loader, is_pipeline, settings_of
from curriculum_sampler.integrations.deepspeed.steps import EngineSteps
from curriculum_sampler.support.collective import gather_or_fail
from curriculum_sampler.support.files import PathLike


def initialize(
    *args: Any,
    scores: Mapping[str, Any] | None = None,
    strict: bool = True,
    recover: bool | None = None,
    total_steps: int | None = None,
    lengths: Any = None,
    sources: Any = None,
    sample_weights: Any = None,
    allow_changes: Collection[str] = (),
    record: PathLike | None = None,
    **kwargs: Any,
) -> tuple[Any, Any, "EngineLoader | None", Any]:
    """`deepspeed.initialize`, with the same arguments and results. The other keywords are the sampler's."""
    require_floor(deepspeed)
    arguments = inspect.signature(deepspeed.initialize).bind(*args, **kwargs).arguments
    dataset = arguments.pop("training_data", None)
    for key in ("config", "config_params"):
        if key in arguments:
            arguments[key] = _config_for_engine(arguments[key])
    engine, optimizer, _, lr_scheduler = deepspeed.initialize(**arguments)
    _follow_steps(engine, group=None)
    loader = attach(
        engine,
        dataset,
        scores=scores,
        strict=strict,
        recover=recover,
        total_steps=total_steps,
        lengths=lengths,
        sources=sources,
        sample_weights=sample_weights,
        allow_changes=allow_changes,
        record=record,
    )
    _group_the_readers(engine, loader)
    return engine, optimizer, loader, lr_scheduler


def attach(engine: Any, dataset: Any, **options: Any) -> "EngineLoader | None":
    """Make our loader the engine's training loader, and return it.

    Call it on every rank of the data-parallel group; a rank without data passes None and gets None. The options are
    `CurriculumLoader`'s keywords, and those of the sampler that `initialize` takes.
    """
    require_floor(deepspeed)
    _follow_steps(engine, engine.data_parallel_group)
    loader = None

    def build() -> dict[str, Any]:
        nonlocal loader
        if dataset is None:
            return {}
        loader = build_loader(engine, dataset, options)
        return loader.binding.view.facts_for_all_ranks() | {"batches": len(loader)}

    # The one collective: ranks compute the stream alone, so they must start from the same things.
    _check_ranks_agree(gather_or_fail(build, engine.data_parallel_group, ConfigError, "could not make its sampler"))
    if loader is None and not is_pipeline(engine) and _varies_accumulation(engine):
        raise ConfigError(
            'batch_schedule_grows is "accumulation", and this rank has no training data to follow it by.',
            'Give every rank the dataset, or set it to "micro_batch".',
        )
    EngineHooks(engine).connect(loader)
    return loader


def _config_for_engine(config: Any) -> Any:
    if isinstance(config, os.PathLike) or (isinstance(config, str) and config.endswith("json")):
        content = read_config_file(Path(config))
        load_settings(content, os.fspath(config))  # names a fault with its file, before the model is set up
        return content
    if isinstance(config, dict) and "data_efficiency" in config:  # DeepSpeed writes defaults into it
        return {**config, "data_efficiency": copy.deepcopy(config["data_efficiency"])}
    return config


def _follow_steps(engine: Any, group: Any) -> None:
    """Follow the engine's steps by the config, since a rank may have no sampler. A `group` of None is all ranks."""
    if hasattr(engine, "curriculum_steps"):
        return
    scales_rate = _scales_rate(engine)
    leads_pipeline = is_pipeline(engine) and _varies_accumulation(engine)
    misses_stages = group is not None and is_pipeline(engine) and engine.num_stages > 2
    if misses_stages and (scales_rate or leads_pipeline):
        key = "lr_scaling_method" if scales_rate else "batch_schedule_grows"
        raise ConfigError(
            f"{key} must reach the middle stages of this pipeline, which attach cannot count on.",
            "Make the engine with curriculum_sampler.integrations.deepspeed.initialize.",
        )
    steps = EngineSteps(engine, group)
    if scales_rate:
        steps.scale_rate()
    if leads_pipeline:
        steps.lead_pipeline()


def _sampling_keys(engine: Any) -> Any:
    return engine._config._param_dict.get("data_efficiency", {}).get("data_sampling", {})


def _varies_accumulation(engine: Any) -> bool:
    return "batch_schedule_grows" in _sampling_keys(engine) and settings_of(engine).sampling.varies_accumulation


def _scales_rate(engine: Any) -> bool:
    sampling = _sampling_keys(engine)
    names_a_method = "lr_scaling_method" in sampling or "lr_scaling_method" in sampling.get("dynamic_batching", {})
    if not names_a_method or engine.basic_optimizer is None:
        return False
    return settings_of(engine).lr_scaling_method is not None


def _group_the_readers(engine: Any, loader: EngineLoader | None) -> None:
    """Feedback is a collective, in which only the ranks that read data have a step to give it for."""
    is_middle_stage = is_pipeline(engine) and not (engine.is_first_stage() or engine.is_last_stage())
    reads_data = loader is not None and not is_middle_stage
    by_rank = gather_or_fail(lambda: reads_data, None, ConfigError, "failed")
    readers = [rank for rank, reads in by_rank.items() if reads]
    if 0 < len(readers) < len(by_rank):
        group = torch.distributed.new_group(readers)
        if loader is not None:
            loader.reads_data = reads_data
            loader.readers = group


def _check_ranks_agree(by_rank: dict[int, dict[str, Any]]) -> None:
    ranks_with_data = [rank for rank, facts in by_rank.items() if facts]
    if not ranks_with_data:
        return
    first_rank, *other_ranks = ranks_with_data
    for rank in other_ranks:
        for key, expected in by_rank[first_rank].items():
            found = by_rank[rank].get(key)
            if found != expected:
                raise ConfigError(
                    f"The ranks disagree on {key} ({expected} on rank {first_rank}, {found} on rank {rank}), "
                    "so they would draw different batches.",
                    "Give every rank the same config, dataset and index.",
                )
