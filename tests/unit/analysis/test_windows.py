"""Scoring token windows: score i belongs to data[i], and an index serves only the windows that it has scored."""

import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler, IndexFileError, TokenWindows, analyze
from curriculum_sampler.analysis import text_metrics

from support import config, index_bytes, metric, paths, stored_scores, take

FLAGS = ("--window", 16, "--dtype", "uint16", "--overlap", 1)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, size in enumerate((900, 333, 1500)):
        tokens = np.random.default_rng(number).zipf(1.5, size) % 500
        tokens.astype("uint16").tofile(f"{number}.bin")
    return TokenWindows("*.bin", 16, "uint16", overlap=1)


def test_each_score_is_that_of_its_window(data, command):
    command("analyze", "*.bin", *FLAGS, "--metric", "voc", "compression", "mtld", "seqlen", "--output", "out")
    windows = list(data)
    counts = Counter(np.concatenate(windows).tolist())
    rarities = [sum(-np.log(counts[token] / counts.total()) for token in window) for window in windows]
    assert stored_scores("out", "voc") == pytest.approx(rarities)
    assert stored_scores("out", "seqlen") == [16] * len(data)
    assert stored_scores("out", "mtld") == [text_metrics.mtld_of_ids(window) for window in windows]
    compressed_sizes = [len(zlib.compress(window.astype("<u4").tobytes())) for window in windows]
    assert np.corrcoef(stored_scores("out", "compression"), compressed_sizes)[0, 1] > 0.99


def test_python_and_workers_give_the_commands_index(data, command):
    command("analyze", "*.bin", *FLAGS, "--metric", "voc", "compression", "--output", "one")
    analyze(data, ["voc", "compression"], "many", num_workers=2)
    assert index_bytes("many") == index_bytes("one")


def test_a_stopped_analysis_scores_only_what_is_left(data, monkeypatch):
    monkeypatch.setattr("curriculum_sampler.analysis.windows._BATCH_TOKENS", 34)
    monkeypatch.setattr("curriculum_sampler.analysis.windows._WANTED_CHUNKS", 8)
    analyze(data, ["mtld"], "whole")
    scored = []
    real = text_metrics.mtld_of_ids

    def stopping(ids):
        scored.append(ids)
        if len(scored) == 100:
            raise KeyboardInterrupt
        return real(ids)

    monkeypatch.setattr(text_metrics, "mtld_of_ids", stopping)
    with pytest.raises(KeyboardInterrupt):
        analyze(data, ["mtld"], "stopped")
    analyze(data, ["mtld"], "stopped")
    assert index_bytes("stopped") == index_bytes("whole")
    assert len(scored) < len(data) + 50


def test_compression_takes_a_column_of_ids(data, command):
    Path("ids.jsonl").write_text("".join(f'{{"input_ids": {window.tolist()}}}\n' for window in data))
    command("analyze", "ids.jsonl", "--metric", "compression", "--output", "rows")
    analyze(data, ["compression"], "windows")
    assert stored_scores("rows", "compression") == stored_scores("windows", "compression")


def sampler_over(data):
    whole = config({"voc": metric("percentile", **paths("out", "voc"))})
    return CurriculumSampler(whole, len(data), 4, lengths=data.lengths)


def test_an_index_serves_only_the_windows_that_it_scored(data):
    analyze(data, ["voc"], "out")
    scores = np.array(stored_scores("out", "voc"))
    assert scores[take(sampler_over(data), 1)].max() <= np.quantile(scores, 0.25)

    with pytest.raises(IndexFileError, match=r"1\.bin stands where another file, '0\.bin', was scored"):
        sampler_over(TokenWindows(["1.bin", "0.bin", "2.bin"], 16, "uint16", overlap=1))
    with pytest.raises(IndexFileError, match="an overlap of 1, and these have 16 and 0"):
        sampler_over(TokenWindows("*.bin", 16, "uint16"))
    np.fromfile("1.bin", "uint16")[::-1].tofile("1.bin")
    with pytest.raises(IndexFileError, match=r"1\.bin has changed since it was scored.*score these again"):
        sampler_over(TokenWindows("*.bin", 16, "uint16", overlap=1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--metric", "voc"), "pass --window"),
        (("--metric", "voc", "--dtype", "uint16"), "Pass --window too"),
        (("--metric", "voc", "--window", 16), "Pass the dtype (--dtype)"),
        (("--metric", "flesch", *FLAGS), "flesch needs text"),
        (("--metric", "voc", "--column", "text", *FLAGS), "--column does not apply"),
    ],
)
def test_mistakes_in_the_flags_are_named(data, command, flags, message):
    assert message in command("analyze", "0.bin", *flags, "--output", "out", code=1)
