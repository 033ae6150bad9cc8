"""Our sampler with DeepSpeed's habits and, in `DeepSpeedDataSampler`, its constructor.

Stored pickles name this module, and it needs no DeepSpeed. So it stands outside that package.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from curriculum_sampler.config.settings import ConfigLike
from curriculum_sampler.integrations.common import Progress, SamplerView, ScheduleFunctions
from curriculum_sampler.sampler import CurriculumSampler


class EngineSampler(CurriculumSampler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Without a curriculum, DeepSpeed's loader gives one epoch. A config that names no num_epochs relies on that.
        view = SamplerView(self)
        has_epochs = view.settings.sampling.has_given_epochs
        has_length = has_epochs or view.own_total_steps is not None or view.total_tokens is not None
        self.whole_run = has_length or not view.is_plain

    @property
    def total_samples(self) -> int:
        view = SamplerView(self)
        steps = view.own_total_steps if view.total_tokens is None else self.total_steps
        return self.num_samples * self.num_epochs if steps is None else steps * self.global_batch_size

    @property
    def np_rng(self) -> np.random.Generator:
        """A copy of the generator as it stands. Drawing from it does not move the sampler."""
        bits: Any = np.random.PCG64(0)
        bits.state = self.state_dict()["np_rng_state"]
        return np.random.Generator(bits)

    def set_custom_curriculum_learning_schedule(self, schedule_func_dict: ScheduleFunctions) -> None:
        """Set the functions. As in DeepSpeed, one for a metric that is not `custom` is ignored."""
        view = SamplerView(self)
        custom = view.custom_metrics
        ignored = [name for name in schedule_func_dict if name not in custom]
        if view.metric_names and ignored:
            self.messenger.info(f'The schedules for {ignored} are ignored: no such metric has schedule_type "custom".')
        used = {name: function for name, function in schedule_func_dict.items() if name in custom}
        super().set_custom_curriculum_learning_schedule(used)


class DeepSpeedDataSampler(EngineSampler):
    """Serves code that builds DeepSpeed's sampler itself. One iteration is the whole run; the group is not needed."""

    _previewed_after: int | None = None  # the samples consumed when `batch` was filled

    def __init__(
        self,
        data_efficiency_config: ConfigLike,
        one_epoch_total_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        data_parallel_group: Any,
        gradient_accumulation_steps: int,
        global_rank: int,
        drop_last: bool = True,
        **options: Any,
    ) -> None:
        self.global_rank = global_rank
        self.data_parallel_group = data_parallel_group
        self.batch: list[int] = []
        super().__init__(
            data_efficiency_config,
            one_epoch_total_samples,
            micro_batch_size,
            gradient_accumulation_steps,
            data_parallel_rank,
            data_parallel_size,
            drop_last=drop_last,
            **options,
        )
        self.whole_run = True

    def get_start_end_idx(self, batch_len: int | None = None) -> tuple[int, int]:
        """Give this rank's slice of what all ranks take per micro-batch."""
        slice_size = (batch_len or self.micro_batch_size * self.world_size) / self.world_size
        return round(self.rank * slice_size), round((self.rank + 1) * slice_size)

    def get_next_global_batch(self) -> None:
        """Put the next global batch in `self.batch`. Iteration goes on with it; calling again passes over it."""
        progress = Progress(self)
        view = SamplerView(self)
        accumulation = view.shape.accumulation
        if view.is_inside_step:
            progress.skip_batches(view.batches_left_in_step)
        elif self.consumed_samples == self._previewed_after:
            progress.skip_batches(accumulation)
        self._previewed_after = self.consumed_samples
        self.batch = view.next_global_batch()

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        strict: bool | None = None,
        *,
        recover: bool | None = None,
        allow_changes: Collection[str] | None = None,
    ) -> None:
        super().load_state_dict(state_dict, strict, recover=recover, allow_changes=allow_changes)
        self._previewed_after = None
