"""Our sampler with DeepSpeed's habits and, in `DeepSpeedDataSampler`, its constructor."""

from typing import Any

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.config.settings import ConfigLike
from curriculum_sampler.pool.curriculum import ScheduleFunctions
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.stream.cursor import Position, Stream
from curriculum_sampler.support.messages import Messenger


class EngineSampler(CurriculumSampler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Without a curriculum, DeepSpeed's loader gives one epoch. A config that names no num_epochs relies on that.
        curriculum = self._stream.curriculum
        self._whole_run = not curriculum.is_plain or "num_epochs" in curriculum.settings.sampling.model_fields_set

    @property
    def total_samples(self) -> int:
        return self.num_samples * self.num_epochs

    @property
    def np_rng(self) -> np.random.Generator:
        """A copy of the generator as it stands. Drawing from it does not move the sampler."""
        bits: Any = np.random.PCG64(0)
        bits.state = self._position.step.order.rng_state
        return np.random.Generator(bits)

    def set_custom_curriculum_learning_schedule(self, schedule_func_dict: ScheduleFunctions) -> None:
        """As in DeepSpeed, a function for a metric that is not `custom` is ignored, though here with a warning."""
        metrics = self._stream.curriculum.metrics
        custom = {name for name, metric in metrics.items() if metric.schedule_type == "custom"}
        if metrics and (ignored := [name for name in schedule_func_dict if name not in custom]):
            self._messenger.warn(f'The schedules for {ignored} are ignored: no such metric has schedule_type "custom".')
        super().set_custom_curriculum_learning_schedule({n: f for n, f in schedule_func_dict.items() if n in custom})


class DeepSpeedDataSampler(EngineSampler):
    """For code that builds DeepSpeed's sampler itself. One iteration is the whole run; the group is not needed."""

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
        self._previewed: Position | None = None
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
        self._whole_run = True

    def _make_messenger(self, rank: int) -> Messenger:
        return Messenger(self.global_rank)

    def get_start_end_idx(self, batch_len: int | None = None) -> tuple[int, int]:
        """This rank's slice of what all ranks take per micro-batch."""
        share = (batch_len or self._shape.stride) / self.world_size
        return round(self.rank * share), round((self.rank + 1) * share)

    def get_next_global_batch(self) -> None:
        """Put the next global batch in `self.batch`. Iteration goes on with it; calling again passes over it."""
        stream, position = self._stream, self._position
        left = stream.shape.total - position.progress.in_step
        if position is self._previewed or position.progress.in_step:
            position = stream.skip(position, left // stream.shape.stride)
        self._position = self._previewed = position
        whole = Stream(stream.curriculum, BatchShape(stream.shape.total))
        self.batch = whole.next_micro_batch(position)[0]
