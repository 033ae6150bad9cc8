"""Making the optimizer steps of one DeepSpeed engine follow the sampler's: their rate, size and accumulation.

A rank may have no data, and a pipeline's middle stages read none. So they go by the rank that has read furthest.
"""

from collections.abc import Callable
from typing import Any

import torch

from curriculum_sampler.integrations.common import SamplerView
from curriculum_sampler.integrations.common.engine_accumulation import set_accumulation
from curriculum_sampler.integrations.common.learning_rate import scale_each_update
from curriculum_sampler.integrations.deepspeed.loader import gathering_ranks
from curriculum_sampler.sampler import CurriculumSampler


class EngineSteps:
    sampler: CurriculumSampler | None = None

    def __init__(self, engine: Any, group: Any) -> None:
        self._group = group
        self._engine = engine
        self._scales_rate = False
        self._factor = 1.0
        self._engines_step = engine._take_model_step
        engine._take_model_step = self._counted_step
        engine.curriculum_steps = self

    def _counted_step(self, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        # ZeRO updates once for each of a rank's parameter groups, so a collective has no place in the optimizer's hook.
        if self._scales_rate:
            self._factor = self._of_furthest_rank(lambda sampler: sampler.lr_scale)
        samples_before = engine.global_samples
        result = self._engines_step(*args, **kwargs)
        samples = self._samples_in_uneven_step()
        if samples:  # the engine has counted a full step
            engine.global_samples = samples_before + samples
        return result

    def _samples_in_uneven_step(self) -> int:
        """Count the step's samples.

        It is 0 on a rank that has read nothing, and where the engine's steps are not ours.
        """
        sampler = self.sampler
        if sampler is None or not SamplerView(sampler).has_uneven_steps or gathering_ranks(self._engine) > 1:
            return 0
        return sampler.samples_in_step

    def scale_rate(self) -> None:
        self._scales_rate = True
        scale_each_update(self._engine.optimizer, lambda: self._factor)

    def lead_pipeline(self) -> None:
        """A pipeline plans a whole step before it reads a batch."""
        engine = self._engine
        engines_train_batch = engine.train_batch

        def train_batch(*args: Any, **kwargs: Any) -> Any:
            accumulation = self._of_furthest_rank(lambda sampler: SamplerView(sampler).accumulation)
            set_accumulation(engine, int(accumulation))
            return engines_train_batch(*args, **kwargs)

        engine.train_batch = train_batch

    def _of_furthest_rank(self, figure: Callable[[CurriculumSampler], float]) -> float:
        step_and_figure = [-1, 1.0]  # behind every rank that has data
        if self.sampler is not None:
            step_and_figure = [self.sampler.curriculum_step, figure(self.sampler)]
        own = torch.tensor(step_and_figure, dtype=torch.float64, device=self._engine.device)
        by_rank = [torch.empty_like(own) for _ in range(torch.distributed.get_world_size(self._group))]
        torch.distributed.all_gather(by_rank, own, group=self._group)
        _, found = max(each.tolist() for each in by_rank)
        return float(found)
