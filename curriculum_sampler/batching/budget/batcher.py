"""The batcher of a token budget: its steps, its epochs and its state.

Where an epoch is a pass, the pass is paced to end with the epoch's last step. An open epoch ends with its pass instead.
Any other epoch is a number of steps.
"""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.batching.batcher import Drawn, Loaded, Place
from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.drawing import Drawing
from curriculum_sampler.batching.budget.epoch_length import count_steps
from curriculum_sampler.batching.budget.lists import Lists
from curriculum_sampler.batching.budget.next_step import StepPacker
from curriculum_sampler.batching.budget.packing import Candidates, Packer
from curriculum_sampler.batching.budget.waiting import Waiting
from curriculum_sampler.batching.step import Batches, Step
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError, mismatch_error
from curriculum_sampler.order.mixture import MixtureOrder, as_mixture
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.order.quotas import after_one_source, by_deadline
from curriculum_sampler.order.shuffle.generator import first_draw
from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.order.sieve import excludes_more_than_its_config
from curriculum_sampler.plans.blend import normalised
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.plans.schedules import first_step_where
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up

_OTHER_SETTINGS = "The settings of dynamic_batching have changed, or the samples that an epoch holds."


class _Size(NamedTuple):
    """Holds what a size of the batch schedule makes of a step."""

    shape: BatchShape
    packer: Packer


