"""Upgrades the batchers of formats 1 to 3. Each kind had its own counters, and a budget queued whole batches."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.support.numbers import divided_up


def upgraded_counts(old: Mapping[str, Any]) -> dict[str, Any]:
    scheduled = old["scheduled"] or {}
    own = _of_budget(old) if old["kind"] == "tokens" else _of_fixed_size(old)
    if "steps_in_epoch" in scheduled:
        own["epoch_steps"] = scheduled["steps_in_epoch"] + (1 if old["step_samples"] else 0)
        if not old["step_samples"]:
            own["step_size"] = scheduled["samples_in_step"]
    if old["epoch_samples"]:
        own["epoch_steps"] = max(1, own["epoch_steps"])
    return {**old, "passed": {}, "thrown": [], "handed_out": [], "scheduled_size": scheduled.get("size"), **own}


def _of_fixed_size(old: Mapping[str, Any]) -> dict[str, Any]:
    full_size = old["global_batch_size"]
    handed_out = old["step_samples"]
    step_size = old.get("step_size", full_size if old["consumed_samples"] else 0)
    steps = divided_up(old["epoch_samples"], full_size)
    samples = list(old["samples"])
    if "repeats" not in old:
        samples = samples[handed_out - step_size :] if handed_out else []
    return {
        "epoch_steps": steps,
        "epoch_room": steps * full_size,
        "step_size": step_size,
        "tokens_in_step": old.get("tokens_in_step", 0),
        "step_slots": old.get("step_slots", handed_out),
        "samples": samples,
    }


def _of_budget(old: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a budget's counts.

    Its samples were the last step's, and then the others in the order that they were due.
    """
    _, batches_in_step, batches_done, steps_done, _ = old["counts"]
    pass_number, drawn_samples, drawn_cost, _ = old["pass"]
    *_, steps_per_epoch = old["plan"]
    room = old["max_tokens"] * old["batches_per_step"]
    steps = steps_done + (1 if batches_done else 0)
    batch_sizes = old["batch_sizes"][:batches_in_step]
    return {
        "epoch_steps": steps,
        "epoch_room": steps * room,
        "step_size": sum(batch_sizes),
        "tokens_in_step": 0,
        "packing": None,
        "steps_per_epoch": steps_per_epoch,
        "room_per_epoch": steps_per_epoch * room,
        "batch_sizes": batch_sizes,
        "batches_done": batches_done or batches_in_step,
        "waiting": {
            "are_admitted": False,
            "pass_number": pass_number,
            "drawn_samples": drawn_samples,
            "drawn_cost": drawn_cost,
        },
    }
