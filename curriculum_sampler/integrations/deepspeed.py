"""DeepSpeed: its `initialize` with our loader, whose position travels in the engine's checkpoints.

Only the given engine object is changed. DeepSpeed's classes and modules stay as they are.
"""

import copy
import inspect
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from curriculum_sampler.errors import ConfigError, Wording, needing

with needing("deepspeed"):
    import deepspeed
    import torch

from curriculum_sampler.checkpoint.envelope import is_ours
from curriculum_sampler.config.file import read_config_file
from curriculum_sampler.config.settings import load_settings
from curriculum_sampler.integrations.binding import Binding, counting_steps, require_floor
from curriculum_sampler.integrations.deepspeed_sampler import DeepSpeedDataSampler, EngineSampler
from curriculum_sampler.integrations.learning_rate import SCALING_METHODS, EngineRate
from curriculum_sampler.loader import CurriculumLoader, PostProcess
from curriculum_sampler.support.collective import gather_or_fail
from curriculum_sampler.support.dataset import dataset_size
from curriculum_sampler.support.messages import Messenger

__all__ = ["DeepSpeedDataSampler", "EngineLoader", "attach", "initialize"]

_WORDING = Wording(
    start_from_weights="To start a new run from these weights, pass load_module_only=True to load_checkpoint.",
    load_not_strictly="pass strict=False to initialize or attach",
    load_allowing="give initialize or attach allow_changes=",
)
_SAMPLER_OPTIONS = ("scores", "strict", "recover", "total_steps", "lengths", "sources", "allow_changes")


def initialize(
    *args: Any,
    scores: Mapping[str, Any] | None = None,
    strict: bool = True,
    recover: bool = False,
    total_steps: int | None = None,
    lengths: Any = None,
    sources: Any = None,
    allow_changes: Collection[str] = (),
    **kwargs: Any,
) -> tuple[Any, Any, "EngineLoader | None", Any]:
    """`deepspeed.initialize`, with the same arguments and results. The other keywords are the sampler's."""
    require_floor(deepspeed)
    arguments = inspect.signature(deepspeed.initialize).bind(*args, **kwargs).arguments
    dataset = arguments.pop("training_data", None)
    for key in ("config", "config_params"):
        config = arguments.get(key)
        if isinstance(config, os.PathLike) or (isinstance(config, str) and config.endswith("json")):
            arguments[key] = read_config_file(Path(config))
            load_settings(arguments[key], os.fspath(config))  # names a fault with its file, before the model is set up
        elif isinstance(config, dict) and "data_efficiency" in config:  # DeepSpeed writes defaults into it
            arguments[key] = {**config, "data_efficiency": copy.deepcopy(config["data_efficiency"])}
    engine, optimizer, _, lr_scheduler = deepspeed.initialize(**arguments)
    options = dict(
        zip(_SAMPLER_OPTIONS, (scores, strict, recover, total_steps, lengths, sources, allow_changes), strict=True)
    )
    if _scales_rate(engine):
        EngineRate(engine, group=None)
    loader = attach(engine, dataset, **options)
    _group_the_readers(engine, loader)
    return engine, optimizer, loader, lr_scheduler


def attach(engine: Any, dataset: Any, **options: Any) -> "EngineLoader | None":
    """Make our loader the engine's training loader, and return it.

    Call it on every rank of the data-parallel group; a rank without data passes None and gets None. The options are
    `CurriculumLoader`'s keywords, and those of the sampler that `initialize` takes.
    """
    require_floor(deepspeed)
    if _scales_rate(engine) and _rate_of(engine) is None:
        if _is_pipeline(engine) and engine.num_stages > 2:
            raise ConfigError(
                "lr_scaling_method must reach the middle stages of this pipeline, which attach cannot count on.",
                "Make the engine with curriculum_sampler.integrations.deepspeed.initialize.",
            )
        EngineRate(engine, engine.data_parallel_group)
    loader = None

    def build() -> dict[str, Any]:
        nonlocal loader
        if dataset is None:
            return {}
        loader = _build_loader(engine, dataset, options)
        state = loader.state_dict()
        budget = {key: state.get("batcher", {}).get(key) for key in ("lengths", "max_tokens", "plan")}
        budget |= {f"the sources' {key}": state.get("source", {}).get(key) for key in ("scores", "lengths")}
        return {**state["fingerprint"], **budget, "order": state["order"], "batches": len(loader)}

    # The one collective: ranks compute the stream alone, so they must start from the same things.
    _check_ranks_agree(gather_or_fail(build, engine.data_parallel_group, ConfigError, "could not make its sampler"))
    _Hooks(engine).connect(loader)
    return loader


