import gzip
import inspect
import json
import math
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from curriculum_sampler import analyze_files
from curriculum_sampler.analysis.text_metrics import compression_ratio, flesch_difficulty, mtld, syllables, words_of
from curriculum_sampler.analysis.tokens import composed

from support import stored_scores

PROSE = [
    text for module in (inspect, json, math) for each in vars(module).values() if len(text := each.__doc__ or "") > 150
]


def test_hand_worked_values(tmp_path):
    (tmp_path / "data.txt").write_text("a a b\n\nc\n")
    names = ["seqlen", "voc", "compression", "mtld", "flesch"]
    analyze_files(tmp_path / "data.txt", names, tmp_path)
    found = {name: stored_scores(tmp_path, name) for name in names}
    assert found["seqlen"] == [3, 0, 1]
    assert found["voc"] == pytest.approx([2 * math.log(2) + math.log(4), 0, math.log(4)])
    assert all(scores[1] == min(scores) for scores in found.values())
    # Forwards, "a a" ends a factor and "b c" adds none. Backwards, 3 of 4 words are distinct.
    assert mtld("A a, b c") == pytest.approx((4 / 1 + 4 / (0.25 / 0.28)) / 2)
    assert flesch_difficulty("The cat sat. On a table!") == pytest.approx(-(206.835 - 1.015 * 6 / 2 - 84.6 * 7 / 6))


@given(st.lists(st.text("\u0301\u0316\u0327\u0f73\u0344\u034f\u2260\u0b47\u0b3e", max_size=90), max_size=3))
def test_long_runs_of_marks_compose_as_unicode_says(runs):
    text = "\u00e7".join(run * 4 for run in runs)
    assert composed(text) == unicodedata.normalize("NFC", text)


def test_runs_of_stops_end_one_sentence():
    assert flesch_difficulty("Go... now?! a...b") == pytest.approx(1.015 * 4 / 3 + 84.6 - 206.835)


def test_syllables():
    counts = {
        "the": 1,
        "make": 1,
        "makes": 1,
        "walked": 1,
        "while": 1,
        "table": 2,
        "tables": 2,
        "boxes": 2,
        "wanted": 2,
    }
    assert {word: syllables(word) for word in counts} == counts


def test_compression_against_gzip():
    for text in PROSE:
        assert compression_ratio(text) == (len(gzip.compress(text.encode())) - 18) / len(text.encode())
    assert compression_ratio("again " * 50) < compression_ratio(PROSE[0])


def test_mtld_against_lexicalrichness():
    from lexicalrichness import LexicalRichness

    assert len(PROSE) > 30
    for text in PROSE:
        theirs = LexicalRichness(words_of(text), preprocessor=None, tokenizer=None).mtld(threshold=0.72)
        assert mtld(text) == pytest.approx(theirs)


@pytest.mark.slow
def test_flesch_against_textstat():
    """Syllables and sentences are estimates in both, so only simple text agrees exactly."""
    import textstat

    simple = "The cat sat on the mat. The yellow dog ran after the little rabbit."
    assert -flesch_difficulty(simple) == pytest.approx(textstat.flesch_reading_ease(simple))
    assert spearmanr([flesch_difficulty(t) for t in PROSE], [textstat.flesch_reading_ease(t) for t in PROSE])[0] < -0.8
