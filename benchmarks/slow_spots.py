"""The cases that cost most: very many sources, ranks or samples. Each runs in a new process."""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from common import cpu_seconds, duration, peak_growth, print_versions, row
from sampler import BATCH, PERCENTILE, QUANTILE, RAMP, Bench, endless, ours, per_step, resume, run

from curriculum_sampler import CurriculumSampler, one_pass

PACKED = {"enabled": True, "max_tokens": 4096, "cost": "packed"}


def log_normal(size: int) -> np.ndarray:
    lengths = np.random.default_rng(0).lognormal(np.log(100), 0.9, 10**6).round().clip(1, 1024)
    return np.resize(lengths.astype(np.uint16), size)


def steps_over_the_floor(bench: Bench) -> str:
    size = 10**7
    ids = np.arange(size, dtype=np.uint32)
    places = list(np.random.default_rng(0).integers(size, size=(3000, BATCH)))
    gathering = (ids.take(each).tolist() for each in endless(places))
    orders = [ours(bench.config(size, PERCENTILE, order=order), size) for order in ("keyed", "once")]
    floor, keyed, once = per_step(gathering, *orders)
    return f'floor {duration(floor)}; keyed {keyed / floor:.1f} times that; "once" {once / floor:.1f} times'


def sources_with_curricula(bench: Bench) -> str:
    size = 10**7
    config = bench.config(size, PERCENTILE, ramp=100)
    config["data_sampling"]["mixture"] = {"weights": {f"s{number}": 1 + number % 7 for number in range(1000)}}
    sampler = CurriculumSampler(config, size, BATCH, sources={f"s{number}": size // 1000 for number in range(1000)})
    mixed, keyed = per_step(endless(sampler), ours(bench.config(size, PERCENTILE), size), after=RAMP)
    return f"{duration(mixed)} a step, {mixed / keyed:.0f} times a keyed step"


def tiny_sources_under_once(_: Bench) -> str:
    config = one_pass("score", ramp=100, num_epochs=10**6)
    scores = {"score": np.random.default_rng(0).random(2000)}
    sampler = CurriculumSampler(config, 2000, BATCH, scores=scores, sources={f"s{number}": 20 for number in range(100)})
    batches = endless(sampler)
    in_ramp = run(batches, 100) / 100
    after_it = run(batches, 100) / 100
    return f"{duration(in_ramp)} a step in the ramp; {duration(after_it)} after it"


def mixture_budget_on_many_ranks(_: Bench) -> str:
    size = 10**7
    config = {"data_sampling": {"dynamic_batching": PACKED, "mixture": {"weights": {"a": 3, "b": 1}}}}
    sources = {"a": size // 2, "b": size // 2}
    lengths = log_normal(size)
    began = time.process_time()
    batches = endless(CurriculumSampler(config, size, rank=5, world_size=8192, lengths=lengths, sources=sources))
    next(batches)
    until_first = time.process_time() - began
    return f"{duration(until_first)} to the first batch; {duration(run(batches, 8) / 8)} a step"


def first_batch(size: int, **data: object) -> str:
    config = {"data_sampling": {"dynamic_batching": PACKED}}
    lengths = log_normal(size)
    seconds = []

    def start() -> None:
        next(iter(CurriculumSampler(config, size, gradient_accumulation_steps=8, lengths=lengths, **data)))

    megabytes = peak_growth(lambda: seconds.append(cpu_seconds(start)))
    return f"{duration(seconds[0])}, {megabytes:.0f} MB"


def budget_with_a_name_per_sample(_: Bench) -> str:
    names = np.array(["web", "code", "math", "books"])
    return first_batch(10**7, sources=names[np.random.default_rng(0).integers(4, size=10**7)])


def budget_at_10_to_the_8(_: Bench) -> str:
    return first_batch(10**8)


def once_resumed_under_a_slower_ramp(bench: Bench) -> str:
    size = 10**8
    sampler = CurriculumSampler(bench.config(size, QUANTILE, order="once"), size, BATCH)
    sampler.skip(5000)
    state = sampler.state_dict()
    slower = bench.config(size, QUANTILE, order="once", ramp=20 * RAMP)
    return duration(cpu_seconds(lambda: resume(slower, size, state)))


CASES: dict[str, Callable[[Bench], str]] = {
    case.__name__: case
    for case in (
        steps_over_the_floor,
        sources_with_curricula,
        tiny_sources_under_once,
        mixture_budget_on_many_ranks,
        budget_with_a_name_per_sample,
        budget_at_10_to_the_8,
        once_resumed_under_a_slower_ramp,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="by default, all")
    parser.add_argument("--indexes", type=Path, help="a folder that keeps them between runs")
    options = parser.parse_args()
    print_versions("numpy")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.indexes or Path(folder))
        for name in options.case or CASES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                row(name.replace("_", " "), pool.submit(CASES[name], bench).result())


if __name__ == "__main__":
    main()
