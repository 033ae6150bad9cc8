"""After a shard is added, only its windows are scored."""

import numpy as np
import pytest

from curriculum_sampler import TokenWindows, analyze
from curriculum_sampler.analysis import text_metrics

from support import index_bytes


@pytest.mark.parametrize("metrics", [["compression"], ["voc", "compression", "seqlen"]])
def test_old_shards_keep_their_scores(tmp_path, monkeypatch, metrics):
    scored = []
    ratio = text_metrics.compression_ratio_of_ids
    monkeypatch.setattr(text_metrics, "compression_ratio_of_ids", lambda ids: scored.append(1) or ratio(ids))

    def score(folder="scores"):
        scored.clear()
        analyze(TokenWindows(tmp_path / "*.npy", 32), metrics, tmp_path / folder, overwrite=True, progress=False)
        return len(scored)

    def add_shard(name, windows):
        np.save(tmp_path / name, np.random.default_rng(windows).zipf(1.5, 32 * windows).clip(0, 999).astype(np.uint16))

    add_shard("b", 50)
    add_shard("d", 60)
    assert score() == 110
    add_shard("a", 7)
    add_shard("c", 9)
    assert score() == 16
    assert score("afresh") == 126
    assert index_bytes(tmp_path / "scores") == index_bytes(tmp_path / "afresh")
    assert score() == 126


def test_scores_of_another_function_are_not_kept(tmp_path):
    np.save(tmp_path / "a", np.arange(64, dtype=np.uint16))
    analyze(TokenWindows(tmp_path / "*.npy", 32), {"seqlen": lambda rows: rows[:, 0]}, tmp_path / "scores")
    np.save(tmp_path / "b", np.arange(64, dtype=np.uint16))
    for folder in ("scores", "afresh"):
        analyze(TokenWindows(tmp_path / "*.npy", 32), ["seqlen"], tmp_path / folder, overwrite=True)
    assert index_bytes(tmp_path / "scores") == index_bytes(tmp_path / "afresh")