class EngineLoader(CurriculumLoader):
    """Our loader under the names that the engine and its users know."""

    sampler: EngineSampler
    binding: Binding
    tput_timer: Any = None
    reads_data = True  # which a pipeline's middle stages do not
    readers: Any = None  # the process group of those that do, unless that is all
    _current: Iterator[Any] | None = None

    def report(self, values: Mapping[str, Any], step: int | None = None, group: Any = None) -> None:
        if self.reads_data:
            super().report(values, step, self.readers if group is None else group)

    def set_weights(self, weights: Mapping[Any, Any], step: int | None = None, group: Any = None) -> None:
        if self.reads_data:
            super().set_weights(weights, step, self.readers if group is None else group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"readers": None}

    @property
    def data_sampler(self) -> EngineSampler:
        return self.sampler

    @property
    def batch_size(self) -> int:
        return self.sampler.micro_batch_size

    @property
    def post_process_func(self) -> PostProcess | None:
        return self.post_process

    @post_process_func.setter
    def post_process_func(self, function: PostProcess | None) -> None:
        self.post_process = function

    def __iter__(self) -> "EngineLoader":
        self._current = super().__iter__()
        return self

    def __next__(self) -> Any:
        if self.tput_timer is not None:
            self.tput_timer.start()
        self._current = self._current or super().__iter__()
        return next(self._current)


def _is_pipeline(engine: Any) -> bool:
    return isinstance(engine, deepspeed.PipelineEngine)


def _scales_rate(engine: Any) -> bool:
    """From the config, since a rank may have no sampler."""
    keys = engine._config._param_dict.get("data_efficiency", {}).get("data_sampling", {}).get("dynamic_batching", {})
    if keys.get("lr_scaling_method") not in SCALING_METHODS or engine.basic_optimizer is None:
        return False
    return load_settings({**engine._config._param_dict, "train_batch_size": None}).budget is not None


def _rate_of(engine: Any) -> EngineRate | None:
    owner = getattr(engine._take_model_step, "__self__", None)
    return owner if isinstance(owner, EngineRate) else None


def _group_the_readers(engine: Any, loader: EngineLoader | None) -> None:
    """Feedback is a collective, in which only the ranks that read data have a step to give it for."""
    is_middle_stage = _is_pipeline(engine) and not (engine.is_first_stage() or engine.is_last_stage())
    reads_data = loader is not None and not is_middle_stage
    by_rank = gather_or_fail(lambda: reads_data, None, ConfigError, "failed")
    readers = [rank for rank, reads in by_rank.items() if reads]
    if 0 < len(readers) < len(by_rank):
        group = torch.distributed.new_group(readers)
        if loader is not None:
            loader.reads_data, loader.readers = reads_data, group


def _gathering_ranks(engine: Any) -> int:
    """Under Ulysses' own `mpu`, each rank reads a batch, and its loader adapter gathers those of a group."""
    is_ulysses = engine.mpu is not None and not hasattr(engine.mpu, "get_data_parallel_rank")
    return engine.mpu.get_sequence_parallel_world_size() if is_ulysses else 1


def _follow_engine(engine: Any, binding: Binding) -> None:
    accumulation = binding.gathered(engine.gradient_accumulation_steps(), _gathering_ranks(engine))
    binding.follow_batch(engine.train_micro_batch_size_per_gpu(), accumulation)


