"""The length of an epoch and of the run, as the Trainer will count them."""

import math
from fractions import Fraction
from typing import Any

from accelerate.utils import broadcast_object_list

from curriculum_sampler.integrations.binding import SamplerView
from curriculum_sampler.integrations.trainer_loader import TrainerLoader
from curriculum_sampler.support.numbers import divided_up


def batches_per_epoch(args: Any, view: SamplerView, state_to_resume: object) -> int:
    """This rank's micro-batches."""
    is_like_trainers_own = view.is_plain and not view.has_uneven_steps and not view.has_groups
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


def steps_only_the_sampler_can_count(args: Any, loader: TrainerLoader, state_to_resume: object) -> int | None:
    """The Trainer's `max_steps` under `total_tokens`, or for epochs whose steps differ in size. Else None."""
    binding = loader.binding
    if binding.total_tokens is None and (args.max_steps > 0 or not binding.has_batch_schedule):
        return None
    (seed,) = broadcast_object_list([loader.seed])  # which decides the lengths that each step draws
    binding.follow_seed(seed)
    accumulation = binding.shape.accumulation
    trainers_accumulation: int = args.gradient_accumulation_steps
    if binding.total_tokens is None:
        epochs = Fraction(str(args.num_train_epochs))
        steps = binding.follow_epochs(epochs)
        loader.set_length(math.ceil(steps / epochs) * accumulation)
        return steps * accumulation // trainers_accumulation

    if state_to_resume is not None:
        with loader.sampler.messenger.looking_ahead():  # the load at the start of training speaks
            binding.load(loader, state_to_resume, None)
    if args.max_steps <= 0:
        return binding.steps_for_total_tokens() * accumulation // trainers_accumulation
    given = divided_up(args.max_steps * trainers_accumulation, accumulation)
    binding.check_agrees_with_total_tokens(given, "max_steps makes it", "Leave max_steps out, and it is set for you.")
    return None
