"""Accelerate: a loader that is not sharded again, and whose position travels with `save_state` and `load_state`."""

import weakref
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from curriculum_sampler.errors import ConfigError, needing

with needing("accelerate"):
    import accelerate
    from accelerate.utils import send_to_device

from curriculum_sampler.checkpoint.files import read_json_state, read_torch, write_json_state
from curriculum_sampler.integrations.accelerate.schedulers import SchedulerWatch
from curriculum_sampler.integrations.accelerate.skipping import Skippable
from curriculum_sampler.integrations.common import Binding, SamplerView
from curriculum_sampler.integrations.common.engine_accumulation import set_accumulation
from curriculum_sampler.integrations.common.floors import require_floor
from curriculum_sampler.integrations.common.loss_scaling import LossScaler
from curriculum_sampler.loader import CurriculumLoader
from curriculum_sampler.support.callers import is_called_from


@dataclass
class _Prepared:
    """Holds what we have prepared for one accelerator."""

    loaders: list["AcceleratedLoader"] = field(default_factory=list)
    scaler: LossScaler = field(default_factory=LossScaler)
    scales_backward: bool = False


_prepared: "weakref.WeakKeyDictionary[Any, _Prepared]" = weakref.WeakKeyDictionary()


def prepare(accelerator: Any, loader: CurriculumLoader) -> "AcceleratedLoader":
    """Use in place of `accelerator.prepare` for a `CurriculumLoader`, before the model is prepared."""
    require_floor(accelerate)
    if isinstance(loader, AcceleratedLoader):
        return loader
    if not isinstance(loader, CurriculumLoader):
        raise ConfigError(f"prepare got a {type(loader).__name__}.", "Give a CurriculumLoader.")
    if accelerator.split_batches:
        raise ConfigError(
            "split_batches=True says that a batch size is that of all processes, and the sampler's is that of one.",
            "Set it to False, and give the sampler the batch size per process or train_batch_size.",
        )
    ours = _prepared.setdefault(accelerator, _Prepared())
    for prepared in ours.loaders:
        if prepared.loader is loader:
            return prepared
    prepared = AcceleratedLoader(accelerator, loader, len(ours.loaders))
    ours.loaders.append(prepared)
    if SamplerView(loader.sampler).has_loss_to_scale and not ours.scales_backward:
        accelerator.backward = partial(ours.scaler.backward, accelerator.backward)
        ours.scales_backward = True
    return prepared


def gathering_ranks(accelerator: Any) -> int:
    """The size of a group under DeepSpeed's sequence parallelism, whose ranks each read a batch and then gather."""
    parallelism = getattr(accelerator, "parallelism_config", None)
    return parallelism.sp_size if parallelism and getattr(parallelism, "sp_backend", None) == "deepspeed" else 1


def data_parallel_placement(accelerator: Any) -> tuple[int, int]:
    """Rank and size among the processes that read different data. Those of one replica are neighbours."""
    parallelism = getattr(accelerator, "parallelism_config", None)
    replica = parallelism.non_data_parallel_size // gathering_ranks(accelerator) if parallelism else 1
    plugin = accelerator.state.deepspeed_plugin
    if plugin is not None:
        replica = max(replica, plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 1))
    tensor_plugin = vars(accelerator.state).get("torch_tp_plugin")  # before Accelerate 1.10
    if tensor_plugin:
        replica = max(replica, tensor_plugin.tp_size)
    return accelerator.process_index // replica, accelerator.num_processes // replica