def _build_loader(engine: Any, dataset: Any, options: dict[str, Any]) -> EngineLoader:
    rank, world_size = engine.global_rank, engine.dp_world_size
    if _gathering_ranks(engine) > 1:
        rank, world_size = engine.global_rank, engine.world_size
    elif engine.mpu is not None:
        rank, world_size = engine.mpu.get_data_parallel_rank(), engine.mpu.get_data_parallel_world_size()
    elif getattr(engine, "mesh_device", None) is not None:
        rank = engine.mesh_device.get_local_rank("data_parallel")
    # The engine has settled the batch sizes, and counts sequence-parallel ranks in its own way.
    settings = load_settings({**engine._config._param_dict, "train_batch_size": None}, "DeepSpeed's config")
    shape = engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps(), rank, world_size
    own_options = {key: options.pop(key) for key in _SAMPLER_OPTIONS if key in options}
    size = dataset_size(dataset)
    is_mixed = settings.mixture is not None or own_options.get("sources") is not None
    if is_mixed and isinstance(dataset, Mapping) and all(isinstance(name, str) for name in dataset):
        size, own_options["sources"] = sum(map(dataset_size, dataset.values())), dataset
    with counting_steps():
        sampler = EngineSampler(settings, size, *shape, **own_options)
    has_one_shape = _is_pipeline(engine) and engine.num_stages > 1 and not engine.module.dynamic_shape
    if has_one_shape and sampler.cursor.has_uneven_batches:
        culprit = "dynamic_batching" if settings.budget else 'last_step "short"'
        raise ConfigError(
            f"{culprit} gives micro-batches of many shapes, and this pipeline's buffers have one.",
            "Make the PipelineModule with dynamic_shape=True.",
        )
    sampler.whole_run = sampler.whole_run or _is_pipeline(engine)  # a pipeline never starts a second iteration
    options.setdefault("collate_fn", engine.collate_fn)
    if "pin_memory" not in settings.sampling.model_fields_set:
        options.setdefault("pin_memory", engine.device.type != "cpu")
    loader = EngineLoader(dataset, sampler, **options)
    loader.tput_timer, loader.binding = engine.tput_timer, Binding(sampler, "DeepSpeed", _WORDING)
    _follow_engine(engine, loader.binding)
    if (steps := _scheduled_steps(engine)) is not None and sampler.cursor.total_steps is None:
        steps = min(steps, sampler.cursor.steps_left(sampler.cursor.position))  # num_epochs still ends the run
    loader.binding.follow_run(steps)
    return loader


def _scheduled_steps(engine: Any) -> int | None:
    """The engine has no count of its own, but its decaying learning-rate schedulers have."""
    steps = getattr(engine.lr_scheduler, "total_num_steps", None)
    return int(steps) if isinstance(steps, int | float) and steps >= 1 else None


def _check_ranks_agree(by_rank: dict[int, dict[str, Any]]) -> None:
    with_data = [(rank, values) for rank, values in by_rank.items() if values]
    for rank, values in with_data[1:]:
        first_rank, first = with_data[0]
        if key := next((key for key in first if first[key] != values.get(key)), None):
            raise ConfigError(
                f"The ranks disagree on {key} ({first[key]} on rank {first_rank}, {values.get(key)} on rank {rank}), "
                "so they would draw different batches.",
                "Give every rank the same config, dataset and index.",
            )


