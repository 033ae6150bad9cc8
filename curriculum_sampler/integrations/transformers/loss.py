"""The gradient of one whole batch, from micro-batches that differ in size, as under a budget or in a short step.

A loss is a mean over its micro-batch, and the Trainer averages those means as if all were over as much. So each is
multiplied by what it is over, against the step's average. That happens in `backward`, which every `compute_loss` of a
subclass leads to.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import Trainer

from curriculum_sampler.integrations.accelerate.loader import gathering_ranks
from curriculum_sampler.integrations.transformers.trl_trainers import kind_of, trl_name

_IGNORED_LABEL = -100
_READS_SCALING_FLAG = hasattr(Trainer, "loss_is_scaled_for_ga")  # since Transformers 5.19


def says_loss_is_scaled(trainer: Any) -> bool:
    return bool(getattr(trainer, "loss_is_scaled_for_ga", None))


def stand_ins_for_scaled_loss(trainer: Any) -> dict[str, Any]:
    """An older Trainer would divide such a loss by the accumulation all the same."""
    is_overlooked = says_loss_is_scaled(trainer) and not _READS_SCALING_FLAG
    return {"current_gradient_accumulation_steps": 1} if is_overlooked else {}


def needs_loss_factors(trainer: Any, items_in_step: Any, loss_key: str | None) -> bool:
    """False where the loss is known to be over the whole step. `items_in_step` is the Trainer's count of labels."""
    if loss_key == "weighted":
        return False
    if kind_of(trainer).sample_key is not None:
        return True
    if trainer.compute_loss_func is not None or says_loss_is_scaled(trainer):
        return False
    if items_in_step is None or loss_key == "rows":
        return True
    # The Trainer takes any model with **kwargs to divide by that count. Causal ones do, and many others do not.
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    splits_batches_further = trainer.args.n_gpu > 1 or (parallelism is not None and parallelism.cp_size > 1)
    return not (_is_causal(trainer) or trl_name(trainer) or splits_batches_further)


