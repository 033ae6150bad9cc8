"""`sample_weights` beside torch's WeightedRandomSampler, and from a mapped file."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import cpu_seconds, duration, peak_growth, print_versions, row
from sampler import BATCH, PERCENTILE, Bench, compare, endless, ours, per_step, repeated, run
from torch.utils.data import BatchSampler, WeightedRandomSampler

from curriculum_sampler import CurriculumSampler

SIZE = 10**7


def first_batches(weights: np.ndarray) -> None:
    tensor = torch.from_numpy(weights)
    our_time = repeated(lambda: next(iter(CurriculumSampler(None, SIZE, BATCH, sample_weights=weights))), 5)
    theirs = repeated(lambda: next(iter(BatchSampler(WeightedRandomSampler(tensor, SIZE), BATCH, False))), 3)
    compare("the first batch", our_time, "torch", theirs)


def steps(bench: Bench, weights: np.ndarray) -> None:
    keyed = bench.config(SIZE, PERCENTILE)
    configs = {"a shuffle": None, "keyed": keyed, '"once"': bench.config(SIZE, PERCENTILE, order="once")}
    for title, config in configs.items():
        batches = []

        def start(config: dict | None = config, batches: list = batches) -> None:
            batches.append(endless(CurriculumSampler(config, SIZE, BATCH, sample_weights=weights)))
            next(batches[0])

        set_up = cpu_seconds(start)
        weighted, unweighted = per_step(batches[0], ours(keyed, SIZE))
        row(title, f"first batch {duration(set_up)}", f"a step {duration(weighted)}", f"{weighted / unweighted:.1f}")


def mapped(folder: Path, size: int) -> None:
    path = folder / "weights.npy"
    stored = np.lib.format.open_memmap(path, "w+", np.float32, (size,))
    stored.reshape(-1, SIZE)[:] = np.random.default_rng(0).random(SIZE, np.float32)
    stored.flush()
    config = {"data_sampling": {"curriculum_learning": {"data_cluster_path": str(folder / "cache")}}}
    for title, own in (("no cache", None), ("writing the cache", config), ("from the cache", config)):
        seconds = []

        def work(own: dict | None = own, seconds: list = seconds) -> None:
            batches = []
            seconds.append(cpu_seconds(lambda: batches.append(_started(own, size, path))))
            seconds.append(run(batches[0], 1024) / 1024)

        memory = peak_growth(work)
        row(
            f"{size:,} mapped, {title}", f"first batch {duration(seconds[0])}", duration(seconds[1]), f"{memory:.0f} MB"
        )


def _started(config: dict | None, size: int, path: Path) -> object:
    batches = endless(CurriculumSampler(config, size, BATCH, sample_weights=path))
    next(batches)
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="map 10^9 weights in place of 10^8")
    size = 10**9 if parser.parse_args().large else 10**8
    print_versions("numpy", "torch")
    weights = np.random.default_rng(0).random(SIZE)
    with tempfile.TemporaryDirectory() as folder:
        first_batches(weights)
        steps(Bench(Path(folder)), weights)
        mapped(Path(folder), size)


if __name__ == "__main__":
    main()
