"""Making the Trainer's optimizer steps follow an accumulation that `batch_schedule` varies.

The Trainer counts its steps, epochs and resumes by one fixed accumulation. So it is given the full one, and a smaller
step begins with empty batches, which are not trained on.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch


class _EmptyBatch(dict[str, Any]):
    """Pads a step. It has no rows, so the Trainer's counts of tokens and operations stay true."""


class PaddedSteps:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._accumulation = 1

    def padded(self, batches: list[Any], full_accumulation: int) -> list[Any]:
        self._accumulation = len(batches)
        if not batches:
            return batches
        columns = batches[0].items() if isinstance(batches[0], Mapping) else ()
        empty = _EmptyBatch({key: rows[:0] for key, rows in columns if torch.is_tensor(rows) and rows.ndim})
        return [empty] * (full_accumulation - len(batches)) + batches

    def training_step(self, own_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, _EmptyBatch):
            return torch.zeros((), device=self._trainer.args.device)
        self._trainer.current_gradient_accumulation_steps = self._accumulation
        return own_step(model, inputs, *args, **kwargs)
