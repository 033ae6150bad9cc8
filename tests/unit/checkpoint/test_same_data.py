"""A state knows its data. Other or reordered data is refused, and data that has only moved is not."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset, Features, Value
from torch.utils.data import ConcatDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from curriculum_sampler import (
    CheckpointError,
    ConfigError,
    CurriculumLoader,
    CurriculumSampler,
    IndexFileError,
    TokenWindows,
    batches,
    inspect,
    write_index,
)

from support import config, flat, metric, paths, take, through_json, with_budget, with_mixture

WINDOW = 8
WINDOWS_PER_SHARD = 50
SHARDS = ["a.bin", "b.bin", "c.bin"]


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    """Each window holds one number: its shard's base, plus its place there."""
    monkeypatch.chdir(tmp_path)
    for name, base in {"a.bin": 0, "b.bin": 100, "c.bin": 200, "d.bin": 300}.items():
        write_shard(name, base)


def write_shard(name, base, windows=WINDOWS_PER_SHARD):
    np.arange(base, base + windows, dtype="uint16").repeat(WINDOW).tofile(name)


def windows(files=SHARDS):
    return TokenWindows(files, WINDOW, "uint16")


def loader_on(data, settings=None, **options):
    return CurriculumLoader(data, CurriculumSampler(settings, len(data), 5, **options))


def saved_on(data, settings=None, **options):
    """A state, and the ten batches that follow it."""
    loader = loader_on(data, settings, **options)
    take(loader, 7)
    return through_json(loader.state_dict()), take(loader, 10)


def load_into_loader(data, state, **options):
    loader = loader_on(data)
    loader.load_state_dict(state, **options)
    return loader


def load_before_loader(data, state, **options):
    sampler = CurriculumSampler(None, len(data), 5)
    sampler.load_state_dict(state, **options)
    return CurriculumLoader(data, pickle.loads(pickle.dumps(sampler)))


def load_with_lengths(data, state, **options):
    sampler = CurriculumSampler(None, len(data), 5, lengths=data.lengths)
    sampler.load_state_dict(state, **options)
    return CurriculumLoader(data, sampler)


each_way = pytest.mark.parametrize("load", [load_into_loader, load_before_loader, load_with_lengths])


@each_way
def test_moved_and_renamed_files_load(load, warned):
    state, rest = saved_on(windows())
    Path("elsewhere").mkdir()
    moved = [shutil.move(name, f"elsewhere/{9 - number}.bin") for number, name in enumerate(SHARDS)]
    assert take(load(windows(moved), state), 10) == rest != take(loader_on(windows(moved)), 10)
    assert warned() == []


@each_way
@pytest.mark.parametrize("allowed", [(), {"content"}])
def test_reordered_files_are_refused(load, allowed):
    state, _ = saved_on(windows())
    reordered = windows(["b.bin", "a.bin", "c.bin"])
    with pytest.raises(CheckpointError, match="token files of the dataset are in another order"):
        load(reordered, state, allow_changes=allowed)


@each_way
def test_a_replaced_file_needs_the_word_content(load, warned):
    state, rest = saved_on(windows())
    edited = windows(["a.bin", "d.bin", "c.bin"])
    with pytest.raises(
        CheckpointError, match=r'd\.bin holds other tokens.*allow_changes=\{"content"\}.*lost or repeated'
    ):
        load(edited, state)
    loader = load(edited, state, allow_changes={"content"})
    expected = [row[0] + 200 * (100 <= row[0] < 200) for row in flat(rest)]
    assert [row[0] for row in flat(take(loader, 10))] == expected
    load(edited, loader.state_dict())
    assert warned() == []


def test_a_stateful_dataloader_is_held_to_its_data():
    def stateful(files):
        return StatefulDataLoader(windows(files), batch_sampler=CurriculumSampler(None, 150, 5))

    first, second = stateful(SHARDS), stateful(SHARDS[::-1])
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(CheckpointError, match="another order"):
        next(iter(second))


def test_sources_may_come_and_go_but_each_keeps_its_files():
    def mixed(files, **options):
        data = windows(files)
        settings = with_mixture(weights=dict.fromkeys(files, 1))
        return loader_on(data, settings, sources=data.sources, allow_changes={"mixture"}, **options)

    first = mixed({"x": ["a.bin", "b.bin"], "y": "c.bin"})
    take(first, 3)
    without_x = mixed({"z": "d.bin", "y": "c.bin"})
    without_x.load_state_dict(first.state_dict())
    mixed({"y": "c.bin", "x": ["a.bin", "b.bin"]}).load_state_dict(without_x.state_dict())
    with pytest.raises(CheckpointError, match="of source 'x' are in another order"):
        mixed({"y": "c.bin", "x": ["b.bin", "a.bin"]}).load_state_dict(without_x.state_dict())


def test_the_parts_of_a_concatenation_are_known():
    state, _ = saved_on(ConcatDataset([windows("a.bin"), windows("b.bin")]))
    with pytest.raises(CheckpointError, match=r"b\.bin holds other tokens"):
        load_into_loader(ConcatDataset([windows("b.bin"), windows("a.bin")]), state)


