"""Format 3 has the keys of format 2. Its further fields are JSON text, in the place of the batcher's kind."""

import json
from collections.abc import Mapping
from typing import Any

from curriculum_sampler.checkpoint.migrate import format_2

KINDS = format_2.KINDS
is_intact = format_2.is_intact


def parts_of(state: Mapping[str, Any]) -> dict[str, Any]:
    parts = format_2.parts_of(state)
    packed = json.loads(parts["batcher"]["kind"])
    parts["batcher"]["kind"] = packed.pop("kind")
    for part, fields in packed.items():
        parts[part] |= fields
    return parts
