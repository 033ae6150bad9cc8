"""Pickles of release 5077cd1 name inner modules, which have moved."""

import sys
from importlib import import_module

_MOVED = {
    "cache": "support.cache",
    "messages": "support.messages",
    "schedule": "pool.schedules",
    **{name: f"pool.{name}" for name in ("curriculum", "filters", "clusters")},
    **{f"orders.{name}": f"stream.{name}" for name in ("keyed", "deepspeed")},
    "orders": "stream",
}

for old, new in _MOVED.items():
    sys.modules[f"curriculum_sampler.{old}"] = import_module(f"curriculum_sampler.{new}")
for name in ("Position", "Progress", "Step"):
    setattr(
        sys.modules["curriculum_sampler.stream"], name, getattr(import_module("curriculum_sampler.stream.cursor"), name)
    )
