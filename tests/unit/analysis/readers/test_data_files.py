import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler
from curriculum_sampler.analysis.readers.text_files import MAX_RECORD_SIZE

from support import flat, index_bytes, stored_scores, take

TEXTS = ["one", 'two, "quoted"; words\nand a line', "", "caf\u00e9 au lait", "NA", "a b c d e f g"]
WORDS = [len(text.split()) for text in TEXTS]
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def as_csv(delimiter=",", header="text"):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter, lineterminator="\n").writerows([["id", header], *enumerate(TEXTS)])
    return output.getvalue()


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a b; [c].jsonl", JSON_LINES),
        ("d.JSONL", "\n" + JSON_LINES.replace("\n", "\n \n").replace('""', "null")),
        ("d.csv", as_csv()),
        ("d.csv", "\n" + as_csv(";", " Text ") + "\n  \n"),
        ("d.tsv", as_csv("\t").rstrip()),
        ("d.csv", "sep=;\n" + as_csv(";")),
        ("d.csv.gz", "Our data;\n;\n" + as_csv(";")),
        ("d.json", "\n" + json.dumps([{"id": 2**70} | ({"text": text} if text else {}) for text in TEXTS], indent=1)),
        ("d.json.bz2", json.dumps(TEXTS, ensure_ascii=False)),
    ],
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: unicodedata.normalize("NFD", text).encode("utf-16"),
        lambda text: gzip.compress(text.encode("utf-8-sig")),
        lambda text: bz2.compress(text.encode("utf-32")),
        lambda text: lzma.compress(text.encode()),
    ],
)
def test_files_as_people_save_them(command, name, text, save):
    Path(name).write_bytes(save(text))
    Path("clean.jsonl").write_text(JSON_LINES, "utf-8")
    for data, output in ((name, "out; put"), ("clean.jsonl", "clean")):
        command("analyze", data, "--metric", "seqlen,compression", "--output", output)
    assert stored_scores("out; put", "seqlen") == WORDS
    assert index_bytes("out; put") == index_bytes("clean")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", b'{"text": "a"}\n\n{"text": \n', "d.jsonl, line 3 is not a JSON object"),
        ("d.json", b'[\n{"text": "a"}, {"te', "not a valid JSON array after row 1"),
        ("d.json", b'[{"text": "a"}\n{"text": "b"}]', "after row 1 (Expecting ',' or ']'): line 2"),
        ("d.json", b'[{"text": "a"},]', "not a valid JSON array after row 1"),
        ("d.json", b'[{"text": "a"}]\n[{"text": "b"}]', "more follows the array's end"),
        ("d.jsonl", b'{"text": "a"}\nnull\n', "line 2 is not a JSON object"),
        ("d.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2: not valid utf-8"),
        ("d.csv", b"id,text\n1,a broken\nline\n", "line 3 has 1 fields"),
        ("d.json", b'[{"text": "caf\xe9"}]', "not valid utf-8"),
        ("d.json", b'{\n"rows": []}', "Its columns are: 'rows'"),
        ("d.csv", b"A title\ntext\na\n", "line 1 ('A title') lacks the column, but line 2 has it"),
        ("d.csv", b"id,kind\n1,text\n", "line 1 ('id,kind') lacks the column"),
        ("d.tsv", b'id\ttext\n1\t"open\n2\tsaid "hi"\n', "line 2 is not valid CSV"),
        ("d.tsv", b'id\ttext\n1\t"open', "line 2 is not valid CSV"),
        ("d.txt.xz", lzma.compress(b"a\n" * 99)[:-9], "d.txt.xz"),
        ("d.txt.zst", b"\x28\xb5\x2f\xfd junk", "d.txt.zst"),
        ("d.jsonl", b'{"body": "a", "id": 1}', "columns are: 'body', 'id'"),
        ("d.jsonl", b'{"text": "a"}\n\n{"text": 7}', "sample 1 (d.jsonl, line 3)"),
        ("d.csv", b"text\na, b\n", "line 2 has 2 fields"),
        ("d.csv", b'text\na\n"open\nb\n', "line 3 is not valid CSV"),
        ("d.csv", b"id,score\n1,2\n", "no column named 'text' or 'input_ids'"),
        ("d.csv", b"text,text\na,b\n", "2 columns"),
        ("d.txt", b"a\ncaf\xe9\n", "line 2: not valid utf-8"),
        ("d.txt", "a\n".encode("utf-16-le"), "UTF-16 without a BOM"),
        ("d.txt.gz", gzip.compress(b"a\n" * 99)[:-9], "d.txt.gz"),
        ("d.txt.gz", gzip.compress(b"a" * (MAX_RECORD_SIZE + 2), 1), "line 1: the record is over the limit"),
        ("d.txt", b"", "no samples"),
        ("d.parquet", b"junk", "d.parquet"),
        ("d.pkl", b"cos\nsystem", "Cannot tell the format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_and_leave_no_index(command, name, content, message):
    Path(name).write_bytes(content)
    assert message in command("analyze", name, "--metric", "voc", "seqlen", "--output", "out", code=1)
    assert index_bytes("out") == {}


def test_blank_lines_of_a_text_file_are_samples_and_are_reported(command, warned):
    Path("d.txt").write_text("a b\n\nc\n \n")
    command("analyze", "d.txt", "--metric", "seqlen", "voc", "--output", "out")
    assert stored_scores("out", "seqlen") == [2, 0, 1, 0]
    assert ["2 of 4 samples are blank or empty (the first: d.txt, line 2)" in each for each in warned()] == [True]


def test_the_printed_config_works_from_anywhere(command, monkeypatch):
    Path("d.txt").write_text("".join("a " * n + "bcdefgh"[n % 7] * n + "\n" for n in range(200)), "cp1252")
    options = ["--output", "out", "--encoding", "cp1252", "--write-config", "c.json"]
    printed = command("analyze", "*.txt", "--metric", "seqlen", "--metric", "compression", *options)
    config = json.loads(printed[printed.index("{") :])
    assert printed.splitlines()[3].split()[:2] == ["seqlen", "0"]
    assert "already exists" in command("analyze", "d.txt", "--metric", "voc", *options, code=1)
    monkeypatch.chdir("out")
    run = take(CurriculumSampler(config, 200, 8))
    assert sorted(flat(run)) == list(range(200))
    assert run == take(CurriculumSampler("../c.json", 200, 8))


def test_scores_from_elsewhere(command):
    values = [0.5, -2, 1e-300, 7]
    np.save("s.npy", values)
    Path("s.csv").write_text("id;Loss\n" + "".join(f"0; {value}\n" for value in values))
    Path("s.txt").write_text("\n".join(map(str, values)))
    Path("s.jsonl").write_text("\n".join(json.dumps({"loss": value}) for value in values))
    for file in ("s.npy", "s.csv", "s.txt", "s.jsonl"):
        report = json.loads(command("index", file, "--column", "loss", "--output", f"{file} index", "--json"))
        assert stored_scores(f"{file} index", "loss") == values
        assert report["metrics"]["loss"]["quantiles"]["100%"] == 7


@pytest.mark.parametrize("bad", ["1,2,3", "3-4", "", "nan", "12%", "1_0"])
def test_a_bad_score_is_named_with_its_line(command, bad):
    Path("s.csv").write_text(f"id;score\n0;1\n1;{bad}\n")
    assert "sample 1 (s.csv, line 3)" in command("index", "s.csv", "--output", "out", code=1)


@pytest.mark.slow
def test_the_limit_is_on_the_record_and_not_on_its_line(command):
    Path("d.jsonl").write_text(json.dumps({"input_ids": [50000] * 3_000_000}))
    command("analyze", "d.jsonl", "--metric", "seqlen", "--output", "out")
    assert stored_scores("out", "seqlen") == [3_000_000]
    Path("d.jsonl").write_text(json.dumps({"text": "a" * (MAX_RECORD_SIZE + 1)}))
    assert "line 1: the record is over" in command("analyze", "d.jsonl", "--metric", "voc", "--output", "out", code=1)


@pytest.mark.parametrize("path", ["d.txt/c.json", ".", "c" * 250])
def test_a_config_that_cannot_be_written_fails_first(command, path):
    Path("d.txt").write_text("a")
    options = ["--output", "out", "--write-config", path, "--overwrite"]
    assert "--write-config" in command("analyze", "d.txt", "--metric", "seqlen", *options, code=1)
    assert not Path("out").exists()


def test_a_pickled_array_is_not_loaded(command):
    np.save("s.npy", np.array([print], object))
    assert "s.npy" in command("index", "s.npy", "--output", "out", code=1)


@pytest.mark.parametrize("opening", ["BZh", "BZh9", "BZh91AY"])
@pytest.mark.parametrize("save", [str.encode, lambda text: bz2.compress(text.encode(), 1)])
def test_text_may_begin_like_bzip2(command, opening, save):
    Path("d.txt").write_bytes(save(f"{opening} is Breton\nfor Brittany\n"))
    command("analyze", "d.txt", "--metric", "seqlen", "--output", "out")
    assert stored_scores("out", "seqlen") == [3, 2]


def test_an_empty_bzip2_file_adds_no_sample(command):
    Path("a.txt.bz2").write_bytes(bz2.compress(b""))
    Path("b.txt").write_text("one two")
    command("analyze", "a.txt.bz2", "b.txt", "--metric", "seqlen", "--output", "out")
    assert stored_scores("out", "seqlen") == [2]
