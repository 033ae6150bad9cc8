"""`TokenWindows`: each format against plain slices of its tokens, and what bad files get."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import AnalysisError, ConfigError, CurriculumLoader, CurriculumSampler, TokenWindows
from curriculum_sampler.windows.local_file import close_files

from support import TESTS, flat, parts_of, take

FIXTURES = TESTS / "fixtures" / "token-files"
TOKENS = np.arange(1000, 1050)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_flat(name, tokens=TOKENS, dtype="uint16"):
    Path(name).parent.mkdir(exist_ok=True)
    np.asarray(tokens).astype(dtype).tofile(name)
    return name


def write_llm_c(name, magic=20240520, version=1, dtype="<u2", stated=50):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, stated
    Path(name).write_bytes(header.tobytes() + TOKENS.astype(dtype).tobytes())
    return name


def write_npy(name, tokens=TOKENS, dtype="int32"):
    np.save(name, np.asarray(tokens).astype(dtype))
    return name


def plain_windows(tokens, length, overlap=0):
    slices = (tokens[start : start + length + overlap].tolist() for start in range(0, len(tokens), length))
    return [window for window in slices if len(window) == length + overlap]


def listed(data):
    assert {window.dtype for window in data} == {np.dtype(np.int64)}
    return [window.tolist() for window in data]


FORMATS = {
    "nanoGPT": (lambda: write_flat("train.bin"), "uint16", 1000),
    "llm.c for GPT-2": (lambda: write_llm_c("a.bin"), None, 1000),
    "llm.c for Llama 3": (lambda: write_llm_c("a.bin", 20240801, 7, "<u4"), None, 1000),
    "NumPy": (lambda: write_npy("a.npy"), None, 1000),
    "NumPy, big-endian": (lambda: write_npy("a.npy", dtype=">u2"), "uint32", 1000),
    "OLMo-core": (lambda: FIXTURES / "olmo-core-uint32.npy", np.uint32, 70000),
    "Megatron": (lambda: FIXTURES / "megatron-uint16.bin", None, 1000),
    "Megatron's prefix": (lambda: FIXTURES / "megatron-int32", None, 70000),
    "Megatron's pair": (lambda: f"{FIXTURES}/megatron-int32.*", None, 70000),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("overlap", [0, 1, 3])
def test_each_format_gives_plain_slices(name, overlap):
    write, dtype, first = FORMATS[name]
    assert listed(TokenWindows(write(), 8, dtype, overlap)) == plain_windows(np.arange(first, first + 50), 8, overlap)


@pytest.mark.slow
@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(1, 9), st.integers(0, 4))
def test_no_window_spans_two_files(sizes, length, overlap):
    files = [np.arange(size) + 100 * number for number, size in enumerate([*sizes, 13])]
    paths = [write_flat(f"{9 - number}.bin", tokens) for number, tokens in enumerate(files)]
    data = TokenWindows(paths, length, "uint16", overlap)
    right = flat(plain_windows(tokens, length, overlap) for tokens in files)
    assert listed(data) == data.rows(range(len(data))).tolist() == right
    assert data[-1].tolist() == right[-1]


@pytest.mark.slow
def test_named_sources_reach_the_model_in_their_shares():
    for name, first in (("web/b.bin", 200), ("web/a.bin", 100), ("code/a.bin", 900)):
        write_flat(name, np.arange(first, first + 40))
    data = TokenWindows({"web": "web/*.bin", "code": ["code/a.bin"]}, 4, "uint16", key="input_ids")
    assert data.sources == {"web": 20, "code": 10}
    assert [data[window]["input_ids"][0] for window in (0, 10, 20)] == [100, 200, 900]

    config = {"data_sampling": {"mixture": {"weights": {"web": 1, "code": 3}}, "total_tokens": 96}}
    sampler = CurriculumSampler(config, len(data), 8, sources=data.sources, lengths=data.lengths)
    given = take(CurriculumLoader(data, sampler, num_workers=2, multiprocessing_context="spawn"))
    assert [int((batch["input_ids"][:, 0] >= 900).sum()) for batch in given] == [6, 6, 6]
    assert all((batch["labels"] == batch["input_ids"]).all() for batch in given)


def test_neither_memory_nor_handles_grow_with_the_data(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda _: 128)  # the limit of open files
    close_files()
    for number in range(200):
        with Path(f"{number}.bin").open("wb") as file:
            file.truncate(2**30)
    handles_before = len(list(Path("/proc/self/fd").iterdir()))
    data = TokenWindows("*.bin", 1024, "uint16")
    assert all(data[window].sum() == 0 for window in range(0, len(data), 2**19))
    assert len(list(Path("/proc/self/fd").iterdir())) <= handles_before + 64

    sampler = CurriculumSampler(None, len(data), 8, lengths=data.lengths)
    next(iter(sampler))
    assert sampler.consumed_tokens == 8192
    assert len(pickle.dumps((data, sampler))) < 200_000


def test_equal_lengths_are_the_same_written_out():
    data = TokenWindows(write_flat("a.bin"), 5, "uint16")
    config = {"data_sampling": {"dynamic_batching": {"enabled": True, "max_tokens": 15}}}
    first, second = (CurriculumSampler(config, 10, lengths=lengths) for lengths in (data.lengths, [5] * 10))
    assert take(first, 5) == take(second, 5)
    assert parts_of(first.state_dict()) == parts_of(second.state_dict())


def cut(name, size):
    os.truncate(name, size)
    return name


def megatron_cut_short():
    for suffix in (".bin", ".idx"):
        shutil.copy(FIXTURES / f"megatron-uint16{suffix}", f"a{suffix}")
    return cut("a.bin", 60)


@pytest.mark.parametrize(
    ("write", "dtype", "message"),
    [
        (lambda: write_flat("a.bin"), None, r"a\.bin has no header.*Pass the dtype"),
        (lambda: FIXTURES / "olmo-core-uint32.npy", None, r"uint32\.npy has no header.*Pass the dtype"),
        (lambda: cut(write_flat("a.bin"), 99), "uint16", r"a\.bin has 99 bytes.*Check the dtype"),
        (lambda: cut(write_npy("a.npy"), 200), None, r"a\.npy is truncated.*Copy or write"),
        (lambda: cut(write_npy("a.npy"), 20), None, r"header of a\.npy is truncated"),
        (lambda: cut(write_llm_c("a.bin"), 500), None, r"a\.bin is truncated.*llm\.c header"),
        (lambda: write_llm_c("a.bin", stated=60), None, r"a\.bin is truncated: 60 tokens"),
        (lambda: write_llm_c("a.bin", stated=40), "uint16", r"a\.bin is longer than its header says"),
        (megatron_cut_short, "uint16", r"a\.bin is truncated.*Copy or write both"),
        (lambda: write_npy("a.npy", dtype="float32"), None, r"a\.npy holds float32"),
        (lambda: write_npy("a.npy", TOKENS.reshape(5, 10)), None, "rows of 10 tokens.*Use a length of 10"),
        (lambda: write_flat("a.bin", [1, 2]), "uint16", r"no windows: .*a\.bin has 2 tokens"),
        (lambda: write_flat("a.bin.zst"), "uint16", r"a\.bin\.zst is a \.zst file.*unpack"),
        (lambda: "web/*.bin", "uint16", r"No file matches web/\*\.bin.*Check the path"),
        (lambda: ".", "uint16", "is a folder.*glob"),
    ],
)
def test_a_bad_file_is_named_with_its_remedy(write, dtype, message):
    with pytest.raises(AnalysisError, match=message):
        TokenWindows(write(), 8, dtype)


@pytest.mark.parametrize(
    "options", [{"length": 0}, {"overlap": -1}, {"dtype": "float16"}, {"dtype": "u16x"}, {"key": 3}, {"paths": {}}]
)
def test_a_bad_argument_is_refused(options):
    with pytest.raises(ConfigError):
        TokenWindows(**{"paths": write_flat("a.bin"), "length": 8, "dtype": "uint16", **options})


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda: cut("a.bin", 20),
        lambda: write_flat("a.bin", TOKENS + 1),
        lambda: Path(write_flat("b.bin", TOKENS + 1)).replace("a.bin"),
        Path("a.bin").unlink,
    ],
)
def test_a_file_that_changes_gives_no_other_tokens(change, was_read):
    data = TokenWindows(write_flat("a.bin"), 8, "uint16")
    os.utime("a.bin")  # which changes no token
    if was_read:
        assert data[3].tolist() == TOKENS[24:32].tolist()
    tick = Path("a.bin").stat().st_ctime_ns
    while Path(write_flat("clock.bin")).stat().st_ctime_ns == tick:
        pass
    change()
    with pytest.raises(AnalysisError, match=r"a\.bin.*Put it back"):
        data[3]