class AcceleratedLoader(Skippable):
    """A `CurriculumLoader` that puts batches on the device and tells Accelerate where an epoch ends."""

    def __init__(self, accelerator: Any, loader: CurriculumLoader, number: int) -> None:
        self.loader = loader
        self.sampler = loader.sampler
        self.dataset = loader.dataset
        self.end_of_dataloader = False
        self._number = number
        # Not the accelerator itself, which `_prepared` would then keep alive.
        self._accelerator: Any = weakref.proxy(accelerator)
        self._scheduler_watch = SchedulerWatch(accelerator._schedulers, accelerator.num_processes, loader.was_measured)
        self._scaler = _prepared.setdefault(accelerator, _Prepared()).scaler
        self._writes = accelerator.is_local_main_process
        self._gradient_state = accelerator.gradient_state
        self._gathering = gathering_ranks(accelerator)
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking

        self._binding = Binding(loader.sampler, "Accelerate")
        self._binding.follow_placement(*data_parallel_placement(accelerator))
        self._accumulation: int | None = 1  # Accelerate's, as last followed; None while the sampler has left it
        self._follow_accumulation()
        self._binding.view.check_loss_is_named()
        seed = accelerator.dataloader_config.data_seed
        if seed is not None:
            self._binding.follow_seed(seed)

        plugin = accelerator.state.deepspeed_plugin
        if plugin and plugin.is_auto("train_micro_batch_size_per_gpu"):
            # Accelerate looks for this size only in DataLoaders.
            plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = self.batch_size
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def _follow_accumulation(self) -> None:
        """Follow the accumulation, which can be set at any time.

        DeepSpeed's config sets it when the model is prepared.
        """
        binding = self._binding
        accumulation = self._gradient_state.num_steps
        is_unused = accumulation == self._accumulation == self._gathering == 1
        is_our_own = binding.view.varies_accumulation and self._gradient_state.active_dataloader is self
        if is_unused or is_our_own or binding.view.is_inside_step:
            return
        self._accumulation = accumulation
        own_batches = binding.gathered(accumulation, self._gathering)
        # A plain shuffle may be for evaluation, so its epoch is not filled up. Accelerate ends a step with an epoch.
        has_given_sizes = binding.view.has_uneven_batches or bool(binding.view.settings.batch_sizes)
        would_fill_up = not has_given_sizes and len(self.sampler) % own_batches != 0
        if not (binding.view.is_plain and would_fill_up):
            binding.follow_accumulation(own_batches)

    @property
    def batch_size(self) -> int:
        return self.sampler.micro_batch_size

    @property
    def total_batch_size(self) -> int:
        return self.batch_size * self.sampler.world_size

    @property
    def remainder(self) -> int:
        """Give how much of an epoch's last batch `gather_for_metrics` keeps; 0 is all. A pass fills that batch."""
        return self._binding.view.new_rows_in_last_batch or 0

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Generator[Any, None, None]:
        if self._gathering > 1 and not is_called_from("deepspeed.runtime.sequence_parallel"):
            raise ConfigError(
                f"With sp_size {self._gathering}, each rank reads a batch of its own for the group to gather.",
                "Train on accelerator.deepspeed_ulysses_dl_adapter(loader, model), not on this loader.",
            )
        self._follow_accumulation()
        self._scheduler_watch.check_plans(self._binding)
        return self._epoch()

    def _epoch(self) -> Generator[Any, None, None]:
        self._gradient_state._add_dataloader(self)
        self._scaler.note_iteration()
        given_accumulation = self._gradient_state.num_steps
        leads = self._binding.view.varies_accumulation
        try:
            self._follow_accumulation()
            for number, batch in enumerate(self.loader):
                if leads:
                    self._lead_accumulation(is_first_batch=number == 0)
                self._binding.check_collated(batch)
                self._scaler.note_batch(self._binding.view)
                self.end_of_dataloader = self.sampler.batches_done_in_epoch == 0
                yield batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)
                self._scheduler_watch.check_progress()
                if self._gradient_state.num_steps != self._accumulation:
                    self._follow_accumulation()
        finally:
            if leads:
                self._gradient_state.plugin_kwargs["num_steps"] = given_accumulation
            self._scaler.note_end()
            self.end_of_dataloader = False
            self._gradient_state._remove_dataloader(self)

    def _lead_accumulation(self, is_first_batch: bool) -> None:
        """Make `accelerator.accumulate` end its step with the sampler's."""
        place = self._binding.view.place_in_step
        if place.batches_before and not is_first_batch:
            return
        accelerator = self._accelerator
        accelerator.gradient_accumulation_steps = place.accumulation
        accelerator.step = place.batches_before
        wrapped = getattr(accelerator, "deepspeed_engine_wrapped", None)
        if wrapped is not None:  # then it is the engine that divides the loss
            set_accumulation(wrapped.engine, place.accumulation)

    def until_done(self) -> Iterator[Any]:
        return self.sampler.across_epochs(self)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def report(self, values: Mapping[str, Any], step: int | None = None, group: Any = None) -> None:
        self.loader.report(values, step, group)

    def set_weights(self, weights: Mapping[Any, Any], step: int | None = None, group: Any = None) -> None:
        self.loader.set_weights(weights, step, group)

    def report_samples(self, ids: Any, values: Any, step: int | None = None, group: Any = None) -> None:
        self.loader.report_samples(ids, values, step, group)

    def exclude(self, ids: Any, step: int | None = None, group: Any = None) -> None:
        self.loader.exclude(ids, step, group)

    @property
    def samples_by_result(self) -> dict[str, int]:
        return self.loader.samples_by_result

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        self.loader.load_state_dict(state_dict, *args, **kwargs)

    def _state_file(self, folder: str) -> Path:
        """Accelerate refuses a checkpoint with fewer registered objects, so the loader is not one of those."""
        return Path(folder, f"curriculum_sampler_{self._number}.json")

    def _save(self, models: object, model_states: object, folder: str) -> None:
        if self._writes:
            write_json_state(self.state_dict(), self._state_file(folder))

    def _load(self, models: object, folder: str) -> None:
        state = self._saved_state(folder)
        self._follow_accumulation()
        shape = self._binding.view.shape
        if self._accumulation != 1:  # else the sampler keeps its own
            self._binding.make_room_for_saved_step(state)
        if self._binding.view.shape != shape:
            self._accumulation = None
        self._binding.load(self.loader, state, folder)

    def _saved_state(self, folder: str) -> Any:
        if self._state_file(folder).exists():
            return read_json_state(self._state_file(folder))
        stateful = Path(folder, "dl_state_dict.bin")  # from `use_stateful_dataloader`
        if self._number == 0 and stateful.exists():
            return read_torch(stateful)
        return None

    def numbers(self) -> Iterator[int]:
        sampler = self.sampler
        epoch = sampler.epoch
        for number in range(len(self)):
            if sampler.epoch != epoch or self._binding.view.has_run_out:
                return
            yield number
        if sampler.epoch == epoch and sampler.batches_done_in_epoch:  # the rest of the epoch was skipped
            self.go_to_batch(len(self))

    def begin_at(self, number: int) -> Iterator[Any]:
        self.go_to_batch(number)
        return iter(self)

    def go_to_batch(self, number: int) -> None:
        """Make `number` the next micro-batch of the current epoch."""
        done = self.sampler.batches_done_in_epoch
        if number >= done:
            self._binding.progress.skip_batches(number - done)
            return
        if not self._binding.progress.go_back(done - number):
            raise ConfigError(
                f"skip_first_batches asks for batch {number}, but {done} batches of this epoch are done, "
                "and a run whose settings changed on the way cannot go back.",
                "Leave that call out.",
            )
        self.sampler.messenger.note_change(
            f"skip_first_batches goes back to batch {number}, so {done - number} batches come again."
        )
