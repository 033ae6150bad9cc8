import numpy as np

from curriculum_sampler import CurriculumSampler, write_index
from curriculum_sampler.data import shared_index

from support import config, metric, paths, scores, take, with_mixture

SIZE = 600
LABELS = ["xyz"[sample % 5 % 3] for sample in range(SIZE)]


def test_a_large_shared_index_is_split_once_and_gives_the_same_batches(tmp_path, monkeypatch):
    write_index(scores("a", SIZE), tmp_path, "a")
    cache = tmp_path / "cache"
    settings = with_mixture(config({"a": metric() | paths(tmp_path, "a")}, cache=cache))

    def run():
        return take(CurriculumSampler(settings, SIZE, 8, sources=LABELS), 60)

    in_memory = run()
    assert not list(cache.glob("*.cache"))
    monkeypatch.setattr(shared_index, "SMALL", 100)
    assert run() == in_memory
    monkeypatch.delattr(shared_index, "_split")
    assert run() == in_memory
    assert scores("a", SIZE)[in_memory[0]].max() < np.median(scores("a", SIZE))
