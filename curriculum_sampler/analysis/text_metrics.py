"""Difficulty scores of one text, or of its token ids. Low is easy, and an empty text is easiest.

docs/scoring.md has the formulas.
"""

import re
import zlib
from collections.abc import Hashable, Iterable, Sequence

from curriculum_sampler.support.files import Array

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
    return _compression_ratio(text.encode(errors="replace"))


def compression_ratio_of_ids(ids: Array) -> float:
    # Each id is four bytes, so that the score does not depend on how a file stores it.
    return _compression_ratio(ids.astype("<u4").tobytes())


def _compression_ratio(data: bytes) -> float:
    if not data:
        return 0.0
    compressor = zlib.compressobj(level=9, wbits=-15)  # no header, which would dwarf a short text
    compressed = compressor.compress(data) + compressor.flush()
    return len(compressed) / len(data)


def mtld(text: str) -> float:
    """The mean length of a run of words that keeps its ratio of distinct words above 0.72, read both ways."""
    return _mtld(words_of(text))


def mtld_of_ids(ids: Array) -> float:
    return _mtld(ids.tolist())


def _mtld(words: Sequence[Hashable]) -> float:
    forwards = len(words) / (_factors(words) or 1)
    backwards = len(words) / (_factors(reversed(words)) or 1)
    return (forwards + backwards) / 2


def _factors(words: Iterable[Hashable]) -> float:
    whole = 0
    length = 0
    distinct: set[Hashable] = set()
    for word in words:
        distinct.add(word)
        length += 1
        if len(distinct) / length <= _MTLD_THRESHOLD:
            whole += 1
            length = 0
            distinct = set()
    if length == 0:
        return whole
    unfinished = (1 - len(distinct) / length) / (1 - _MTLD_THRESHOLD)
    return whole + unfinished


def syllables(word: str) -> int:
    """An estimate for English: groups of vowels, less a silent e."""
    count = len(_VOWEL_GROUP.findall(word))
    if _SILENT_E.search(word[-4:]):
        count -= 1
    return max(1, count)


def flesch_difficulty(text: str) -> float:
    """Flesch reading ease with its sign turned."""
    words = words_of(text)
    if not words:
        return -_EASIEST_FLESCH
    sentences = sum(_WORD.search(part) is not None for part in _SENTENCE_END.split(text))
    for_long_sentences = 1.015 * len(words) / max(1, sentences)
    for_long_words = 84.6 * sum(map(syllables, words)) / len(words)
    return for_long_sentences + for_long_words - _EASIEST_FLESCH
