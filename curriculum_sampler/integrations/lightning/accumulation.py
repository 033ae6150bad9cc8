"""Makes Lightning's optimizer steps follow an accumulation that `batch_schedule` varies."""

from typing import Any

from curriculum_sampler.integrations.common import SamplerView


class _Accumulation(int):
    """Stands in for `accumulate_grad_batches`, and counts from its own step's first batch.

    Lightning ends a step where its count of the epoch's batches is a multiple of that number, and has no hook for it.
    Earlier steps had other sizes, so a plain number would end this one at the wrong batch.
    """

    first_batch = 0

    def __rmod__(self, count: int) -> int:
        return (count - self.first_batch) % int(self)


class LedAccumulation:
    """Changes a Trainer's accumulation for the time of a fit, until `release`."""

    def __init__(self, trainer: Any, view: SamplerView) -> None:
        if trainer.strategy.handles_gradient_accumulation:
            raise view.fixed_accumulation_error(f"{type(trainer.strategy).__name__} accumulates by itself")
        self._trainer = trainer
        self._view = view
        self._given = trainer.accumulate_grad_batches
        self.further_batches = 0  # added to this epoch, so that it ends with a step
        trainer.accumulate_grad_batches = 1  # so that `estimated_stepping_batches` is never too small

    def lead(self, steps_in_run: int | None) -> None:
        """Set the accumulation, after each fetch. The run's last step also ends its epoch, so that it is validated."""
        loop = self._trainer.fit_loop
        place = self._view.place_in_step
        accumulation = _Accumulation(place.accumulation)
        accumulation.first_batch = loop.epoch_loop.batch_progress.current.ready - place.batches_before
        self._trainer.accumulate_grad_batches = accumulation
        past_epoch = accumulation.first_batch + place.accumulation - loop.max_batches
        if past_epoch > 0 or self._view.fetched.step == steps_in_run:
            self._lengthen_epoch(past_epoch)

    def _lengthen_epoch(self, batches: int) -> None:
        """Keep Lightning from ending an epoch inside a step, since it would make an optimizer step there."""
        trainer = self._trainer
        loop = trainer.fit_loop
        if not batches:
            return
        if trainer.val_check_batch == loop.max_batches:
            trainer.val_check_batch += batches
        loop.max_batches += batches
        loop._data_fetcher.length = loop.max_batches
        self.further_batches += batches

    def end_epoch(self) -> None:
        self._lengthen_epoch(-self.further_batches)

    def release(self) -> None:
        self.end_epoch()
        self._trainer.accumulate_grad_batches = self._given
