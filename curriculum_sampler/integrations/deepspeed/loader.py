"""The loader of a DeepSpeed engine, and making it from the engine's config, sizes and ranks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import deepspeed

from curriculum_sampler.config.settings import Settings, load_settings
from curriculum_sampler.errors import ConfigError, Wording
from curriculum_sampler.integrations.common import Binding
from curriculum_sampler.integrations.common.loss_scaling import LossScaler
from curriculum_sampler.integrations.deepspeed_sampler import EngineSampler
from curriculum_sampler.loader import CurriculumLoader, PostProcess
from curriculum_sampler.support.dataset import dataset_size

_WORDING = Wording(
    start_from_weights="To start a new run from these weights, pass load_module_only=True to load_checkpoint.",
    load_not_strictly="pass strict=False to initialize or attach",
    load_allowing="give initialize or attach allow_changes=",
)
_SAMPLER_OPTIONS = (
    "scores",
    "strict",
    "recover",
    "total_steps",
    "lengths",
    "sources",
    "sample_weights",
    "allow_changes",
    "record",
)


class EngineLoader(CurriculumLoader):
    """Our loader under the names that the engine and its users know."""

    sampler: EngineSampler
    binding: Binding  # a loader that no engine has made has none
    scaler: LossScaler | None = None
    after_batch: Callable[[], None] | None = None
    tput_timer: Any = None
    unchecked_scheduler: Any = None
    reads_data = True  # which a pipeline's middle stages do not
    readers: Any = None  # the process group of those that do, unless that is all
    _current: Iterator[Any] | None = None

    def report(self, values: Mapping[str, Any], step: int | None = None, group: Any = None) -> None:
        if self.reads_data:
            super().report(values, step, self.readers if group is None else group)

    def set_weights(self, weights: Mapping[Any, Any], step: int | None = None, group: Any = None) -> None:
        if self.reads_data:
            super().set_weights(weights, step, self.readers if group is None else group)

    def report_samples(self, ids: Any, values: Any, step: int | None = None, group: Any = None) -> None:
        if self.reads_data:
            super().report_samples(ids, values, step, self.readers if group is None else group)

    def exclude(self, ids: Any, step: int | None = None, group: Any = None) -> None:
        if self.reads_data:
            super().exclude(ids, step, self.readers if group is None else group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "readers": None,
            "unchecked_scheduler": None,
            "scaler": None,
            "after_batch": None,
        }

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
        if self.scaler is not None:
            self.scaler.note_iteration()
        return self

    def __next__(self) -> Any:
        if self.tput_timer is not None:
            self.tput_timer.start()
        if self.unchecked_scheduler is not None:  # only now, since a load may change the steps that are left
            self.binding.check_scheduler(self.unchecked_scheduler)
            self.unchecked_scheduler = None
        self._current = self._current or super().__iter__()
        batch = next(self._current)
        if hasattr(self, "binding"):
            self.binding.check_collated(batch)
        if self.scaler is not None:
            self.scaler.note_batch(self.binding.view)
        if self.after_batch is not None:
            self.after_batch()
        return batch


def is_pipeline(engine: Any) -> bool:
    return isinstance(engine, deepspeed.PipelineEngine)


def settings_of(engine: Any) -> Settings:
    """The engine has settled the batch sizes, and counts sequence-parallel ranks in its own way."""
    return load_settings({**engine._config._param_dict, "train_batch_size": None}, "DeepSpeed's config")


def build_loader(engine: Any, dataset: Any, options: Mapping[str, Any]) -> EngineLoader:
    sampler_options = {key: value for key, value in options.items() if key in _SAMPLER_OPTIONS}
    sampler = _build_sampler(engine, dataset, sampler_options)
    binding = Binding(sampler, "DeepSpeed", _WORDING)
    _check_shapes(engine, binding)

    loader_options = {key: value for key, value in options.items() if key not in _SAMPLER_OPTIONS}
    loader_options.setdefault("collate_fn", engine.collate_fn)
    if "pin_memory" not in binding.view.settings.sampling.model_fields_set:
        loader_options.setdefault("pin_memory", engine.device.type != "cpu")
    loader = EngineLoader(dataset, sampler, **loader_options)
    loader.tput_timer = engine.tput_timer
    loader.binding = binding

    follow_engine(engine, binding)
    binding.view.check_loss_is_named()
    if binding.view.total_tokens is not None:
        loader.unchecked_scheduler = engine.lr_scheduler
        binding.follow_run(None)
        return loader
    steps = _scheduled_steps(engine)
    if steps is not None and binding.view.own_total_steps is None:
        if binding.view.has_uneven_epochs:  # whose own marks decide how many steps are left
            binding.follow_run(steps)
        steps = min(steps, binding.view.steps_left)  # num_epochs still ends the run
    binding.follow_run(steps)
    return loader


def follow_engine(engine: Any, binding: Binding) -> None:
    accumulation = binding.gathered(engine.gradient_accumulation_steps(), gathering_ranks(engine))
    binding.follow_batch(engine.train_micro_batch_size_per_gpu(), accumulation)


def _build_sampler(engine: Any, dataset: Any, options: dict[str, Any]) -> EngineSampler:
    settings = settings_of(engine)
    if options.get("scores") and not settings.sampling.model_fields_set:
        raise ConfigError(
            "scores is given, but DeepSpeed's config has no data_sampling, so this would be a plain shuffle.",
            "Add it under data_efficiency. For a baseline, leave scores out.",
        )
    if _has_one_shape(engine):
        settings = settings.for_one_shape()
    size = dataset_size(dataset)
    is_mixed = settings.mixture is not None or options.get("sources") is not None
    if is_mixed and isinstance(dataset, Mapping) and all(isinstance(name, str) for name in dataset):
        size = sum(dataset_size(each) for each in dataset.values())
        options["sources"] = dataset
    rank, world_size = _placement(engine)
    sampler = EngineSampler(
        settings,
        size,
        engine.train_micro_batch_size_per_gpu(),
        engine.gradient_accumulation_steps(),
        rank,
        world_size,
        **options,
    )
    if is_pipeline(engine):  # which never starts a second iteration
        sampler.whole_run = True
    return sampler


def _placement(engine: Any) -> tuple[int, int]:
    """Rank and size among the processes that read different data."""
    if gathering_ranks(engine) > 1:
        return engine.global_rank, engine.world_size
    if engine.mpu is not None:
        return engine.mpu.get_data_parallel_rank(), engine.mpu.get_data_parallel_world_size()
    if getattr(engine, "mesh_device", None) is not None:
        return engine.mesh_device.get_local_rank("data_parallel"), engine.dp_world_size
    return engine.global_rank, engine.dp_world_size


def gathering_ranks(engine: Any) -> int:
    """Count the ranks whose batches Ulysses' loader adapter gathers. Under its own `mpu`, each of them reads one."""
    is_ulysses = engine.mpu is not None and not hasattr(engine.mpu, "get_data_parallel_rank")
    return engine.mpu.get_sequence_parallel_world_size() if is_ulysses else 1


def _has_one_shape(engine: Any) -> bool:
    return is_pipeline(engine) and engine.num_stages > 1 and not engine.module.dynamic_shape


def _check_shapes(engine: Any, binding: Binding) -> None:
    if _has_one_shape(engine) and binding.view.has_uneven_micro_batches:
        last_step = binding.view.settings.last_step
        culprit = "batch_schedule" if last_step == "fill" else f'last_step "{last_step}"'
        if binding.view.has_budget:
            culprit = "dynamic_batching"
        raise ConfigError(
            f"{culprit} gives micro-batches of many shapes, and this pipeline's buffers have one.",
            "Make the PipelineModule with dynamic_shape=True.",
        )


def _scheduled_steps(engine: Any) -> int | None:
    """The engine has no count of its own, but its decaying learning-rate schedulers have."""
    steps = getattr(engine.lr_scheduler, "total_num_steps", None)
    return int(steps) if isinstance(steps, int | float) and steps >= 1 else None
