"""Records as texts or tokens, and the metrics that count tokens."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from curriculum_sampler.analysis.chat import Chat, ChatTemplate
from curriculum_sampler.analysis.readers.records import records_of
from curriculum_sampler.analysis.scoring import Chunk, Scorer
from curriculum_sampler.errors import AnalysisError, require, show
from curriculum_sampler.support.files import Array, digest

MOST_TABLED_IDS = 2**21  # ids from 0 up to here are counted and looked up by place, and others by sorting
_COUNTING_BATCH = 256
_MAYBE_MARKS = re.compile(r"[^\w\x00-\x7f]{32,}")


def load_tokenizer(name: str) -> Any:
    """Load a tokenizer from a folder with a tokenizer.json, that file, or a name on the Hugging Face hub."""
    tokenizer_class = require("tokenizers", "tokenizers", "--tokenizer").Tokenizer
    path = Path(name)
    try:
        if path.is_dir():
            tokenizer = tokenizer_class.from_file(str(path / "tokenizer.json"))
        elif path.exists():
            tokenizer = tokenizer_class.from_file(str(path))
        else:
            tokenizer = tokenizer_class.from_pretrained(name)
    except Exception as error:  # the library raises plain Exceptions
        raise AnalysisError(
            f"Cannot load the tokenizer {name} ({str(error).strip().splitlines()[0]}).",
            "Give a hub name, or a folder with a tokenizer.json.",
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def text_of(record: Any) -> str:
    if isinstance(record, Chat):
        return record.text
    if record is None or isinstance(record, str):
        return record or ""
    raise TypeError(f"it needs text, but the record is {show(record)}")


def composed(text: str) -> str:
    """Give one spelling for an accented letter, however the file stores it. A tokenizer gets the text as it is."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _MAYBE_MARKS.sub(_with_marks_sorted, text))


def _with_marks_sorted(run: re.Match[str]) -> str:
    """`normalize` would sort a run of combining marks itself, in quadratic time."""
    decomposed = "".join(unicodedata.normalize("NFD", char) for char in run[0])
    groups = groupby(decomposed, lambda char: unicodedata.combining(char) > 0)
    return "".join("".join(sorted(group, key=unicodedata.combining)) for _, group in groups)


class Tokenizer:
    """Tokens of a batch of records: ids as they are, else the tokenizer's, else a hash per word."""

    def __init__(self, name: str | None) -> None:
        self._tokenizer = None if name is None else load_tokenizer(name)
        self.identity = None if self._tokenizer is None else digest(self._tokenizer.to_str())
        self.template = None if name is None else ChatTemplate(name)
        self._last_records: object = None
        self._last_tokens: list[Array] = []

    def __call__(self, records: list[Any]) -> list[Array]:
        if records is not self._last_records:  # several metrics ask for one batch
            self._last_tokens = self._tokenize(records)
            self._last_records = records
        return self._last_tokens

    def lengths(self, records: list[Any]) -> list[int]:
        if self._tokenizer is None and all(isinstance(record, str | Chat) for record in records):
            return [len(text_of(record).split()) for record in records]
        return [len(tokens) for tokens in self(records)]

    def _tokenize(self, records: list[Any]) -> list[Array]:
        records = [self._under_template(record) for record in records]
        texts = [text_of(record) for record in records if not holds_ids(record)]
        encoded = self._encode(texts)
        return [token_ids(record) if holds_ids(record) else next(encoded) for record in records]

    def _under_template(self, record: Any) -> Any:
        """A chat becomes token ids, if there is a template."""
        if isinstance(record, Chat) and self.template is not None and self.template.jinja:
            return self.template.tokens(record)
        return record

    def _encode(self, texts: list[str]) -> Iterator[Array]:
        if self._tokenizer is None:
            for text in texts:
                yield np.array([_word_id(word) for word in composed(text).split()], np.int64)
        else:
            for encoding in self._tokenizer.encode_batch(texts):
                yield np.array(encoding.ids, np.int64)


def holds_ids(record: Any) -> bool:
    return isinstance(record, list | np.ndarray)


def _word_id(word: str) -> int:
    return xxhash.xxh3_64_intdigest(word.encode(errors="replace")) >> 1


def token_ids(record: Any) -> Array:
    tokens = np.asarray(record)
    if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
        raise TypeError(f"it needs text or a list of token ids, but the record is {show(record)}")
    return tokens.astype(np.int64)


@dataclass(frozen=True)
class TokenCounter:
    """The first pass of vocabulary rarity: a chunk's distinct tokens and their counts."""

    tokenizer: Tokenizer

    def content(self, chunk: Chunk) -> str:
        return Scorer(records_of, {}, _COUNTING_BATCH).content(chunk)

    def compute(self, chunk: Chunk) -> tuple[str, list[Array]]:
        tokens: list[Array] = []

        def collect(records: list[Any]) -> list[int]:
            tokens.extend(self.tokenizer(records))
            return [0] * len(records)

        content, _ = Scorer(records_of, {"voc": collect}, _COUNTING_BATCH).compute(chunk)  # which names a bad record
        return content, list(np.unique(np.concatenate(tokens), return_counts=True))

    def confirms(self, chunk: Chunk, kept: list[Array]) -> bool:
        return True


class Tally(NamedTuple):
    tokens: Array  # distinct, ascending
    counts: Array


class Rarity:
    """The sum of -log p(token) over a sample, with p the token's frequency in the whole corpus."""

    def __init__(self, tokenizer: Tokenizer, counted: Iterable[list[Array]]) -> None:
        self._tokenizer = tokenizer
        total = total_of(Tally(*arrays) for arrays in counted)
        self._tokens = total.tokens
        self._surprise = np.log(total.counts.sum() / total.counts)
        self.identity = digest(total.tokens, total.counts)

    def __call__(self, records: list[Any]) -> list[float]:
        return [self._of_sample(tokens) for tokens in self._tokenizer(records)]

    def _of_sample(self, tokens: Array) -> float:
        places = np.searchsorted(self._tokens, tokens)
        return float(self._surprise[places].sum())

    def of_rows(self, rows: Array) -> Array:
        """The same scores, for token ids of one length."""
        if self._surprise_by_id is None:
            surprises = self._surprise[np.searchsorted(self._tokens, rows.astype(np.int64))]
        else:
            surprises = self._surprise_by_id.take(rows.astype(np.intp))
        return np.asarray(surprises.sum(axis=1))

    @cached_property
    def _surprise_by_id(self) -> Array | None:
        if self._tokens[0] < 0 or self._tokens[-1] >= MOST_TABLED_IDS:
            return None
        table = np.zeros(self._tokens[-1] + 1)
        table[self._tokens] = self._surprise
        return table


def total_of(tallies: Iterable[Tally]) -> Tally:
    total = Tally(np.zeros(0, np.int64), np.zeros(0, np.int64))
    waiting = []
    waiting_tokens = 0
    for tally in tallies:
        waiting.append(tally)
        waiting_tokens += len(tally.tokens)
        if waiting_tokens > len(total.tokens):  # merging no more often than this keeps the work near linear
            total = _merge([total, *waiting])
            waiting = []
            waiting_tokens = 0
    return _merge([total, *waiting])


def _merge(tallies: list[Tally]) -> Tally:
    tokens = np.concatenate([tally.tokens for tally in tallies])
    counts = np.concatenate([tally.counts for tally in tallies])
    distinct, places = np.unique(tokens, return_inverse=True)
    return Tally(distinct, np.bincount(places, counts, len(distinct)).astype(np.int64))
