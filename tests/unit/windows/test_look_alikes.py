"""Files that are no bare tokens, each laid out as its own writer does it."""

import bz2
import gzip
import json
import lzma
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import AnalysisError, TokenWindows
from curriculum_sampler.windows import local_file

TOKENS = np.random.default_rng(0).integers(5, 50_000, 4000)
NARROW = TOKENS.astype("<u2").tobytes()
WIDE = TOKENS.astype("<u4").tobytes()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def megatron_table(sizes, modes=b""):
    offsets = (np.cumsum([0, *sizes])[:-1] * 2).astype("<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(sizes), len(sizes) + 1)
    documents = np.arange(len(sizes) + 1, dtype="<i8")
    return header + np.array(sizes, "<i4").tobytes() + offsets.tobytes() + documents.tobytes() + modes


LITDATA_INDEX = json.dumps({"chunks": [{"filename": "chunk-0-0.bin"}], "config": {}}).encode()
LOOK_ALIKES = {
    "litdata": {"chunk-0-0.bin": struct.pack("<3I", 1, 12, 8012) + NARROW, "index.json": LITDATA_INDEX},
    "LITPKDS": {"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, 4000) + NARROW},
    "20240522": {"a.bin": struct.pack("<256I", 20240522, 1, *[0] * 254) + NARROW},
    r"\.pbin": {"a.pbin": struct.pack("<QI", len(NARROW), 2) + NARROW + pickle.dumps([(0, len(NARROW))])},
    r"\.mds": {"shard.00000.mds": struct.pack("<3I", 1, 12, 8012) + NARROW},
    "gzip": {"a.bin": gzip.compress(NARROW)},
    "xz": {"a.bin": lzma.compress(NARROW)},
    "bzip2": {"a.npy": bz2.compress(NARROW)},
    "zstd": {"a.bin": bytes.fromhex("28b52ffd") + NARROW},
    r"\.loss": {"a.ds.loss": bytes([1] * 800)},
    "boolean mask": {"label_mask.npy": (TOKENS // 5000 > 2).tobytes()},
    "multimodal": {"a.bin": NARROW, "a.idx": megatron_table([1000, 3000], modes=bytes([0, 1]))},
    "TNTIDX": {"a.bin": NARROW, "a.idx": b"TNTIDX\0\0" + bytes(60)},
    "says that its tokens are uint32": {"a.ds": WIDE, "a.ds.metadata": b"gpt2|4\n4000\n4 kT"},
}


def write(files):
    for name, content in files.items():
        Path(name).write_bytes(content)
    return next(iter(files))


@pytest.mark.parametrize("named", LOOK_ALIKES)
def test_another_format_is_refused_by_name(named):
    with pytest.raises(AnalysisError, match=named):
        TokenWindows(write(LOOK_ALIKES[named]), 4, "uint16")


@pytest.mark.parametrize(
    ("tokens", "written", "read", "advised"),
    [
        (TOKENS, "uint32", "uint16", "uint32"),
        (TOKENS * 5, "uint32", "uint16", "uint32"),
        (TOKENS, "int64", "uint32", "uint64"),
        (TOKENS, "uint16", "uint32", "uint16"),
        (np.r_[np.zeros(3000), TOKENS], "uint16", "uint32", "uint16"),
    ],
)
def test_a_wrong_dtype_is_refused(tokens, written, read, advised):
    with pytest.raises(AnalysisError, match=f'holds no {read} tokens.*"{advised}"'):
        TokenWindows(write({"a.bin": tokens.astype(written).tobytes()}), 4, read)


@pytest.mark.parametrize(("dtype", "padding"), [("uint16", 0), ("uint16", 1), ("int32", -100), ("uint32", 2**32 - 1)])
@pytest.mark.parametrize("real", [1, 2, 30])
def test_runs_of_padding_are_tokens(dtype, padding, real):
    rows = np.full((100, 63), padding)
    rows[:, :real] = TOKENS[: 100 * real].reshape(100, real)
    data = TokenWindows(write({"a.bin": rows.astype(dtype).tobytes()}), 63, dtype)
    assert data[99].tolist() == rows[99].tolist()


def test_datatrove_states_the_width():
    data = TokenWindows(write({"a.ds": WIDE, "a.ds.metadata": b"org/model|4\r\n4000"}), 4)
    assert data[1].tolist() == TOKENS[4:8].tolist()


def test_an_empty_shard_of_megatrons_gives_no_samples(command):
    write({"a.bin": b"", "a.idx": megatron_table([]), "b.bin": NARROW, "b.idx": megatron_table([1000, 3000])})
    assert len(TokenWindows("*.bin", 100)) == 40
    command("analyze", "*.bin", "--metric", "seqlen", "--output", "scores")
    assert np.fromfile("scores/seqlen/seqlen_sample_to_metric.bin", "<u2").tolist() == [1000, 3000]


@pytest.mark.parametrize("has_pread", [False, True])
def test_reads_that_pread_cannot_make(has_pread, monkeypatch):
    if has_pread:
        monkeypatch.setattr(local_file, "_MOST_IN_ONE_CALL", 64)
    else:
        monkeypatch.delattr(os, "pread")
    data = TokenWindows(write({"a.bin": NARROW}), 100, "uint16")
    assert data.rows(range(40)).ravel().tolist() == TOKENS.tolist()
