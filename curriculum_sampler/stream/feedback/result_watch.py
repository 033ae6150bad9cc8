"""Warning of results that do not come or that sort nothing, and of steps that samples of weight 0 have filled."""

import numpy as np

from curriculum_sampler.config.results import SampleResults
from curriculum_sampler.order.learning import MIXED, as_learning
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.stream.feedback.classes import classes_of, judge
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger

_PATIENCE = 50  # steps
_SELDOM = 0.02
# Single rows at a bound show soon that the bounds fit. Means at a bound are rarer, so they get longer to show.
_ENOUGH_STEPS = 8
_ENOUGH_ROWS = 32
_ENOUGH_SAMPLES = 500


class ResultWatch:
    """Watches the samples' results. It decides no batch, so a state does not hold it."""

    def __init__(self, delay: int) -> None:
        self.has_heard = False
        self._patience = _PATIENCE + delay
        self._steps_run = 0
        self._rows = 0
        self._rows_at_a_bound = 0
        self._samples = 0
        self._samples_at_a_bound = 0
        self._lowest = np.inf
        self._highest = -np.inf
        self._has_warned = False

    def note_step(self, order: Order) -> None:
        learning = as_learning(order)
        if learning is None:
            return
        messenger = order.curriculum.messenger
        self._steps_run += 1
        if self._steps_run == self._patience and not self.has_heard:
            messenger.warn(
                f"After {self._steps_run} steps, no sample's result has come, so sample_results sorts nothing. "
                "Call report_samples at each step."
            )
        if learning.has_drawn_without_weight:
            messenger.warn_once_in_run(
                "Too few samples are in classes that have a weight, so those of weight 0 fill the step. To keep a "
                "sample out for good, call exclude."
            )

    def note_results(self, ids: Array, results: Array, bounds: SampleResults, messenger: Messenger) -> None:
        self.has_heard = True
        if self._has_warned or not len(ids) or self._samples > 2 * _ENOUGH_SAMPLES:
            return
        _, means, classes = judge(ids, results, bounds)
        self._rows += len(results)
        self._rows_at_a_bound += int(np.count_nonzero(classes_of(results, bounds) != MIXED))
        self._samples += len(means)
        self._samples_at_a_bound += int(np.count_nonzero(classes != MIXED))
        self._lowest = min(self._lowest, means.min())
        self._highest = max(self._highest, means.max())
        if self._sorts_nothing():
            self._has_warned = True
            messenger.warn(
                f"Results seldom reach either bound, so sample_results sorts next to nothing: of {self._samples:,} "
                f"samples, {self._samples_at_a_bound:,} were failed or solved. Their means lay from {self._lowest:.3g} "
                f"to {self._highest:.3g}, and failed_at is {bounds.failed_at} and solved_at {bounds.solved_at}. Move "
                "those to where a sample has nothing to teach."
            )

    def _sorts_nothing(self) -> bool:
        if self._samples >= _ENOUGH_SAMPLES:
            return self._samples_at_a_bound < _SELDOM * self._samples
        has_enough = self._steps_run >= _ENOUGH_STEPS and self._rows >= _ENOUGH_ROWS
        sorts_seldom = self._samples_at_a_bound < _SELDOM * self._samples
        return has_enough and sorts_seldom and self._rows_at_a_bound < _SELDOM * self._rows
