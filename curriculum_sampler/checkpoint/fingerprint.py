"""Saying how the run of a saved state differs from this one."""

import json
from collections.abc import Mapping
from typing import Any

from curriculum_sampler.errors import mismatch_error, show


def check_fingerprint(saved: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    found = [
        f"{label} is {saved[key]} in the checkpoint and {here[key]} here"
        for key, label in (("seed", "the seed"), ("num_samples", "the dataset's size (num_samples)"))
        if saved[key] != here[key]
    ]
    old, new = json.loads(saved["schedules"]), json.loads(here["schedules"])
    if old.keys() != new.keys():
        raise mismatch_error([*found, f"the scheduled metrics are {list(old)} in the checkpoint and {list(new)} here"])
    for name in old:
        found += [
            f"the schedule of {name!r} has {key} {show(old[name].get(key))} in the checkpoint and "
            f"{show(new[name].get(key))} here"
            for key in {**old[name], **new[name]}
            if old[name].get(key) != new[name].get(key)
        ]
    old, new = json.loads(saved["indexes"]), json.loads(here["indexes"])
    found += [f"the index (scores) of {name!r} has other content" for name in old if old[name] != new.get(name)]
    if found:
        raise mismatch_error(found)
