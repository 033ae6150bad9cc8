"""Finding columns in a row: by name in any case, by a dotted path, or as one of the usual layouts."""

import ast
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from curriculum_sampler.errors import AnalysisError, show

ABSENT: Any = object()
# The first that fits is taken.
USUAL_LAYOUTS = (
    *(("text",), ("input_ids",), ("messages",), ("conversations",), ("conversation",)),
    ("system", "history", "instruction", "input", "output"),
    ("instruction", "context", "response"),
    *(("prompt", "completion"), ("prompt", "chosen"), ("chosen",), ("prompt", "response"), ("question", "answer")),
    ("prompt",),
)
_OPTIONAL = ("system", "history", "input", "context")
# What is read beside a column, if it is there.
_COMPANIONS = ("tools", "chat_template_kwargs", "index")


def key_of(keys: Collection[str], name: str) -> str | None:
    """Whatever its case and the spaces around it."""
    folded = name.strip().casefold()
    matches = [key for key in keys if key == name] or [key for key in keys if key.strip().casefold() == folded]
    if len(matches) > 1:
        raise AnalysisError(f"{len(matches)} columns are named {name!r}.", "Rename all but one.")
    return matches[0] if matches else None


def lookup(node: Any, path: str) -> Any:
    """A name with a dot in it comes before a path. In a list, a number picks an item, and a name goes into each."""
    if isinstance(node, str) and node.lstrip().startswith(("{", "[")):  # as a CSV holds it
        node = written_out(node)
    head, _, rest = path.partition(".")
    if isinstance(node, Mapping):
        if (key := path if path in node else key_of(node, path)) is not None:
            return node[key]
        return lookup(node[key], rest) if rest and (key := key_of(node, head)) is not None else ABSENT
    if not isinstance(node, list):
        return ABSENT
    if head.isdecimal() and len(head) < 10:
        item = node[int(head)] if int(head) < len(node) else ABSENT
        return lookup(item, rest) if rest else item
    return [value for item in node if (value := lookup(item, path)) is not ABSENT] or ABSENT


def written_out(text: str) -> Any:
    """A list or dict from its JSON or its Python literal, or ABSENT."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return ABSENT


def paths_in(row: Mapping[str, Any], depth: int = 3) -> Iterable[str]:
    for key, value in row.items():
        if isinstance(value, Mapping) and value and depth:
            yield from (f"{key}.{path}" for path in paths_in(value, depth - 1))
        else:
            yield key


@dataclass(frozen=True)
class Wanted:
    """Sets of columns, of which the first that a file has is read."""

    layouts: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, columns: str | Iterable[str] | None) -> "Wanted":
        names = (columns,) if isinstance(columns, str) else tuple(columns or ())
        return cls((names,) if names else USUAL_LAYOUTS)

    @property
    def is_open(self) -> bool:
        return len(self.layouts) > 1

    def first(self, has: Callable[[str], bool]) -> tuple[str, ...] | None:
        optional = _OPTIONAL if self.is_open else ()
        return next((each for each in self.layouts if all(name in optional or has(name) for name in each)), None)

    def keys_among(self, header: Collection[str]) -> list[str] | None:
        """Those of a table's columns that must be read, or None if it has no layout."""

        def root(name: str) -> str | None:
            return key_of(header, name) or key_of(header, name.partition(".")[0])

        if (layout := self.first(lambda name: root(name) is not None)) is None:
            return None
        beside = [key for key in header if key in _COMPANIONS or "attention_mask" in key.casefold()]
        return list(dict.fromkeys(key for key in [*map(root, layout), *beside] if key is not None))

    def not_found(self, where: str, columns: Collection[str], found: Collection[str] = ()) -> AnalysisError:
        if self.is_open:
            missing = "no column named 'text' or 'input_ids', and no other usual layout"
        else:
            names = [name for name in self.layouts[0] if name not in found]
            missing = f"no column named {show(next((n for n in names if key_of(columns, n) is None), names[0]))}"
        listed = ", ".join(map(show, list(columns)[:50]))
        return AnalysisError(f"{where} has {missing}. Its columns are: {listed}.", "Choose one with --column.")
