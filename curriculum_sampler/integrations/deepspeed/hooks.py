"""Stand-ins for methods of one DeepSpeed engine: its checkpoints, its changes of batch size, and further loaders."""

import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from curriculum_sampler.checkpoint.envelope import is_ours
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.integrations.common.engine_accumulation import set_accumulation
from curriculum_sampler.integrations.deepspeed.loader import (
    EngineLoader,
    build_loader,
    follow_engine,
    is_pipeline,
)
from curriculum_sampler.integrations.deepspeed.loss import scale_losses
from curriculum_sampler.loader import PostProcess
from curriculum_sampler.support.messages import Messenger

_REPLACED = (
    "save_checkpoint",
    "load_checkpoint",
    "deepspeed_io",
    "set_train_batch_size",
    "set_train_micro_batch_size",
)


class EngineHooks:
    """The engine handles the sampler's state only while its curriculum is on and `training_dataloader` is set, which a
    pipeline clears at every evaluation. These hold the loader themselves.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._loader: EngineLoader | None = None
        self._led_step = 0
        self._originals: dict[str, Any] = {}

    def connect(self, loader: EngineLoader | None) -> None:
        engine = self._engine
        self._loader = loader
        for name in _REPLACED:
            method = getattr(engine, name)
            earlier = getattr(method, "__self__", None)
            self._originals[name] = earlier._originals[name] if isinstance(earlier, EngineHooks) else method
            setattr(engine, name, getattr(self, name))
        engine.training_dataloader = loader
        engine.curriculum_steps.sampler = None if loader is None else loader.sampler
        if loader is None:
            return
        scale_losses(engine, loader)
        engine.training_data = loader.dataset
        engine.set_data_post_process_func = self.set_data_post_process_func
        engine.set_custom_curriculum_learning_schedule = loader.sampler.set_custom_curriculum_learning_schedule
        if is_pipeline(engine):
            engine.set_dataloader(loader)
        elif loader.binding.view.varies_accumulation:
            loader.after_batch = partial(self._lead_accumulation, loader)

    def _lead_accumulation(self, loader: EngineLoader) -> None:
        """DeepSpeed ends a step wherever its count of micro-batches is a multiple of the accumulation."""
        engine = self._engine
        place = loader.binding.view.place_in_step
        if place.batches_before == 0 or self._led_step != loader.sampler.curriculum_step:
            set_accumulation(engine, place.accumulation)
            engine.micro_steps += (place.batches_before - engine.micro_steps) % place.accumulation
            self._led_step = loader.sampler.curriculum_step

    def set_data_post_process_func(self, post_process_func: PostProcess) -> None:
        if self._loader is not None:
            self._loader.post_process = post_process_func

    def set_train_batch_size(self, train_batch_size: int) -> None:
        if self._loader is not None and self._loader.binding.view.varies_accumulation:
            raise self._loader.binding.view.fixed_accumulation_error(
                "set_train_batch_size is called too", "Leave that call out."
            )
        self._resize("set_train_batch_size", train_batch_size)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._resize("set_train_micro_batch_size", micro_batch_size)

    def _resize(self, method: str, size: int) -> None:
        loader = self._loader
        if loader is not None and loader.binding.view.is_inside_step:
            raise ConfigError(
                f"{method}({size}) was called in the middle of a step, whose global batch is already drawn.",
                "Call it after an optimizer step, before the next batch is taken.",
            )
        self._originals[method](size)
        if loader is None:
            return
        follow_engine(self._engine, loader.binding)
        if not is_pipeline(self._engine):
            # DeepSpeed ends a step wherever its count is a multiple of the accumulation, which would cut one short.
            self._engine.micro_steps += -self._engine.micro_steps % self._engine.gradient_accumulation_steps()

    @property
    def _batches_accumulated(self) -> int:
        """Count the batches since the engine's last step, as the engine does."""
        return int(self._engine.micro_steps % self._engine.gradient_accumulation_steps())

    def _engine_sees(self, loader: object) -> Any:
        return patch.multiple(self._engine, training_dataloader=loader, curriculum_learning_enabled=lambda: True)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        loader = self._loader
        if loader is None:
            return self._originals["save_checkpoint"](*args, **kwargs)
        if loader.binding.view.is_inside_step or self._batches_accumulated:
            loader.sampler.messenger.warn(
                "This checkpoint is saved in the middle of a gradient accumulation. The batches resume exactly, but "
                "the engine drops the gradients accumulated so far. Save after an optimizer step."
            )
        with self._engine_sees(loader):
            return self._originals["save_checkpoint"](*args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        original = self._originals["load_checkpoint"]
        loader = self._loader
        if loader is None:
            return original(*args, **kwargs)
        states: list[Any] = []
        catching_sampler = SimpleNamespace(load_state_dict=states.append)
        with self._engine_sees(SimpleNamespace(data_sampler=catching_sampler)):
            path, client_state = original(*args, **kwargs)
        state = states[0] if states else None
        is_module_only = inspect.signature(original).bind(*args, **kwargs).arguments.get("load_module_only")
        if state is not None:
            loader.binding.load(loader, state, path)
            if not is_ours(state):
                self._warn_of_samples_read_ahead(loader)
        elif path is not None and not is_module_only:
            self._go_on_without_state(loader, path)
        return path, client_state

    def _go_on_without_state(self, loader: EngineLoader, path: str) -> None:
        binding = loader.binding
        if not binding.view.is_plain:
            binding.load(loader, None, path, self._engine.global_steps * binding.view.shape.accumulation)
            return
        loader.sampler.messenger.warn(
            f"The checkpoint {path} has no sampler state, so the data starts over, as it does with DeepSpeed's own "
            "loader. To go on from a later step, call loader.sampler.skip(steps)."
        )

    def _warn_of_samples_read_ahead(self, loader: EngineLoader) -> None:
        ahead = loader.sampler.consumed_samples - self._engine.global_samples
        if self._engine.data_sampling_config()["num_workers"] and ahead > 0:
            loader.sampler.messenger.warn(
                f"DeepSpeed's loader workers had read {ahead} samples ahead of training at this save. Its "
                "checkpoint counts them as done, so the run goes on after them, as it does in DeepSpeed."
            )

    def deepspeed_io(self, *args: Any, **kwargs: Any) -> Any:
        """Further loaders are DeepSpeed's plain ones, over the whole dataset."""
        engine = self._engine
        original = self._originals["deepspeed_io"]
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        dataset = given["dataset"]
        if given.get("route", "train") == "train" and engine.curriculum_learning_enabled():
            if self._loader is None and not given.keys() & {"batch_size", "data_sampler"}:
                # Not every rank need call this, so there is no check across ranks.
                loader = build_loader(engine, dataset, {"collate_fn": given.get("collate_fn") or engine.collate_fn})
                EngineHooks(engine).connect(loader)
                return loader
            if self._loader is None or dataset is self._loader.dataset:
                Messenger().warn("This loader from deepspeed_io follows no curriculum. To train with it, use attach.")
        with patch.multiple(engine, curriculum_learning_enabled=lambda: False):
            return original(*args, **kwargs)
