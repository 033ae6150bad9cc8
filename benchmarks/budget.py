"""The token budget: how full its batches are, what they cost to make, and what they gain in training."""

import argparse
import math
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
from common import cpu_seconds, duration, print_versions, quiet, row
from real_text import LONGEST, LanguageModel, functions

from curriculum_sampler import CurriculumSampler

BUDGET = 4096


def log_normal(size: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(math.log(100), 0.9, size).round().clip(1, 1024).astype(np.uint16)


def sampler_of(lengths: np.ndarray, cost: str, per_step: int = 1, budget: int = BUDGET) -> CurriculumSampler:
    config = {"data_sampling": {"dynamic_batching": {"enabled": True, "max_tokens": budget, "cost": cost}}}
    return CurriculumSampler(config, len(lengths), gradient_accumulation_steps=per_step, lengths=lengths)


def fullness() -> None:
    lengths = log_normal(30_000).astype(np.int64)
    row("cost, micro-batches a step", "budget used", "real", "mean length by quarter", "lag-1 correlation", "a sample")
    for cost, per_step in (("packed", 1), ("packed", 8), ("padded", 1), ("padded", 8)):
        sampler = sampler_of(lengths, cost, per_step)
        epoch = list(sampler)
        padded = sum(len(batch) * lengths[batch].max() for batch in epoch)
        quarters = np.array_split(lengths[np.concatenate(epoch)], 4)
        means = [lengths[np.concatenate(epoch[at : at + per_step])].mean() for at in range(0, len(epoch), per_step)]
        row(
            f"{cost}, {per_step}",
            f"{lengths.sum() / len(epoch) / BUDGET:.2%}",
            f"{lengths.sum() / padded:.1%}" if cost == "padded" else "all",
            ", ".join(f"{part.mean():.0f}" for part in quarters),
            f"{np.corrcoef(means[1:], means[:-1])[0, 1]:+.2f}",
            duration(median(cpu_seconds(lambda s=sampler: list(s)) for _ in range(9)) / len(lengths)),
        )


def plans() -> dict[str, dict]:
    """The keys of data_sampling, for runs of one epoch. Those with "%" know their length, and the others do not."""

    def curriculum(order: str, schedule_type: str, window: float | None = None, **schedule: object) -> dict:
        metric = {"difficulty_type": "quantile", "min_difficulty": 0.1, "max_difficulty": 1, "window": window}
        metric |= {"schedule_type": schedule_type, "schedule_config": {"difficulty_step": 0.01, **schedule}}
        return {"curriculum_learning": {"enabled": True, "order": order, "curriculum_metrics": {"score": metric}}}

    sources = {"a": {"num_samples": 60_000}, "b": {"num_samples": 40_000}}
    ramp = {"from_step": "10%", "ramp_steps": "80%", "weights": {"a": 1, "b": 9}}
    return {
        "still: a plain shuffle": {},
        "still: a mixture": {"mixture": {"sources": sources, "weights": {"a": 1, "b": 1}}},
        "a ramp over 80%": curriculum("keyed", "fixed_linear", total_curriculum_step="80%"),
        "a ramp over 3,000 steps": curriculum("keyed", "fixed_linear", total_curriculum_step=3000),
        'the same, under "once"': curriculum("once", "fixed_linear", total_curriculum_step=3000),
        "the same, keyed with a window": curriculum("keyed", "fixed_linear", 0.3, total_curriculum_step=3000),
        'an anneal under "once"': curriculum("once", "piecewise_linear", step=["50%", "100%"], difficulty=[1, 0.2]),
        "a mix that ramps": {"mixture": {"sources": sources, "weights": {"a": 9, "b": 1}, "stages": [ramp]}},
        "set_weights at every step": {"mixture": {"sources": sources}},
        "an adaptive level on random rewards": curriculum("keyed", "adaptive", 0.3, target=0.5, gain=0.1),
    }


def fullness_under_plans() -> None:
    lengths = log_normal(100_000).astype(np.int64)
    row("plan", "packed: budget used", "padded: real", "padded: budget used", "a step, packed", "a step, padded")
    for title, keys in plans().items():
        packed, packed_seconds = follow(title, keys, "packed", lengths)
        padded, padded_seconds = follow(title, keys, "padded", lengths)
        padded_tokens = lengths[np.concatenate(padded)].sum()
        row(
            title,
            f"{lengths[np.concatenate(packed)].sum() / len(packed) / BUDGET:.2%}",
            f"{padded_tokens / sum(len(batch) * lengths[batch].max() for batch in padded):.1%}",
            f"{padded_tokens / len(padded) / BUDGET:.1%}",
            duration(packed_seconds / len(packed)),
            duration(padded_seconds / len(padded)),
        )


def follow(title: str, keys: dict, cost: str, lengths: np.ndarray) -> tuple[list[list[int]], float]:
    """An epoch's batches, and the time that they took."""
    noise = np.random.default_rng(1)
    budget = {"enabled": True, "max_tokens": BUDGET, "cost": cost}
    config = {"enabled": True, "data_sampling": {"enabled": True, "num_epochs": 1, "dynamic_batching": budget, **keys}}
    sampler = CurriculumSampler(config, len(lengths), lengths=lengths, scores={"score": noise.random(len(lengths))})
    epoch = []

    def run() -> None:
        for batch in sampler:
            epoch.append(batch)
            if "adaptive" in title:
                sampler.report({"score": noise.random()})
            if "set_weights" in title:
                sampler.set_weights({"a": noise.random(), "b": noise.random()})

    return epoch, cpu_seconds(run)


def against_deepspeed() -> None:
    with quiet():
        from deepspeed.runtime.data_pipeline.data_sampling.variable_batch_size_and_lr import batch_by_seqlens

    lengths = log_normal(2000)
    ours = median(cpu_seconds(lambda: list(sampler_of(lengths, "packed"))) for _ in range(9))
    theirs = cpu_seconds(lambda: batch_by_seqlens(lengths.tolist(), BUDGET))
    row("2,000 samples, with construction", duration(ours), f"DeepSpeed: {duration(theirs)}", f"{theirs / ours:.0f}")


def start_up(size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "lengths.npy"), np.resize(log_normal(10**6), size))
        for title, lengths in (("in memory", np.load(path)), ("mapped", np.load(path, mmap_mode="r"))):
            sampler = sampler_of(lengths, "packed", 8)
            sampler.skip(100)

            def first_batch(state: dict | None, lengths: np.ndarray = lengths) -> None:
                fresh = sampler_of(lengths, "packed", 8)
                if state is not None:
                    fresh.load_state_dict(state)
                next(iter(fresh))

            times = (cpu_seconds(lambda s=state: first_batch(s)) for state in (None, sampler.state_dict()))
            row(f"{size:,} lengths {title}: first batch; resume", "; ".join(map(duration, times)))


