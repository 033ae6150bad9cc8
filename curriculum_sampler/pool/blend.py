"""A mixture's plan: each source's share at each step, and the most that it may give.

Shares are floats, but only `fsum` and single operations touch them, which give the same bits on every machine.
"""

import bisect
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from curriculum_sampler.config.mixture import MixtureConfig
from curriculum_sampler.config.values import Number, exact, shifted_steps, step_in_run
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.layout import Layout, listing
from curriculum_sampler.support.files import Array

NO_CAP = 2**62


def normalised(weights: Array) -> Array:
    return weights / (math.fsum(weights.tolist()) or 1)


def shares_of(weights: Mapping[str, Number], layout: Layout, where: str) -> Array:
    """By the sources' numbers. One that is left out has none."""
    values = np.zeros(len(layout.names))
    for name, weight in weights.items():
        values[number := layout.number_of(name, where)] = weight
        if weight and not layout.sizes[number]:
            raise ConfigError(
                f"{where} gives source {name!r} a weight of {weight}, but it has no samples.",
                "Set that weight to 0, or give the source data.",
            )
    return normalised(values)


class _Stage(NamedTuple):
    first: int
    ramp: int
    before: Array  # the shares in force at the step before
    shares: Array


class Blend:
    def __init__(
        self, config: MixtureConfig, layout: Layout, natural: Array, run_steps: int, shift: int, source: str
    ) -> None:
        """`natural` is each source's amount, in the config's unit. `shift` moves the stages that begin at a share."""
        self.by_tokens = config.unit == "tokens"
        given = [shares_of(weights, layout, f"{source}: mixture.{key}") for key, weights in config.all_weights()]
        mentioned = {name for _, weights in config.all_weights() for name in weights}
        if config.weights is not None and (forgotten := [name for name in layout.listed if name not in mentioned]):
            raise ConfigError(
                f"{source}: no weights mention source {listing(forgotten)}, which would never be trained on.",
                "Give every source a weight, if only 0.",
            )
        opening = normalised(natural.astype(float)) if config.weights is None else given.pop(0)
        self.stages = [_Stage(1, 0, opening, opening)]
        self._later_firsts: list[int] = []
        written = [stage.from_step for stage in config.stages]
        firsts = shifted_steps(written, [step_in_run(step, run_steps) for step in written], shift)
        for stage, first, shares in zip(config.stages, firsts, given, strict=True):
            ramp = step_in_run(stage.ramp_steps, run_steps)
            self.stages.append(_Stage(first, ramp, self.shares_at(first - 1), shares))
            self._later_firsts.append(first)
        self.caps = np.full(len(layout.names), NO_CAP)
        for name, each in config.sources.items():
            if each.max_epochs is not None:
                self.caps[layout.numbers[name]] = min(NO_CAP, int(exact(each.max_epochs) * layout.listed[name]))
        self.has_caps = bool((self.caps < NO_CAP).any())

    def shares_at(self, step: int) -> Array:
        """A ramp has made its first move at `from_step`, and arrives at its last step, as a schedule's does."""
        first, ramp, before, shares = self.stages[bisect.bisect_right(self._later_firsts, step)]
        if not ramp or step + 1 >= first + ramp:
            return shares
        return np.asarray(before + (shares - before) * ((step + 1 - first) / ramp))
