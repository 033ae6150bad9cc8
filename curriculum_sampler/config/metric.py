"""The keys of one metric: what its thresholds mean, and the schedule that moves them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal

from pydantic import model_validator

from curriculum_sampler.config.marks import Mark, Step, StepOrZero, are_rising, is_relative
from curriculum_sampler.config.values import Difficulty, Number, OptionalPath, Positive, Section
from curriculum_sampler.errors import show


class ScheduleConfig(Section):
    total_curriculum_step: Step | None = None
    difficulty_step: Positive | None = None
    root_degree: Positive | None = None
    difficulty: list[Difficulty] | None = None
    max_step: list[StepOrZero] | None = None
    step: list[StepOrZero] | None = None
    target: Difficulty | None = None
    gain: Difficulty | None = None


SCHEDULE_KEYS = {
    "fixed_linear": ("total_curriculum_step", "difficulty_step"),
    "fixed_root": ("total_curriculum_step", "difficulty_step", "root_degree"),
    "fixed_discrete": ("difficulty", "max_step"),
    "piecewise_linear": ("step", "difficulty", "difficulty_step"),
    "adaptive": ("target", "gain", "difficulty_step"),
    "custom": (),
}
_STEP_KEYS = ("total_curriculum_step", "max_step", "step")
_THRESHOLD_KEYS = ("min_difficulty", "max_difficulty", "difficulty", "difficulty_step", "window")
_ADDED_CHOICES = {
    "difficulty_type": ("quantile",),
    "easy": ("high",),
    "schedule_type": ("piecewise_linear", "adaptive"),
}


def quantile_remedy(number: Number) -> str:
    guess = f" For {number}%, write {number / 100:g}." if 1 < number <= 100 else ""
    return f"A quantile is from 0 to 1.{guess}"


class MetricConfig(Section):
    index_to_sample_path: OptionalPath = None
    index_to_metric_path: OptionalPath = None
    difficulty_type: Literal["value", "percentile", "quantile"]
    clustering_type: Literal["schedule_based", "single_cluster"] = "schedule_based"
    easy: Literal["low", "high"] = "low"
    window: Positive | None = None
    min_difficulty: Difficulty
    max_difficulty: Difficulty
    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete", "piecewise_linear", "adaptive", "custom"]
    schedule_config: ScheduleConfig = ScheduleConfig()

    @property
    def filters(self) -> bool:
        """Tell whether its thresholds decide which samples are admitted."""
        return self.clustering_type == "schedule_based"

    @property
    def is_foreseeable(self) -> bool:
        """Tell whether the config alone gives its thresholds."""
        return self.schedule_type not in ("adaptive", "custom")

    @property
    def sign(self) -> int:
        """1 where a greater threshold is a harder one, else -1."""
        return -1 if self.easy == "high" and self.difficulty_type == "value" else 1

    @property
    def easiest(self) -> Number:
        return self.min_difficulty if self.sign > 0 else self.max_difficulty

    @property
    def hardest(self) -> Number:
        return self.max_difficulty if self.sign > 0 else self.min_difficulty

    @property
    def schedule_values(self) -> dict[str, Any]:
        """The keys of `schedule_config` that this type of schedule reads."""
        return {key: getattr(self.schedule_config, key) for key in SCHEDULE_KEYS[self.schedule_type]}

    @property
    def mark_key(self) -> str | None:
        """The one key of `schedule_config` that holds marks, if this type of schedule has it."""
        return next((key for key in SCHEDULE_KEYS[self.schedule_type] if key in _STEP_KEYS), None)

    @property
    def marks(self) -> list[Mark]:
        return [] if self.mark_key is None else _listed(self.schedule_values[self.mark_key])

    @property
    def relative_marks(self) -> dict[str, Any]:
        """The key that holds a percentage of the run, with all of its value. Empty if none does."""
        if self.mark_key is None or not any(map(is_relative, self.marks)):
            return {}
        return {self.mark_key: self.schedule_values[self.mark_key]}

    @property
    def falls(self) -> bool:
        """Tell whether a listed difficulty is easier than the one before it."""
        return any(move < 0 for move in self._moves())

    def _moves(self) -> list[Number]:
        """Give how much harder each listed difficulty is than the one before it."""
        difficulties = self.schedule_values.get("difficulty", ())
        return [self.sign * (late - early) for early, late in pairwise(difficulties)]

    @property
    def can_exclude(self) -> bool:
        """Tell whether a sample that it has admitted may be shut out again."""
        return self.filters and (self.window is not None or self.falls or not self.is_foreseeable)

    @property
    def can_admit_more(self) -> bool:
        """Tell whether it may admit a sample that it did not admit the step before."""
        if not self.filters:
            return False
        if self.schedule_type == "custom":
            return True
        if self.schedule_values.get("difficulty") is None:
            return self.min_difficulty < self.max_difficulty
        rises = any(move > 0 for move in self._moves())
        window_moves_back = self.falls and self.window is not None
        return rises or window_moves_back

    def additions(self) -> Iterator[str]:
        """The settings that DeepSpeed does not have."""
        for key, added in _ADDED_CHOICES.items():
            choice = getattr(self, key)
            if choice in added:
                yield f'{key} "{choice}"'
        if self.window is not None:
            yield "window"
        for key, value in self.relative_marks.items():
            yield f"{key} {show(value)}"

    @model_validator(mode="before")
    @classmethod
    def _leave_custom_settings_to_their_function(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("schedule_type") == "custom":
            return {key: value for key, value in raw.items() if key != "schedule_config"}
        return raw

    @model_validator(mode="after")
    def _check(self) -> "MetricConfig":
        missing = [key for key, value in self.schedule_values.items() if value is None]
        if missing:
            raise ValueError(f"{self.schedule_type} needs {' and '.join(missing)}.", "Add to schedule_config.")
        self._check_thresholds()
        if self.schedule_type == "fixed_discrete":
            remedy = "Give one max_step fewer than difficulties: the last difficulty has no end."
            self._check_step_count("max_step", fewer=1, remedy=remedy)
            self._check_steps_rise("max_step", strictly=False)
        if self.schedule_type == "piecewise_linear":
            remedy = "Give one point or more, each with a step and a difficulty."
            self._check_step_count("step", fewer=0, remedy=remedy)
            self._check_steps_rise("step", strictly=True)
        if self.schedule_values.get("gain") == 0:
            raise ValueError(
                "gain is 0, so the level would never move.", "Give a gain above 0 for a reward, or below 0 for a loss."
            )
        return self

    def _check_thresholds(self) -> None:
        if self.difficulty_type == "quantile":
            self._check_quantiles()
        if self.min_difficulty > self.max_difficulty:
            remedy = "Lower it."
            if self.sign < 0:
                remedy += ' Under "easy": "high", a value ramp runs from max_difficulty down.'
            raise ValueError(
                f"min_difficulty {self.min_difficulty} is above max_difficulty {self.max_difficulty}.", remedy
            )
        if self.difficulty_type == "percentile" and self.max_difficulty <= 0:
            raise ValueError(f"max_difficulty is {self.max_difficulty}.", "For percentiles, use 100.")
        if self.window is not None and not self.filters:
            raise ValueError(
                f"window is {self.window}, but single_cluster filters nothing.", "Use schedule_based, or no window."
            )

    def _check_quantiles(self) -> None:
        values = dict(self) | self.schedule_values
        for key in _THRESHOLD_KEYS:
            if values.get(key) is None:
                continue
            for number in _listed(values[key]):
                if not 0 <= number <= 1:
                    raise ValueError(f"{key} is {show(values[key])}.", quantile_remedy(number))

    def _check_step_count(self, key: str, fewer: int, remedy: str) -> None:
        """The list under `key` must have `fewer` entries less than there are difficulties."""
        difficulties = self.schedule_values["difficulty"]
        steps = self.schedule_values[key]
        if not difficulties or len(steps) != len(difficulties) - fewer:
            raise ValueError(f"difficulty has {len(difficulties)} entries and {key} has {len(steps)}.", remedy)

    def _check_steps_rise(self, key: str, strictly: bool) -> None:
        steps = self.schedule_values[key]
        if not are_rising(steps, strictly):
            raise ValueError(f"{key} is {show(steps)}.", "Give the steps in rising order.")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
