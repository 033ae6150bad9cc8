"""The batcher of a fixed size: a rule sizes each step, and it is split evenly.

With `num_generations`, the rule counts prompts. A batch has each of them that many times in a row, the ranks split
that batch, and it is handed out `accumulation` times.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from curriculum_sampler.batching.batcher import Drawn, Loaded, Place, shape_of_size
from curriculum_sampler.batching.size_rule import SizeRule
from curriculum_sampler.batching.step import NO_IDS, Batches, Step, even_starts
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import CheckpointError, ConfigError, Wording, mismatch_error
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.plans.plan import Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up


class FixedBatcher:
    def __init__(self, curriculum: Curriculum, shape: BatchShape) -> None:
        self.shape = shape
        self._generations = curriculum.rules.generations
        # Both are by `batch_schedule`'s size.
        self._shapes: dict[int | None, BatchShape] = {None: shape}
        for size in curriculum.settings.batch_sizes:
            if self._generations is None:
                self._shapes[size] = shape_of_size(curriculum.settings, shape, size // curriculum.rules.scale.batch)
            else:
                self._shapes[size] = _shape_of_groups(curriculum, shape, size, self._generations)
        self.rules = {size: _rule_of(curriculum, own_shape) for size, own_shape in self._shapes.items()}
        self.steps_per_epoch = self.rules[None].steps_per_epoch
        self.samples_per_step = self.rules[None].shape.total

    def shape_at(self, size: int | None) -> BatchShape:
        return self._shapes.get(size, self.shape)

    def room_at(self, size: int | None) -> int:
        return self.rules[size].shape.total

    def left_in_epoch(self, place: Place) -> int:
        """Count the samples that the epoch has still to draw."""
        size = self.rules[None].epoch_size
        if place.order.epoch_is_a_pass:
            return (place.order if place.progress.epoch_steps else place.order.begin_epoch()).left_in_pass
        if not place.progress.epoch_steps:
            return size
        samples_before = place.current.batches.samples_before
        return max(0, size - place.progress.epoch_samples - samples_before[-1] + samples_before[place.done])

    def can_draw(self, place: Place, order: Order, targets: Targets) -> bool:
        return order.left_in_run(targets) >= self.rules[targets.size].fewest

    def draw(self, place: Place, order: Order, targets: Targets) -> Drawn:
        rule = self.rules[targets.size]
        if not place.progress.epoch_steps:
            order = order.begin_epoch()
        ids, order = rule.take(self.left_in_epoch(place), order, targets)
        if self._generations is None:
            count = rule.shape.batches_per_step
            batches = Batches.of(ids, even_starts(len(ids), count), order.curriculum, order.difficulties)
            tokens = batches.tokens
        else:
            count = self.shape.batches_per_step
            tokens = int(order.curriculum.lengths_of(ids, order.difficulties).sum())
            batches = self._in_groups(ids, self.shape.accumulation, len(ids), tokens)
        step = Step(order.difficulties, targets.size, len(ids), tokens, count, batches, ids)
        return Drawn(step, order, place.waiting)

    def _in_groups(self, prompts: Array, repeats: int, samples: int, tokens: int) -> Batches:
        """Make the batches of a group of prompts. `samples` and `tokens` count with the first batch."""
        rows = np.tile(prompts.repeat(self._generations or 1), repeats)
        count = repeats * self.shape.world_size
        return Batches(rows, even_starts(len(rows), count), [0] + [samples] * count, [0] + [tokens] * count)

    def is_epoch_over(self, place: Place) -> bool:
        left = self.left_in_epoch(place)
        rule = self.rules[None]
        if rule.drop_last:
            left -= self.room_at(place.next_size) - 1
        return left <= 0 and place.progress.epoch_steps > 0

    def steps_left_in_epoch(self, place: Place) -> int:
        if not place.progress.epoch_steps:
            return self.steps_per_epoch
        return self.rules[None].steps_for(self.left_in_epoch(place))

    def steps_begun_in_epoch(self, place: Place) -> int:
        samples_before = place.current.batches.samples_before
        drawn = place.progress.epoch_samples + samples_before[-1] - samples_before[place.done]
        if place.batches_left:
            return 1 + divided_up(drawn - place.current.samples, self.samples_per_step)
        return divided_up(drawn, self.samples_per_step)

    def encode(self, place: Place) -> dict[str, Any]:
        step = place.current
        rule = self.rules.get(step.size, self.rules[None])
        rest = step.batches.ids[step.batches.starts[place.done] :]
        saved = {"kind": "fixed", "global_batch_size": rule.shape.total, "drop_last": rule.drop_last, "handed_out": []}
        if self._generations is None:
            slots_done = rule.shape.total - place.batches_left * rule.shape.micro if place.batches_left else 0
            handed_out = step.ids[: -len(rest)].tolist()
            return {**saved, "handed_out": handed_out, "samples": rest.tolist(), "step_slots": slots_done}
        prompts = rest[: self.shape_at(step.size).stride : self._generations]
        repeats = {"repeats": self.shape.accumulation, "repeats_left": place.batches_left // self.shape.world_size}
        return {**saved, "samples": prompts.tolist(), "step_samples": 0, **repeats}

    def decode(self, saved: Mapping[str, Any], at: Loaded, order: Order, messenger: Messenger, strict: bool) -> Loaded:
        self._check_kind(saved)
        step = at.step._replace(batch_count=self.shape_at(at.step.size).batches_per_step)
        try:
            batches = self._rest_of_step(saved, step, order)
        except CheckpointError:
            if strict:
                raise
            batches = Batches()
            left = step.samples - saved["step_samples"] if saved["step_samples"] else 0
            keyword = messenger.wording.strict_keyword
            messenger.note_change(f"{keyword}=False: the last {left} samples of the saved step are skipped.")
            progress = at.progress
            progress = progress._replace(samples=progress.samples + left, epoch_samples=progress.epoch_samples + left)
            at = at._replace(progress=progress)
        if step.size in self.rules:
            _warn_of_another_rule(saved, self.rules[step.size], messenger)
        ids = np.array([*saved["handed_out"], *saved["samples"]], np.int64)
        knows_its_ids = len(batches.ids) and len(ids) == step.samples and (ids >= 0).all()
        return at._replace(step=step._replace(batches=batches, ids=ids if knows_its_ids else NO_IDS))

    def _check_kind(self, saved: Mapping[str, Any]) -> None:
        if saved["kind"] != "fixed":
            raise mismatch_error(["its batches have a budget of tokens, and here dynamic_batching is not enabled"])
        if "repeats" in saved and self._generations is None:
            raise mismatch_error(
                ["it was saved with num_generations, which repeats each prompt, and here there is none"]
            )
        if "repeats" not in saved and self._generations is not None:
            raise mismatch_error([f"it was saved without num_generations, which is {self._generations} here"])

    def _rest_of_step(self, saved: Mapping[str, Any], step: Step, order: Order) -> Batches:
        if not saved["step_samples"] and not saved.get("repeats_left"):
            return Batches()
        left = step.samples - saved["step_samples"]
        if -1 in saved["samples"]:
            raise CheckpointError(
                "The sampler state was saved in the middle of a step, whose rest has samples of a source that is gone.",
                "Use a checkpoint from the end of a step, or keep that source with a weight of 0.",
            )
        if self._generations is not None:
            self._check_same_groups(saved, self.rules.get(step.size, self.rules[None]).shape.total)
            return self._in_groups(np.array(saved["samples"]), saved["repeats_left"], samples=0, tokens=0)
        count = batches_left_in(saved, self.rules.get(step.size, self.rules[None]))
        ids = np.array(saved["samples"])
        return Batches.of(ids, even_starts(left, count), order.curriculum, step.difficulties)

    def _check_same_groups(self, saved: Mapping[str, Any], prompts: int) -> None:
        if len(saved["samples"]) != prompts or saved["repeats"] != self.shape.accumulation:
            raise CheckpointError(
                f"The sampler state was saved inside a step of {saved['global_batch_size']} prompts, given "
                f"{saved['repeats']} times. Here a step has {prompts}, given "
                f"{self.shape.accumulation} times.",
                _going_on_inside_a_step("sizes"),
            )


def batches_left_in(saved: Mapping[str, Any], rule: SizeRule) -> int:
    """A state from the middle of a step needs the same global batch, and a rest that the ranks can split."""
    shape = rule.shape
    full_size = saved["global_batch_size"]
    left = saved["step_size"] - saved["step_samples"]
    if saved["step_size"] != full_size and rule.last_step == "fill":
        raise CheckpointError(
            'The sampler state was saved in the middle of a short step, and last_step is "fill" here.',
            _going_on_inside_a_step("last_step"),
        )
    count: int = (shape.total - saved["step_slots"]) // shape.micro
    if full_size != shape.total or saved["step_slots"] % shape.stride or not rule.can_deal(left, count):
        raise CheckpointError(
            f"The sampler state was saved in the middle of a step, with {left} samples left of a global batch of "
            f"{full_size}. This run has a global batch of {shape.total} and takes {shape.stride} at a time "
            f"(micro-batch {shape.micro} x {shape.world_size} ranks), so it cannot share those.",
            _going_on_inside_a_step("sizes"),
        )
    return count


def _going_on_inside_a_step(setting: str) -> Callable[[Wording], str]:
    exact_ways = f"Use the earlier {setting} or a checkpoint from the end of a step"
    return lambda wording: f"{exact_ways}, or {wording.load_not_strictly} to skip those samples."


def _warn_of_another_rule(saved: Mapping[str, Any], rule: SizeRule, messenger: Messenger) -> None:
    if saved["global_batch_size"] != rule.shape.total and saved["consumed_samples"]:
        messenger.warn(
            f"The global batch size changed from {saved['global_batch_size']} to {rule.shape.total}. The run goes on "
            "from the same step and the same place in every cluster, but its batches now differ."
        )
    has_a_rest = rule.epoch_size % saved["global_batch_size"] and rule.epoch_size > saved["global_batch_size"]
    if has_a_rest and saved["drop_last"] not in (None, rule.drop_last):
        messenger.warn(
            f"drop_last is {rule.drop_last} here, and was {not rule.drop_last} in the checkpoint's run. Epochs "
            "now end at other steps, and a plain shuffle's later batches differ."
        )


def _rule_of(curriculum: Curriculum, shape: BatchShape) -> SizeRule:
    generations = curriculum.rules.generations
    return SizeRule.of(curriculum, shape if generations is None else _shape_of_prompts(curriculum, shape, generations))


def _shape_of_groups(curriculum: Curriculum, full: BatchShape, prompts: int, generations: int) -> BatchShape:
    """Give the shape for a size of `batch_schedule`, which counts prompts under `num_generations`."""
    micro, rest = divmod(prompts * generations, full.world_size)
    if rest or micro > full.micro:
        raise ConfigError(
            f"{curriculum.settings.origin}: batch_schedule has a size of {prompts:,} prompts, of {generations} rows "
            f"each. {full.world_size} ranks cannot share those evenly, in micro-batches of at most {full.micro:,}.",
            "Change that size, or micro_batch_size.",
        )
    return replace(full, micro=micro)


def _shape_of_prompts(curriculum: Curriculum, shape: BatchShape, generations: int) -> BatchShape:
    settings = curriculum.settings
    but_groups_need = "but groups of generations need as many rows on every rank."
    if settings.budget is not None:
        raise ConfigError(f"{settings.origin} has dynamic_batching, {but_groups_need}", "Turn it off.")
    if settings.last_step != "fill":
        raise ConfigError(
            f'{settings.origin} has last_step "{settings.last_step}", {but_groups_need}', 'Set it to "fill".'
        )
    if settings.sampling.varies_accumulation:
        raise ConfigError(
            f'{settings.origin}: batch_schedule_grows is "accumulation", but with groups of generations that only '
            "repeats a batch.",
            'Set it to "micro_batch".',
        )
    if shape.stride % generations:
        raise ConfigError(
            f"All ranks together take {shape.stride} rows at a time, which is no multiple of num_generations "
            f"{generations}.",
            "Change one of the two.",
        )
    return BatchShape(shape.stride // generations)
