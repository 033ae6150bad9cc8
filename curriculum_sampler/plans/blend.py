"""A mixture's plan: each source's share at each step, and the most that it may give.

Shares are floats, but only `fsum` and single operations touch them, which give the same bits on every machine.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.mixture import MixtureConfig
from curriculum_sampler.config.values import Number, exact
from curriculum_sampler.data.layout import Layout, listing
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.plans.clock import Clock, Point, Reading
from curriculum_sampler.plans.schedules import count_reached
from curriculum_sampler.support.files import Array, digest

NO_CAP = 2**62


def normalised(weights: Array) -> Array:
    return weights / (math.fsum(weights.tolist()) or 1)


def shares_of(weights: Mapping[str, Number], layout: Layout, where: str) -> Array:
    """Give the shares by the sources' numbers. A source that is left out has none."""
    values = np.zeros(len(layout.names))
    for name, weight in weights.items():
        number = layout.number_of(name, where)
        values[number] = weight
        if weight and not layout.sizes[number]:
            raise ConfigError(
                f"{where} gives source {name!r} a weight of {weight}, but it has no samples.",
                "Set that weight to 0, or give the source data.",
            )
    return normalised(values)


class Stage(NamedTuple):
    start: Point
    ramp: Point  # its length
    shares: Array

    def part_done(self, reading: Reading) -> float:
        """A ramp has made its first move at its start, and arrives at its last step, as a schedule's does."""
        unit = self.start.unit if self.start.is_a_step and self.ramp.is_a_step else self.ramp.unit
        at_start = reading.counter_at(self.start, unit)
        first = self.start.number if self.start.unit == unit else at_start
        end = Point(first + self.ramp.number, unit, self.ramp.per_step)
        done = reading.counter(unit) - at_start + self.ramp.per_step
        length = end.in_whole_steps - at_start
        return 1 if done >= length or reading.has_reached(end) else max(0, done / length)


class Blend:
    def __init__(self, origin: str, config: MixtureConfig, layout: Layout, amounts: Array, clock: Clock) -> None:
        """`amounts` is what each source has, in the config's unit."""
        self.config = config
        self.by_tokens = config.unit == "tokens"
        self._origin = origin
        self._layout = layout
        self._amounts = amounts
        self.opening_shares, *later_shares = self._shares_by_stage()
        self.stages = [
            Stage(clock.point(stage.from_step), clock.point(stage.ramp_steps), shares)
            for stage, shares in zip(config.stages, later_shares, strict=True)
        ]
        self.starts = [stage.start for stage in self.stages]
        self._all_shares = [self.opening_shares, *later_shares]
        self.ever_has_a_share = np.any(self._all_shares, axis=0)
        self.caps = self._caps()
        is_capped = self.caps < NO_CAP
        self.has_caps = bool(is_capped.any())
        self.can_run_dry = any(is_capped[shares > 0].all() for shares in self._all_shares)

    def on(self, clock: Clock) -> "Blend":
        marks = [stage.from_step for stage in self.config.stages]
        clock.check_rising(marks, f"{self._origin}: the stages' from_step is", "stages")
        return Blend(self._origin, self.config, self._layout, self._amounts, clock)

    def _shares_by_stage(self) -> list[Array]:
        """The opening ones come first."""
        config = self.config
        given = [
            shares_of(weights, self._layout, f"{self._origin}: mixture.{key}") for key, weights in config.all_weights()
        ]
        if config.weights is None:
            return [normalised(self._amounts.astype(float)), *given]
        mentioned = {name for _, weights in config.all_weights() for name in weights}
        forgotten = [name for name in self._layout.listed if name not in mentioned]
        if forgotten:
            raise ConfigError(
                f"{self._origin}: no weights mention source {listing(forgotten)}, which would never be trained on.",
                "Give every source a weight, if only 0.",
            )
        return given

    def _caps(self) -> Array:
        layout = self._layout
        caps = np.full(len(layout.names), NO_CAP)
        for name, source in self.config.sources.items():
            if source.max_epochs is not None:
                samples = int(exact(source.max_epochs) * layout.listed[name])
                caps[layout.numbers[name]] = min(NO_CAP, samples)
        return caps

    def shares_at(self, reading: Reading) -> Array:
        return self._shares_under(count_reached(self.starts, reading.has_reached), reading)

    def _shares_under(self, stages_begun: int, reading: Reading) -> Array:
        """A ramp sets out from the shares of the step before it, where an earlier ramp may not have arrived."""
        moves = []
        while stages_begun:
            stage = self.stages[stages_begun - 1]
            part_done = stage.part_done(reading)
            if part_done == 1:
                break
            moves.append((stage.shares, part_done))
            reading = reading.when(stage.start).later(-1)
            stages_begun = count_reached(self.starts[: stages_begun - 1], reading.has_reached)
        shares = self._all_shares[stages_begun]
        for goal, part_done in reversed(moves):
            shares = shares + (goal - shares) * part_done
        return shares

    def described(self) -> dict[str, Any]:
        """Describe the blend for a fingerprint."""
        layout = self._layout
        return {
            "sources": layout.names,
            "sizes": layout.sizes.tolist(),
            "layout": layout.fingerprint,
            "unit": self.config.unit,
            "stages": [[stage.start.described, stage.ramp.described] for stage in self.stages],
            "weights": digest(*(shares.astype("<f8") for shares in self._all_shares)),
            "caps": {name: cap for name, cap in layout.by_name(self.caps).items() if cap < NO_CAP},
            **({"batches": self.config.batches} if self.has_one_source_per_step else {}),
        }

    @property
    def has_one_source_per_step(self) -> bool:
        return self.config.batches == "one_source"
