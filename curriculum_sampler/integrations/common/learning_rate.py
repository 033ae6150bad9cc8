"""`lr_scaling_method`: a step's learning rate follows its number of samples."""

from collections.abc import Callable
from typing import Any


def scale_each_update(optimizer: Any, factor: Callable[[], float]) -> list[Any]:
    """Scale the rate only during each update, so that schedulers and checkpoints have the rate that the user set.

    Returns the handles of the optimizer's hooks.
    """
    hooks = []
    while hasattr(optimizer, "optimizer"):  # a framework's wrapper, which runs no hooks
        backup = getattr(optimizer, "backup_optimizer", None)  # under ZeRO-3, for what a partial offload leaves
        if backup is not None:
            hooks += _scale_updates_of(backup, factor)
        optimizer = optimizer.optimizer
    return hooks + _scale_updates_of(optimizer, factor)


def _scale_updates_of(optimizer: Any, factor: Callable[[], float]) -> list[Any]:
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
