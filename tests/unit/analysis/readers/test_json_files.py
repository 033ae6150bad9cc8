import json
from pathlib import Path

import pytest

from curriculum_sampler import AnalysisError
from curriculum_sampler.analysis.readers import json_files
from curriculum_sampler.analysis.readers.json_files import read_json_array, read_json_objects

from support import stored_scores

NAN = float("nan")
VALUES = [-12.5e-7, 10**20, 'NaN, "]" \\ \U0001f600 \u00e9', True, None, float("-inf"), [], {"a": [1, {}]}, "x" * 90]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["d.json", "d.jsonl"])
def test_nan_is_a_missing_value(command, name):
    rows = [{"text": "NaN is a word", "score": 2.5}, {"text": NAN, "score": NAN}, {"text": "a", "score": 7, "b": NAN}]
    Path(name).write_text(json.dumps(rows) if name == "d.json" else "\n".join(map(json.dumps, rows)))
    command("analyze", name, "--metric", "seqlen", "--output", "out")
    assert stored_scores("out", "seqlen") == [4, 0, 1]
    assert "sample 1" in command("index", name, "--name", "s", "--output", "out", code=1)
    command("index", name, "--name", "s", "--missing", "hardest", "--output", "out")
    assert stored_scores("out", "s") == [2.5, 7, 7]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_block_may_end_anywhere(monkeypatch, indent):
    objects = [{"value": value} for value in VALUES]
    written = [json.dumps(row, indent=indent) for row in objects]
    Path("array.json").write_text(json.dumps(VALUES, indent=indent))
    Path("objects.json").write_text("\n\n".join(written))
    lines = [1]
    for text in written[:-1]:
        lines.append(lines[-1] + text.count("\n") + 2)
    for block in range(1, 120):
        monkeypatch.setattr(json_files, "_BLOCK", block)
        assert list(read_json_array(Path("array.json"), None)) == list(enumerate(VALUES, 1))
        assert list(read_json_objects(Path("objects.json"), None)) == list(zip(lines, objects, strict=True))


def test_an_array_that_is_cut_anywhere_is_refused():
    whole = json.dumps(VALUES)
    for end in range(1, len(whole)):
        Path("d.json").write_text(whole[:end])
        with pytest.raises(AnalysisError, match="d.json is not a valid JSON array"):
            list(read_json_array(Path("d.json"), None))


def test_a_row_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(json_files, "MAX_ROW_SIZE", 100)
    Path("d.jsonl").write_text("\n".join(json.dumps({"a": "x" * size}) for size in (91, 200)))
    rows = read_json_objects(Path("d.jsonl"), None)
    assert next(rows) == (1, {"a": "x" * 91})
    with pytest.raises(AnalysisError, match="line 2: the row is written in over"):
        next(rows)
