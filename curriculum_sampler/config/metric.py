"""The keys of one metric: what its thresholds mean, and the schedule that moves them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal

from pydantic import model_validator

from curriculum_sampler.config.values import (
    Difficulty,
    Number,
    OptionalPath,
    Positive,
    Section,
    Step,
    StepOrZero,
    share_of,
    shifted_steps,
    step_in_run,
)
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


def quantile_remedy(number: Number) -> str:
    guess = f" For {number}%, write {number / 100:g}." if 1 < number <= 100 else ""
    return f"A quantile is from 0 to 1.{guess}"


def are_in_order(steps: Sequence[int | str], strictly: bool) -> bool:
    """Steps are compared with steps and shares with shares. The two meet only in a run of known length."""
    kinds: tuple[list[Any], ...] = (
        [step for step in steps if isinstance(step, int)],
        [share_of(s) for s in steps if isinstance(s, str)],
    )
    return all(early < late if strictly else early <= late for kind in kinds for early, late in pairwise(kind))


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
        return self.clustering_type == "schedule_based"

    @property
    def is_foreseeable(self) -> bool:
        """Whether the config alone gives its thresholds."""
        return self.schedule_type not in ("adaptive", "custom")

    @property
    def sign(self) -> int:
        """1 where a greater threshold is a harder one, else -1."""
        return -1 if (self.easy, self.difficulty_type) == ("high", "value") else 1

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
    def shares(self) -> dict[str, Any]:
        """The keys of `schedule_config` that hold a share of the run."""
        steps = {key: value for key, value in self.schedule_values.items() if key in _STEP_KEYS}
        return {key: value for key, value in steps.items() if any(isinstance(step, str) for step in _listed(value))}

    @property
    def falls(self) -> bool:
        return any(
            self.sign * (late - early) < 0 for early, late in pairwise(self.schedule_values.get("difficulty", ()))
        )

    @property
    def can_exclude(self) -> bool:
        """Whether a sample that it has admitted may be shut out again."""
        return self.filters and (self.window is not None or self.falls or not self.is_foreseeable)

    @property
    def can_admit_more(self) -> bool:
        """Whether it may admit a sample that it did not admit the step before."""
        points = self.schedule_values.get("difficulty")
        if points is None:
            moves = self.schedule_type == "custom" or self.min_difficulty < self.max_difficulty
            return self.filters and moves
        rises = any(self.sign * (late - early) > 0 for early, late in pairwise(points))
        return self.filters and (rises or (self.falls and self.window is not None))

    def in_run(self, run_steps: int) -> "MetricConfig":
        """With steps in place of shares."""
        steps = {
            key: [step_in_run(s, run_steps) for s in value]
            if isinstance(value, list)
            else step_in_run(value, run_steps)
            for key, value in self.shares.items()
        }
        return self.model_copy(update={"schedule_config": self.schedule_config.model_copy(update=steps)})

    def shifted(self, written: "MetricConfig", shift: int) -> "MetricConfig":
        """With those of its listed steps moved that are shares in `written`."""
        lists = {key: given for key, given in written.shares.items() if isinstance(given, list)}
        points = lists.get("step")
        if points and points[0] in (0, 1) and isinstance(points[1], str):  # a line from the start of the data
            lists["step"] = ["0%", *points[1:]]
        steps = {key: shifted_steps(given, self.schedule_values[key], shift) for key, given in lists.items()}
        return self.model_copy(update={"schedule_config": self.schedule_config.model_copy(update=steps)})

    def additions(self) -> Iterator[str]:
        """The settings that DeepSpeed and format 1 do not have."""
        for key in ("difficulty_type", "easy", "schedule_type"):
            if (value := getattr(self, key)) in ("quantile", "high", "piecewise_linear", "adaptive"):
                yield f'{key} "{value}"'
        if self.window is not None:
            yield "window"
        yield from (f"{key} {show(value)}" for key, value in self.shares.items())

    @model_validator(mode="before")
    @classmethod
    def _leave_custom_settings_to_their_function(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("schedule_type") == "custom":
            return {key: value for key, value in raw.items() if key != "schedule_config"}
        return raw

    @model_validator(mode="after")
    def _check(self) -> "MetricConfig":
        if missing := [key for key, value in self.schedule_values.items() if value is None]:
            raise ValueError(f"{self.schedule_type} needs {' and '.join(missing)}.", "Add to schedule_config.")
        self._check_thresholds()
        if self.schedule_type == "fixed_discrete":
            self._check_steps(
                "max_step", 1, "Give one max_step fewer than difficulties: the last difficulty has no end."
            )
        if self.schedule_type == "piecewise_linear":
            self._check_steps("step", 0, "Give one point or more, each with a step and a difficulty.")
        if self.schedule_values.get("gain") == 0:
            raise ValueError(
                "gain is 0, so the level would never move.", "Give a gain above 0 for a reward, or below 0 for a loss."
            )
        return self

    def _check_thresholds(self) -> None:
        if self.difficulty_type == "quantile":
            values = {**dict(self), **self.schedule_values}
            for key in ("min_difficulty", "max_difficulty", "difficulty", "difficulty_step", "window"):
                for number in _listed(values.get(key) or 0):
                    if not 0 <= number <= 1:
                        raise ValueError(f"{key} is {show(values[key])}.", quantile_remedy(number))
        if self.min_difficulty > self.max_difficulty:
            turned = ' Under "easy": "high", a value ramp runs from max_difficulty down.' * (self.sign < 0)
            raise ValueError(
                f"min_difficulty {self.min_difficulty} is above max_difficulty {self.max_difficulty}.",
                f"Lower it.{turned}",
            )
        if self.difficulty_type == "percentile" and self.max_difficulty <= 0:
            raise ValueError(f"max_difficulty is {self.max_difficulty}.", "For percentiles, use 100.")
        if self.window is not None and not self.filters:
            raise ValueError(
                f"window is {self.window}, but single_cluster filters nothing.", "Use schedule_based, or no window."
            )

    def _check_steps(self, key: str, fewer: int, remedy: str) -> None:
        difficulties, steps = self.schedule_values["difficulty"], self.schedule_values[key]
        if len(difficulties) != len(steps) + fewer or not difficulties:
            raise ValueError(f"difficulty has {len(difficulties)} entries and {key} has {len(steps)}.", remedy)
        if not are_in_order(steps, strictly=not fewer):
            raise ValueError(f"{key} is {show(steps)}.", "Give the steps in rising order.")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
