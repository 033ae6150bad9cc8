"""The record under the Trainer. A step is written once it is trained on, with the loss of each of its rows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch

from curriculum_sampler.integrations.accelerate.loader import gathering_ranks
from curriculum_sampler.integrations.common import Binding
from curriculum_sampler.integrations.transformers.trl_trainers import TrainerKind, kind_of

_IGNORED_LABEL = -100
_LOGITS_AT_ONCE = 2**24  # since they are copied as float32
_DIGITS = 6


class _LabelLosses(NamedTuple):
    """Holds arrays with a row for each of the batch's, and a column for each label."""

    losses: torch.Tensor
    counts: torch.Tensor  # false for a label that is ignored


class StepRecorder:
    """Records the steps of one `train`. It only reads the model's outputs, so loss and gradient stay as they are."""

    def __init__(self, trainer: Any, binding: Binding, joined_batches: int) -> None:
        self._trainer = trainer
        self._binding = binding
        self._joined_batches = joined_batches
        splits_batches = gathering_ranks(trainer.accelerator) > 1 or trainer.args.n_gpu > 1
        self._takes_losses = kind_of(trainer) == TrainerKind() and not splits_batches
        binding.progress.defer_record(self._takes_losses)
        self._slots: list[range] = []  # of the micro-batches that are yet to be trained on
        self._totals: torch.Tensor | None = None  # for each sample of the step: its summed loss, and its labels
        self._loss_by_source = Counter[str]()
        self._labels_by_source = Counter[str]()

    def note_fetch(self) -> None:
        """Call it once the batches of an optimizer step are fetched."""
        if self._takes_losses:
            self._slots = self._binding.view.own_slots()
            size = self._binding.sampler.samples_in_step
            self._totals = torch.zeros(size, 2, device=self._trainer.accelerator.device)

    @contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """Put it around the training on one batch."""
        slots = self._slots[: self._joined_batches]
        del self._slots[: self._joined_batches]
        labels = batch.get("labels") if isinstance(batch, Mapping) and "shift_labels" not in batch else None
        if not slots or not torch.is_tensor(labels) or labels.is_floating_point():
            yield
            return
        positions = batch.get("position_ids")

        def note_outputs(model: Any, inputs: Any, outputs: Any) -> None:
            hook.remove()  # a trainer may call the model again for its figures
            with torch.no_grad():
                found = _label_losses(outputs, labels, _predicts_next_label(self._trainer))
                totals = found and _by_sample(found, positions, [len(each) for each in slots])
                if totals is not None and self._totals is not None:
                    self._totals[list(chain(*slots))] = totals.to(self._totals.device)

        hook = self._trainer.model.register_forward_hook(note_outputs)
        try:
            yield
        finally:
            hook.remove()

    def finish_step(self) -> None:
        """End the step, as a collective. Ranks that hold the same rows add the same to a loss and to its count."""
        if self._totals is None:
            return
        totals = self._trainer.accelerator.reduce(self._totals, "sum").tolist()
        self._totals = None
        losses = [_rounded(loss / labels) if labels else None for loss, labels in totals]
        has_losses = any(labels for _, labels in totals)
        self._binding.progress.write_record(self._binding.view.fetched, **({"losses": losses} if has_losses else {}))
        for source, (loss, labels) in zip(self._binding.view.sources_in_step() or (), totals, strict=False):
            self._loss_by_source[source] += loss
            self._labels_by_source[source] += labels

    def write_unfinished(self) -> None:
        """A step in which training failed is the one that the user will look for."""
        if self._totals is not None:
            self._binding.progress.write_record(self._binding.view.fetched)

    def take_figures(self) -> dict[str, float]:
        """Give each source's mean loss per label since the last call."""
        counted = {source: labels for source, labels in self._labels_by_source.items() if labels}
        figures = {
            f"loss/{source}": self._loss_by_source[source] / labels for source, labels in sorted(counted.items())
        }
        self._loss_by_source.clear()
        self._labels_by_source.clear()
        return figures


def _rounded(loss: float) -> float | str:
    """JSON has no NaN and no infinity, so those are text."""
    return float(f"{loss:.{_DIGITS}g}") if loss - loss == 0 else str(loss)


def _predicts_next_label(trainer: Any) -> bool:
    model = trainer.model
    generates = getattr(model, "can_generate", lambda: False)()
    is_decoder_only = generates and not model.config.is_encoder_decoder
    return bool(is_decoder_only or getattr(trainer, "_loss_shifts_labels", False))


def _label_losses(outputs: Any, labels: torch.Tensor, is_shifted: bool) -> _LabelLosses | None:
    """Give the cross-entropy at each label. It is None if the outputs do not tell it."""
    if not isinstance(outputs, Mapping):
        return None
    log_probs = outputs.get("log_probs")  # what TRL's fused head gives in place of logits
    scores = outputs.get("logits") if log_probs is None else log_probs.unsqueeze(-1)
    if not torch.is_tensor(scores) or scores.ndim != labels.ndim + 1 or labels.ndim not in (1, 2):
        return None
    labels = labels.to(scores.device).reshape(len(labels), -1)
    scores = scores.reshape(len(scores), -1, scores.shape[-1])
    width = labels.shape[1]
    if is_shifted and log_probs is None:
        scores = scores[:, -width:-1]  # a soft prompt adds places in front
    targets = labels[:, 1:] if is_shifted else labels
    if log_probs is not None:
        scores = scores[:, -targets.shape[1] :]
    if scores.shape[:2] != targets.shape or (log_probs is None and scores.shape[-1] == 1):
        return None

    losses = (
        -scores[..., 0].float() if log_probs is not None else torch.stack(list(map(_cross_entropy, scores, targets)))
    )
    counts = targets != _IGNORED_LABEL
    unpredicted = (width - targets.shape[1], 0)
    return _LabelLosses(*(torch.nn.functional.pad(each, unpredicted) for each in (losses.where(counts, 0), counts)))


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    at_once = max(1, _LOGITS_AT_ONCE // logits.shape[-1])
    pieces = zip(logits.split(at_once), labels.long().split(at_once), strict=True)
    return torch.cat([torch.nn.functional.cross_entropy(each.float(), own, reduction="none") for each, own in pieces])


def _by_sample(found: _LabelLosses, positions: Any, sizes: list[int]) -> torch.Tensor | None:
    """Sum them up for each sample. `sizes` counts the samples of each of the sampler's micro-batches in this batch."""
    by_label = torch.stack([found.losses, found.counts.float()], dim=-1)
    rows = len(by_label)
    if rows == sum(sizes):
        return by_label.sum(dim=1)
    sizes = [sum(sizes)] if rows == 1 else sizes
    if rows != len(sizes) or not torch.is_tensor(positions) or positions.shape != found.losses.shape:
        return None
    totals = []
    for row, own_positions, size in zip(by_label, positions.to(by_label.device), sizes, strict=True):
        sample_of_label = torch.nn.functional.pad(own_positions.diff() <= 0, (1, 0)).cumsum(dim=0)
        sums = row.new_zeros(int(sample_of_label[-1]) + 1, 2).index_add_(0, sample_of_label, row)
        if len(sums) < size or sums[size:, 1].any():  # padding may follow the samples, and it has no labels
            return None
        totals.append(sums[:size])
    return torch.cat(totals)
