import json
from pathlib import Path

import pytest

from support import stored_scores

SCORES = "name,score\na,1.5\nb,4\nc,2\n"
INDEX = ("index", "--name", "s", "--output", "out")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        SCORES + "Total,7.5\n",
        SCORES + "grand total:,7.5\n,\n",
        SCORES + ",Sum: 7.5\n",
        "score;name\n1,3333;a\n2,3333;b\n3,667;TOTAL\n",
    ],
)
def test_a_labelled_sum_is_refused(command, text):
    Path("s.csv").write_text(text)
    Path("t.csv").write_text(SCORES)
    error = command(*INDEX, "s.csv", "t.csv", "--missing", "easiest", code=1)
    assert "at the end of s.csv, is a totals row" in error
    assert not Path("out/s").exists()


def test_a_labelled_sum_in_json_is_refused(command):
    rows = [{"name": name, "score": score} for name, score in (("a", 1), ("b", 5), ("Total", 6))]
    Path("s.json").write_text(json.dumps(rows))
    assert "Sample 2, at the end of s.json, is a totals row" in command(*INDEX, "s.json", code=1)


@pytest.mark.parametrize(
    ("last", "score", "sign"),
    [
        (",7.5", 7.5, "its score 7.5 is the sum"),
        ("Summe,7.5", 7.5, "its score 7.5 is the sum"),
        ("Average,2.5", 2.5, "it says 'Average'"),
        ("Total,", 4, "it says 'Total'"),
    ],
)
def test_a_row_that_may_be_a_total_is_kept_and_reported(command, warned, last, score, sign):
    Path("s.csv").write_text(SCORES + last)
    command(*INDEX, "s.csv", "--missing", "hardest")
    assert stored_scores("out", "s") == [1.5, 4, 2, score]
    (warning,) = warned()
    assert f"Sample 3, at the end of s.csv, looks like a totals row: {sign}" in warning


@pytest.mark.parametrize(
    ("text", "flags", "right"),
    [
        ("name,score\na,1\nb,2\nc,3\n", [], [1, 2, 3]),
        ("name,score\na,0\nb,1\nc,0\nd,1\n", [], [0, 1, 0, 1]),
        ("name,score\ntotal,1\nsum of angles,1\n", [], [1, 1]),
        ("score\neasy\naverage\naverage\n", ["--labels", "easy,average"], [0, 1, 1]),
    ],
)
def test_ordinary_last_rows_pass_in_silence(command, warned, text, flags, right):
    Path("s.csv").write_text(text)
    command(*INDEX, "s.csv", *flags)
    assert (stored_scores("out", "s"), warned()) == (right, [])


def test_a_score_too_large_to_add_gets_a_plain_error(command):
    Path("s.json").write_text(json.dumps([10**400, 1, 2]))
    assert "not all numbers" in command(*INDEX, "s.json", code=1)
