"""Reading a saved place, for the batcher of a fixed size."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.batching.size_rule import SizeRule
from curriculum_sampler.batching.step import Step
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import CheckpointError, mismatch_error, wording_in_force
from curriculum_sampler.order.source import Recalling, Source
from curriculum_sampler.support.messages import Messenger


class SavedStep(NamedTuple):
    """The last step that a saved run had begun."""

    full_size: int
    size: int
    tokens: int
    left: int  # the samples that were not handed out
    slots_done: int
    ids: list[int]  # they end with those that are left; -1 is one that is gone

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "SavedStep":
        """Where a state does not say otherwise, as DeepSpeed's does not, the step was a full one."""
        full_size = saved["global_batch_size"]
        handed_out = saved["step_samples"]
        size = saved.get("step_size", full_size if saved["consumed_samples"] else 0)
        return cls(
            full_size=full_size,
            size=size,
            tokens=saved.get("tokens_in_step", 0),
            left=size - handed_out if handed_out else 0,
            slots_done=saved.get("step_slots", handed_out),
            ids=saved["samples"],
        )

    def check_rest(self, rule: SizeRule) -> None:
        """A state from the middle of a step needs the same global batch, and a rest that the ranks can split."""
        if not self.left:
            return
        shape = rule.shape
        remedy = (
            f"a checkpoint from the end of a step, or {wording_in_force().load_not_strictly} to skip those samples."
        )
        if self.size != self.full_size and rule.last_step == "fill":
            raise CheckpointError(
                'The sampler state was saved in the middle of a short step, and last_step is "fill" here.',
                f"Use the earlier last_step or {remedy}",
            )
        is_between_batches = self.full_size == shape.total and self.slots_done % shape.stride == 0
        if not is_between_batches or not rule.can_deal(self.left, (shape.total - self.slots_done) // shape.micro):
            raise CheckpointError(
                f"The sampler state was saved in the middle of a step, with {self.left} samples left of a global batch "
                f"of {self.full_size}. This run has a global batch of {shape.total} and takes {shape.stride} at a time "
                f"(micro-batch {shape.micro} x {shape.world_size} ranks), so it cannot share those.",
                f"Use the earlier sizes or {remedy}",
            )
        if -1 in self.ids[-self.left :]:
            raise CheckpointError(
                "The sampler state was saved in the middle of a step, whose rest has samples of a source that is gone.",
                "Use a checkpoint from the end of a step, or keep that source with a weight of 0.",
            )

    def unfinished(self, source: Source) -> Step:
        ids = np.array(self.ids)
        tokens = self.tokens
        if not len(ids):
            ids = cast(Recalling, source).last_taken(self.size)
            tokens = Step.of(ids, source).tokens
        rest = Step.of(ids[-self.left :], source)
        return rest._replace(size=self.size, tokens=tokens, slots_done=self.slots_done)


def check_fixed_size(saved: Mapping[str, Any]) -> None:
    if saved["kind"] != "fixed":
        raise mismatch_error(["its batches have a budget of tokens, and here dynamic_batching is not enabled"])
    if "repeats" in saved:
        raise mismatch_error(["it was saved with num_generations, which repeats each prompt, and here there is none"])


def warn_of_another_rule(saved: Mapping[str, Any], rule: SizeRule, messenger: Messenger) -> None:
    if saved["global_batch_size"] != rule.shape.total and saved["consumed_samples"]:
        messenger.warn(
            f"The global batch size changed from {saved['global_batch_size']} to {rule.shape.total}. The run goes on "
            "from the same step and the same place in every cluster, but its batches now differ."
        )
    if rule.last_step == "fill" and _had_other_epochs(saved, rule):
        messenger.warn(
            f"drop_last is {rule.drop_last} here, and was {not rule.drop_last} in the checkpoint's run. Epochs "
            "now end at other steps, and a plain shuffle's later batches differ."
        )


def _had_other_epochs(saved: Mapping[str, Any], rule: SizeRule) -> bool:
    """Whether `drop_last` was the other way. Where it is not saved, it shows once the run is at an epoch's end."""
    total = saved["global_batch_size"]
    ours = rule._replace(shape=BatchShape(total))
    other = ours._replace(drop_last=not ours.drop_last)
    if ours.steps_per_epoch == other.steps_per_epoch:
        return False
    if saved["drop_last"] is not None:
        return bool(saved["drop_last"] != ours.drop_last)
    in_finished_steps = saved["epoch_samples"] - saved["step_samples"]
    is_past_our_end = in_finished_steps > 0 and ours.steps_for(ours.epoch_size - in_finished_steps) <= 0
    in_finished_epochs = saved["consumed_samples"] - saved["epoch_samples"]
    has_their_epochs = 0 < in_finished_epochs == saved["epoch"] * other.steps_per_epoch * total
    return bool(is_past_our_end or has_their_epochs)
