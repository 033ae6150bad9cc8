"""The number of steps that a learning-rate scheduler was made for, where it says."""

from typing import Any

# DeepSpeed's decaying schedulers, torch's OneCycleLR, and Transformers' functions of the step.
_LENGTH_KEYS = ("total_num_steps", "total_steps", "num_training_steps")
_PHASES_OF_WSD = {"num_warmup_steps", "num_stable_steps", "num_decay_steps"}  # Transformers' warmup_stable_decay


def planned_steps(scheduler: Any) -> int | None:
    """Give a scheduler's steps, or None if it has no end, or if its length may be that of one cycle."""
    settings = dict(getattr(scheduler, "__dict__", {}))
    for function in getattr(scheduler, "lr_lambdas", ())[:1]:
        settings |= getattr(function, "keywords", {})
    if settings.keys() >= _PHASES_OF_WSD:
        return int(sum(settings[key] for key in _PHASES_OF_WSD))
    for key in _LENGTH_KEYS:
        steps = settings.get(key)
        if isinstance(steps, int | float) and steps >= 1:
            return int(steps)
    return None


def decay_steps(scheduler: Any) -> int | None:
    """Do as `planned_steps`, and also count torch's schedulers that decay over what may be one cycle of several."""
    settings = getattr(scheduler, "__dict__", {})
    is_a_warm_up = settings.get("start_factor", 1) < settings.get("end_factor", 0) or "factor" in settings
    steps = planned_steps(scheduler) or settings.get("T_max") or (None if is_a_warm_up else settings.get("total_iters"))
    return None if steps is None else int(steps)
