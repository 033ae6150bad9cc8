import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers

from curriculum_sampler import analyze_files

from support import stored_scores

ASK = {"role": "user", "content": "is it on"}
ANSWER = {"role": "assistant", "content": "yes"}
CHINESE = "\u4eca\u5929\u5929\u6c14\u5f88\u597d"
THAI = "\u0e27\u0e31\u0e19\u0e19\u0e35\u0e49\u0e2d\u0e32\u0e01\u0e32\u0e28\u0e14\u0e35"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lengths(rows, name="d.jsonl", metrics="seqlen", **options):
    table = pa.Table.from_struct_array(pa.array(rows))
    if name.endswith("parquet"):
        pa.parquet.write_table(table, name)
    elif name.endswith("csv"):
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, table.column_names)
            writer.writeheader()
            writer.writerows(rows)
    else:
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    analyze_files(name, metrics.split(), "out", overwrite=True, progress=False, **options)
    return stored_scores("out", metrics.split()[0])


def word_tokenizer():
    """With no chat template."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    Path("tokenizer").mkdir()
    tokenizer.save("tokenizer/tokenizer.json")
    return "tokenizer"


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet", "d.csv"])
@pytest.mark.parametrize(
    ("row", "field", "text"),
    [
        ({"question": "is it on", "answer": "yes"}, "context", "Lamps."),
        ({"instruction": "is it on", "output": "yes"}, "rationale", "The lamp is lit, so it is."),
        ({"prompt": [ASK], "chosen": [ANSWER]}, "rejected", [ANSWER | {"content": "no"}]),
        ({"messages": [ASK, ANSWER]}, "system", "Briefly."),
        ({"text": "is it on yes"}, "translation", CHINESE * 2),
    ],
)
def test_text_that_a_form_leaves_out_is_named(warned, name, row, field, text):
    rows = [row] * 40 + [row | {field: text}]
    assert lengths(rows, name, "seqlen voc") == [4] * 41
    (warning,) = warned()
    assert f"but not the text in '{field}' (first at sample 40, in {name})" in warning
    assert "--column" in warning


def test_text_that_a_message_leaves_out_is_named_by_its_path(warned):
    rows = [{"messages": [ASK, ANSWER | {"reasoning": "it glows"}]}]
    assert lengths(rows) == [4]
    assert lengths(rows, column=["messages", "messages.reasoning"]) == [6]
    (warning,) = warned()
    assert "not the text in 'messages.reasoning'" in warning


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet", "d.csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"text": "a b", "url": "https://example.org/a", "date": "3 May 2020 10:00 UTC", "type": "Number Theory"},
        {"text": "Q: is it on A: yes", "instruction": "is it on", "input": "", "output": "yes"},
        {"messages": [ASK, ANSWER], "prompt": "is it on"},
        {"input_ids": [1, 2], "prompt": "the text of these ids"},
    ],
    ids=["metadata", "parts of the text", "part of the chat", "beside token ids"],
)
def test_other_fields_are_not_named(warned, name, row):
    lengths([row], name)
    assert warned() == []


def test_columns_that_the_user_chose_are_not_questioned(warned):
    assert lengths([{"question": "is it on", "answer": "yes"}], column="question") == [3]
    assert warned() == []


@pytest.mark.parametrize("text", [CHINESE, f"{THAI} {THAI}", "ACGT" * 20], ids=["Chinese", "Thai", "DNA"])
@pytest.mark.parametrize("as_row", [lambda text: {"text": text}, lambda text: {"messages": [ASK | {"content": text}]}])
def test_text_without_spaces_is_reported(warned, text, as_row):
    lengths([as_row("in plain words")] * 400 + [as_row(text)] * 600, metrics="seqlen compression")
    (warning,) = warned()
    assert "no spaces between their words, so in seqlen a whole phrase" in warning
    assert "--tokenizer" in warning


def test_text_without_spaces_is_not_reported_where_it_does_no_harm(warned):
    lengths([{"text": CHINESE}], tokenizer=word_tokenizer())
    lengths([{"text": CHINESE}], metrics="compression")
    lengths([{"text": text} for text in (CHINESE, "one", "word")])
    lengths([{"text": " ".join(CHINESE)}])
    assert warned() == []


def test_a_missing_template_is_reported_for_a_late_chat(warned):
    Path("a.txt").write_text("plain text\n" * 100)
    Path("b.jsonl").write_text(json.dumps({"messages": [ASK]}))
    analyze_files(["a.txt", "b.jsonl"], "seqlen", "out", tokenizer=word_tokenizer())
    assert stored_scores("out", "seqlen") == [2] * 100 + [3]
    (warning,) = warned()
    assert "no chat template" in warning