def rows(size):
    return Dataset.from_dict({"id": range(size), "text": [f"row {number}" for number in range(size)]})


@pytest.mark.parametrize("size", [60, 20_000])
@pytest.mark.parametrize("load", [load_into_loader, load_before_loader])
def test_a_dataset_is_known_by_its_rows_as_stored(load, size):
    data = rows(size)
    state, rest = saved_on(data)
    data.save_to_disk("saved")
    copy = Dataset.load_from_disk("saved").cast(Features(id=Value("int32"), text=Value("large_string")))
    assert [batch["text"] for batch in take(load(copy, state), 10)] == [batch["text"] for batch in rest]
    load(data.with_transform(lambda batch: {"id": np.random.rand(len(batch["id"]))}), state)

    with pytest.raises(CheckpointError, match="another order|other content"):
        load(data.shuffle(seed=0), state)
    edited = data.map(lambda batch: {"text": [text.upper() for text in batch["text"]]}, batched=True)
    with pytest.raises(CheckpointError, match="other content in .* rows"):
        load(edited, state)
    assert take(load(edited, state, allow_changes={"content"}), 1)[0]["id"].tolist() == rest[0]["id"].tolist()


def test_an_images_folder_may_move():
    def images(folder):
        return Dataset.from_dict({"image": [{"bytes": None, "path": f"{folder}/{number}.png"} for number in range(9)]})

    assert loader_on(images("here")).state_dict() == loader_on(images("there")).state_dict()


def test_a_state_that_knows_no_data_is_not_checked():
    state, _ = saved_on(list(range(150)))
    assert load_into_loader(windows(), state).sampler.curriculum_step == 7


@pytest.mark.parametrize("sources", [None, {"x": 30, "y": 30}])
def test_edited_samples_may_have_other_lengths_under_a_budget(sources, warned):
    def budgeted(lengths):
        return CurriculumSampler(with_budget(None, 100), 60, lengths=lengths, sources=sources, num_epochs=1)

    lengths = np.arange(60) % 20 + 1
    first, second = budgeted(lengths), budgeted(lengths[::-1] * 2)
    seen = take(first, 3)
    with pytest.raises(CheckpointError, match='other lengths.*"content"'):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), allow_changes={"content"})
    rest = take(second)
    assert max(len(batch) * 2 * lengths[::-1][batch].max() for batch in rest) <= 100
    assert sources or sorted(flat(seen + rest)) == list(range(60))
    assert warned() == []


@pytest.mark.slow
def test_two_swapped_scores_in_a_large_index_are_refused():
    size = 3_000_000
    scores = np.arange(size) // 3
    swapped = scores.copy()
    swapped[[1000, 2000]] = scores[[2000, 1000]]

    def sampler(folder=None, given=None):
        settings = config({"a": metric(low=5000, high=size, **(paths(folder, "a") if folder else {}))})
        return CurriculumSampler(settings, size, 4, scores=given and {"a": given[0]})

    write_index(scores, "first", "a")
    write_index(swapped, "second", "a")
    state = sampler("first").state_dict()
    assert state == sampler(given=[scores.astype(float)]).state_dict()
    for other in (sampler("second"), sampler(given=[swapped])):
        assert other.state_dict()["fingerprint"] == state["fingerprint"]
        with pytest.raises(CheckpointError, match=r"index \(scores\) of 'a' has other content"):
            other.load_state_dict(state, allow_changes={"content"})

    record = Path("first/a/a_index_to_digests.json")
    shutil.copy(record, "second/a")
    with pytest.raises(IndexFileError, match="has changed since it was written"):
        inspect("second/a")
    record.unlink()  # as an earlier release wrote it
    sampler("first").load_state_dict(state)
    write_index(scores, "first", "a")
    assert sampler("first").state_dict() == state


SORTED_KEYS = with_mixture(
    sources={"code": {"num_samples": 50}, "web": {"num_samples": 100}}, weights={"web": 4, "code": 1}
)


def named_windows():
    return windows({"web": ["a.bin", "b.bin"], "code": "c.bin"})


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: loader_on(named_windows(), SORTED_KEYS),
        lambda: loader_on(named_windows(), SORTED_KEYS, lengths=named_windows().lengths),
        lambda: loader_on(ConcatDataset([windows(["a.bin", "b.bin"]), windows("c.bin")]), SORTED_KEYS),
    ],
)
def test_the_data_and_not_the_order_of_keys_says_where_the_sources_lie(make_loader):
    loader = make_loader()
    assert sum(row[0] >= 200 for row in flat(take(loader, 20))) == loader.sampler.consumed_by_source["code"] == 20
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    resumed = make_loader()
    resumed.load_state_dict(loader.state_dict())
    (looked_up,) = batches(SORTED_KEYS, 21, checkpoint="state.json")
    assert (
        [loader.dataset[sample].tolist() for sample in looked_up["indices"]]
        == take(resumed, 1)[0]
        == take(loader, 1)[0]
    )


def test_sources_that_contradict_the_data_are_refused():
    with pytest.raises(ConfigError, match="holds the sources .*'web', 100.* in that order"):
        loader_on(named_windows(), sources={"code": 50, "web": 100})
