"""The samplers that a comparison runs: a curriculum, a plain shuffle, and the same pacing on other scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from curriculum_sampler.config.settings import ConfigLike, Settings, load_settings
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import Curriculum, ScheduleFunctions
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.stream.shuffle.permutation import derive
from curriculum_sampler.support.files import Array

ARMS = ("curriculum", "shuffle", "random scores", "reversed")


class ArmSampler(CurriculumSampler):
    arm = ""  # so that `train` can give each arm its own learning rate


class Arms:
    def __init__(
        self,
        config: ConfigLike,
        num_samples: int | None,
        baseline: ConfigLike,
        schedules: ScheduleFunctions | None,
        arguments: Mapping[str, Any],
    ) -> None:
        if "seed" in arguments:
            raise ConfigError("compare got seed=, but each run has a seed of its own.", "Pass a list as seeds=.")
        self._settings, self._size, self._arguments = load_settings(config), num_samples, dict(arguments)
        self._baseline = _without_metrics(self._settings) if baseline is None else load_settings(baseline)
        self._schedules = schedules or {}
        self._curriculum = CurriculumSampler(self._settings, num_samples, **arguments).cursor.curriculum
        if not self._settings.metrics and baseline is None:
            raise ConfigError(
                f"{self._settings.origin} has no curriculum, so there is nothing to compare with a shuffle.",
                'Give it a metric and "enabled": true, or pass another config as baseline=.',
            )
        self.names = ARMS if self._curriculum.given_filters else ARMS[:2]

    def sampler(self, arm: str, seed: int) -> ArmSampler:
        arguments, settings = dict(self._arguments), self._baseline if arm == "shuffle" else self._settings
        if arm in ARMS[2:]:
            arguments["scores"] = _dealt_anew(self._curriculum, seed, is_reversed=arm == "reversed")
        sampler = ArmSampler(settings, self._size, seed=seed, **arguments)
        sampler.set_custom_curriculum_learning_schedule(self._schedules)
        sampler.arm = arm
        return sampler


def _without_metrics(settings: Settings) -> Settings:
    """A budget, a mixture and the run's length stay."""
    whole = settings.whole.model_dump(exclude_unset=True)
    sampling = whole.get("data_efficiency", {}).get("data_sampling", {})
    sampling.pop("curriculum_learning", None)
    for source in (sampling.get("mixture") or {}).get("sources", {}).values():
        source.pop("curriculum_metrics", None)
    return load_settings(whole, settings.origin)


def _dealt_anew(curriculum: Curriculum, seed: int, is_reversed: bool) -> dict[str, Array]:
    """Each source keeps its own set of scores, so every threshold admits as many samples as before."""
    layout, dealt = curriculum.layout, {}
    for each in curriculum.given_filters:
        # An index that was opened for its order alone has a row per score, and the row's number serves as well.
        index = each.index
        scores = (replace(index, values=np.arange(len(index.offsets))) if index.values is None else index).scores()
        is_shared = layout is not None and each.name in curriculum.settings.learning.curriculum_metrics
        for rows in [*map(layout.rows, range(len(layout.names)))] if layout and is_shared else [slice(None)]:
            own = scores[rows]
            # One permutation serves all metrics, so they overlap as they did. It also breaks ties for a reversal.
            order = derive(np.array([seed % 2**64], np.uint64), np.arange(len(own))).argsort()
            if is_reversed:
                ranked = order[own[order].argsort(kind="stable")]
                order[ranked] = ranked[::-1]
            scores[rows] = own[order]
        dealt[each.name] = scores
    return dealt