def training() -> None:
    """Every kind of batch may reach the same padded size, so all need the same memory."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    rows, size = functions(3000), BUDGET // LONGEST
    lengths = np.array([len(each) for each in rows])
    grouped = iter(LengthGroupedSampler(size, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0)))
    kinds: dict[str, Iterable[list[int]]] = {
        f"fixed batches of {size}": CurriculumSampler(None, len(rows), size),
        "the same, with group_by_length": iter(lambda: list(islice(grouped, size)), []),
        f"a budget of {BUDGET:,}": sampler_of(lengths, "padded"),
    }
    row(
        f"an epoch of {len(rows):,} functions, {lengths.mean():.0f} tokens each",
        "steps",
        "real",
        "real tokens a second",
    )
    for title, source in kinds.items():
        model, epoch = LanguageModel(), list(source)
        optimizer = torch.optim.AdamW(model.parameters())

        def train(model: LanguageModel = model, optimizer: torch.optim.AdamW = optimizer, epoch: list = epoch) -> None:
            for batch in epoch:
                (model([rows[sample] for sample in batch]) / lengths[batch].sum()).backward()
                optimizer.step()
                optimizer.zero_grad()

        real = lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in epoch)
        row(title, len(epoch), f"{real:.1%}", f"{lengths.sum() / cpu_seconds(train):,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="start up on 10^8 samples")
    large = parser.parse_args().large
    print_versions("numpy", "torch", "deepspeed", "transformers")
    torch.set_num_threads(1)
    fullness()
    fullness_under_plans()
    against_deepspeed()
    start_up(10**8 if large else 10**7)
    training()


if __name__ == "__main__":
    main()
