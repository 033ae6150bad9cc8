"""Format 3 is for a run under a rule or a feature that format 2 did not have.

It has the very keys of format 2. torch.distributed.checkpoint fills the keys of a fresh state, and a config that now
writes format 3 must still load the format 2 that it wrote before. So the fields that are new travel as JSON text, in
the place of the batcher's kind.
"""

import json
from collections.abc import Mapping
from typing import Any

from curriculum_sampler.checkpoint import format_2

KINDS = format_2.KINDS
is_intact = format_2.is_intact


def encode(fingerprint: dict[str, Any], parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    packed = {"kind": parts["batcher"]["kind"]}
    for part, fields in format_2.UNSAID.items():
        packed[part] = {field: parts[part][field] for field in fields if field in parts[part]}
    batcher = {**parts["batcher"], "kind": json.dumps(packed, sort_keys=True)}
    return format_2.encode(fingerprint, {**parts, "batcher": batcher}, version=3)


def decode(state: Mapping[str, Any]) -> dict[str, Any]:
    parts = format_2.decode(state)
    packed = json.loads(parts["batcher"]["kind"])
    parts["batcher"]["kind"] = packed.pop("kind")
    for part, fields in packed.items():
        parts[part] |= fields
    return parts
