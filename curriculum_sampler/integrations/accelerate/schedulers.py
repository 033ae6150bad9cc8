"""Checking the learning-rate schedulers that Accelerate has prepared.

Accelerate steps a scheduler once per process, to make up for a length that was taken before it sharded the loader. Our
loader's length is that of one process from the start, so a schedule that is sized by it ends too soon.
"""

from typing import Any

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.integrations.common import Binding
from curriculum_sampler.integrations.common.schedulers import decay_steps


class SchedulerWatch:
    def __init__(self, schedulers: list[Any], processes: int, was_measured: bool) -> None:
        """`schedulers` is Accelerate's own list, which fills later. `was_measured` is for `len` before `prepare`."""
        self._prepared = schedulers
        self._processes = processes
        self._was_measured = was_measured
        self._ended_at: dict[int, int] = {}  # by a scheduler's place in the list: its count when it was found over

    def _calls_per_step(self, prepared: Any) -> int:
        is_repeated = getattr(prepared, "step_with_optimizer", False) and not prepared.split_batches
        return self._processes if is_repeated else 1

    def check_plans(self, binding: Binding) -> None:
        for prepared in self._prepared:
            calls = self._calls_per_step(prepared)
            if binding.view.total_tokens is not None:
                binding.check_scheduler(prepared.scheduler, calls)
            elif calls > 1 and self._is_for_one_process(decay_steps(prepared.scheduler), binding):
                raise self._error(prepared.scheduler, f"is planned for {decay_steps(prepared.scheduler):,} steps")

    def _is_for_one_process(self, planned: int | None, binding: Binding) -> bool:
        if planned is None:
            return False
        epochs, rest = divmod(planned, binding.view.steps_per_epoch)
        is_sized_by_len = self._was_measured and not rest and epochs % self._processes != 0
        return is_sized_by_len or planned == binding.sampler.total_steps

    def check_progress(self) -> None:
        """Stop a run that has trained a whole step past its schedule's end, where the plan did not show that."""
        if not self._was_measured:
            return
        for place, prepared in enumerate(self._prepared):
            if self._calls_per_step(prepared) == 1:
                continue
            scheduler = prepared.scheduler
            if not _is_over(scheduler):
                self._ended_at.pop(place, None)
            elif self._ended_at.setdefault(place, scheduler.last_epoch) < scheduler.last_epoch:
                raise self._error(scheduler, "has come to its end, and training goes on")

    def _error(self, scheduler: Any, fact: str) -> ConfigError:
        return ConfigError(
            f"The scheduler {type(scheduler).__name__} {fact}. Accelerate steps it {self._processes} times per "
            "optimizer step, and len(loader) and total_steps are those of one process, even before `prepare`.",
            "Ask for them after `prepare`, and multiply the scheduler's steps by accelerator.num_processes.",
        )


def _is_over(scheduler: Any) -> bool:
    calls = getattr(scheduler, "last_epoch", 0)
    planned = decay_steps(scheduler)
    if planned is not None:
        return bool(calls >= planned)
    return calls > 0 and not any(scheduler.get_last_lr())
