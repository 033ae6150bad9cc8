"""Difficulty scores of one text. Low is easy, and an empty text is easiest. docs/scoring.md has the formulas."""

import re
import zlib
from collections.abc import Iterable

_WORD = re.compile(r"[^\W\d_]+(?:['\u2019][^\W\d_]+)*")
_SENTENCE_END = re.compile(r"[.!?](?=[\s\"')\u201d]|$)")
_VOWEL_GROUP = re.compile("[aeiouy]+")
# The e of "make", "makes" and "walked", but not of "table", "boxes" or "wanted".
_SILENT_E = re.compile(r"(?:[^aeiouyl]e|[aeiouyl]les?|[^aeiouylsxzcgh]es|[^aeiouytd]ed)$")

_MTLD_THRESHOLD = 0.72
_EASIEST_FLESCH = 206.835


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def compression_ratio(text: str) -> float:
    """Compressed size over original size: repetitive text scores low."""
    data = text.encode(errors="replace")
    compressor = zlib.compressobj(level=9, wbits=-15)  # no header, which would dwarf a short text
    return len(compressor.compress(data) + compressor.flush()) / len(data) if data else 0.0


def mtld(text: str) -> float:
    """The mean length of a run of words that keeps its share of distinct words above 0.72, read both ways."""
    words = words_of(text)
    return sum(len(words) / (_factors(order) or 1) for order in (words, reversed(words))) / 2


def _factors(words: Iterable[str]) -> float:
    whole, length = 0, 0
    distinct: set[str] = set()
    for word in words:
        distinct.add(word)
        length += 1
        if len(distinct) / length <= _MTLD_THRESHOLD:
            whole, length, distinct = whole + 1, 0, set()
    return whole + ((1 - len(distinct) / length) / (1 - _MTLD_THRESHOLD) if length else 0)


def syllables(word: str) -> int:
    """An estimate for English: groups of vowels, less a silent e."""
    return max(1, len(_VOWEL_GROUP.findall(word)) - bool(_SILENT_E.search(word[-4:])))


def flesch_difficulty(text: str) -> float:
    """Flesch reading ease with its sign turned."""
    words = words_of(text)
    if not words:
        return -_EASIEST_FLESCH
    sentences = sum(_WORD.search(part) is not None for part in _SENTENCE_END.split(text))
    return 1.015 * len(words) / max(1, sentences) + 84.6 * sum(map(syllables, words)) / len(words) - _EASIEST_FLESCH
