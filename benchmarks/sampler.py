"""Our sampler beside DeepSpeed's and torch's DistributedSampler: CPU time, medians, a global batch of 1,024."""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
from common import cpu_seconds, duration, peak_growth, print_versions, quiet, row, start_deepspeed

from curriculum_sampler import CurriculumSampler, sorted_pass, write_index

BATCH, RAMP = 1024, 1000
# (index, difficulty type, minimum, maximum, difficulty step)
PERCENTILE = ("rarity", "percentile", 1, 100, 1)
QUANTILE = ("rarity", "quantile", 0.01, 1, 0.01)
VALUE = ("length", "value", 80, 2048, 8)
FINE = ("length", "value", 1, 2048, 1)


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def index(self, name: str, size: int) -> Path:
        """Uniform random scores: lengths up to 2,048, rarities up to 10,000."""
        folder = self.folder / str(size) / name
        if not folder.exists():
            top = 2048 if name == "length" else 10_000
            write_index(np.random.default_rng(top).integers(1, top + 1, size, np.uint16), folder.parent, name)
        return folder

    def config(self, size: int, *metrics: tuple, order: str = "keyed", ramp: int = RAMP) -> dict:
        settings = {
            name: {
                "index_to_sample_path": f"{self.index(name, size)}/{name}_index_to_sample",
                "index_to_metric_path": f"{self.index(name, size)}/{name}_index_to_metric",
                "difficulty_type": kind,
                "clustering_type": "schedule_based",
                "min_difficulty": low,
                "max_difficulty": high,
                "schedule_type": "fixed_linear",
                "schedule_config": {"total_curriculum_step": ramp, "difficulty_step": step},
            }
            for name, kind, low, high, step in metrics
        }
        learning = {"enabled": True, "order": order, "curriculum_metrics": settings}
        learning["data_cluster_path"] = tempfile.mkdtemp(dir=self.folder)
        sampling = {"enabled": True, "num_epochs": 10**6, "curriculum_learning": learning}
        return {"enabled": True, "seed": 1234, "data_sampling": sampling}


def endless(source: object) -> Iterator:
    while True:
        yield from source


def ours(config: dict | None, size: int) -> Iterator:
    return endless(CurriculumSampler(config, size, BATCH))


def stock(config: dict, size: int) -> Iterator:
    import torch
    from deepspeed.runtime.data_pipeline.data_sampling.data_sampler import DeepSpeedDataSampler

    return iter(DeepSpeedDataSampler(config, size, BATCH, 0, 1, torch.distributed.group.WORLD, 1, 0))


def run(batches: Iterator, steps: int) -> float:
    return cpu_seconds(lambda: deque(islice(batches, steps), 0))


def per_step(*sources: Iterator, after: int = RAMP) -> list[float]:
    """Medians of 9 means of 256 steps, taken in turns. Means, since our steps are worked out in blocks."""
    for batches in sources:
        run(batches, after)
    rounds = [[run(batches, 256) / 256 for batches in sources] for _ in range(9)]
    return [median(times) for times in zip(*rounds, strict=True)]


def repeated(work: Callable[[], object], times: int = 9) -> float:
    return median(cpu_seconds(work) for _ in range(times))


def compare(title: str, our_time: float, peer: str, peer_time: float) -> None:
    row(title, duration(our_time), f"{peer}: {duration(peer_time)}", f"{peer_time / our_time:.1f}")


def written_megabytes(config: dict) -> float:
    folder = Path(config["data_sampling"]["curriculum_learning"]["data_cluster_path"])
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def steps(bench: Bench) -> None:
    from torch.utils.data import BatchSampler, DistributedSampler

    size = 10**7
    for title, metric, ramp in (("100", PERCENTILE, RAMP), ("247", VALUE, RAMP), ("2,048", FINE, 2100)):
        configs = [bench.config(size, metric, order=order, ramp=ramp) for order in ("keyed", "deepspeed", "deepspeed")]
        keyed, same, theirs = per_step(
            ours(configs[0], size), ours(configs[1], size), stock(configs[2], size), after=ramp
        )
        compare(f"a step, 10^7 samples, {title} clusters", keyed, "DeepSpeed", theirs)
        compare('the same in the "deepspeed" order', same, "DeepSpeed", theirs)
    ids, places = np.arange(size, dtype=np.uint32), list(np.random.default_rng(0).integers(size, size=(3000, BATCH)))
    step, floor = per_step(ours(bench.config(size, PERCENTILE), size), (ids.take(p).tolist() for p in endless(places)))
    compare("a step of 100 clusters, against the floor", step, "gathering 1,024 ids into a list", floor)
    step, floor = per_step(ours(None, size), (ids.take(p).tolist() for p in endless(places)))
    compare("a step of a plain shuffle, against the floor", step, "the same", floor)
    plain = BatchSampler(DistributedSampler(range(size), 1, 0), BATCH, False)
    epoch = len(plain)
    our_epoch, torch_epoch = (
        repeated(lambda s=s: run(s, epoch), 3) / epoch for s in (ours(None, size), endless(plain))
    )
    compare("a step of a plain shuffle, over an epoch of 10^7", our_epoch, "DistributedSampler", torch_epoch)


