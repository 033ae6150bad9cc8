import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumSampler, IndexFileError, write_index
from curriculum_sampler.index.binidx import SMALL, open_rows
from curriculum_sampler.index.reader import open_index, open_with_siblings
from curriculum_sampler.index.sorting import sorted_pieces

from support import config, make, metric, paths, scores, snapshot, take


def sampler_on(folder, name="seqlen", size=1000, kind="value", **changed):
    return CurriculumSampler(config({name: metric(kind, **paths(folder, name) | changed)}), size, 8)


def test_every_form_of_one_index_gives_the_same_stream(made):
    true = json.loads(Path("scores.json").read_text())["seqlen"]
    write_index(true, "ours", "seqlen")
    forms = [sampler_on(folder) for folder in ("index", "index-0.8.0", "ours")]
    forms.append(sampler_on("index", index_to_sample_path="index/seqlen/seqlen_index_to_sample.bin"))
    for held in (true, np.array(true, np.float32), torch.tensor(true).bfloat16(), torch.tensor(true)[:, None]):
        forms.append(CurriculumSampler(config({"seqlen": metric()}), 1000, 8, scores={"seqlen": held}))
    runs = [(take(sampler, 50), sampler.state_dict()) for sampler in forms]
    assert all(run == runs[0] for run in runs)


@pytest.mark.parametrize("name", ["seqlen", "voc"])
def test_our_files_hold_what_deepspeeds_hold(made, name):
    folder = write_index(json.loads(Path("scores.json").read_text())[name], "ours", name)
    theirs = sorted((made / "index" / name).iterdir())
    assert [path.name for path in sorted(folder.iterdir())] == [path.name for path in theirs]
    for path in theirs:
        ours, stock = open_rows(folder / path.name), open_rows(path)
        assert (ours.data.tobytes(), ours.sizes.tolist()) == (stock.data.tobytes(), stock.sizes.tolist())


def test_merged_file_serves_percentile_only(made):
    merged = {"index_to_sample_path": "index/voc/voc_index_to_sample_percentile_merged"}
    ours = sampler_on("index", "voc", kind="percentile", index_to_metric_path="dummy", **merged)
    assert take(ours) == take(sampler_on("index", "voc", kind="percentile"))
    with pytest.raises(IndexFileError, match="percentile_merged"):
        sampler_on("index", "voc", **merged)


@pytest.mark.parametrize("file", ["sample.bin", "sample.idx", "metric.bin", "metric.idx"])
@pytest.mark.parametrize("damage", [None, lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b"PK" + b])
def test_missing_truncated_and_foreign_files_are_named(made, file, damage):
    path = made / f"index/seqlen/seqlen_index_to_{file}"
    path.unlink() if damage is None else path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(IndexFileError, match=path.name):
        sampler_on("index")


def test_wrong_indexes_are_refused(made):
    with pytest.raises(IndexFileError, match="1,000 entries hold only 88"):
        sampler_on("index-corrupt")
    with pytest.raises(IndexFileError, match="1000 samples.*999"):
        sampler_on("index", size=999)
    with pytest.raises(IndexFileError, match="rows"):
        sampler_on("index", index_to_metric_path="index/voc/voc_index_to_metric")
    with pytest.raises(ConfigError, match="'voc'.*threshold 0.*lowest score is"):
        CurriculumSampler(config({"voc": metric("percentile", 0, **paths("index", "voc"))}), 1000, 8)


@pytest.mark.parametrize(
    ("given_scores", "message"),
    [
        ([1, float("nan"), 3], "sample 1.*NaN"),
        ([1, 2], "2 samples.*3"),
        ([1, None, 3], "not all"),
        ([[1, 2]] * 3, "shape"),
    ],
)
def test_bad_scores(given_scores, message):
    with pytest.raises(IndexFileError, match=message):
        CurriculumSampler(config(), 3, 1, scores={"a": given_scores})


@pytest.mark.slow
@given(st.lists(st.floats(allow_nan=False), min_size=1) | st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_written_scores_come_back_exactly(tmp_path_factory, values):
    index = open_with_siblings(write_index(values, tmp_path_factory.mktemp("i"), "m") / "m_index_to_sample", whole=True)
    assert index.ids.tolist() == sorted(range(len(values)), key=values.__getitem__)
    assert [index.score_at(place) for place in range(len(values))] == sorted(values)
    assert index.count_up_to(values[0]) == sum(value <= values[0] for value in values)


@given(st.lists(st.integers(0, 9) | st.integers(0, 999), min_size=1, max_size=200), st.integers(1, 30))
def test_the_external_sort_is_a_stable_sort(tmp_path_factory, values, bucket_size):
    parts = sorted_pieces(np.array(values), tmp_path_factory.mktemp("s"), bucket_size)
    assert [sample for ids, _ in parts for sample in ids.tolist()] == np.argsort(values, kind="stable").tolist()


def test_a_large_index_is_written_in_pieces_and_checked_in_spots(tmp_path):
    values = np.random.default_rng(0).geometric(0.6, 2 * SMALL + 5000).astype(np.uint8)
    prefix = write_index(values, tmp_path, "m") / "m_index_to_sample"
    index = open_with_siblings(prefix, whole=True)
    assert np.array_equal(index.ids, np.argsort(values, kind="stable"))
    assert len(pickle.dumps(sampler_on(tmp_path, "m", len(values)))) < 3000
    ids = np.memmap(f"{prefix}.bin", np.uint32, "r+")
    ids[300:9000] = len(values)  # between two spots
    with pytest.raises(IndexFileError, match="holds sample id"):
        open_index(prefix, whole=True)
    with pytest.raises(IndexFileError, match="holds sample id"):
        take(sampler_on(tmp_path, "m", len(values)), 2000)


def test_an_index_is_replaced_only_when_asked(tmp_path):
    folder = write_index(scores("b") + 0.5, tmp_path, "a")
    before = snapshot(folder)
    write_index(scores("b") + 0.5, tmp_path, "a")
    with pytest.raises(IndexFileError, match="overwrite"):
        write_index(scores("a"), tmp_path, "a")
    assert snapshot(folder) == before
    write_index(scores("a"), tmp_path, "a", overwrite=True)
    assert take(CurriculumSampler(config({"a": metric(**paths(tmp_path, "a"))}), 60, 4, 2)) == take(make())
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(IndexFileError, match="notes.txt"):
        write_index(scores("b"), tmp_path, "a", overwrite=True)


@pytest.mark.parametrize("name", ["../up", "/abs", "a/b", "a\\b", "..", "", "x" * 300, 3])
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    with pytest.raises(ConfigError, match="metric name"):
        write_index([1], tmp_path / "out", name)
    assert list(tmp_path.iterdir()) == []
