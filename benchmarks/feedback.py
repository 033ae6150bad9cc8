"""What feedback costs: a report alone and on two gloo ranks, and a loader that has to read again."""

import logging
import tempfile
import time
from itertools import islice

import numpy as np
import torch
from common import duration, print_versions, row

from curriculum_sampler import CurriculumLoader, CurriculumSampler

SIZE, CALLS = 10**6, 2000
LEVEL = {"difficulty_type": "quantile", "min_difficulty": 0.05, "max_difficulty": 1, "schedule_type": "adaptive"}
LEVEL["schedule_config"] = {"target": 0.5, "gain": 0.3, "difficulty_step": 0.05}


def paced(batch: int, delay: int = 2) -> CurriculumSampler:
    learning = {"enabled": True, "curriculum_metrics": {"level": LEVEL}}
    sampling = {"enabled": True, "feedback_delay": delay, "curriculum_learning": learning}
    scores = {"level": np.random.default_rng(0).random(SIZE)}
    return CurriculumSampler({"enabled": True, "data_sampling": sampling}, SIZE, batch, scores=scores)


def reports(rank: int = 0, folder: str | None = None) -> None:
    if folder is not None:
        torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
    next(iter(sampler := paced(1024)))
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        sampler.report({"level": 0.5})
        times.append(time.perf_counter() - start)
    if rank == 0:
        row(
            "a report on two ranks over gloo" if folder else "a report with no process group",
            duration(np.median(times)),
        )


class Slow:
    def __len__(self) -> int:
        return SIZE

    def __getitem__(self, sample: int) -> int:
        time.sleep(0.001)
        return sample


def reading_again(delay: int) -> None:
    loader, rewards = CurriculumLoader(Slow(), paced(8, delay), num_workers=4), np.random.default_rng(0)
    next(batches := iter(loader))
    start = time.perf_counter()
    for _ in islice(batches, 300):
        loader.report({"level": rewards.random()})
    row(f"the wait for a batch, feedback_delay {delay}", duration((time.perf_counter() - start) / 300))


if __name__ == "__main__":
    logging.getLogger("curriculum_sampler").setLevel(logging.ERROR)
    print_versions("numpy", "torch")
    reports()
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(reports, (scratch,), 2)
    for steps in (2, 9):
        reading_again(steps)
