"""The keys of `sample_results`: the bounds that sort samples into classes, and each class's weight."""

from typing import Any

from pydantic import StrictBool, model_validator

from curriculum_sampler.config.values import Difficulty, Section, Weight, refuse_missing_switch


class ClassWeights(Section):
    unseen: Weight = 1
    failed: Weight = 0.1
    mixed: Weight = 1
    solved: Weight = 0.01


class SampleResults(Section):
    enabled: StrictBool = False
    failed_at: Difficulty = 0
    solved_at: Difficulty = 1
    weights: ClassWeights = ClassWeights()

    @property
    def described(self) -> dict[str, Any]:
        """Describe the keys for a state, so that a load can tell whether they have changed."""
        return self.model_dump(exclude={"enabled"}) | {"has_given_bounds": self.has_given_bounds}

    @property
    def has_given_bounds(self) -> bool:
        return not self.model_fields_set.isdisjoint({"failed_at", "solved_at"})

    @model_validator(mode="after")
    def _check(self) -> "SampleResults":
        refuse_missing_switch(self, {"failed_at", "solved_at", "weights"})
        if self.failed_at >= self.solved_at:
            raise ValueError(
                f"failed_at {self.failed_at} is not below solved_at {self.solved_at}.",
                "Higher values count as better. For a loss, report its negative, and negate both bounds.",
            )
        if not any(self.weights.model_dump().values()):
            raise ValueError("all weights are 0.", "Give some class a weight above 0.")
        return self
