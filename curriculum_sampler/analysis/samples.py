"""From a row's columns to the sample that is scored: a text, token ids or a chat."""

import re
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np

from curriculum_sampler.analysis.chat import Chat, as_messages, text_of_message
from curriculum_sampler.analysis.readers.columns import ABSENT, lookup, written_out
from curriculum_sampler.analysis.readers.records import HEAD_ROWS, Corpus, DataFile
from curriculum_sampler.analysis.scoring import Chunk
from curriculum_sampler.errors import AnalysisError, show
from curriculum_sampler.index.score_text import whole_number_in
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger

# Lists as a CSV holds them: JSON, or what Python, NumPy or torch prints.
_WRITTEN_IDS = re.compile(r"\s*(?:tensor\(|array\()?\[([-\d\s,.]*)\](?:,\s*dtype=[\w.]+)?\)?\s*")
_BARE_IDS = re.compile(r"([-\d\s,]*)")
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*(?:\]\s*$|\{\s*["'](?:role|content|from|value|human)["'])""")
_KEEPS_LISTS = "Save the data as JSON Lines or Parquet, which keep lists whole."

INDEX_FIELD_WARNING = (
    "Sample {sample} has an index field of {index}. DeepSpeed's analyzer would take that as its id, but here a "
    "sample's id is its position."
)


def sample_chunks(corpus: Corpus, **limits: int) -> Iterator[Chunk]:
    empty, total, first_empty = 0, 0, ""
    for chunk in corpus.chunks(SampleReader, **limits):
        for place, record in zip(chunk.places or (), chunk.records or (), strict=True):
            if (
                record is None
                or (isinstance(record, Sized) and not len(record))
                or (isinstance(record, str) and record.isspace())
            ):
                empty, first_empty = empty + 1, first_empty or f"{chunk.origin} {place}"
        total = chunk.ids.stop
        yield chunk
    if empty:
        Messenger().warn_once(
            f"{empty:,} of {total:,} samples are blank or empty (the first: {first_empty}). They keep their ids, "
            "as in datasets.load_dataset, and count as easiest. Remove them from the data if they are no samples."
        )


class IndexField:
    """Warns of the first row whose `index` is not its position."""

    def __init__(self, advice: str = "") -> None:
        self._advice, self._has_warned = advice, False

    def check(self, sample: int, row: Any) -> None:
        if self._has_warned or not isinstance(row, dict) or "index" not in row:
            return
        if (index := whole_number_in(row["index"])) not in (None, sample):
            self._has_warned = True
            Messenger().warn_once(INDEX_FIELD_WARNING.format(sample=sample, index=index) + self._advice)


class SampleReader:
    def __init__(self, file: DataFile) -> None:
        self._file, self._index_field = file, IndexField()
        texts: list[list[str]] = [[] for _ in file.columns]
        for _, row in islice(file.rows(), HEAD_ROWS * (file.columns not in ((), ("text",)))):
            for cells, value in zip(texts, file.values_of(row), strict=False):
                cells += [value] if isinstance(value, str) and value.strip() else []
        self._parsers = [_parser_for(name, cells) for name, cells in zip(file.columns, texts, strict=True)]

    def __call__(self, sample: int, row: Any) -> Any:
        file = self._file
        if not isinstance(row, dict):
            return _joined([row], [""], {}, False) if isinstance(row, list) else row
        if not file.columns:
            raise AnalysisError(f"it is {show(row)}, and the first row has no columns.", "Give all rows one form.")
        self._index_field.check(sample, row)
        values = []
        for name, value, parse in zip(file.columns, file.values_of(row), self._parsers, strict=True):
            value = parse(value) if parse and isinstance(value, str) and value.strip() else value
            value = _without_pairs(value) if name.casefold() == "history" else value
            values.append(_unpadded(value, name, row) if _is_ids(value) else value)
        if len(values) == 1 and not isinstance(values[0], list):
            return values[0]
        return _joined(values, file.columns, row, file.wanted.is_open)


def _parser_for(name: str, cells: list[str]) -> Callable[[str], Any] | None:
    """For a column of lists that were saved as text. One text that looks like a list does not make it one."""
    if name.casefold() == "text":
        return None
    if "input_ids" in name.casefold() or (
        cells and all(map(_WRITTEN_IDS.fullmatch, cells)) and not any("." in cell.replace("...", "") for cell in cells)
    ):
        return _parse_ids
    return _parse_chat if cells and all(map(_WRITTEN_CHAT.match, cells)) else None


def _parse_ids(text: str) -> Array:
    match = _WRITTEN_IDS.fullmatch(text) or _BARE_IDS.fullmatch(text)
    if match and "..." in match[1]:
        raise AnalysisError(
            f'its token ids were cut short when the file was saved: "..." stands in {show(text)}.', _KEEPS_LISTS
        )
    try:
        return np.array((match[1] if match else text).replace(",", " ").split(), np.int64)
    except (ValueError, OverflowError):
        raise AnalysisError(f"{show(text)} is no list of token ids.", _KEEPS_LISTS) from None


def _parse_chat(text: str) -> Any:
    if not isinstance(messages := written_out(text), list):
        raise AnalysisError(f"the chat {show(text)} was saved as text that is not JSON.", _KEEPS_LISTS)
    return messages


def _without_pairs(history: Any) -> Any:
    """Alpaca's earlier turns are pairs of a question and its answer. A CSV holds them as text."""
    if isinstance(history, str) and isinstance(pairs := written_out(history), list):
        history = pairs
    if isinstance(history, list) and all(isinstance(pair, list) for pair in history):
        return [text for pair in history for text in pair]
    return history


def _is_ids(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, list) and bool(value) and type(value[0]) is int)


def _unpadded(ids: Any, name: str, row: Mapping[str, Any]) -> Any:
    """By the mask beside them, such as `chosen_attention_mask` for `chosen_input_ids`."""
    parent, dot, own = name.casefold().rpartition(".")
    is_paired = "input_ids" in own
    mask_name = parent + dot + (own.replace("input_ids", "attention_mask") if is_paired else "attention_mask")
    mask = lookup(row, mask_name)
    mask = (_parse_ids(mask) if mask.strip() else None) if isinstance(mask, str) else mask
    if mask is ABSENT or mask is None:
        return ids
    if isinstance(mask, list | np.ndarray) and len(mask) == len(ids):
        return [
            token
            for token, is_real in zip(ids.tolist() if isinstance(ids, np.ndarray) else ids, mask, strict=True)
            if is_real
        ]
    if not is_paired:  # so it is the mask of another column
        return ids
    raise AnalysisError(f"{name} has {len(ids)} ids, and {mask_name} is {show(mask)}.", "Give a flag for each id.")


def _joined(values: list[Any], names: Any, row: Mapping[str, Any], is_usual_layout: bool) -> Any:
    given = [(name, value) for name, value in zip(names, values, strict=True) if _is_given(value)]
    parts = [value for _, value in given]
    if parts and all(map(_is_ids, parts)):
        return parts[0] if len(parts) == 1 else [token for part in parts for token in part]
    if any(map(_is_chat, parts)):
        return _chat(given, row, is_usual_layout)
    if any(map(_is_ids, parts)):
        raise AnalysisError("some of its columns hold token ids, and some text.", "Choose columns of one kind.")
    return "\n".join(_text(name, value) for name, value in given)


def _is_given(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None


def _is_chat(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def _text(name: str, value: Any) -> str:
    """A number beside other columns, such as an answer, is text too."""
    items = value if isinstance(value, list) else [value]
    if isinstance(value, bytes) or (
        isinstance(value, list) and not all(isinstance(item, str | None) for item in items)
    ):
        raise AnalysisError(f"{name or 'it'} is {show(value)}.", "Give a text, a chat or a list of token ids.")
    return "\n".join(str(item) for item in items if item is not None)


def _chat(given: list[tuple[str, Any]], row: Mapping[str, Any], is_usual_layout: bool) -> Chat:
    messages: list[dict[str, Any]] = []
    for name, value in given:
        if _is_chat(value):
            items = value if isinstance(value, list) else [value]
            own = [message for item in items if item is not None for message in as_messages(item)]
            # Many sets of preferences repeat the prompt at the start of each answer.
            said = list(map(text_of_message, messages)) if is_usual_layout else []
            messages = own if said and said == list(map(text_of_message, own[: len(said)])) else messages + own
        else:
            role = "assistant" if messages and messages[-1].get("role") == "user" else "user"
            messages.append({"role": "system" if name == "system" else role, "content": _text(name, value)})
    tools, keywords = (row.get(key) for key in ("tools", "chat_template_kwargs"))
    tools = written_out(tools) if isinstance(tools, str) else tools
    options = {"tools": tools} if isinstance(tools, list) and tools else {}
    if given[-1][0] == "prompt" and messages[-1].get("role") != "assistant":
        options["add_generation_prompt"] = True  # type: ignore[assignment]
    return Chat(messages, options | (keywords if isinstance(keywords, dict) else {}))
