"""Warnings about data that can be scored, but perhaps not as its owner means."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np

from curriculum_sampler.analysis.chat import KNOWN_KEYS, Chat, texts_in
from curriculum_sampler.analysis.readers.columns import COMPANIONS, TEXT_NAMES
from curriculum_sampler.analysis.readers.records import DataFile
from curriculum_sampler.analysis.scoring import Chunk
from curriculum_sampler.errors import show
from curriculum_sampler.index.score_text import whole_number_in
from curriculum_sampler.support.messages import Messenger

# Thai and Lao, Tibetan, Myanmar, Khmer, kana, and Chinese characters.
_UNSPACED_SCRIPTS = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED_SCRIPTS}]")
# Four words in a row, or about as much. Ids, dates and labels have less.
_PROSE = re.compile(rf"(?:[^\W\d]{{1,30}}[,.:;?!]?\s+){{3}}[^\W\d]|[{_UNSPACED_SCRIPTS}]{{8}}")
_OPENING = 200  # characters, by which a text is judged
_LONGEST_MEAN_WORD = 25
_JUDGED_PER_CHUNK = 64
_JUDGED_PER_LIST = 8
_MOST_FIELDS = 10
_VALUES_OF_METADATA = 1000  # a field with this many values that are no prose is taken for metadata
_TOKEN_IDS = (list, np.ndarray)
_EMPTY_CELLS = ("", "[]")


def warn_of_index_field(sample: int, index: int, advice: str = "") -> None:
    Messenger().warn_once(
        f"Sample {sample} has an index field of {index}. DeepSpeed's analyzer would take that as its id, but here a "
        f"sample's id is its position.{advice}"
    )


class IndexField:
    """Warns of the first row whose `index` is not its position."""

    def __init__(self, advice: str = "") -> None:
        self._advice = advice
        self._has_warned = False

    def check(self, sample: int, row: Any) -> None:
        if self._has_warned or not isinstance(row, dict) or "index" not in row:
            return
        index = whole_number_in(row["index"])
        if index not in (None, sample):
            self._has_warned = True
            warn_of_index_field(sample, index, self._advice)


class BlankSamples:
    def __init__(self) -> None:
        self._count = 0
        self._total = 0
        self._first = ""

    def see(self, chunk: Chunk) -> None:
        for place, record in zip(chunk.places or (), chunk.records or (), strict=True):
            if _is_blank(record):
                self._count += 1
                self._first = self._first or f"{chunk.origin} {place}"
        self._total = chunk.ids.stop

    def report(self) -> None:
        if self._count:
            Messenger().warn_once(
                f"{self._count:,} of {self._total:,} samples are blank or empty (the first: {self._first}). They keep "
                "their ids, as in datasets.load_dataset, and count as easiest. Remove them from the data if they are "
                "no samples."
            )


def _is_blank(record: Any) -> bool:
    if isinstance(record, str):
        return not record or record.isspace()
    return record is None or (isinstance(record, Sized) and len(record) == 0)


class UnspacedText:
    """Watches for text with no spaces between its words, where a whole sentence would count as one word."""

    def __init__(self, word_metrics: Sequence[str]) -> None:
        self._word_metrics = word_metrics
        self._texts = 0
        self._unspaced = 0

    def see(self, chunk: Chunk) -> None:
        if not self._word_metrics or not chunk.records:
            return
        stride = len(chunk.records) // _JUDGED_PER_CHUNK | 1  # odd, for files in which two languages take turns
        for record in chunk.records[::stride]:
            text = _text_or_none(record)
            if text and not text.isspace():
                self._texts += stride
                if _is_unspaced(text[:_OPENING]):
                    self._unspaced += stride

    def report(self) -> None:
        if self._unspaced > self._texts / 2:
            Messenger().warn_once(
                f"Most texts have no spaces between their words, so in {', '.join(self._word_metrics)} a whole phrase "
                "counts as one word. Pass --tokenizer and use seqlen or voc, or use compression."
            )


def _is_unspaced(text: str) -> bool:
    words = max(1, len(text.split()))
    if len(text) > _LONGEST_MEAN_WORD * words:
        return True
    return len(_UNSPACED_LETTER.findall(text)) > 2 * words


class UncountedText:
    """Fields with text that the usual form of a record leaves out."""

    def __init__(self) -> None:
        self._first_seen: dict[str, str] = {}  # by field
        self._times_no_prose: Counter[str] = Counter()
        self._settled = set(COMPANIONS)  # fields that need no more looks

    def see(self, file: DataFile, sample: int, row: dict[str, Any], record: Any) -> None:
        if len(self._first_seen) >= _MOST_FIELDS or isinstance(record, _TOKEN_IDS):
            return
        for name, value in row.items():
            if name in self._settled:
                continue
            if name.strip().casefold() not in file.columns:
                self._judge(name, value, record, file, sample)
            elif isinstance(record, Chat) and isinstance(value, list):
                for key, item in _unknown_in_messages(value):
                    self._judge(f"{name}.{key}", item, record, file, sample)

    def _judge(self, name: str, value: Any, record: Any, file: DataFile, sample: int) -> None:
        if name in self._first_seen or value is None or (isinstance(value, str) and value in _EMPTY_CELLS):
            return
        if isinstance(value, list) and not value:
            return
        has_a_text_name = name.rpartition(".")[2].casefold() in TEXT_NAMES
        if not has_a_text_name and (name in self._settled or not _is_prose(value)):
            self._times_no_prose[name] += 1
            if self._times_no_prose[name] == _VALUES_OF_METADATA:
                self._settled.add(name)
            return
        counted = _text_or_none(record) or ""
        # A field may only repeat a part of the sample, as a `prompt` beside its `messages` does.
        if any(text.strip() not in counted for text in texts_in(value)):
            self._first_seen[name] = f"sample {sample}, in {file.path}"

    def report(self, columns: Sequence[str]) -> None:
        if self._first_seen:
            fields = ", ".join(f"{show(name)} (first at {where})" for name, where in self._first_seen.items())
            Messenger().warn_once(
                f"The scores count {', '.join(map(show, columns))}, but not the text in {fields}. Name each column "
                "that the model trains on with --column."
            )


def _unknown_in_messages(messages: list[Any]) -> Iterator[tuple[str, Any]]:
    for message in messages:
        if isinstance(message, dict) and not KNOWN_KEYS.issuperset(message):
            yield from ((key, value) for key, value in message.items() if key not in KNOWN_KEYS)


def _is_prose(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_prose, value[:_JUDGED_PER_LIST]))
    return isinstance(value, str) and _PROSE.search(value[:_OPENING]) is not None


def _text_or_none(record: Any) -> str | None:
    """Give a record's text, or None for token ids and for a null."""
    if isinstance(record, Chat):
        return record.text
    return record if isinstance(record, str) else None