class TokenBatcher:
    def __init__(self, budget: Budget, shape: BatchShape) -> None:
        self.budget = budget
        self.shape = shape
        sizes = budget.curriculum.settings.batch_sizes
        self._sizes: dict[int | None, _Size] = {size: self._size_of(size, max(sizes)) for size in sizes}
        self._sizes[None] = _Size(shape, budget.packer)
        self.steps_per_epoch = count_steps(budget, shape.batches_per_step)
        self.samples_per_step = Fraction(budget.samples, self.steps_per_epoch)
        self._epoch_room = self.steps_per_epoch * self.room_at(None)

    def _size_of(self, size: int, largest: int) -> _Size:
        settings = self.budget.curriculum.settings
        if not settings.sampling.varies_accumulation:
            return _Size(self.shape, self.budget.packer_at(Fraction(size, largest)))
        accumulation, rest = divmod(self.shape.accumulation * size, largest)
        if rest:
            raise ConfigError(
                f"{settings.origin}: batch_schedule has a size of {size:,}. The largest, {largest:,}, is an "
                f"accumulation of {self.shape.accumulation}, so this one is no whole number of micro-batches.",
                "Change that size, or the accumulation.",
            )
        return _Size(replace(self.shape, accumulation=accumulation), self.budget.packer)

    def shape_at(self, size: int | None) -> BatchShape:
        return self._sizes.get(size, self._sizes[None]).shape

    def room_at(self, size: int | None) -> int:
        shape, packer = self._sizes[size]
        return shape.batches_per_step * packer.budget

    def has_open_epoch(self, place: Place) -> bool:
        is_uneven = self.budget.curriculum.settings.sampling.has_uneven_epochs
        is_changed = place.waiting.open_epoch == place.progress.epoch or excludes_more_than_its_config(place.order)
        return self.budget.is_pass and (is_uneven or is_changed)

    def can_draw(self, place: Place, order: Order, targets: Targets) -> bool:
        shape, packer = self._sizes[targets.size]
        fewest = shape.batches_per_step * packer.fewest
        if order.curriculum.order_kind.learns_from_results:
            return order.left_in_run(targets) >= fewest
        if order.left_in_run(targets) >= fewest + (2 * len(self.budget.lengths) if self.budget.skips else 0):
            return True
        return self._from_lists(place, order, targets._replace(is_trial=True)) is not None

    def draw(self, place: Place, order: Order, targets: Targets) -> Drawn:
        if order.curriculum.order_kind.learns_from_results:
            return self._with_no_waiting(place, order, targets)
        drawn = self._from_lists(place, order, targets)
        if drawn is None:
            raise ConfigError(f"The sources have too few samples for step {targets.step:,}.", "Raise their max_epochs.")
        return drawn

    def _from_lists(self, place: Place, order: Order, targets: Targets) -> Drawn | None:
        mixture = as_mixture(order)
        if mixture is None or not mixture.curriculum.blend.has_one_source_per_step:
            return self._packed(place, order, targets)
        return self._of_one_source(place, mixture, targets)

    def _of_one_source(self, place: Place, mixture: MixtureOrder, targets: Targets) -> Drawn | None:
        """The other sources pause for this step. One that cannot fill it passes its share on."""
        curriculum = mixture.curriculum
        shares = cast(Array, targets.shares)
        by_tokens = curriculum.blend.by_tokens
        worths = self.room_at(targets.size) / (np.ones(len(shares)) if by_tokens else curriculum.mean_lengths)
        while shares.any():
            source = by_deadline(mixture.credit, shares, worths)[0]
            is_source = np.arange(len(shares)) == source
            drawn = self._packed(place, mixture, targets._replace(shares=is_source.astype(float)), shares[source])
            if drawn is not None:
                paid = drawn.step.tokens if by_tokens else drawn.step.samples
                credit = after_one_source(mixture.credit, shares, source, max(1, paid))
                after = cast(MixtureOrder, drawn.order)._replace(shares=shares, credit=credit, last_source=source)
                return drawn._replace(order=after)
            if not targets.is_trial:
                mixture.note_caps(is_source)
            shares = normalised(np.where(is_source, 0, shares))
        return None

    def _packed(self, place: Place, order: Order, targets: Targets, part_of_steps: float = 1) -> Drawn | None:
        """The sources that have a share in `targets` get that part of the run's steps."""
        budget = self.budget
        shape, packer = self._sizes[targets.size]
        per_step = shape.batches_per_step
        progress = place.progress
        number = progress.step + 1
        drawing = Drawing(budget, order, targets, place.waiting, progress.epoch)
        lists = Lists(budget, packer, per_step, drawing, targets)
        lists.open(place.current.difficulties)
        has_moved = _of_filters(order, lists.difficulties) != _of_filters(order, place.current.difficulties)
        is_outdated = _resumed_with_outdated_lists(place, lists)
        if progress.step and (has_moved or is_outdated.any()):
            drawing.waiting = drawing.waiting.after_a_move(number)
        horizon = lists.horizon(number, self.steps_per_epoch).for_a_part(part_of_steps)
        lists.dilute(is_outdated, horizon)
        lists.top_up(horizon)

        step_packer = StepPacker(budget, packer, per_step, lists, number)
        if budget.is_pass and not self.has_open_epoch(place) and not drawing.is_late:
            epochs_ahead = max(0, drawing.waiting.pass_number - progress.epoch)
            steps_left = self.steps_left_in_epoch(place) + epochs_ahead * self.steps_per_epoch
            packed = step_packer.in_paced_pass(steps_left * per_step)
        else:
            packed = step_packer.in_stream()
        if packed is None:
            return None

        batches = [drawing.waiting.ids[places] for places in packed.places]
        waiting = drawing.waiting.without(np.concatenate(packed.places))
        order = drawing.order
        mixture = as_mixture(order)
        if mixture is not None:
            order = mixture._replace(shares=lists.offered.shares, credit=packed.debts)
            batches = _shuffled(batches, step_packer.key())
            if not targets.is_trial:
                mixture.note_caps((drawing.planned_shares > 0) & (lists.offered.shares == 0))
        return Drawn(_step_of(batches, order, lists.difficulties, targets), order, waiting)

    def _with_no_waiting(self, place: Place, order: Order, targets: Targets) -> Drawn:
        """The next samples depend on the results of the last ones, so a step takes just as many as it can pack."""
        shape, packer = self._sizes[targets.size]
        per_step = shape.batches_per_step

        def costs_of(ids: Array, after: Order) -> Array:
            return packer.costs(self.budget.widths_at(ids, after.difficulties))

        def is_too_many(count: int) -> bool:
            return len(packer.tightest(costs_of(*order.take(targets._replace(is_trial=True), count)))) > per_step

        most = min(per_step * packer.most, order.left_in_run(targets))
        count = first_step_where(is_too_many, per_step * packer.fewest + 1, most) - 1
        ids, after = order.take(targets, count)
        candidates = Candidates(ids, costs_of(ids, after), np.zeros(count, bool))
        groups = packer.step(candidates, per_step, count, is_tight=True) or []
        if sum(map(len, groups)) < count:  # `min_batch_size` is in the way. That many always fit.
            ids, after = order.take(targets, per_step * packer.fewest)
            groups = np.arange(len(ids)).reshape(per_step, -1).tolist()
        batches = _shuffled([ids[group] for group in groups], first_draw(after.rng_state))
        return Drawn(_step_of(batches, after, after.difficulties, targets), after, place.waiting)

    def is_epoch_over(self, place: Place) -> bool:
        waiting = place.waiting
        progress = place.progress
        is_delivered = waiting.pass_number > progress.epoch or not (len(waiting.ids) or place.order.left_in_pass)
        if self.has_open_epoch(place):
            return is_delivered and waiting.pass_number >= progress.epoch and progress.epoch_steps > 0
        is_over = progress.epoch_room >= self._epoch_room
        if is_over and self.budget.is_pass and not is_delivered:
            place.order.curriculum.messenger.warn_once(
                f"An epoch's samples do not fit into its {self.steps_per_epoch:,} steps, so the last few open the next "
                "epoch."
            )
        return is_over

    def steps_left_in_epoch(self, place: Place) -> int:
        steps = divided_up(self._epoch_room - place.progress.epoch_room, self.room_at(None))
        return max(steps, 0 if place.batches_left else 1)

    def steps_begun_in_epoch(self, place: Place) -> int:
        return divided_up(place.progress.epoch_room, self.room_at(None))

    def encode(self, place: Place) -> dict[str, Any]:
        step = place.current
        shape, packer = self._sizes.get(step.size, self._sizes[None])
        return {
            "kind": "tokens",
            "global_batch_size": max(1, step.samples),
            "lengths": self.budget.curriculum.data.lengths_fingerprint,
            "max_tokens": packer.budget,
            "batches_per_step": shape.batches_per_step,
            "packing": self.budget.signature,
            "pad_to_multiple_of": self.budget.keys.pad_to_multiple_of,
            "steps_per_epoch": self.steps_per_epoch,
            "room_per_epoch": self._epoch_room,
            # They are those of the last step, whose ids come before the waiting ones.
            "batch_sizes": np.diff(step.batches.starts).tolist(),
            "batches_done": place.done,
            "handed_out": [],
            "samples": [*step.batches.ids.tolist(), *place.waiting.ids.tolist()],
            "waiting": place.waiting.encode_figures(),
        }

    def decode(self, saved: Mapping[str, Any], at: Loaded, order: Order, messenger: Messenger, strict: bool) -> Loaded:
        if saved["kind"] != "tokens":
            raise mismatch_error(["its batches have a fixed size, and here dynamic_batching is enabled"])
        progress = at.progress
        change = self._change_of_step(saved, at.step.size)
        done = saved["batches_done"]
        sizes = saved["batch_sizes"][:done] if change else saved["batch_sizes"]
        ids = np.array(saved["samples"], np.int64)
        step_ids, waiting_ids = np.split(ids, [sum(sizes)])
        waiting = Waiting(self.budget.usable(waiting_ids[waiting_ids >= 0]), **saved["waiting"])
        step = at.step._replace(batch_count=self.shape_at(at.step.size).batches_per_step)
        if sizes and -1 not in step_ids:
            batches = Batches.of(step_ids, list(accumulate(sizes, initial=0)), order.curriculum, step.difficulties)
            step = step._replace(samples=len(step_ids), tokens=batches.tokens, batches=batches, ids=step_ids)
        else:
            done = 0

        has_other_epochs = saved["room_per_epoch"] != self._epoch_room
        is_migrated = saved["packing"] is None
        if progress.step and (change or (has_other_epochs and not is_migrated)):
            rest = " The saved step ends where it was saved." if saved["step_samples"] and change else ""
            say = messenger.warn_of_change if change in (None, _OTHER_SETTINGS) else messenger.warn
            say(f"{change or _OTHER_SETTINGS} No sample is lost or repeated, but the batches now differ.{rest}")
        if progress.epoch_steps and (change or has_other_epochs or is_migrated):
            steps_begun = divided_up(progress.epoch_room * self.steps_per_epoch, saved["room_per_epoch"])
            has_other_steps = saved["max_tokens"] * saved["batches_per_step"] != self.room_at(None)
            if has_other_steps or (has_other_epochs and not self.budget.is_pass):
                progress = progress._replace(epoch_room=steps_begun * self.room_at(None))
            waiting = waiting._replace(open_epoch=progress.epoch)
        return Loaded(progress, step, done, waiting)

    def _change_of_step(self, saved: Mapping[str, Any], size: int | None) -> str | None:
        """Say why the rest of the saved step cannot be handed out here. None if it can."""
        shape, packer = self._sizes.get(size, self._sizes[None])
        if saved["max_tokens"] != packer.budget or saved["batches_per_step"] != shape.batches_per_step:
            return (
                f"A step was {saved['batches_per_step']} micro-batches of {saved['max_tokens']} tokens, and is now "
                f"{shape.batches_per_step} of {packer.budget}."
            )
        has_same_packing = saved["packing"] in (None, self.budget.signature)
        has_same_samples = (
            saved["lengths"] == self.budget.curriculum.data.lengths_fingerprint and -1 not in saved["samples"]
        )
        if not has_same_packing or not has_same_samples:
            return _OTHER_SETTINGS
        left = len(saved["batch_sizes"]) - saved["batches_done"]
        if left % shape.world_size:
            return f"{shape.world_size} ranks cannot share the {left} micro-batches left of the saved step."
        return None


