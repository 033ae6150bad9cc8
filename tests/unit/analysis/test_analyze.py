import os

import numpy as np
import pytest
import torch

from curriculum_sampler import AnalysisError, ConfigError, IndexFileError, analyze
from curriculum_sampler.support.identity import code_digest

from support import index_bytes, python, stored_scores

TOKENS = torch.arange(300 * 6).reshape(300, 6) * 7919 % 5
LENGTHS = TOKENS.count_nonzero(dim=1).tolist()


def length(tokens):
    return tokens.count_nonzero(dim=1)


@pytest.mark.parametrize(
    ("dataset", "function"),
    [
        (TOKENS, length),
        (TOKENS.numpy(), lambda batch: length(batch).numpy()),
        (list(TOKENS), lambda batch: length(batch).tolist()),
        (torch.utils.data.TensorDataset(TOKENS, TOKENS), lambda batch: length(batch[1]).float()),
        ([(row, 7) for row in TOKENS], lambda batch: list(length(batch[0]))),
        ([{"index": 0, "tokens": row} for row in TOKENS], lambda batch: length(batch["tokens"])[:, None]),
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_an_id_is_a_position(tmp_path, dataset, function, workers):
    assert analyze(dataset, {"n": function}, tmp_path, batch_size=7, num_workers=workers) == {"n": tmp_path / "n"}
    assert stored_scores(tmp_path, "n") == LENGTHS
    assert not list(tmp_path.glob(".chunks*"))


def test_several_metrics_take_one_pass_and_floats_stay_exact(tmp_path):
    loaded = []
    metrics = {"whole": lambda batch: batch, "close": lambda batch: [1 - number * 2**-52 for number in batch]}
    analyze(range(100), metrics, tmp_path, collate_fn=lambda samples: loaded.extend(samples) or samples)
    assert loaded == stored_scores(tmp_path, "whole") == list(range(100))
    assert stored_scores(tmp_path, "close") == [1 - number * 2**-52 for number in range(100)]


def scorer(scale=1, table=None):
    """Fails and counts through the environment, which is no part of a function's digest."""

    def score(batch):
        if "FAIL" in os.environ and 250 in batch:
            raise KeyError("oops")
        os.environ["SCORED"] = str(int(os.environ.get("SCORED", "0")) + len(batch))
        return [(table or {}).get(number, number) * scale + int(os.environ.get("SHIFT", "0")) for number in batch]

    return {"m": score}


def interrupted(folder):
    os.environ["FAIL"] = "1"
    with pytest.raises(AnalysisError, match="'m' failed on sample 250: KeyError"):
        analyze(list(range(300)), scorer(), folder, 4, collate_fn=list)
    assert not (folder / "m").exists()
    del os.environ["FAIL"], os.environ["SCORED"]


@pytest.mark.parametrize("damage", [False, True])
def test_finished_chunks_are_kept(tmp_path, damage):
    interrupted(tmp_path)
    if damage:
        chunk = next(tmp_path.glob(".chunks*/*.npz"))
        chunk.write_bytes(chunk.read_bytes()[:-30])
    analyze(list(range(300)), scorer(), tmp_path, 4, collate_fn=list)
    assert stored_scores(tmp_path, "m") == list(range(300))
    assert int(os.environ["SCORED"]) == 7 * 4 + 76 + 28 * damage  # a batch of each kept chunk, and the rest


@pytest.mark.parametrize("change", ["one sample", "an argument", "a table entry", "the environment"])
def test_chunks_of_other_data_or_settings_are_not_reused(tmp_path, change):
    interrupted(tmp_path / "out")
    data = list(range(300))
    data[13] += change == "one sample"
    os.environ["SHIFT"] = str(int(change == "the environment"))
    metrics = scorer(1 + (change == "an argument"), {13: 0} if change == "a table entry" else None)
    for folder in ("out", "clean"):
        analyze(data, metrics, tmp_path / folder, 4, collate_fn=list)
    assert index_bytes(tmp_path / "out") == index_bytes(tmp_path / "clean")


@pytest.mark.slow
def test_a_functions_digest_follows_its_weights_and_not_its_process():
    code = """
import re, threading, torch
from curriculum_sampler.support.identity import code_digest
torch.manual_seed(0)
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) if x not in {"a", "b", "c"} else PATTERN, LOCK
MODEL, PATTERN, LOCK = Model(2, 2), re.compile("x"), threading.Lock()
print(code_digest(lambda batch: MODEL(batch)))
MODEL.bias.data += 1
print(code_digest(lambda batch: MODEL(batch)))
"""
    one, other = (python("-c", code, PYTHONHASHSEED=seed).stdout.split() for seed in "12")
    assert one == other
    assert one[0] != one[1]
    assert code_digest(lambda batch: batch + 1) != code_digest(lambda batch: batch + 2)


@pytest.mark.parametrize(
    ("dataset", "function", "message"),
    [
        (np.arange(50), lambda batch: torch.where(batch == 33, torch.nan, 1), "NaN for sample 33"),
        (np.arange(50), lambda batch: batch[1:], r"shape \(9,\) for the 10 samples from sample 0"),
        (np.arange(50), lambda batch: batch.sum(), r"shape \(\)"),
        (np.arange(50), lambda batch: ["a"] * 10, "not all numbers"),
        (np.arange(50), lambda batch: os._exit(1), "worker process died"),
        ([1] * 12 + [None], abs, "Cannot load sample 12"),
        ([torch.ones(1), torch.ones(2)], len, "collate_fn=list"),
        ([], len, "no samples"),
    ],
)
def test_bad_input_leaves_no_index(tmp_path, dataset, function, message):
    with pytest.raises(AnalysisError, match=message):
        analyze(dataset, {"m": function}, tmp_path, 10, num_workers=1)
    assert not (tmp_path / "m").exists()


def test_names_and_existing_indexes_are_checked_before_any_work(tmp_path):
    analyze(TOKENS, {"m": length}, tmp_path)
    with pytest.raises(IndexFileError, match="overwrite"):
        analyze(TOKENS, {"m": pytest.fail}, tmp_path)
    with pytest.raises(ConfigError, match="metric name"):
        analyze(TOKENS, {"../m": pytest.fail}, tmp_path)
    analyze(TOKENS, {"m": lambda batch: -length(batch)}, tmp_path, overwrite=True)
    assert stored_scores(tmp_path, "m") == [-each for each in LENGTHS]


def test_a_stop_iteration_in_a_metric_is_an_error(tmp_path):
    with pytest.raises(AnalysisError, match="'m' failed on sample 0: StopIteration"):
        analyze(range(9), {"m": lambda batch: next(iter(()))}, tmp_path)
