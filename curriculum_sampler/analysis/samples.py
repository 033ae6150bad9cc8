"""Turns a row's columns into the sample that is scored: a text, token ids or a chat."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.analysis.chat import Chat, as_messages, text_of_message
from curriculum_sampler.analysis.notices import BlankSamples, IndexField, UncountedText, UnspacedText
from curriculum_sampler.analysis.readers.columns import ABSENT, lookup, written_out
from curriculum_sampler.analysis.readers.records import HEAD_ROWS, Corpus, DataFile
from curriculum_sampler.analysis.scoring import Chunk
from curriculum_sampler.errors import AnalysisError, show
from curriculum_sampler.support.files import Array

# Lists as a CSV holds them: JSON, or what Python, NumPy or torch prints.
_WRITTEN_IDS = re.compile(r"\s*(?:tensor\(|array\()?\[(?P<numbers>[-\d\s,.]*)\](?:,\s*dtype=[\w.]+)?\)?\s*")
_BARE_IDS = re.compile(r"(?P<numbers>[-\d\s,]*)")
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*(?:\]\s*$|\{\s*["'](?:role|content|from|value|human)["'])""")
_KEEPS_LISTS = "Save the data as JSON Lines or Parquet, which keep lists whole."


def sample_chunks(corpus: Corpus, word_metrics: Sequence[str], **limits: int) -> Iterator[Chunk]:
    """Yield all samples, and then log the warnings about them. `word_metrics` are those that count words."""
    blank = BlankSamples()
    unspaced = UnspacedText(word_metrics)
    uncounted = UncountedText()
    for chunk in corpus.chunks(partial(SampleReader, uncounted=uncounted), **limits):
        blank.see(chunk)
        unspaced.see(chunk)
        yield chunk
    blank.report()
    unspaced.report()
    uncounted.report(corpus.columns)


class SampleReader:
    def __init__(self, file: DataFile, uncounted: UncountedText) -> None:
        self._file = file
        self._uncounted = uncounted
        self._notes_uncounted = file.wanted.is_open
        self._index_field = IndexField()
        self._parsers = [_parser_for(name, cells) for name, cells in zip(file.columns, _first_texts(file), strict=True)]

    def __call__(self, sample: int, row: Any) -> Any:
        if isinstance(row, list):
            return _joined([_Column("", row)], {}, is_usual_form=False)
        if not isinstance(row, dict):
            return row
        if not self._file.columns:
            raise AnalysisError(f"it is {show(row)}, and the first row has no columns.", "Give all rows one form.")
        self._index_field.check(sample, row)
        record = self._record_of(row)
        if self._notes_uncounted:
            self._uncounted.see(self._file, sample, row, record)
        return record

    def _record_of(self, row: dict[str, Any]) -> Any:
        file = self._file
        values = []
        for name, value, parse in zip(file.columns, file.values_of(row), self._parsers, strict=True):
            if parse and _is_filled_text(value):
                value = parse(value)
            if name.casefold() == "history":
                value = _without_pairs(value)
            if _is_ids(value):
                value = _unpadded(value, name, row)
            values.append(value)
        if len(values) == 1 and not isinstance(values[0], list):
            return values[0]
        return _joined(map(_Column, file.columns, values), row, file.wanted.is_open)


class _Column(NamedTuple):
    """Holds one column of one row."""

    name: str
    value: Any


def _is_filled_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _first_texts(file: DataFile) -> list[list[str]]:
    """Give each column's texts in the file's first rows, but for the empty ones."""
    texts: list[list[str]] = [[] for _ in file.columns]
    if file.columns in ((), ("text",)):
        return texts
    rows = (file.values_of(row) for _, row in file.rows())
    filled_rows = (values for values in rows if any(map(_is_given, values)))
    for values in islice(filled_rows, HEAD_ROWS):
        for cells, value in zip(texts, values, strict=False):
            if _is_filled_text(value):
                cells.append(value)
    return texts


def _parser_for(name: str, cells: list[str]) -> Callable[[str], Any] | None:
    """Give the parser for a column of lists that were saved as text. One text that looks like a list is not enough."""
    if "input_ids" in name.casefold():
        return _parse_ids
    if name.casefold() == "text" or not cells:
        return None
    if all(map(_looks_like_ids, cells)):
        return _parse_ids
    if all(map(_WRITTEN_CHAT.match, cells)):
        return _parse_chat
    return None


def _looks_like_ids(cell: str) -> bool:
    has_fractions = "." in cell.replace("...", "")
    return _WRITTEN_IDS.fullmatch(cell) is not None and not has_fractions