def _of_filters(order: Order, difficulties: Difficulties) -> list[object]:
    return [difficulties[name] for name, metric in order.curriculum.plan.metrics.items() if metric.filters]


def _resumed_with_outdated_lists(place: Place, lists: Lists) -> Array:
    """Flag the sources whose pause ends with this step. The thresholds may have moved in the meantime."""
    mixture = as_mixture(place.order)
    if mixture is None or not place.waiting.thresholds_moved_at:
        return np.zeros(len(lists.offered.counts), bool)
    return np.asarray((mixture.shares == 0) & (lists.offered.counts > 0))


def _shuffled(batches: list[Array], key: int) -> list[Array]:
    """Shuffle a step's batches, so that no rank favours a source or a length."""
    if len(batches) == 1:
        return batches
    lots = derive(np.array([key], np.uint64), np.arange(len(batches)))
    return [batches[number] for number in lots.argsort(kind="stable").tolist()]


def _step_of(batches: list[Array], order: Order, difficulties: Difficulties, targets: Targets) -> Step:
    starts = list(accumulate(map(len, batches), initial=0))
    whole = Batches.of(np.concatenate(batches), starts, order.curriculum, difficulties)
    return Step(difficulties, targets.size, starts[-1], whole.tokens, len(batches), whole, whole.ids)
