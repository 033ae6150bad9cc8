"""Applying the sampler's `loss_scale` in a framework whose training loop is the user's own."""

from collections.abc import Callable
from typing import Any

from curriculum_sampler.integrations.common import SamplerView, unknown_batch_error


class LossScaler:
    """Scales each loss, taking it to be that of the batch that a loader gave last."""

    def __init__(self) -> None:
        self._view: SamplerView | None = None  # None while losses are left alone
        self._batches_in_iteration = 0
        self._has_scaled_in_iteration = False
        self._awaits_loss = False

    def note_iteration(self) -> None:
        self._batches_in_iteration = 0
        self._has_scaled_in_iteration = False

    def note_batch(self, view: SamplerView) -> None:
        view.check_loss_is_named()
        self._view = view if view.has_loss_to_scale else None
        self._batches_in_iteration += 1
        self._awaits_loss = view.has_loss_to_scale

    def note_end(self) -> None:
        """Later losses are of other data, unless the last batch is yet to be trained on."""
        if self._has_scaled_in_iteration and not self._awaits_loss:
            self._view = None

    def scaled(self, loss: Any) -> Any:
        view = self._view
        if view is None:
            return loss
        if not self._has_scaled_in_iteration and self._batches_in_iteration > 1:
            raise unknown_batch_error(
                view, f"your loop took {self._batches_in_iteration} batches before its first loss"
            )
        self._has_scaled_in_iteration = True
        self._awaits_loss = False
        return loss * view.sampler.loss_scale

    def backward(self, original: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.scaled(loss), *args, **kwargs)

    def check_was_scaled(self) -> None:
        if self._view is not None and self._awaits_loss:
            raise unknown_batch_error(self._view, "the last batch's loss did not go through engine.backward")