@contextmanager
def _overriding(engine: Any, **attributes: Any) -> Iterator[None]:
    own = vars(engine)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class _Hooks:
    """Stand-ins for methods of one engine.

    The engine handles the sampler's state only while its curriculum is on and `training_dataloader` is set, which a
    pipeline clears at every evaluation. These hold the loader themselves.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._loader: EngineLoader | None = None
        self._originals: dict[str, Any] = {}

    def connect(self, loader: EngineLoader | None) -> None:
        engine, self._loader = self._engine, loader
        for name in (
            "save_checkpoint",
            "load_checkpoint",
            "deepspeed_io",
            "set_train_batch_size",
            "set_train_micro_batch_size",
        ):
            method = getattr(engine, name)
            earlier = getattr(method, "__self__", None)
            self._originals[name] = earlier._originals[name] if isinstance(earlier, _Hooks) else method
            setattr(engine, name, getattr(self, name))
        engine.training_dataloader = loader
        if (rate := _rate_of(engine)) is not None:
            rate.sampler = None if loader is None else loader.sampler
        if loader is None:
            return
        engine.training_data = loader.dataset
        engine.set_data_post_process_func = self.set_data_post_process_func
        engine.set_custom_curriculum_learning_schedule = loader.sampler.set_custom_curriculum_learning_schedule
        if _is_pipeline(engine):
            engine.set_dataloader(loader)

    def set_data_post_process_func(self, post_process_func: PostProcess) -> None:
        if self._loader is not None:
            self._loader.post_process = post_process_func

    def set_train_batch_size(self, train_batch_size: int) -> None:
        self._resize("set_train_batch_size", train_batch_size)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._resize("set_train_micro_batch_size", micro_batch_size)

    def _resize(self, method: str, size: int) -> None:
        engine, loader = self._engine, self._loader
        if loader is not None and loader.sampler.cursor.position.batcher.in_step:
            raise ConfigError(
                f"{method}({size}) was called in the middle of a step, whose global batch is already drawn.",
                "Call it after an optimizer step, before the next batch is taken.",
            )
        self._originals[method](size)
        if loader is None:
            return
        _follow_engine(engine, loader.binding)
        if not _is_pipeline(engine) and (done := engine.micro_steps % engine.gradient_accumulation_steps()):
            loader.sampler.messenger.warn(
                f"After {method}({size}), DeepSpeed counts {done} micro-batches of its next step as done, so its steps "
                "and the curriculum's are out of phase. Change it when engine.micro_steps is a multiple of the new "
                "gradient_accumulation_steps."
            )

    def _engine_sees(self, loader: object) -> Any:
        return _overriding(self._engine, training_dataloader=loader, curriculum_learning_enabled=lambda: True)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        engine, loader = self._engine, self._loader
        if loader is None:
            return self._originals["save_checkpoint"](*args, **kwargs)
        if loader.sampler.cursor.position.batcher.in_step or engine.micro_steps % engine.gradient_accumulation_steps():
            loader.sampler.messenger.warn(
                "This checkpoint is saved in the middle of a gradient accumulation. The batches resume exactly, but "
                "the engine drops the gradients accumulated so far. Save after an optimizer step."
            )
        with self._engine_sees(loader):
            return self._originals["save_checkpoint"](*args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        original, loader = self._originals["load_checkpoint"], self._loader
        if loader is None:
            return original(*args, **kwargs)
        states: list[Any] = []
        with self._engine_sees(SimpleNamespace(data_sampler=SimpleNamespace(load_state_dict=states.append))):
            path, client_state = original(*args, **kwargs)
        weights_only = inspect.signature(original).bind(*args, **kwargs).arguments.get("load_module_only")
        if states and states[0] is not None:
            loader.binding.load(loader, states[0], path)
            ahead = loader.sampler.consumed_samples - self._engine.global_samples
            if not is_ours(states[0]) and self._engine.data_sampling_config()["num_workers"] and ahead > 0:
                loader.sampler.messenger.warn(
                    f"DeepSpeed's loader workers had read {ahead} samples ahead of training at this save. Its "
                    "checkpoint counts them as done, so the run goes on after them, as it does in DeepSpeed."
                )
        elif path is not None and not weights_only:
            loader.sampler.messenger.warn_no_saved_position(path)
        return path, client_state

    def deepspeed_io(self, *args: Any, **kwargs: Any) -> Any:
        """Further loaders are DeepSpeed's plain ones, over the whole dataset."""
        engine, original = self._engine, self._originals["deepspeed_io"]
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        dataset = given["dataset"]
        if given.get("route", "train") == "train" and engine.curriculum_learning_enabled():
            if self._loader is None and not given.keys() & {"batch_size", "data_sampler"}:
                # Not every rank need call this, so there is no check across ranks.
                loader = _build_loader(engine, dataset, {"collate_fn": given.get("collate_fn") or engine.collate_fn})
                _Hooks(engine).connect(loader)
                return loader
            if self._loader is None or dataset is self._loader.dataset:
                Messenger().warn("This loader from deepspeed_io follows no curriculum. To train with it, use attach.")
        with _overriding(engine, curriculum_learning_enabled=lambda: False):
            return original(*args, **kwargs)
