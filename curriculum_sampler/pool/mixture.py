"""A curriculum made of sources. It has every metric's schedule, and each source that filters has a curriculum too."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from curriculum_sampler.config.metric import MetricConfig, are_in_order
from curriculum_sampler.config.mixture import MixtureConfig
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.config.values import step_in_run
from curriculum_sampler.errors import ConfigError, show, whole_number, wording_in_force
from curriculum_sampler.index.token_counts import digest_of_counts
from curriculum_sampler.pool.blend import NO_CAP, Blend
from curriculum_sampler.pool.curriculum import Curriculum, Difficulties
from curriculum_sampler.pool.layout import Layout, open_layout
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.limits import MAX_SAMPLES, MAX_STEPS
from curriculum_sampler.support.messages import Messenger


def open_curriculum(
    settings: Settings,
    num_samples: int | None,
    scores: Mapping[str, Any] | None,
    messenger: Messenger,
    lengths: Any = None,
    sources: Any = None,
) -> Curriculum:
    if sources is None and settings.mixture is None:
        return Curriculum(settings, num_samples, scores, messenger, lengths)
    settings.refuse_under_deepspeed_order(["mixture"])
    num_samples = None if num_samples is None else whole_number("num_samples", num_samples, 1, MAX_SAMPLES)
    return MixedCurriculum(settings, open_layout(settings, sources, num_samples), scores, messenger, lengths)


class MixedCurriculum(Curriculum):
    layout: Layout
    members: dict[int, Curriculum] = {}  # by source's number  # noqa: RUF012

    def __init__(
        self, settings: Settings, layout: Layout, scores: Mapping[str, Any] | None, messenger: Messenger, lengths: Any
    ) -> None:
        super().__init__(settings, layout.size, scores, messenger, lengths)
        self.layout, self.config = layout, settings.mixture or MixtureConfig()
        self.order, self.is_plain, self.epoch_size = "mixture", False, layout.size
        self.additions = self.additions + ["sources"] * (settings.mixture is None)
        self.shares += [f"mixture.{key} is {show(share)}" for key, share in self.config.shares()]
        self.members = dict(self._open_members(scores or {}))
        counts = (
            None if self.lengths is None else [self.lengths.values[layout.rows(n)] for n in range(len(layout.names))]
        )
        if self.config.unit == "tokens" and counts is None:
            raise ConfigError(
                f'{settings.origin}: the mixture\'s unit is "tokens", but the samples of {show(list(layout.listed))} '
                "have no lengths.",
                f'Set the unit to "samples", or pass {wording_in_force().lengths_keyword}=.',
            )
        self.tokens = None if counts is None else np.array([each.sum(dtype=np.int64) for each in counts])
        # Each source has its own identity, in place of the dataset's, so that the others may change around it.
        self.length_digests = [digest_of_counts(each)[:16] for each in counts] if counts else [""] * len(layout.names)
        self.score_digests = [""] * len(layout.names)
        for number, member in self.members.items():
            self.score_digests[number] = digest(member.fingerprint["indexes"], member.order)[:16]
        self.lengths_fingerprint = ""
        self.fingerprint = {**self.fingerprint, "indexes": "{}"}
        self._blend(MAX_STEPS)
        self.may_run_dry = self.blend.has_caps

    def _part_of(self, source: int, scores: Any) -> Any:
        """A source's own scores may also be given for the whole dataset, as a column is."""
        size, rows = self.layout.size, self.layout.rows(source)
        if isinstance(scores, np.ndarray) and scores.shape == (size,):
            return scores[rows]
        if isinstance(scores, list) and len(scores) == size:
            return [scores[row] for row in np.arange(size)[rows]]
        return scores

    def _open_members(self, scores: Mapping[str, Any]) -> list[tuple[int, Curriculum]]:
        members, shared = [], {each.name: self.layout.split(each.index) for each in self.filters}
        self.given_filters = list(self.filters)
        for number, name in enumerate(self.layout.names):
            own = self.config.own_metrics(name)
            metrics = self.settings.learning.curriculum_metrics if own is None else own
            if not (size := self.layout.listed[name]) or not any(metric.filters for metric in metrics.values()):
                continue
            given = {key: parts[number] for key, parts in shared.items()} if own is None else scores
            given = {key: self._part_of(number, given[key]) for key in metrics if key in given}
            member = Curriculum(self.settings.alone(metrics), size, given, self.messenger, source_name=name)
            member.cache = self.cache
            members.append((number, member))
            if own is not None:
                self.given_filters += member.filters
                self.index_files += member.index_files
        return members

    def _blend(self, run_steps: int) -> None:
        natural = self.layout.sizes if self.tokens is None or self.config.unit == "samples" else self.tokens
        self.blend = blend = Blend(self.config, self.layout, natural, run_steps, self.shift, self.settings.origin)
        stages = [
            [step_in_run(stage.from_step, run_steps), step_in_run(stage.ramp_steps, run_steps)]
            for stage in self.config.stages
        ]
        if run_steps < MAX_STEPS and not are_in_order(firsts := [first for first, _ in stages], strictly=False):
            raise ConfigError(
                f"{self.settings.origin}: the stages' from_step is {show([s.from_step for s in self.config.stages])}, "
                f"which is {show(firsts)} in this run of {run_steps:,} steps.",
                "Give the stages in rising order.",
            )
        described = {
            "sources": self.layout.names,
            "sizes": self.layout.sizes.tolist(),
            "layout": self.layout.fingerprint,
            "unit": self.config.unit,
            "stages": stages,
            "weights": digest(*(stage.shares.astype("<f8") for stage in blend.stages)),
            "caps": {name: cap for name, cap in self.layout.by_name(blend.caps).items() if cap < NO_CAP},
        }
        self.fingerprint = {**self.fingerprint, "mixture": json.dumps(described, sort_keys=True)}

    def _schedule(self, metrics: dict[str, MetricConfig]) -> None:
        super()._schedule(metrics)
        self.members = {
            number: member.with_schedules(metrics, self.custom_functions, self.shift)
            for number, member in self.members.items()
        }

    def as_saved(self, schedules: str) -> Curriculum:
        """Each source's state has its own schedules."""
        return self

    def in_run(self, run_steps: int, is_frameworks: bool, shift: int = 0) -> Curriculum:
        other: Any = super().in_run(run_steps, is_frameworks, shift)
        if other is not self:
            other._blend(run_steps)
        return other  # type: ignore[no-any-return]

    def check_first_pool(self, difficulties: Difficulties) -> None:
        shares = self.blend.shares_at(1)
        for number, member in self.members.items():
            if shares[number]:
                member.check_first_pool(member.in_order(difficulties))

    def ever_admitted(self) -> Array | None:
        flags = np.ones(self.num_samples, bool)
        for number, member in self.members.items():
            if (own := member.ever_admitted()) is not None:
                flags[self.layout.rows(number)] = own
        return flags

    def admits(self, ids: Array, difficulties: Difficulties) -> Array:
        flags = np.ones(len(ids), bool)
        if not self.members or not len(ids):
            return flags
        sources, local_ids = self.layout.locate(ids)
        for number in self.members.keys() & set(sources.tolist()):
            is_own = sources == number
            flags[is_own] = self.members[number].admits(local_ids[is_own], difficulties)
        return flags

    def to_portable(self, ids: list[int]) -> list[int]:
        return self.layout.portable(ids) if ids else ids

    def from_portable(self, ids: list[int], saved_source: Mapping[str, Any]) -> list[int]:
        return self.layout.from_portable(ids, saved_source["names"], saved_source["sizes"]) if ids else ids
