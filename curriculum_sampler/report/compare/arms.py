"""The samplers that a comparison runs: a curriculum, a plain shuffle, and the same pacing on other scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from curriculum_sampler.config.settings import ConfigLike, Settings, load_settings
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.index.reader import Index
from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.files import Array

_MAIN_ARMS = ("curriculum", "shuffle")
_CONTROLS = ("random scores", "reversed")  # only where a metric filters
ARMS = _MAIN_ARMS + _CONTROLS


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
        self._settings = load_settings(config)
        self._size = num_samples
        self._arguments = dict(arguments)
        self._baseline = _without_metrics(self._settings) if baseline is None else load_settings(baseline)
        self._schedules = schedules or {}
        self._curriculum = CurriculumSampler(self._settings, num_samples, **arguments).cursor.curriculum
        has_weights = arguments.get("sample_weights") is not None
        if not self._settings.metrics and self._settings.results is None and baseline is None and not has_weights:
            raise ConfigError(
                f"{self._settings.origin} has no curriculum, so there is nothing to compare with a shuffle.",
                'Give it a metric and "enabled": true, or pass another config as baseline=.',
            )
        self.names = ARMS if self._curriculum.data.given_indexes else _MAIN_ARMS

    def sampler(self, arm: str, seed: int) -> ArmSampler:
        arguments = dict(self._arguments)
        settings = self._baseline if arm == "shuffle" else self._settings
        if arm == "shuffle" and arguments.get("sample_weights") is not None:
            arguments["sample_weights"] = np.ones(self._curriculum.data.num_samples, bool)
        if arm in _CONTROLS:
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
    sampling.pop("sample_results", None)
    mixture = sampling.get("mixture") or {}
    for source in mixture.get("sources", {}).values():
        source.pop("curriculum_metrics", None)
    return load_settings(whole, settings.origin)


def _dealt_anew(curriculum: Curriculum, seed: int, is_reversed: bool) -> dict[str, Array]:
    """Shuffle or reverse the scores. Each source keeps its own set, so every threshold admits as many as before."""
    dealt = {}
    for name, index in curriculum.data.given_indexes.items():
        scores = _scores(index)
        for rows in _rows_by_source(curriculum, name):
            scores[rows] = _rearranged(scores[rows], seed, is_reversed)
        dealt[name] = scores
    return dealt


def _scores(index: Index) -> Array:
    """An index that was opened without its scores has a row per score, and the row's number serves as well."""
    if index.values is None:
        index = replace(index, values=np.arange(len(index.offsets)))
    return index.scores()


def _rows_by_source(curriculum: Curriculum, metric: str) -> list[Any]:
    """Give where each source lies among a metric's scores. A source's own metric covers that source alone."""
    layout = curriculum.data.layout
    if layout is None or metric not in curriculum.settings.learning.curriculum_metrics:
        return [slice(None)]
    return [layout.rows(source) for source in range(len(layout.names))]


def _rearranged(scores: Array, seed: int, is_reversed: bool) -> Array:
    # One permutation serves all metrics, so they overlap as they did. It also breaks ties for a reversal.
    key = np.array([seed % 2**64], np.uint64)
    permutation = derive(key, np.arange(len(scores))).argsort()
    if is_reversed:
        lowest_first = permutation[scores[permutation].argsort(kind="stable")]
        permutation[lowest_first] = lowest_first[::-1]
    return scores[permutation]
