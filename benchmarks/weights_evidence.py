"""Does balancing help? Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), with its classes thinned out to 100 to 1.

The folder is that of Debian's package dataset-fashion-mnist. Learning rates are chosen on one half of the test set and
on other seeds. The other half is reported.
"""

import argparse
import gzip
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import print_versions, row
from torch.utils.data import BatchSampler, WeightedRandomSampler

from curriculum_sampler import CurriculumSampler, balanced, compare

STEPS = 1500
BATCH = 64
RATES = (0.0003, 0.001, 0.003, 0.01, 0.03)
TUNING_SEEDS = (100, 101)
SEEDS = 10
CONFIG = {"data_sampling": {"total_steps": STEPS}}
TORCHS = "WeightedRandomSampler"
POWERS = {"shuffle": 0, "balanced": 1, "balanced, power 0.5": 0.5, TORCHS: 1}
PAIRS = (("balanced", "shuffle"), ("balanced, power 0.5", "shuffle"), (TORCHS, "shuffle"), ("balanced", TORCHS))


class Images(NamedTuple):
    pixels: torch.Tensor
    labels: torch.Tensor

    def only(self, rows: object) -> "Images":
        return Images(self.pixels[rows], self.labels[rows])


def read(folder: Path, part: str) -> Images:
    def numbers(name: str, header_bytes: int) -> torch.Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    return Images(numbers("images-idx3", 16).reshape(-1, 784) / 255, numbers("labels-idx1", 8).long())


def with_long_tail(images: Images) -> Images:
    sizes = np.geomspace(6000, 60, 10).round().astype(int)
    return images.only(
        np.concatenate([np.flatnonzero(images.labels == each)[:size] for each, size in enumerate(sizes)])
    )


def balanced_accuracy(model: torch.nn.Module, images: Images) -> float:
    with torch.no_grad():
        is_right = model(images.pixels).argmax(1) == images.labels
    return float((images.labels.bincount(is_right.float()) / images.labels.bincount()).mean())


def trained(batches: Iterable, seed: int, rate: float, data: Images, test: Images) -> Iterator[tuple[int, float]]:
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for step, ids in enumerate(islice(batches, STEPS), 1):
        torch.nn.functional.cross_entropy(model(data.pixels[ids]), data.labels[ids]).backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
        if step % 50 == 0:
            yield step, balanced_accuracy(model, test)


def batches_of(arm: str, seed: int, labels: torch.Tensor) -> Iterable:
    weights = balanced(labels, POWERS[arm])
    if arm == TORCHS:
        generator = torch.Generator().manual_seed(seed)
        return BatchSampler(WeightedRandomSampler(weights, STEPS * BATCH, generator=generator), BATCH, False)
    sample_weights = None if arm == "shuffle" else weights
    return CurriculumSampler(CONFIG, len(labels), BATCH, seed=seed, sample_weights=sample_weights).until_done()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("/usr/share/datasets/fashion-mnist"))
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    print_versions("numpy", "torch")
    data = with_long_tail(read(folder, "train"))
    test = read(folder, "t10k")
    halves = {"tuning": test.only(slice(0, None, 2)), "reported": test.only(slice(1, None, 2))}

    @cache
    def curve(arm: str, seed: int, rate: float, half: str) -> list[tuple[int, float]]:
        return list(trained(batches_of(arm, seed, data.labels), seed, rate, data, halves[half]))

    def last_value(arm: str, rate: float) -> float:
        return np.mean([curve(arm, seed, rate, "tuning")[-1][1] for seed in TUNING_SEEDS])

    rates = {arm: max(RATES, key=lambda rate, arm=arm: last_value(arm, rate)) for arm in POWERS}
    row("arm", "against", "ends on", "the other ends on", "ends", "speedup", "verdict", "learning rates")
    for arm, other in PAIRS:

        def train(sampler: CurriculumSampler, seed: int, arm: str = arm, other: str = other) -> list:
            own = arm if sampler.arm == "curriculum" else other
            return curve(own, seed, rates[own], "reported")

        options = {"micro_batch_size": BATCH, "sample_weights": balanced(data.labels), "version": arm + other}
        result = compare(train, CONFIG, len(data.labels), SEEDS, higher_is_better=True, progress=False, **options)
        own, others = result["arms"]["curriculum"], result["arms"]["shuffle"]
        speedup = "{:.2f} ({:.2f} to {:.2f})".format(own["speedup"], *own["interval"])
        ends = [f"{each['last_value']:.2%}" for each in (own, others)]
        row(arm, other, *ends, own["ends"], speedup, own["verdict"], f"{rates[arm]}, {rates[other]}")


if __name__ == "__main__":
    main()
