"""Runs that combine the features, and what their configs say if one just reads them, with none of our logic."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from curriculum_sampler import CurriculumSampler

from support import adaptive, config, lines, metric, stages, with_budget, with_delay, with_mixture

STEPS = 90
MAX_TOKENS = 400
DELAY = 2
SCHEDULES = {
    "none": None,
    "ramp": metric(low=30, total_curriculum_step=60, difficulty_step=10),
    "rise": stages([40, 100], [30]),
    "anneal": stages([100, 30], [55]),
    "down and up": stages([100, 30, 100], [20, 50]),
    "slope": lines([10, 80], [100, 30], difficulty_step=10),
    "window": metric(low=40, total_curriculum_step=60, difficulty_step=10, window=40),
    "adaptive": adaptive(low=30, gain=20, difficulty_step=10),
}
MIXES = {
    "none": None,
    "still": {"weights": {"x": 3, "y": 1, "z": 1}},
    "switch": {"weights": {"x": 1, "y": 0, "z": 0}, "stages": [{"from_step": 40, "weights": {"y": 1, "z": 1}}]},
    "pause": {
        "weights": {"x": 1, "y": 1, "z": 0},
        "stages": [{"from_step": 25, "weights": {"y": 1}}, {"from_step": 50, "weights": {"x": 1, "y": 1}}],
    },
    "ramp": {
        "weights": {"x": 1, "y": 0, "z": 0},
        "stages": [{"from_step": 20, "ramp_steps": 40, "weights": {"x": 1, "y": 4}}],
    },
}
# What a run with feedback sets after these steps.
SET_WEIGHTS = {12: {"y": 1}, 45: {"x": 4, "y": 1}}
CUT = metric(low=16, high=64, total_curriculum_step=48, difficulty_step=16, clustering_type="single_cluster")


def reward_at(step):
    """The level rises, falls and rises again."""
    return 0 if 30 <= step < 45 else 1


def _ramp(keys, step):
    settings = keys["schedule_config"]
    low, high = keys["min_difficulty"], keys["max_difficulty"]
    level = low + (high - low) * Fraction(step, settings["total_curriculum_step"])
    return min(high, level // settings["difficulty_step"] * settings["difficulty_step"])


def threshold_of(keys, step):
    settings = keys["schedule_config"]
    if keys["schedule_type"] == "fixed_linear":
        return _ramp(keys, step)
    if keys["schedule_type"] == "fixed_discrete":
        return settings["difficulty"][sum(step > last for last in settings["max_step"])]
    if keys["schedule_type"] == "piecewise_linear":
        level = np.interp(step, settings["step"], settings["difficulty"])
        return math.floor(level / settings["difficulty_step"] + 1e-9) * settings["difficulty_step"]
    level = keys["min_difficulty"]
    for reported in range(1, step - DELAY + 1):
        level += settings["gain"] * (reward_at(reported) - settings["target"])
        level = min(max(level, keys["min_difficulty"]), keys["max_difficulty"])
    return level // settings["difficulty_step"] * settings["difficulty_step"]


@dataclass(frozen=True)
class Run:
    order: str
    schedule: str
    cost: str  # "padded", "packed", or "fixed" for no budget
    mix: str
    unit: str = "samples"
    sets_weights: bool = False
    truncates: bool = False
    lengths_go_by: str = "chance"  # or "source", or "score"
    per_step: int = 2
    size: int = 3000
    seed: int = 0

    @cached_property
    def scores(self):
        return np.random.default_rng([self.seed, 1]).permutation(self.size) % 100 + 1

    @cached_property
    def sources(self):
        return np.array(["x", "y", "z"])[np.searchsorted([0.5, 0.9], np.arange(self.size) / self.size, "right")]

    @cached_property
    def lengths(self):
        noise = np.random.default_rng([self.seed, 2]).integers(0, 30, self.size)
        if self.lengths_go_by == "source":
            return noise + np.select([self.sources == "x", self.sources == "y"], [10, 70], 40)
        return noise + self.scores if self.lengths_go_by == "score" else 3 * noise + 1

    @property
    def metric(self):
        return SCHEDULES[self.schedule]

    @property
    def runs_ahead(self):
        return self.order == "once" and self.schedule in ("ramp", "rise")

    @cached_property
    def config(self):
        metrics = {"a": self.metric} if self.metric else {}
        metrics |= {"cut": CUT} if self.truncates else {}
        whole = config(metrics, order=self.order, seed=self.seed)
        sampling = whole["data_efficiency"]["data_sampling"]
        sampling["total_steps"] = STEPS
        sampling["curriculum_learning"]["enabled"] = bool(metrics)
        if self.truncates:
            sampling["truncated_by"] = "cut"
        if self.cost != "fixed":
            whole = with_budget(whole, MAX_TOKENS, cost=self.cost)
        if self.mix != "none":
            whole = with_mixture(whole, unit=self.unit, **MIXES[self.mix])
        return with_delay(whole, DELAY)

    @property
    def data(self):
        data = {"scores": {"a": self.scores} if self.metric else {}, "lengths": self.lengths}
        return data | ({} if self.mix == "none" else {"sources": self.sources})

    def sampler(self, rank=0, world_size=1):
        shape = (8, self.per_step // world_size, rank, world_size)
        return CurriculumSampler(self.config, self.size, *shape, **self.data)

    def give_feedback(self, sampler):
        step = sampler.curriculum_step
        if self.schedule == "adaptive":
            sampler.report({"a": reward_at(step)})
        if self.sets_weights and step in SET_WEIGHTS:
            sampler.set_weights(SET_WEIGHTS[step])

    def admitted(self, step):
        """A flag per sample, by its score."""
        if self.metric is None:
            return np.ones(self.size, bool)
        threshold = threshold_of(self.metric, step)
        return (self.scores <= threshold) & (self.scores > threshold - self.metric.get("window", math.inf))

    def shares(self, step):
        in_force = [weights for at, weights in SET_WEIGHTS.items() if self.sets_weights and step >= at + DELAY]
        shares = _normalised(in_force[-1] if in_force else MIXES[self.mix]["weights"])
        for stage in () if in_force else MIXES[self.mix].get("stages", ()):
            moved = min(1, max(0, (step + 1 - stage["from_step"]) / stage.get("ramp_steps", 1)))
            target = _normalised(stage["weights"])
            shares = {name: (1 - moved) * shares[name] + moved * target[name] for name in shares}
        return shares


def _normalised(weights):
    return {name: weights.get(name, 0) / sum(weights.values()) for name in "xyz"}
