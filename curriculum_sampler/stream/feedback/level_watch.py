"""Warning of an adaptive level that gets no reports, or that they hold at its easy end."""

from dataclasses import dataclass

from curriculum_sampler.batching.step import Step
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.pool.curriculum import Curriculum

_PATIENCE = 50  # steps
# A level is stuck once the run has drawn its pool this often, or as many samples as the dataset has.
_PASSES_UNTIL_STUCK = 4
# A step away from the easy end makes up for this many at it, so noise that lifts the level now and then hides nothing.
_RELIEF = 3
_ENOUGH_DATA = 0.9


@dataclass
class _Stay:
    """Describes a level's stay at the easy end."""

    steps: int = 0
    samples: int = 0


class LevelWatch:
    """Watches the adaptive levels. It decides no batch, so a state does not hold it."""

    def __init__(self, delay: int) -> None:
        self.heard = set[str]()
        self._patience = _PATIENCE + delay
        self._steps_run = 0
        self._stays: dict[str, _Stay] = {}
        self._reported_stuck = set[str]()

    def note_step(self, order: Order, step: Step) -> None:
        plan = order.curriculum.plan
        self._steps_run += 1
        if self._steps_run == self._patience:
            self._warn_if_unheard(order.curriculum)
        for name in plan.adaptive.keys() & self.heard - self._reported_stuck:
            stay = self._stays.setdefault(name, _Stay())
            is_at_easy_end = order.difficulties[name] == plan.adaptive[name].start
            gain = 1 if is_at_easy_end else -_RELIEF
            stay.steps = max(0, stay.steps + gain)
            stay.samples = max(0, stay.samples + gain * step.samples)
            if stay.steps >= self._patience and plan.metrics[name].filters:
                self._warn_if_stuck(name, stay, order)

    def _warn_if_unheard(self, curriculum: Curriculum) -> None:
        unheard = sorted(curriculum.plan.adaptive.keys() - self.heard)
        if unheard:
            curriculum.messenger.warn(
                f"After {self._steps_run} steps, no report has come for the adaptive metric "
                f"{', '.join(map(repr, unheard))}, so its level never moves. "
                f"{curriculum.messenger.wording.give_feedback}."
            )

    def _warn_if_stuck(self, name: str, stay: _Stay, order: Order) -> None:
        curriculum = order.curriculum
        size = curriculum.data.num_samples
        if stay.samples < min(size, _PASSES_UNTIL_STUCK * order.pool_size) or order.pool_size > _ENOUGH_DATA * size:
            return
        self._reported_stuck.add(name)
        metric = curriculum.plan.metrics[name]
        seen = order.ever_admitted
        target = metric.schedule_values["target"]
        is_reward = metric.schedule_values["gain"] > 0
        widen = "raise min_difficulty" if metric.sign > 0 else "lower max_difficulty"
        curriculum.messenger.warn(
            f"The adaptive level of {name!r} has stayed at its easy end for {stay.steps:,} steps, since the reports "
            f"do not {'rise above' if is_reward else 'fall below'} its target of {target}. The run repeats the same "
            f"{order.pool_size:,} samples, and has seen at most {seen:,} of {size:,} ({seen / size:.0%} of the data). "
            f"{'Lower' if is_reward else 'Raise'} the target or {widen}. If the scores say nothing of difficulty, use "
            "a plain shuffle."
        )