def _parse_ids(text: str) -> Array:
    match = _WRITTEN_IDS.fullmatch(text) or _BARE_IDS.fullmatch(text)
    numbers = match["numbers"] if match else text
    if match and "..." in numbers:
        raise AnalysisError(
            f'its token ids were cut short when the file was saved: "..." stands in {show(text)}.', _KEEPS_LISTS
        )
    try:
        return np.array(numbers.replace(",", " ").split(), np.int64)
    except (ValueError, OverflowError):
        raise AnalysisError(f"{show(text)} is no list of token ids.", _KEEPS_LISTS) from None


def _parse_chat(text: str) -> Any:
    messages = written_out(text)
    if not isinstance(messages, list):
        raise AnalysisError(f"the chat {show(text)} was saved as text that is not JSON.", _KEEPS_LISTS)
    return messages


def _without_pairs(history: Any) -> Any:
    """Alpaca's earlier turns are pairs of a question and its answer. A CSV holds them as text."""
    if isinstance(history, str):
        pairs = written_out(history)
        if isinstance(pairs, list):
            history = pairs
    if isinstance(history, list) and all(isinstance(pair, list) for pair in history):
        return [text for pair in history for text in pair]
    return history


def _is_ids(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and type(value[0]) is int
    return isinstance(value, np.ndarray)


def _unpadded(ids: Any, name: str, row: Mapping[str, Any]) -> Any:
    """Drop the padding by the mask beside the ids, such as `chosen_attention_mask` for `chosen_input_ids`."""
    parent, dot, own = name.casefold().rpartition(".")
    is_paired = "input_ids" in own
    own_mask = own.replace("input_ids", "attention_mask") if is_paired else "attention_mask"
    mask_name = parent + dot + own_mask
    mask = lookup(row, mask_name)
    if isinstance(mask, str):
        mask = _parse_ids(mask) if mask.strip() else None
    if mask is ABSENT or mask is None:
        return ids
    if isinstance(mask, list | np.ndarray) and len(mask) == len(ids):
        tokens = ids.tolist() if isinstance(ids, np.ndarray) else ids
        return list(compress(tokens, mask))
    if not is_paired:  # so it is the mask of another column
        return ids
    raise AnalysisError(f"{name} has {len(ids)} ids, and {mask_name} is {show(mask)}.", "Give a flag for each id.")


def _joined(columns: Iterable[_Column], row: Mapping[str, Any], is_usual_form: bool) -> Any:
    given = [column for column in columns if _is_given(column.value)]
    parts = [column.value for column in given]
    if parts and all(map(_is_ids, parts)):
        return parts[0] if len(parts) == 1 else [token for part in parts for token in part]
    if any(map(_is_chat, parts)):
        return _chat(given, row, is_usual_form)
    if any(map(_is_ids, parts)):
        raise AnalysisError("some of its columns hold token ids, and some text.", "Choose columns of one kind.")
    return "\n".join(map(_text, given))


def _is_given(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None


def _is_chat(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, dict) for item in value)
    return isinstance(value, dict)


def _text(column: _Column) -> str:
    """A number beside other columns, such as an answer, is text too."""
    name, value = column
    if not isinstance(value, list | bytes):
        return str(value)
    if isinstance(value, bytes) or not all(isinstance(item, str | None) for item in value):
        raise AnalysisError(f"{name or 'it'} is {show(value)}.", "Give a text, a chat or a list of token ids.")
    return "\n".join(item for item in value if item is not None)


def _chat(given: list[_Column], row: Mapping[str, Any], is_usual_form: bool) -> Chat:
    messages: list[dict[str, Any]] = []
    for column in given:
        if not _is_chat(column.value):
            messages.append({"role": _role_of(column.name, messages), "content": _text(column)})
            continue
        own = _messages_in(column.value)
        if is_usual_form and _begins_with(own, messages):  # many sets of preferences repeat the prompt in each answer
            messages = own
        else:
            messages += own
    awaits_answer = given[-1].name == "prompt" and messages[-1].get("role") != "assistant"
    return Chat(messages, _template_options(row, awaits_answer))


def _role_of(name: str, earlier: list[dict[str, Any]]) -> str:
    """Choose the role of a column of plain text among those of a chat."""
    if name == "system":
        return "system"
    follows_the_user = earlier and earlier[-1].get("role") == "user"
    return "assistant" if follows_the_user else "user"


def _messages_in(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    messages = []
    for item in items:
        if item is not None:
            messages += as_messages(item)
    return messages


def _begins_with(messages: list[dict[str, Any]], opening: list[dict[str, Any]]) -> bool:
    own_opening = messages[: len(opening)]
    return list(map(text_of_message, own_opening)) == list(map(text_of_message, opening))


def _template_options(row: Mapping[str, Any], awaits_answer: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    tools = row.get("tools")
    if isinstance(tools, str):
        tools = written_out(tools)
    if isinstance(tools, list) and tools:
        options["tools"] = tools
    if awaits_answer:
        options["add_generation_prompt"] = True
    keywords = row.get("chat_template_kwargs")
    if isinstance(keywords, dict):
        options |= keywords
    return options
