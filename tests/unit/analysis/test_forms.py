"""Which columns are read, and what text or tokens they make."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from xopen import xopen

from curriculum_sampler import analyze

from support import stored_scores


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def save(rows, name="d.jsonl"):
    if "json" in name:
        with xopen(name, "w") as file:
            file.write("\n".join(map(json.dumps, rows)) if "jsonl" in name else json.dumps(rows, indent=1))
    else:
        table = pa.Table.from_struct_array(pa.array(rows))
        (pa.parquet.write_table if "parquet" in name else pa.feather.write_feather)(table, name)
    return name


def lengths(command, name, *columns):
    flags = [flag for column in columns for flag in ("--column", column)]
    printed = command("analyze", name, "--metric", "seqlen", "voc", "--output", "out", "--overwrite", "--json", *flags)
    return stored_scores("out", "seqlen"), json.loads(printed)["columns"]


ASK = says("user", "two words")
FORMS = {
    "text": ([{"id": 1}, {"text": "a b", "messages": [ASK]}], [0, 2]),
    "instruction input output": (
        [{"instruction": "Say it.", "output": "It."}, {"instruction": "Add", "input": "1 2", "output": "3"}],
        [3, 4],
    ),
    "messages": ([{"messages": [ASK, says("assistant", None)]}, {"messages": []}, {"messages": None}], [2, 0, 0]),
    "conversations": ([{"conversations": [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c"}]}], [3]),
    "prompt completion": ([{"prompt": "a b", "completion": "c"}, {"prompt": "a"}], [3, 1]),
    "prompt chosen": ([{"prompt": "two words", "chosen": [ASK, says("assistant", "c")], "rejected": [ASK]}], [3]),
    "question answer": ([{"question": "1 + 1", "answer": 2}], [4]),
    "prompt": ([{"prompt": [ASK], "level": 3}], [2]),
    "input_ids": (
        [{"input_ids": [7, 8, 0], "attention_mask": [1, 1, 0]}, {"input_ids": [0, 0, 0], "attention_mask": [0, 0, 1]}],
        [2, 1],
    ),
}


@pytest.mark.parametrize("name", ["d.jsonl.zst", "d.json", "d.parquet", "d.arrow"])
@pytest.mark.parametrize("form", FORMS)
def test_the_usual_forms(command, form, name):
    rows, right = FORMS[form]
    assert lengths(command, save(rows, name)) == (right, form.split())


def test_the_command_says_which_columns_it_took(command):
    printed = command("analyze", save(FORMS["prompt completion"][0]), "--metric", "flesch", "--output", "out")
    assert "from the columns prompt, completion." in printed.splitlines()[0]


def test_what_a_chat_says(command):
    parts = [{"type": "text", "text": "a b"}, {"type": "image_url", "image_url": {"url": "x y z"}}, "c"]
    call = {"id": "1", "function": {"name": "find", "arguments": '{"what": "it"}'}}
    chats = [
        [says("user", parts), {"role": "assistant"}],
        [says("assistant", None, tool_calls=[call]), says("tool", "found", name="find")],
        [says("assistant", [{"type": "tool_use", "name": "find", "input": {"n": 1.5}}], reasoning_content="hm")],
    ]
    for name in ("d.jsonl", "d.json"):
        assert lengths(command, save([{"messages": chat} for chat in chats], name))[0] == [3, 4, 3]
    error = command("analyze", save([{"messages": [{"body": "a"}]}]), "--metric", "mtld", "--output", "out", code=1)
    assert "sample 0 (d.jsonl, line 1): {'body': 'a'} is no chat message" in error


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet"])
def test_several_columns_and_paths(command, name):
    row = {"a.b": "one", "a": {"b": "x x x", "C": {"d": "p q"}}, "turns": [ASK, says("assistant", "c")]}
    row |= {"chosen_input_ids": [1, 2, 0], "chosen_attention_mask": [1, 1, 0], "labels": [5], "attention_mask": [1, 0]}
    save([row, {"a": None}], name)
    for columns, right in (
        (["a.b", "a.c.d"], 3),
        (["turns.1.content"], 1),
        (["turns.content"], 3),
        (["turns", "a.b"], 4),
        (["chosen_input_ids", "labels"], 3),
    ):
        assert lengths(command, name, *columns) == ([right, 0], columns)
    error = command("analyze", name, "--column", "a.z", "--metric", "mtld", "--output", "out", code=1)
    assert "no column named 'a.z'" in error
    assert "'a.C.d'" in error


@pytest.mark.parametrize("cell", ["[1 2 3]", "[1, 2, 3]", "[ 1  2\n  3]", "tensor([1, 2, 3])"])
@pytest.mark.parametrize("column", ["input_ids", "tokens"])
def test_token_ids_in_a_csv(command, cell, column):
    Path("d.csv").write_text(f'{column},attention_mask\n"{cell}",[1 1 0]\n[],[]\n')
    assert lengths(command, "d.csv", column)[0] == [2, 0]


def test_text_that_looks_like_a_list_stays_text(command):
    Path("d.csv").write_text('text,prompt\n"[ 1 ]","[ 1 ]"\n"[ 1 ... 2 ]",a b\n')
    assert [lengths(command, "d.csv", column)[0] for column in ("text", "prompt")] == [[3, 5], [3, 2]]


def test_a_chat_in_a_csv(command):
    Path("d.csv").write_text(f'messages\n"{[ASK, ASK]}"\n')
    assert lengths(command, "d.csv")[0] == [4]
    Path("d.csv").write_text(f'messages\n"{np.array([ASK, ASK])}"\n')
    assert "Parquet" in command("analyze", "d.csv", "--metric", "mtld", "--output", "out", code=1)


def test_a_mask_of_another_length(command):
    save([{"input_ids": [1, 2], "attention_mask": [1]}])
    assert "has 2 ids" in command("analyze", "d.jsonl", "--metric", "seqlen", "--output", "out", code=1)


def test_an_index_field_that_is_not_the_position(command, warned):
    lengths(command, save([{"text": "a", "index": n} for n in range(3)]))
    analyze([{"index": np.array([n])} for n in range(9)], {"a": lambda batch: batch["index"]}, "same")
    assert warned() == []
    lengths(command, save([{"text": "a", "index": n} for n in (0, 2, 1)]))
    rows = [{"index": np.array([n + (n > 30)])} for n in range(50)]
    analyze(rows, {"a": lambda batch: batch["index"]}, "other", 2, num_workers=2)
    assert [each.partition(".")[0] for each in warned()] == [
        "Sample 1 has an index field of 2",
        "Sample 31 has an index field of 32",
    ]


def part(kind, value):
    return {"type": kind, "value": value}


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet"])
@pytest.mark.parametrize(
    ("rows", "right"),
    [
        ([{"messages": [says("user", [part("image_url", "a.jpg"), part("text", "what is it")])]}], [3]),
        ([{"messages": [says("assistant", [part("reasoning", "it is small"), part("text", "a cat")])]}], [5]),
        ([{"conversation": [{"human": "one two", "assistant": "three"}, {"human": "four", "assistant": ""}]}], [4]),
        (
            [{"instruction": "and now", "output": "No.", "history": pairs} for pairs in ([["is it on", "Yes."]], [])],
            [7, 3],
        ),
    ],
)
def test_text_in_parts_turns_and_history_counts(rows, right, name, command):
    assert lengths(command, save(rows, name))[0] == right


@pytest.mark.parametrize("name", ["d.parquet", "saved"])
def test_a_json_feature_counts_as_what_it_holds(name, command):
    import datasets

    rows = [
        {"messages": [ASK, says("assistant", "one")]},
        {"messages": [says("user", [{"type": "text", "text": "a"}])]},
    ]
    table = datasets.Dataset.from_list(rows, datasets.Features({"messages": datasets.List(datasets.Json())}))
    table.to_parquet(name) if "parquet" in name else table.save_to_disk(name)
    assert lengths(command, name)[0] == [3, 1]


def test_a_table_without_quoting_loses_no_row(command):
    Path("d.tsv").write_text('first\tsecond\nyes\t"he said\nno\tshe left"\n"up" now\tdown\n')
    flags = ["analyze", "d.tsv", "--metric", "seqlen", "--column", "first", "--column", "second", "--overwrite"]
    assert "line 2: a quote joins 2 lines" in (error := command(*flags, "--output", "out", code=1))
    assert "--no-quoting" in error
    for flag, right in (("--no-quoting", [3, 3, 3]), ("--quoting", [6, 3])):
        command(*flags, "--output", "out", flag)
        assert stored_scores("out", "seqlen") == right


def test_a_table_without_a_header(command):
    Path("d.tsv").write_text("is it, or not, so?\t3\nno\t5\n")
    command("analyze", "d.tsv", "--metric", "seqlen", "--no-header", "--column", "0", "--output", "out")
    command("index", "d.tsv", "--no-header", "--column", "1", "--name", "level", "--output", "out")
    assert (stored_scores("out", "seqlen"), stored_scores("out", "level")) == ([5, 1], [3, 5])


def test_a_line_of_other_spaces_is_a_row_as_in_datasets(command):
    import datasets

    Path("d.csv").write_text("text\none two\n\u00a0\n \n\u3000\nthree\n", encoding="utf-8")
    assert lengths(command, "d.csv")[0] == [2, 0, 0, 1]
    assert len(datasets.Dataset.from_csv("d.csv", cache_dir="cache")) == 4


def test_a_chat_in_a_csv_after_many_empty_rows(command):
    Path("d.csv").write_text("id,messages\n" + "1,\n" * 50 + f'2,"{[ASK, ASK]}"\n')
    assert lengths(command, "d.csv")[0] == [0] * 50 + [4]