def once(bench: Bench, large_size: int) -> None:
    size = 10**7
    for title, after in (("in the ramp", 0), ("after it", RAMP)):
        sources = (
            ours(bench.config(size, PERCENTILE, order=order, ramp=RAMP if after else 2500), size)
            for order in ("once", "keyed")
        )
        our_time, keyed = per_step(*sources, after=after)
        compare(f'a step of the "once" order, 10^7 samples, 100 clusters, {title}', our_time, "keyed", keyed)
    config = bench.config(size, QUANTILE)
    config["data_sampling"]["curriculum_learning"]["curriculum_metrics"]["rarity"]["easy"] = "high"
    high, low = per_step(ours(config, size), ours(bench.config(size, QUANTILE), size))
    compare('a keyed step under "easy": "high", with ties', high, '"low"', low)
    config = bench.config(large_size, QUANTILE, order="once")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        first, memory, _ = pool.submit(first_batch_and_memory, ours, config, large_size, bench.folder).result()
    row(
        f'"once", {large_size:,} samples: construction to first batch; memory',
        f"{duration(first)}; {memory:.0f} MB",
        "",
        "",
    )
    sampler = CurriculumSampler(config, large_size, BATCH)
    sampler.skip(5000)
    state, slower = sampler.state_dict(), bench.config(large_size, QUANTILE, order="once", ramp=20 * RAMP)
    for title, settings, times in (("a resume at step 5,000", config, 9), ("the same under a slower ramp", slower, 1)):
        row(title, duration(repeated(lambda s=settings: resume(s, large_size, state), times)), "", "")


