"""Finding a sampler state inside a larger one, since every framework nests it in its own way."""

from collections.abc import Mapping, Sequence
from typing import Any

# Keys that only a sampler's state has. A training script's own checkpoint may well have `np_rng_state` or `epoch`.
_MARKS = (
    {"cluster_draws"},
    {"cluster_keys"},
    {"data_cluster_paths"},
    {"data_cluster_current_position"},
    {"format_version", "batcher", "source"},
    {"checksum", "curriculum_step", "fingerprint"},
)
_MAX_DEPTH = 10


def find_state(content: object) -> Mapping[str, Any] | None:
    """The outermost sampler state in `content`."""
    return _find(content, _MARKS)


def find_late_feedback(content: object) -> object:
    holder = _find(content, [{"late_feedback"}])
    return None if holder is None else holder["late_feedback"]


def _find(content: object, marks: Sequence[set[str]]) -> Mapping[str, Any] | None:
    """The outermost mapping that has all the keys of one of the marks."""
    level = [content]
    seen = set()
    for _ in range(_MAX_DEPTH):
        deeper: list[object] = []
        for node in level:
            if not isinstance(node, Mapping | list | tuple) or id(node) in seen:
                continue
            seen.add(id(node))
            if isinstance(node, Mapping) and any(_has_keys(node, mark) for mark in marks):
                return node
            deeper += node.values() if isinstance(node, Mapping) else node
        level = deeper
    return None


def _has_keys(node: Mapping[Any, Any], keys: set[str]) -> bool:
    return all(key in node for key in keys)


def is_stateful_dataloaders(state: object) -> bool:
    return isinstance(state, Mapping) and "_iterator_finished" in state
