"""Lists of texts, input and output, the Responses API, and points that mark thousands."""

import json
import multiprocessing

import pyarrow
import pyarrow.parquet
import pytest

from curriculum_sampler import AnalysisError, analyze
from curriculum_sampler.analysis import workers

from support import stored_scores


@pytest.fixture
def lengths_of(tmp_path, command):
    def run(rows, *flags, name="data.jsonl"):
        if name.endswith("parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name)
        else:
            (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        command("analyze", tmp_path / name, "--metric", "seqlen", "--output", tmp_path, "--overwrite", *flags)
        return stored_scores(tmp_path, "seqlen")

    return run


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
def test_a_list_of_texts_that_is_left_out_is_named(lengths_of, warned, name):
    rows = [{"question": "why so", "passages": ["it is so for good reasons"], "tags": ["a"], "answer": "reasons"}]
    assert lengths_of(rows, name=name) == [3]
    (warning,) = warned()
    assert "'passages'" in warning
    assert "tags" not in warning
    assert lengths_of(rows, "--column", "question", "--column", "passages", name=name) == [8]


def test_input_and_output_are_a_form(lengths_of):
    assert lengths_of([{"input": "name a fruit", "output": "a plum", "source": "made up"}]) == [5]


def test_the_items_of_the_responses_api_count(lengths_of):
    items = [
        {"type": "message", "role": "user", "content": "add one and one"},
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "a tool"}], "content": None},
        {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a":1}'},
        {"type": "function_call_output", "call_id": "c", "output": "2"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "it is two"}]},
    ]
    assert lengths_of([{"request": {"input": items}}], "--column", "request.input") == [12]


def test_a_point_beside_semicolons_needs_other_numbers_to_tell_what_it_is(tmp_path, command):
    line = ["index", tmp_path / "scores.csv", "--column", "n", "--output", tmp_path]
    (tmp_path / "scores.csv").write_text("rate;n\n0,5;1.250\n0,25;40\n")
    assert "may mark thousands or decimals" in command(*line, code=1)
    (tmp_path / "scores.csv").write_text("rate;n\n0.5;1.250\n0.25;40\n")
    command(*line)
    assert stored_scores(tmp_path, "n") == [1.25, 40]


def test_a_lambda_cannot_go_to_workers_that_start_anew(tmp_path, monkeypatch):
    spawning = multiprocessing.get_context("spawn")
    monkeypatch.setattr(workers.multiprocessing, "get_context", lambda _: spawning)
    with pytest.raises(AnalysisError, match="top level of a module"):
        analyze([[1], [1, 2]], {"size": lambda sample: len(sample) + 1}, tmp_path, num_workers=1)
