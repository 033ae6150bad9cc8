"""The length of an epoch and of the run, as the Trainer will count them."""

import math
from fractions import Fraction
from typing import Any

from accelerate.utils import broadcast_object_list

from curriculum_sampler.integrations.common import SamplerView
from curriculum_sampler.integrations.transformers.loader import TrainerLoader
from curriculum_sampler.support.numbers import divided_up


def batches_per_epoch(args: Any, view: SamplerView) -> int:
    """Count this rank's micro-batches."""
    is_like_trainers_own = view.is_plain and not view.has_uneven_steps and not view.has_groups
    if args.dataloader_drop_last and is_like_trainers_own:
        # The Trainer's own loader drops only a last micro-batch, and makes a short step of what is left.
        whole_batches = max(1, view.sampler.num_samples // view.shape.stride)
        accumulation: int = args.gradient_accumulation_steps
        return divided_up(whole_batches, accumulation) * accumulation
    return view.steps_per_epoch * view.shape.accumulation


def curriculum_steps(args: Any, loader: TrainerLoader, batches_in_epoch: int) -> int:
    """Count the curriculum's steps.

    Under GRPO they are no optimizer steps, and an epoch's last of those may be short.
    """
    accumulation = _batches_per_update(args, loader)
    steps_in_epoch = divided_up(batches_in_epoch, accumulation)
    optimizer_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_in_epoch)
    whole_epochs, further_steps = divmod(optimizer_steps, steps_in_epoch)
    batches = whole_epochs * batches_in_epoch + further_steps * accumulation
    return divided_up(batches, loader.binding.view.shape.accumulation)


def _batches_per_update(args: Any, loader: TrainerLoader) -> int:
    """The sampler's micro-batches in an optimizer step."""
    if loader.binding.view.varies_accumulation:
        return loader.binding.view.shape.accumulation
    return int(args.gradient_accumulation_steps) * loader.joined_batches


def max_steps_by_sampler(
    args: Any, loader: TrainerLoader, state_to_resume: object, keeps_to_epochs: bool
) -> int | None:
    """The Trainer's `max_steps`, where only the sampler can count them. Else None.

    With `keeps_to_epochs`, a run in epochs ends with them even if a resume has changed the size of a step.
    """
    binding = loader.binding
    is_in_epochs = args.max_steps <= 0
    if binding.view.total_tokens is not None:
        steps = _steps_for_total_tokens(args, loader, state_to_resume)
    elif is_in_epochs and binding.view.has_uneven_epochs:
        _follow_first_ranks_seed(loader)
        epochs = Fraction(str(args.num_train_epochs))
        steps = binding.follow_epochs(epochs)
        loader.set_length(math.ceil(steps / epochs) * binding.view.shape.accumulation)
        if state_to_resume is not None:  # its steps so far may have had another size
            _load_to_count(loader, state_to_resume)
            steps = binding.view.steps_in_epochs(epochs)
    elif is_in_epochs:
        steps = _steps_to_end_of_epochs(args, loader, state_to_resume, keeps_to_epochs)
    else:
        return None
    return None if steps is None else steps * binding.view.shape.accumulation // _batches_per_update(args, loader)


def _steps_to_end_of_epochs(args: Any, loader: TrainerLoader, state: object, keeps_to_epochs: bool) -> int | None:
    """Count the steps to the last epoch's end, or give None where the Trainer's own count holds."""
    binding = loader.binding
    if state is not None:
        _load_to_count(loader, state)
    if binding.view.is_repaired:
        _follow_first_ranks_seed(loader)
        return binding.view.steps_in_epochs(Fraction(str(args.num_train_epochs)))
    return binding.view.given_steps if keeps_to_epochs and state is not None else None


def _steps_for_total_tokens(args: Any, loader: TrainerLoader, state_to_resume: object) -> int | None:
    """Count the steps that `total_tokens` takes, or give None where the user has given them."""
    binding = loader.binding
    _follow_first_ranks_seed(loader)
    if state_to_resume is not None:
        _load_to_count(loader, state_to_resume)
    if args.max_steps <= 0:
        return binding.steps_for_total_tokens()
    given = divided_up(args.max_steps * _batches_per_update(args, loader), binding.view.shape.accumulation)
    binding.check_agrees_with_total_tokens(given, "max_steps makes it", "Leave max_steps out, and it is set for you.")
    return None


def _follow_first_ranks_seed(loader: TrainerLoader) -> None:
    """Take the first rank's seed, since the seed decides the lengths that each step draws."""
    (seed,) = broadcast_object_list([loader.seed])
    loader.binding.follow_seed(seed)


def _load_to_count(loader: TrainerLoader, state: object) -> None:
    with loader.sampler.messenger.looking_ahead():  # the load at the start of training speaks
        loader.binding.load(loader, state, None)
