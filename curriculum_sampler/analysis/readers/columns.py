"""Finding columns in a row: by name in any case, by a dotted path, or as one of the usual forms of a record."""

import ast
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from curriculum_sampler.errors import AnalysisError, show

ABSENT: Any = object()
MOST_LISTED = 50  # columns in a message
# The first that fits is taken.
USUAL_FORMS = (
    ("text",),
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("system", "history", "instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("prompt", "completion"),
    ("prompt", "chosen"),
    ("chosen",),
    ("prompt", "response"),
    ("question", "answer"),
    ("prompt",),
    ("input", "output"),
)
_OPTIONAL = ("system", "history", "input", "context")  # beside an instruction
# What is read beside a column, if it is there.
COMPANIONS = ("tools", "chat_template_kwargs", "index")
# Columns that hold text to train on, however short it is.
TEXT_NAMES = frozenset(
    {"rejected", "system_prompt", "reasoning", "solution", "choices", "options"}.union(*USUAL_FORMS) - {"input_ids"}
)


def key_of(keys: Collection[str], name: str) -> str | None:
    """Find the key of this name, whatever its case and the spaces around it."""
    matches = [key for key in keys if key == name]
    if not matches:
        folded = name.strip().casefold()
        matches = [key for key in keys if key.strip().casefold() == folded]
    if len(matches) > 1:
        raise AnalysisError(f"{len(matches)} columns are named {name!r}.", "Rename all but one.")
    return matches[0] if matches else None


def lookup(node: Any, path: str) -> Any:
    """The value at a dotted path, or ABSENT."""
    if isinstance(node, str) and node.lstrip().startswith(("{", "[")):  # as a CSV holds it
        node = written_out(node)
    if isinstance(node, Mapping):
        return _lookup_in_mapping(node, path)
    if isinstance(node, list):
        return _lookup_in_list(node, path)
    return ABSENT


def _lookup_in_mapping(node: Mapping[str, Any], path: str) -> Any:
    """A name with a dot in it comes before a path."""
    key = path if path in node else key_of(node, path)
    if key is not None:
        return node[key]
    head, _, rest = path.partition(".")
    if not rest:
        return ABSENT
    key = key_of(node, head)
    return ABSENT if key is None else lookup(node[key], rest)


def _lookup_in_list(items: list[Any], path: str) -> Any:
    """A number picks an item, and a name goes into each."""
    head, _, rest = path.partition(".")
    if head.isdecimal() and len(head) < 10:
        item = items[int(head)] if int(head) < len(items) else ABSENT
        return lookup(item, rest) if rest else item
    values = (lookup(item, path) for item in items)
    return [value for value in values if value is not ABSENT] or ABSENT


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

    forms: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, columns: str | Iterable[str] | None) -> "Wanted":
        names = (columns,) if isinstance(columns, str) else tuple(columns or ())
        return cls((names,) if names else USUAL_FORMS)

    @property
    def is_open(self) -> bool:
        """Tell whether the user has named no column."""
        return len(self.forms) > 1

    def first(self, has: Callable[[str], bool]) -> tuple[str, ...] | None:
        for form in self.forms:
            optional = _OPTIONAL if self.is_open and "instruction" in form else ()
            if all(name in optional or has(name) for name in form):
                return form
        return None

    def keys_among(self, header: Collection[str], text_columns: Collection[str] = ()) -> list[str] | None:
        """Give the columns of a table that must be read, or None if it has no form."""

        def root(name: str) -> str | None:
            return key_of(header, name) or key_of(header, name.partition(".")[0])

        form = self.first(lambda name: root(name) is not None)
        if form is None:
            return None
        keys = [key for key in map(root, form) if key is not None]
        keys += [key for key in header if key in COMPANIONS or "attention_mask" in key.casefold()]
        if self.is_open and form != ("input_ids",):  # to tell the user of text that the form leaves out
            keys += [key for key in header if key in text_columns or key.casefold() in TEXT_NAMES]
        return list(dict.fromkeys(keys))

    def not_found(self, where: str, columns: Collection[str], found: Collection[str] = ()) -> AnalysisError:
        if self.is_open:
            missing = "no column named 'text' or 'input_ids', and no other usual form"
        else:
            (form,) = self.forms
            not_read = [name for name in form if name not in found]
            not_listed = [name for name in not_read if key_of(columns, name) is None]
            culprits = not_listed or not_read
            missing = f"no column named {show(culprits[0])}"
        listed = ", ".join(map(show, list(columns)[:MOST_LISTED]))
        return AnalysisError(f"{where} has {missing}. Its columns are: {listed}.", "Choose one with --column.")
