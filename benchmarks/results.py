"""What `sample_results` costs at 10^6 prompts, and how full its steps are under a budget."""

import json
import logging
import statistics
import time
from itertools import islice

import numpy as np
from common import cpu_seconds, duration, print_versions, row

from curriculum_sampler import CurriculumSampler

SIZE = 10**6
PROMPTS = 512
GENERATIONS = 8
STEPS = 10_000
CONFIG = {"data_sampling": {"total_steps": STEPS + 100, "sample_results": {"enabled": True}}}


def new_sampler() -> CurriculumSampler:
    return CurriculumSampler(CONFIG, SIZE, PROMPTS * GENERATIONS, num_generations=GENERATIONS)


def timed_steps(sampler: CurriculumSampler) -> list[float]:
    """Each is a batch and its report."""
    draw = np.random.default_rng(0)
    chances = draw.beta(0.3, 0.3, SIZE)
    times = []
    while sampler.epoch < sampler.num_epochs:
        start = time.process_time()
        for rows in sampler:
            drawing = time.process_time() - start
            rewards = (draw.random(len(rows)) < chances[rows]).astype(np.float32)
            start = time.process_time()
            sampler.report_samples(rows, rewards)
            times.append(drawing + time.process_time() - start)
            start = time.process_time()
    return times


def saving(sampler: CurriculumSampler) -> None:
    texts = []
    save_time = cpu_seconds(lambda: texts.append(json.dumps(sampler.state_dict())))
    load_time = cpu_seconds(lambda: new_sampler().load_state_dict(json.loads(texts[0])))
    reported = SIZE - sampler.samples_by_result["unseen"]
    row(f"the state as JSON, per reported prompt ({reported:,})", f"{len(texts[0]) / reported:.1f} bytes")
    row("a save to JSON; a load from it", f"{duration(save_time)}; {duration(load_time)}")


def fill(cost: str, accumulation: int) -> str:
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 100_000).astype(int).clip(1, 2048)
    budget = {"enabled": True, "max_tokens": 4096, "cost": cost}
    config = {"data_sampling": {**CONFIG["data_sampling"], "dynamic_batching": budget}}
    sampler = CurriculumSampler(config, len(lengths), None, accumulation, lengths=lengths)
    return f"{statistics.mean(int(lengths[ids].sum()) / 4096 for ids in islice(sampler, 800)):.0%}"


if __name__ == "__main__":
    logging.getLogger("curriculum_sampler").setLevel(logging.ERROR)
    print_versions("numpy")
    row("work", "ours")
    row("---", "---")
    measured = new_sampler()
    seconds = timed_steps(measured)
    early, late = (duration(statistics.median(seconds[step : step + 100])) for step in (10, STEPS))
    row("a step of 512 prompts with the report of its 4,096 rows: from step 10; from step 10,000", f"{early}; {late}")
    saving(measured)
    for kind in ("packed", "padded"):
        row(f"real tokens over a {kind} budget, with 1; 16 micro-batches a step", f"{fill(kind, 1)}; {fill(kind, 16)}")
