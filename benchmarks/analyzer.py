"""Our analyzer beside DeepSpeed's, and the memory that indexing and text metrics take."""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from common import cpu_seconds, duration, peak_growth, print_versions, quiet, row, start_deepspeed

from curriculum_sampler import analyze, analyze_files, index_scores

SAMPLES = 200_000
WIDTH = 128
BATCH = 1024


def length(tokens):
    return (tokens != 0).sum(dim=1)


def with_children(work) -> float:
    """CPU seconds, with those of child processes, in which DeepSpeed does its merging."""
    before = seconds_of_children()
    own = cpu_seconds(work)
    return own + seconds_of_children() - before


def seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def speed(folder: Path) -> None:
    import torch

    start_deepspeed(folder)
    from deepspeed.runtime.data_pipeline.data_sampling.data_analyzer import DataAnalyzer

    lengths = torch.from_numpy(np.random.default_rng(0).integers(1, WIDTH + 1, SAMPLES))
    tokens = (torch.arange(WIDTH) < lengths[:, None]).long()

    def ours(dataset) -> None:
        analyze(dataset, {"n": length}, tempfile.mkdtemp(dir=folder), BATCH, progress=False)

    def stock(dataset) -> None:
        metric = {"metric_names": ["n"], "metric_functions": [length], "metric_dtypes": [torch.int64]}
        options = {"batch_size": BATCH, "metric_types": ["single_value_per_sample"], **metric}
        DataAnalyzer(dataset, save_path=tempfile.mkdtemp(dir=folder), **options).run_map_reduce()

    by_row = torch.utils.data.Subset(tokens, range(SAMPLES))
    forms = {"one tensor": tokens, "a list of tensors": list(tokens), "a Dataset that slices a row per call": by_row}
    for title, dataset in forms.items():
        our_time = median(with_children(partial(ours, dataset)) for _ in range(3))
        their_time = median(with_children(partial(stock, dataset)) for _ in range(3))
        title = f"length of {SAMPLES:,} x {WIDTH} tokens in {title}"
        row(title, duration(our_time), f"DeepSpeed: {duration(their_time)}", f"{their_time / our_time:.1f}")


def measure(function, *arguments) -> tuple[float, float]:
    seconds = []
    work = partial(function, *arguments, progress=False)
    growth = peak_growth(lambda: seconds.append(cpu_seconds(work)))
    return seconds[0], growth


def in_new_process(title: str, function, *arguments) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, growth = pool.submit(measure, function, *arguments).result()
    row(title, f"{duration(seconds)}, {growth:.0f} MB of private memory", "", "")


def memory(folder: Path, size: int) -> None:
    generator = np.random.default_rng(0)
    for kind, scores in (("integer", generator.integers(1, 2049, size)), ("float", generator.random(size))):
        np.save(folder / "scores.npy", scores)
        in_new_process(f"indexing {size:,} {kind} scores", index_scores, folder / "scores.npy", folder, kind)
    line = " ".join(f"word{number}" for number in range(120)) + "\n"
    for lines in (20_000, 200_000):
        (folder / "text.txt").write_text(line * lines)
        title = f"seqlen, voc and compression of {len(line) * lines / 1e6:.0f} MB of text"
        in_new_process(title, analyze_files, folder / "text.txt", ["seqlen", "voc", "compression"], folder / str(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="index 10^8 scores, not 10^7")
    size = 10**8 if parser.parse_args().large else 10**7
    print_versions("numpy", "torch", "deepspeed")
    row("work", "ours", "peer", "times faster")
    row(*["---"] * 4)
    with tempfile.TemporaryDirectory() as folder, quiet():
        speed(Path(folder))
        memory(Path(folder), size)


if __name__ == "__main__":
    main()