class UnevenStep:
    """The micro-batches of one optimizer step. Making it is a collective."""

    def __init__(self, trainer: Any, batches: list[Any], loss_key: str | None) -> None:
        self._trainer = trainer
        self._goes_by_rows = loss_key == "rows"
        self._kind = kind_of(trainer)
        self._batches = len(batches)
        self._average_size = self._average_over_all_ranks([self._size(batch) for batch in batches])
        if self._kind.token_term is not None:
            self._average_tokens = self._average_over_all_ranks([self._tokens_of_term(batch) for batch in batches])

    def train_on(self, batch: Any, items_in_step: Any, training_step: Callable[[Any], Any]) -> Any:
        """Runs `training_step(num_items_in_batch)`, and returns its loss as it has counted."""
        trainer = self._trainer
        size = self._size(batch)
        factor = self._mean_over_gathering_ranks(size) / self._average_size
        with ExitStack() as changes:
            if self._kind.sample_key is not None:
                changes.enter_context(_gathering_uneven_rows(trainer.accelerator))
            if self._kind.token_term is not None:
                token_factor = self._tokens_of_term(batch) / self._average_tokens
                changes.enter_context(_scaling_token_term(trainer, token_factor / factor))
            items = None
            if items_in_step is not None:
                # With the batch's own count, the loss is its mean whether the model divides by that count or not.
                items = torch.tensor(max(self._items(batch), 1), device=trainer.accelerator.device)
                changes.enter_context(patch.multiple(trainer.args, average_tokens_across_devices=False))
                if not _READS_SCALING_FLAG or trainer.loss_is_scaled_for_ga is None:  # so the Trainer takes no average
                    factor /= self._batches
            changes.enter_context(_scaling_backward(trainer.accelerator, factor / self._undivided_batches))
            loss = training_step(items)
        return loss * factor if factor else torch.zeros_like(loss)  # a mean over nothing is NaN

    @property
    def _undivided_batches(self) -> float:
        """Give how many times too large the step's gradient would be. DeepSpeed takes the average by itself."""
        accelerator = self._trainer.accelerator
        if not self._kind.sums_gradients or self._trainer.is_deepspeed_enabled:
            return 1
        return float(self._batches / accelerator.gradient_accumulation_steps)

    def _size(self, batch: Any) -> int:
        """Count what the batch's loss is a mean over."""
        is_counted_by_rows = self._goes_by_rows and self._kind.sample_key is None and isinstance(batch, Mapping)
        return _count_rows(batch) if is_counted_by_rows else self._items(batch)

    def _items(self, batch: Any) -> int:
        """The labels that count, or else its rows."""
        if self._kind.sample_key is not None:
            return len(batch[self._kind.sample_key])
        if not isinstance(batch, Mapping):
            return len(batch)
        if "shift_labels" in batch:
            return _count_labels(batch["shift_labels"])
        labels = batch.get("labels")
        if isinstance(labels, torch.Tensor) and labels.ndim > 0:
            is_shifted = _is_causal(self._trainer) and labels.ndim > 1
            return _count_labels(labels[..., 1:] if is_shifted else labels)
        return _count_rows(batch)

    def _tokens_of_term(self, batch: Any) -> int:
        if self._trainer.is_encoder_decoder:
            return _count_labels(batch["chosen_labels"])
        predicted = batch[self._kind.token_term][:, 1:]
        return _count_labels(predicted) if self._kind.token_term == "chosen_labels" else int(predicted.sum())

    def _average_over_all_ranks(self, counts: list[int]) -> float:
        """Ranks that hold the same batches do not move it. It is never 0."""
        accelerator = self._trainer.accelerator
        gathered = accelerator.gather(torch.tensor(counts, device=accelerator.device))
        return max(int(gathered.sum()), 1) / len(gathered)

    def _mean_over_gathering_ranks(self, size: int) -> float:
        """Sequence-parallel ranks each hold a piece of the batch, and have one loss for all of it."""
        accelerator = self._trainer.accelerator
        ranks = gathering_ranks(accelerator)
        if ranks == 1:
            return size
        by_group = accelerator.gather(torch.tensor([size], device=accelerator.device)).view(-1, ranks)
        return int(by_group[accelerator.process_index // ranks].sum()) / ranks


def _is_causal(trainer: Any) -> bool:
    """Tell whether the model predicts no row's first label.

    An older Trainer does not know, and counts that label too.
    """
    return getattr(trainer, "_loss_shifts_labels", False)


def _count_labels(labels: torch.Tensor) -> int:
    return labels.numel() if labels.is_floating_point() else int((labels != _IGNORED_LABEL).sum())


def _count_rows(batch: Mapping[str, Any]) -> int:
    for value in batch.values():
        if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
            return len(value)
    return 1


def _scaling_backward(accelerator: Any, factor: float) -> Any:
    backward = accelerator.backward
    return patch.multiple(accelerator, backward=lambda loss, **options: backward(loss * factor, **options))


@contextmanager
def _scaling_token_term(trainer: Any, factor: float) -> Iterator[None]:
    """CPO and ORPO add the chosen rows' mean over tokens to a mean over pairs."""
    forward = trainer.concatenated_forward

    def scaled(*args: Any, **kwargs: Any) -> Any:
        chosen, rejected, chosen_logits, rejected_logits, token_term, *rest = forward(*args, **kwargs)
        return chosen, rejected, chosen_logits, rejected_logits, token_term * factor, *rest

    with patch.multiple(trainer, concatenated_forward=scaled):
        yield


def _gathering_uneven_rows(accelerator: Any) -> Any:
    """TRL gathers figures per row for its log. In here, the ranks may give different numbers of rows."""
    return patch.multiple(accelerator, gather=partial(_gather_rows, accelerator.gather))


def _gather_rows(gather: Callable[[Any], Any], figures: Any) -> Any:
    if not torch.is_tensor(figures) or figures.ndim == 0:
        return gather(figures)
    counts = gather(torch.tensor([len(figures)], device=figures.device)).tolist()
    if len(set(counts)) == 1:
        return gather(figures)
    filler = figures.new_zeros(max(counts) - len(figures), *figures.shape[1:])
    by_rank = gather(torch.cat([figures, filler])).split(max(counts))
    return torch.cat([rows[:count] for rows, count in zip(by_rank, counts, strict=True)])
