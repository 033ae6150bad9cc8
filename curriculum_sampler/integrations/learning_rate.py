"""`lr_scaling_method`: a step's learning rate follows its number of samples."""

from collections.abc import Callable
from typing import Any

import torch

from curriculum_sampler.sampler import CurriculumSampler


def scale_each_update(optimizer: Any, factor: Callable[[], float]) -> list[Any]:
    """Only for the time of each update, so that schedulers and checkpoints have the rate that the user set.

    Returns the handles of the optimizer's hooks.
    """
    while hasattr(optimizer, "optimizer"):  # a framework's wrapper, which runs no hooks
        optimizer = optimizer.optimizer
    rates: list[tuple[dict[str, Any], Any]] = []

    def restore(*_: object) -> None:
        while rates:
            group, rate = rates.pop()
            group["lr"] = rate

    def scale(*_: object) -> None:
        restore()  # after an update that failed
        for group in optimizer.param_groups:
            rates.append((group, group["lr"]))
            group["lr"] = group["lr"] * factor()

    return [optimizer.register_step_pre_hook(scale), optimizer.register_step_post_hook(restore)]


class EngineRate:
    """One factor for all ranks of a DeepSpeed engine, also those that have no data or, in a pipeline, read none."""

    sampler: CurriculumSampler | None = None

    def __init__(self, engine: Any, group: Any) -> None:
        self._group = group
        self._device = engine.device
        self._factor = 1.0
        self._engines_step = engine._take_model_step
        # ZeRO updates once for each of a rank's parameter groups, so a collective has no place in the optimizer's hook.
        engine._take_model_step = self._scaled_step
        scale_each_update(engine.basic_optimizer, lambda: self._factor)

    @classmethod
    def of(cls, engine: Any) -> "EngineRate | None":
        """The one that this engine has been given."""
        owner = getattr(engine._take_model_step, "__self__", None)
        return owner if isinstance(owner, cls) else None

    def _scaled_step(self, *args: Any, **kwargs: Any) -> Any:
        self._factor = self._factor_of_furthest_rank()
        return self._engines_step(*args, **kwargs)

    def _factor_of_furthest_rank(self) -> float:
        step_and_factor = [-1, 1.0]  # behind every rank that has data
        if self.sampler is not None:
            step_and_factor = [self.sampler.curriculum_step, self.sampler.lr_scale]
        own = torch.tensor(step_and_factor, dtype=torch.float64, device=self._device)
        by_rank = [torch.empty_like(own) for _ in range(torch.distributed.get_world_size(self._group))]
        torch.distributed.all_gather(by_rank, own, group=self._group)
        _, factor = max(each.tolist() for each in by_rank)
        return float(factor)
