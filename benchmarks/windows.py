"""Token windows: opening many shards, reading a window, the first batch, and scoring."""

import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from common import cpu_seconds, duration, peak_growth, print_versions, row

from curriculum_sampler import CurriculumSampler, TokenWindows, analyze

SHARDS = 10_000
LENGTH = 1024
VOCABULARY = 50_257


def many_shards(folder: Path) -> None:
    for number in range(SHARDS):
        with (folder / f"{number:05}.bin").open("wb") as file:
            file.truncate(2 * 10**11 // SHARDS)
    opened = []
    start = time.perf_counter()
    megabytes = peak_growth(lambda: opened.append(TokenWindows(f"{folder}/*.bin", 1000, "uint16")))
    row(
        "opening 10,000 sparse shards of 10^11 tokens",
        f"{duration(time.perf_counter() - start)}, {megabytes:.0f} MB",
        "",
    )

    (data,) = opened
    config = {"data_sampling": {"total_tokens": "100B", "batch_schedule": "0:256 1B:1024"}}
    first_batch = cpu_seconds(lambda: next(iter(CurriculumSampler(config, len(data), lengths=data.lengths))))
    row("from construction to the first batch, 10^8 windows, with a batch warm-up", duration(first_batch), "")


def reading(path: Path) -> None:
    data = TokenWindows(path, LENGTH, "uint16")
    mapped = np.memmap(path, np.uint16, "r")
    windows = np.random.default_rng(0).integers(0, len(data), 20_000).tolist()

    def ours() -> None:
        for window in windows:
            data[window]

    def bare() -> None:
        for window in windows:
            mapped[window * LENGTH : (window + 1) * LENGTH].astype(np.int64)

    turns = [(cpu_seconds(ours), cpu_seconds(bare)) for _ in range(9)]
    own, floor = (statistics.median(times) / len(windows) for times in zip(*turns, strict=True))
    row("reading a window of 1,024", duration(own), f"{duration(floor)} for a memmap slice with the same cast")


def scoring(path: Path, tokens: np.ndarray) -> None:
    data = TokenWindows(path, LENGTH, "uint16")
    pieces = np.array_split(tokens, len(tokens) // 2**18)
    counting = cpu_seconds(lambda: [np.bincount(piece, minlength=VOCABULARY) for piece in pieces])
    for name in ("voc", "compression"):
        seconds = cpu_seconds(lambda name=name: analyze(data, [name], path.parent / "scores", progress=False))
        floor = f"{len(tokens) / counting / 1e6:.0f} million for `np.bincount`" if name == "voc" else ""
        row(f"scoring `{name}`, tokens a second", f"{len(tokens) / seconds / 1e6:.0f} million", floor)


if __name__ == "__main__":
    print_versions("numpy")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    row("work", "ours", "beside")
    row("---", "---", "---")
    with tempfile.TemporaryDirectory() as scratch:
        many_shards(Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        zipf_tokens = (np.random.default_rng(0).zipf(1.2, 10**8) % VOCABULARY).astype(np.uint16)
        zipf_tokens.tofile(Path(scratch, "tokens.bin"))
        reading(Path(scratch, "tokens.bin"))
        scoring(Path(scratch, "tokens.bin"), zipf_tokens)