def sorted_order(bench: Bench) -> None:
    size = 10**6
    noise = np.random.default_rng(0)
    config = sorted_pass("level", num_epochs=1000)
    for title, levels in (
        ("distinct scores", noise.permutation(size)),
        ("10 ties a score", noise.permutation(size) // 10),
    ):
        in_order = endless(CurriculumSampler(config, size, BATCH, scores={"level": levels}))
        our_time, keyed = per_step(in_order, ours(bench.config(size, PERCENTILE), size))
        compare(f"a step of sorted_pass, 10^6 samples, {title}", our_time, "keyed", keyed)


def mixtures(bench: Bench) -> None:
    size = 10**7
    for count, metrics in ((20, ()), (1000, ()), (20, (PERCENTILE,)), (1000, (PERCENTILE,))):
        config = bench.config(size, *metrics, ramp=100) if metrics else {"data_sampling": {}}
        config["data_sampling"]["mixture"] = {"weights": {f"s{number}": 1 + number % 7 for number in range(count)}}
        mixed = CurriculumSampler(config, size, BATCH, sources={f"s{n}": size // count for n in range(count)})
        our_time, keyed = per_step(endless(mixed), ours(bench.config(size, PERCENTILE), size))
        compare(f"a step of {count:,} sources{', each with 100 clusters' * bool(metrics)}", our_time, "keyed", keyed)
    for count in (20, 1000):
        sources = {f"s{number}": 10**9 // count for number in range(count)}
        saved = CurriculumSampler(None, None, BATCH, sources=sources)
        saved.skip(5000)

        def first_batch(state: dict | None, sources: dict = sources) -> None:
            fresh = CurriculumSampler(None, None, BATCH, sources=sources)
            if state is not None:
                fresh.load_state_dict(state)
            next(iter(fresh))

        times = (duration(repeated(partial(first_batch, state))) for state in (None, saved.state_dict()))
        row(f"{count:,} sources of 10^9 samples in all: first batch; resume", "; ".join(times), "", "")


def resume(config: dict, size: int, state: dict) -> None:
    fresh = CurriculumSampler(config, size, BATCH)
    fresh.load_state_dict(state, allow_changes=["schedule"] * (state["order"] == "once"))
    next(iter(fresh))


def two_metrics(bench: Bench, size: int, with_stock: bool) -> None:
    def whole_ramp(start: Callable) -> float:
        config = bench.config(size, PERCENTILE, VALUE)
        return cpu_seconds(lambda: run(start(config, size), RAMP))

    if with_stock:
        our_time = median(whole_ramp(ours) for _ in range(5))
        compare(f"two metrics, the whole ramp with set-up, {size:,} samples", our_time, "DeepSpeed", whole_ramp(stock))
        return
    config = bench.config(size, PERCENTILE, VALUE)
    for title in ("set-up", "set-up from the cache"):
        row(f"two metrics, {size:,} samples: {title}", duration(cpu_seconds(lambda: next(ours(config, size)))), "", "")
    batches = ours(config, size)
    next(batches)
    row("then the slowest of 2,000 steps", duration(max(run(batches, 1) for _ in range(2 * RAMP))), "", "")


def first_batch_and_memory(start: Callable, config: dict, size: int, folder: Path) -> tuple[float, float, float]:
    if start is stock:
        start_deepspeed(Path(tempfile.mkdtemp(dir=folder)))
    seconds = []

    def work() -> None:
        began = time.process_time()
        batches = start(config, size)
        next(batches)
        seconds.append(time.process_time() - began)
        run(batches, RAMP + 200)

    with quiet():
        growth = peak_growth(work)
    return seconds[0], growth, written_megabytes(config)


def start_up(bench: Bench, size: int) -> None:
    """Each in a new process, so that nothing is warm but the page cache."""
    results = []
    for start, order in ((ours, "keyed"), (ours, "deepspeed"), (stock, "keyed")):
        config = bench.config(size, PERCENTILE, order=order)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(first_batch_and_memory, start, config, size, bench.folder).result())
    keyed, same, theirs = results
    compare(f"one metric, {size:,} samples: construction to first batch", keyed[0], "DeepSpeed", theirs[0])
    for title, (_, memory, written) in (("the ramp's", keyed), ('in the "deepspeed" order:', same)):
        peer = f"DeepSpeed: {theirs[1]:.0f} MB, {theirs[2]:.0f} MB"
        row(f"{title} peak private memory, and bytes written", f"{memory:.0f} MB, {written:.0f} MB", peer, "")


def resuming(bench: Bench) -> None:
    for order, targets in (("keyed", (10, 10**6)), ("deepspeed", (10, 19_999))):
        config = bench.config(10**7, PERCENTILE, order=order)
        sampler = CurriculumSampler(config, 10**7, BATCH)
        for step in targets:
            skipped = step - sampler.curriculum_step
            skipping = cpu_seconds(lambda s=sampler, n=skipped: s.skip(n))
            state = sampler.state_dict()
            row(
                f"construction, load and first batch at step {step:,}, {order} order",
                duration(repeated(partial(resume, config, 10**7, state), 3)),
                "",
                "",
            )
        row(f"skip, per step, {order} order", duration(skipping / skipped), "", "")
        row(f"state_dict(), {order} order", duration(repeated(sampler.state_dict, 99)), "", "")


def overheads(bench: Bench) -> None:
    from torch.utils.data import DataLoader

    from curriculum_sampler import CurriculumLoader

    size, config = 10**7, bench.config(10**7, PERCENTILE)
    (one_rank,) = per_step(endless(CurriculumSampler(config, size, 64, 1, rank=500, world_size=1024)))
    row("a step of one rank among 1,024, global batch 65,536", duration(one_rank), "", "")
    wrapped = CurriculumLoader(range(size), CurriculumSampler(config, size, BATCH), collate_fn=len)
    plain = DataLoader(range(size), batch_sampler=CurriculumSampler(config, size, BATCH), collate_fn=len)
    our_time, plain_time = per_step(endless(wrapped), endless(plain))
    compare("a batch from CurriculumLoader", our_time, "DataLoader, same sampler", plain_time)


def scaling(bench: Bench, powers: range) -> None:
    for power in powers:
        size = 10**power
        config = bench.config(size, PERCENTILE)
        batches = ours(config, size)
        # A page of the index costs a fault the first time that this process touches it.
        (early,), (late,) = per_step(batches), per_step(batches, after=10_000)
        row(
            f"a step at 10^{power} samples, just after the ramp; 10,000 steps later",
            f"{duration(early)}; {duration(late)}",
            "",
            "",
        )
        if power > 7:
            shutil.rmtree(bench.folder / str(size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="add 10^8 and 10^9 samples: 45 GB of temporary files")
    large = parser.parse_args().large
    print_versions("numpy", "torch", "deepspeed")
    row("work", "ours", "peer", "times faster")
    row(*["---"] * 4)
    with tempfile.TemporaryDirectory() as folder, quiet():
        bench = Bench(Path(folder))
        start_deepspeed(bench.folder)
        steps(bench)
        once(bench, 10**8 if large else 10**7)
        sorted_order(bench)
        mixtures(bench)
        two_metrics(bench, 10**6, with_stock=True)
        two_metrics(bench, 10**8 if large else 10**7, with_stock=False)
        start_up(bench, 10**8 if large else 10**7)
        resuming(bench)
        overheads(bench)
        scaling(bench, range(6, 10 if large else 8))


if __name__ == "__main__":
    main()
