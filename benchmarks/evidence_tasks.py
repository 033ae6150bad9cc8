"""The tasks of docs/evidence.md. Each has a config, the sampler's arguments, and a training run at a learning rate."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from real_text import LanguageModel, functions
from sklearn.datasets import load_digits

from curriculum_sampler import CurriculumSampler


@dataclass
class Task:
    run: Callable[[CurriculumSampler, int, float], Iterator[tuple[float, float]]]
    config: dict
    arguments: dict
    rates: tuple[float, ...]
    cost: str = "steps"
    value: str = "accuracy"
    options: dict = field(default_factory=lambda: {"higher_is_better": True})
    tuning_seeds: tuple[int, ...] = (100, 101)
    runs_to_its_end: bool = True  # else it stops at a goal


def batches(sampler: CurriculumSampler) -> Iterator[tuple[int, list[int]]]:
    while sampler.epoch < sampler.num_epochs:
        for ids in sampler:
            yield sampler.curriculum_step, ids


def curriculum(steps: int, **metric: object) -> dict:
    learning = {"enabled": True, "curriculum_metrics": {"score": metric}}
    return {"enabled": True, "data_sampling": {"enabled": True, "total_steps": steps, "curriculum_learning": learning}}


def ramp(steps: int, start: float, end: float, length: str) -> dict:
    schedule = {"total_curriculum_step": length, "difficulty_step": 0.02}
    bounds = {"min_difficulty": start, "max_difficulty": end}
    return curriculum(
        steps, difficulty_type="quantile", schedule_type="fixed_linear", schedule_config=schedule, **bounds
    )


def network(inputs: int, width: int, outputs: int, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(inputs, width), torch.nn.ReLU(), torch.nn.Linear(width, outputs))


def learn(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def classifier(inputs, labels, test_inputs, test_labels, width: int, every: int, enough: float = 2) -> Callable:
    def run(sampler: CurriculumSampler, seed: int, rate: float) -> Iterator[tuple[float, float]]:
        model = network(inputs.shape[1], width, int(labels.max()) + 1, seed)
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        for step, ids in batches(sampler):
            rows = torch.tensor(ids)
            if enough > 1:  # so the run has a known end, and its rate falls to 0 there
                optimizer.param_groups[0]["lr"] = rate * (1 - (step - 1) / sampler.total_steps)
            learn(optimizer, torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows]))
            if step % every == 0:
                with torch.no_grad():
                    accuracy = (model(test_inputs).argmax(1) == test_labels).float().mean().item()
                yield step, min(accuracy, enough)
                if accuracy >= enough:
                    return

    return run


def digits(wrong_share: float, config: dict | None = None, batch: int = 32) -> Task:
    """1,200 images to train on and 597 with true labels to test on. A first model's loss is the score."""
    data, draw = load_digits(), np.random.default_rng(0)
    order = draw.permutation(len(data.target))
    images, truth = torch.tensor(data.data[order] / 16).float(), torch.tensor(data.target[order])
    labels, wrong = truth[:1200].clone(), draw.permutation(1200)[: int(1200 * wrong_share)]
    labels[wrong] = (labels[wrong] + torch.tensor(draw.integers(1, 10, len(wrong)))) % 10
    first = network(64, 64, 10, 999)
    optimizer = torch.optim.Adam(first.parameters(), 0.003)
    for _, ids in batches(CurriculumSampler(None, 1200, 32, total_steps=300)):
        learn(optimizer, torch.nn.functional.cross_entropy(first(images[ids]), labels[ids]))
    losses = torch.nn.functional.cross_entropy(first(images[:1200]), labels, reduction="none").detach()
    run = classifier(images[:1200], labels, images[1200:], truth[1200:], 128, 5)
    arguments = {"num_samples": 1200, "micro_batch_size": batch, "scores": {"score": losses}}
    return Task(
        run, config or ramp(400, 0.4, 0.6, "100%"), arguments, (0.003, 0.01, 0.03, 0.1), tuning_seeds=(100, 101, 102)
    )


def parity(bits: int = 32, relevant: int = 6, steps: int = 8000) -> Task:
    """The parity of a few of the bits. A fiftieth of the training strings have few set bits."""
    generator = torch.Generator().manual_seed(0)
    density = torch.where(torch.arange(42_000) < 800, 0.05, 0.5)[:, None]
    strings = (torch.rand(42_000, bits, generator=generator) < density).long()
    inputs, labels = 1.0 - 2 * strings, strings[:, :relevant].sum(1) % 2
    run = classifier(inputs[:40_000], labels[:40_000], inputs[40_000:], labels[40_000:], 128, 50, 0.95)
    config = curriculum(
        steps,
        difficulty_type="quantile",
        min_difficulty=0.02,
        max_difficulty=1,
        schedule_type="fixed_discrete",
        schedule_config={"difficulty": [0.02, 1], "max_step": [200]},
    )
    arguments = {"num_samples": 40_000, "micro_batch_size": 128, "scores": {"score": strings[:40_000].sum(1)}}
    return Task(run, config, arguments, (0.003, 0.01, 0.03, 0.1), runs_to_its_end=False)


