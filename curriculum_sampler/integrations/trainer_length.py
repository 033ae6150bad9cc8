"""The length of an epoch and of the run, as the Trainer will count them."""

import math
from typing import Any

from curriculum_sampler.integrations.binding import SamplerView
from curriculum_sampler.support.numbers import divided_up


def batches_per_epoch(args: Any, view: SamplerView, state_to_resume: object) -> int:
    """This rank's micro-batches."""
    is_like_trainers_own = view.is_plain and not view.has_budget and not view.has_groups
    if args.dataloader_drop_last and is_like_trainers_own:
        # The Trainer's own loader drops only a last micro-batch, and makes a short step of what is left.
        whole_batches = max(1, view.sampler.num_samples // view.shape.stride)
        accumulation: int = args.gradient_accumulation_steps
        return divided_up(whole_batches, accumulation) * accumulation
    return view.steps_per_epoch_after_load(state_to_resume) * view.shape.accumulation


def curriculum_steps(args: Any, view: SamplerView, batches_in_epoch: int) -> int:
    """Under GRPO, a curriculum step need not be an optimizer step, and an epoch's last optimizer step may be short."""
    accumulation = args.gradient_accumulation_steps
    steps_in_epoch = divided_up(batches_in_epoch, accumulation)
    optimizer_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_in_epoch)
    whole_epochs, further_steps = divmod(optimizer_steps, steps_in_epoch)
    batches = whole_epochs * batches_in_epoch + further_steps * accumulation
    return divided_up(batches, view.shape.accumulation)
