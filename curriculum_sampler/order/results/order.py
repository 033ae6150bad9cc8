"""Draws by results. A slot picks a class by its size times its weight, and gets the sample that has waited longest.

A drawn sample is out until its step's results count. It then goes to the end of the class that they gave it, or else of
the class that it had. The generator moves on by a draw per slot. First visits use a stretch of the same stream that
lies far behind, so they come as the "once" order alone would give them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.config.orders import BY_RESULTS
from curriculum_sampler.config.results import SampleResults
from curriculum_sampler.data.ids import distinct
from curriculum_sampler.order.learning import EXCLUDED, MIXED, UNSEEN, Outcomes
from curriculum_sampler.order.results.id_queue import NO_IDS
from curriculum_sampler.order.results.picking import NOT_YET_ADMITTED, ON_FIRST_VISIT, pick
from curriculum_sampler.order.results.seen import SEEN_CLASSES, Outing, Seen
from curriculum_sampler.order.shuffle.generator import RngState, advanced, new_generator
from curriculum_sampler.order.sieve import Sieve
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array

_DRAWS_FOR_FIRST_VISITS = 2**100 + 0x9E3779B97F4A7C15  # no round number, since such jumps leave low bits alike


class ResultsOrder(NamedTuple):
    curriculum: Curriculum
    generator: np.random.Generator
    rng_state: RngState
    unseen: Sieve  # one pass, which gives the first visits. It knows all samples that are excluded.
    seen: Seen
    has_drawn_without_weight: bool = False

    @classmethod
    def start(cls, curriculum: Curriculum, unseen: Sieve, rng_state: RngState) -> "ResultsOrder":
        return cls(curriculum, new_generator(), advanced(rng_state, _DRAWS_FOR_FIRST_VISITS), unseen, Seen.none())

    @classmethod
    def decode(cls, curriculum: Curriculum, unseen: Sieve, saved: Mapping[str, Any]) -> "ResultsOrder":
        seen = Seen.decode(saved, curriculum.data.num_samples)
        return cls(curriculum, new_generator(), saved["np_rng_state"], unseen, seen)

    def encode(self) -> dict[str, Any]:
        return {
            "order": BY_RESULTS.name,
            "np_rng_state": advanced(self.rng_state, 0),
            "current_difficulties": dict(self.difficulties),
            "first_visits": self.unseen.encode(),
            **self.seen.encode(self.curriculum.data.num_samples),
        }

    def rebound(self, curriculum: Curriculum) -> "ResultsOrder":
        return self._replace(curriculum=curriculum, unseen=self.unseen.rebound(curriculum.of_first_visits))

    def rescheduled(self, curriculum: Curriculum, step: int) -> "ResultsOrder":
        return self._replace(curriculum=curriculum, unseen=self.unseen.rescheduled(curriculum.of_first_visits, step))

    @property
    def difficulties(self) -> Difficulties:
        return self.unseen.order.difficulties

    @property
    def epoch_is_a_pass(self) -> bool:
        return False

    @property
    def left_in_pass(self) -> int:
        return 0

    @property
    def left_before_repeats(self) -> None:
        return None

    @property
    def pool_size(self) -> int:
        return (self.unseen.left_before_repeats or 0) + sum(self.seen.sizes())

    @property
    def ever_admitted(self) -> int:
        return self.unseen.order.pool_size

    def left_in_run(self, targets: Targets) -> int:
        """The most that one take can give, since none holds a sample twice."""
        return self.unseen.left_in_pass + sum(self.seen.sizes())

    def begin_epoch(self) -> "ResultsOrder":
        return self

    def at(self, targets: Targets) -> "ResultsOrder":
        return self._replace(unseen=self.unseen.at(targets))

    def take(self, targets: Targets, count: int) -> tuple[Array, "ResultsOrder"]:
        """Take `count` ids, or fewer if too few are not excluded."""
        unseen = self.unseen.at(targets)
        on_first_visit, *seen_sizes = self.seen.sizes()
        admitted = unseen.left_before_repeats or 0
        lengths = [admitted, *seen_sizes, unseen.left_in_pass - admitted, on_first_visit]
        count = min(count, sum(lengths))
        self.generator.bit_generator.state = self.rng_state
        draws = self.generator.bit_generator.random_raw(count).tolist()
        picks = pick(draws, lengths, cast(SampleResults, self.curriculum.settings.results).weights)
        lines = np.array(picks.lines, np.uint8)

        ids = np.empty(count, np.int64)
        is_new = (lines == UNSEEN) | (lines == NOT_YET_ADMITTED)
        ids[is_new], unseen = unseen.take(targets, int(is_new.sum()))
        classes = np.where(is_new | (lines == ON_FIRST_VISIT), UNSEEN, lines).astype(np.uint8)
        seen = self.seen
        for each in (UNSEEN, *SEEN_CLASSES):
            is_of_class = (classes == each) & ~is_new
            if is_of_class.any():
                ids[is_of_class], seen = seen.first_of(each, int(is_of_class.sum()))

        after = self._replace(
            rng_state=advanced(self.rng_state, count),
            unseen=unseen,
            seen=seen.with_outing(Outing(targets.step, ids, classes)),
            has_drawn_without_weight=picks.has_weightless,
        )
        return ids.copy(), after

    def skip(self, targets: Targets, count: int, steps: int) -> "ResultsOrder":
        order = self
        for done in range(steps):
            _, order = order.take(targets.later(done), count)
        return order

    def hearing(self, outcomes: Sequence[Outcomes], last_step: int) -> "ResultsOrder":
        order = self
        for each in outcomes:
            order = order._replace(seen=order.seen.back_from(each.step - 1).judged(each)).excluding(each.excluded)
        return order._replace(seen=order.seen.back_from(last_step))

    def excluding(self, ids: Array) -> "ResultsOrder":
        if not len(ids):
            return self
        ids = distinct(ids)
        ids = ids[~self.unseen.excluded.holds(ids)]
        return self._replace(unseen=self.unseen.excluding(ids), seen=self.seen.without(ids))

    def delivered_in(self, step: int) -> Array:
        """Earlier outings of the step were skipped."""
        return next((outing.ids for outing in reversed(self.seen.outings) if outing.step == step), NO_IDS)

    @property
    def class_sizes(self) -> Array:
        sizes = np.array([*self.seen.sizes(), 0], np.int64)
        sizes[MIXED] += sizes[UNSEEN]
        sizes[EXCLUDED] = len(self.unseen.excluded)
        sizes[UNSEEN] = self.curriculum.data.num_samples - sizes[UNSEEN + 1 :].sum()
        return sizes