@cache
def _text() -> tuple[list[list[int]], list[list[int]]]:
    rows = [each[:256] for each in functions(2000)]
    held_out = sorted(rows[::31], key=len)
    return [each for number, each in enumerate(rows) if number % 31], held_out


def language_model(config: dict | None) -> Task:
    """16 seconds under a budget of 1,024 padded tokens, against shuffled batches of 4, which may reach as many."""
    rows, held_out = _text()

    def run(sampler: CurriculumSampler, seed: int, rate: float) -> Iterator[tuple[float, float]]:
        torch.manual_seed(seed)
        model, spent, looks = LanguageModel(), 0.0, 0
        optimizer, start = torch.optim.AdamW(model.parameters(), rate, fused=True), time.process_time()
        for _, ids in batches(sampler):
            learn(optimizer, model([rows[sample] for sample in ids]) / (sampler.tokens_in_step - len(ids)))
            if (now := spent + time.process_time() - start) >= looks + 1:
                spent, looks = now, looks + 1
                with torch.no_grad():
                    total = sum(model(held_out[first : first + 10]) for first in range(0, len(held_out), 10))
                yield spent, total.item() / sum(len(each) - 1 for each in held_out)
                if looks == 16:
                    return
                start = time.process_time()

    config = config or {"data_efficiency": {"data_sampling": {"num_epochs": 99}}}
    config["data_efficiency"]["data_sampling"]["dynamic_batching"] = {"enabled": True, "max_tokens": 1024}
    lengths = list(map(len, rows))
    arguments = {"num_samples": len(rows), "micro_batch_size": 4, "lengths": lengths, "scores": {"score": lengths}}
    options = {"baseline": {"data_sampling": {"num_epochs": 99}}}
    return Task(run, config, arguments, (0.001, 0.002, 0.004, 0.008), "seconds", "loss", options, (100,))


def policy(longest: int = 16, symbols: int = 8, steps: int = 1500) -> Task:
    """Rewrite a string under a hidden cipher, a symbol at a time. The reward is 1 only if all of it is right."""
    generator, size = torch.Generator().manual_seed(0), 4000
    strings, cipher = torch.randint(symbols, (size + 400, longest), generator=generator), torch.arange(symbols).flip(0)
    # Most prompts are long, as in sets that are made to be hard.
    lengths = 1 + (longest * torch.rand(size + 400, generator=generator) ** 0.5).long()
    is_part = torch.arange(longest) < lengths[:, None]
    inputs = torch.cat([torch.eye(symbols)[strings], torch.eye(longest).expand(size + 400, -1, -1)], 2)

    def run(sampler: CurriculumSampler, seed: int, rate: float) -> Iterator[tuple[float, float]]:
        model = network(symbols + longest, 32, symbols, seed)
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        for step, ids in batches(sampler):
            chances = model(inputs[ids]).log_softmax(2)
            answers = chances.exp().flatten(0, 1).multinomial(8, True).view(len(ids), longest, 8)
            is_right = (answers == cipher[strings[ids]][..., None]) | ~is_part[ids][..., None]
            rewards, logs = is_right.all(1).float(), (chances.gather(2, answers) * is_part[ids][..., None]).sum(1)
            learn(optimizer, -((rewards - rewards.mean(1, True)) * logs).mean())
            sampler.report({"score": rewards.mean()})
            if step % 5 == 0:
                with torch.no_grad():
                    right = model(inputs[size:]).log_softmax(2).gather(2, cipher[strings[size:]][..., None])[..., 0]
                yield step, min(solved := (right * is_part[size:]).sum(1).exp().mean().item(), 0.9)
                if solved >= 0.9:
                    return

    schedule = {"target": 0.5, "gain": 1, "difficulty_step": 1}
    bounds = {"min_difficulty": 2, "max_difficulty": longest, "window": 4}
    config = curriculum(steps, difficulty_type="value", schedule_type="adaptive", schedule_config=schedule, **bounds)
    arguments = {"num_samples": size, "micro_batch_size": 16, "scores": {"score": lengths[:size]}}
    return Task(run, config, arguments, (0.003, 0.01, 0.03, 0.1), value="share solved", runs_to_its_end=False)
