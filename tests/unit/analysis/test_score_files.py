"""`index`: scores as people write them, gaps, and side files."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler, IndexFileError, write_index
from curriculum_sampler.index.reader import open_scores

from support import make, scores, stored_scores, take


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def index(command):
    def run(values, *flags, code=0):
        if isinstance(values, str):
            Path(name := "s.csv").write_text(values)
        else:
            Path(name := "s.jsonl").write_text("\n".join(json.dumps({"score": value}) for value in values))
        printed = command("index", name, "--name", "s", "--output", "out", "--overwrite", *flags, code=code)
        return printed if code else stored_scores("out", "s")

    return run


@pytest.mark.parametrize(
    ("values", "flags", "right"),
    [
        (["Level 3", "level  10", 2, "Level -1"], [], [3, 10, 2, -1]),
        (["grade-3", "Grade_2.5"], [], [3, 2.5]),
        (["12%", "7.5 %"], [], [12, 7.5]),
        ([[1.5], "\u22122", 2**63 + 1], [], [1.5, -2, 2**63]),
        (["Level 2", "Level ?", None, "Level 9"], ["--missing", "hardest"], [2, 9, 9, 9]),
        ([2, float("nan"), "", 9], ["--missing", "easiest"], [2, 2, 2, 9]),
        ([2, None, 9], ["--missing", "easiest", "--easy", "high"], [2, 9, 9]),
        (["hard", " Easy", "very  hard"], ["--labels", "easy, hard,very hard"], [1, 0, 2]),
        (["A2", "N/A", "B1"], ["--labels", "A1,A2,B1", "--missing", "hardest"], [1, 2, 2]),
        (["hard", "easy"], ["--labels", "easy,hard", "--easy", "high"], [0, 1]),
        ("id;score\n0;1,5\n1;1,250\n2;1.000,5\n3;2\n", [], [1.5, 1.25, 1000.5, 2]),
        ('id,score\n0,"0,125"\n', [], [0.125]),
        ("meta\n{'score': 2.5}\n", ["--column", "meta.score"], [2.5]),
        ("row,score\n2,0.5\n0,1\n01,3\n", ["--id-column", "row"], [1, 3, 0.5]),
        ("row,score\n2,5\n0,1\n", ["--id-column", "row", "--missing", "hardest", "--num-samples", 4], [1, 5, 5, 5]),
    ],
)
def test_scores_as_people_write_them(index, values, flags, right):
    assert index(values, *flags) == right


@pytest.mark.parametrize(
    ("values", "flags", "parts"),
    [
        (["Level ?", "Level 2"], [], ["sample 0 (s.jsonl, line 1)", "'Level ?'", "--missing"]),
        (["hard", "easy", "Hard"], [], ["'hard', 'easy'.", "--labels"]),
        (["hard", "easy"], ["--missing", "hardest"], ["--labels"]),
        ([None], ["--missing", "hardest"], ["No sample has a score"]),
        (["A2", "B1"], [], ["'B1'", "'A2'", "--labels"]),
        (["5 KB", "1 MB"], [], ["'1 MB'", "'5 KB'"]),
        (["easy", "hadr"], ["--labels", "easy,hard", "--missing", "hardest"], ["'hadr'", "line 2"]),
        (["easy"], ["--labels", "easy,Easy"], ["each name once"]),
        ([{"a": 1}], [], ["path"]),
        ('id,score\n0,"1,250"\n', [], ["thousands or decimals"]),
        ("id;score\n0;1,5\n1;1.250\n", [], ["'1.250'", "thousands or decimals"]),
        ("row,score\n0,1\n0,2\n", ["--id-column", "row"], ["line 3", "come before"]),
        ("row,score\n0,1\n2,2\n", ["--id-column", "row"], ["Sample 1", "--missing"]),
        ("row,score\nx7,1\n", ["--id-column", "row"], ["'x7'", "--data"]),
        ("row,score\n123456789012,1\n", ["--id-column", "row", "--missing", "hardest"], ["--data"]),
        ("row,score\n0,1\n", ["--id-column", "id"], ["no column named 'id'"]),
        ("row,score\n0,1\n", ["--num-samples", 3], ["--id-column"]),
    ],
)
def test_what_is_refused(index, values, flags, parts):
    error = index(values, *flags, code=1)
    assert [part for part in parts if part not in error] == []
    assert not Path("out/s").exists()


def test_a_join_by_key(index, warned):
    Path("d.json").write_text(json.dumps([{"id": key} for key in ("b", 7, "007", "b")]))
    side = "id,score\n007,1\nb,2\n7,3\nunused,4\n"
    assert index(side, "--id-column", "id", "--data", "d.json") == [2, 3, 1, 2]
    assert "1 of 4 scores have ids that the data lacks" in warned()[0]
    assert "id 7, has no score" in index("id,score\nb,1\n", "--id-column", "id", "--data", "d.json", code=1)


def test_a_side_file_out_of_order_gets_a_warning(index, warned):
    assert index("index,score\n1,5\n0,6\n") == [5, 6]
    assert "--id-column index" in warned()[0]


def test_an_index_per_column_and_gaps_in_an_array(command):
    Path("s.csv").write_text("a,b\n1,2\n")
    command("index", "s.csv", "--column", "a", "--column", "b", "--output", "out")
    np.save("c.npy", [1.5, np.nan, 3])
    assert "--missing" in command("index", "c.npy", "--output", "out", code=1)
    command("index", "c.npy", "--output", "out", "--missing", "hardest")
    assert [stored_scores("out", name) for name in "abc"] == [[1], [2], [1.5, 3, 3]]


def test_scores_in_memory_may_be_written_too():
    written = [f"Level {score}" for score in scores("a")]
    assert take(CurriculumSampler(make().cursor.curriculum.settings, 60, 4, 2, scores={"a": written})) == take(make())
    with pytest.raises(IndexFileError, match="sample 1 has None"):
        write_index([1, None], "out", "a")


def megatron(name, code, dtype, rows):
    """As Megatron Core 0.16 lays its files out."""
    sizes = np.array([len(row) for row in rows], "<i4")
    offsets = (sizes.cumsum() - sizes).astype("<i8") * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(rows), 2)
    Path(f"{name}.idx").write_bytes(header + sizes.tobytes() + offsets.tobytes() + struct.pack("<2q", 0, len(rows)))
    np.array([value for row in rows for value in row], dtype).tofile(f"{name}.bin")


@pytest.mark.parametrize(
    ("code", "dtype", "values"),
    [
        (7, "<f4", [1.5, 0, -2, 3e6]),
        (7, "<u4", [70000, 0, 2**24, 5]),
        (6, "<f8", [1.5, 0]),
        (6, "<u2", [3, 60000]),
        (8, "<u2", [3, 60000]),
    ],
)
def test_dtype_codes_of_megatron_and_deepspeed(command, code, dtype, values):
    megatron("s", code, dtype, [[value] for value in values])
    command("index", "s.bin", "--output", "out")
    assert stored_scores("out", "s") == open_scores("s")[0].tolist() == values


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_our_own_integers_are_never_taken_for_floats(is_from_an_earlier_release):
    values = [1069547520, 1075838976]  # as float32: 1.5 and 2.5
    folder = write_index(values, "out", "s")
    for merged in folder.glob("*merged*"):
        merged.unlink()
    if is_from_an_earlier_release:
        megatron(folder / "s_index_to_metric", 7, "<u4", [[value] for value in values])
    assert stored_scores("out", "s") == values
    for file in folder.glob("s_sample_to_metric.*"):
        file.rename(f"alone{file.suffix}")
    assert open_scores("alone")[0].tolist() == values


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (6, "<u2"), (8, "<u8")])
def test_a_megatron_file_that_ends_on_an_empty_row(command, code, dtype):
    megatron("d", code, dtype, [[1, 2, 3], [4], []])
    command("analyze", "d", "--metric", "seqlen", "--output", "out")
    assert stored_scores("out", "seqlen") == [3, 1, 0]
