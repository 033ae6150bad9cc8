"""Our sampler beside Grain's `MapDataset`: CPU time for a step of 1,024 ids, at 10^7 samples."""

from collections.abc import Iterator
from itertools import count

import grain
from common import print_versions, row
from sampler import BATCH, compare, endless, per_step

from curriculum_sampler import CurriculumSampler

SIZE = 10**7
SOURCES = 20


def steps_of(dataset: grain.MapDataset) -> Iterator:
    """It reads by index, which is quicker than Grain's iterator with its threads."""
    batches = dataset.batch(BATCH, batch_fn=list)
    return (batches[step] for step in count())


def shuffled(size: int, seed: int) -> grain.MapDataset:
    return grain.MapDataset.range(size).shuffle(seed).repeat()


def main() -> None:
    print_versions("numpy", "grain")
    row("work", "ours", "peer", "times faster")
    ours, theirs = per_step(endless(CurriculumSampler(None, SIZE, BATCH)), steps_of(shuffled(SIZE, 0)), after=10)
    compare("a step of a plain shuffle", ours, "Grain", theirs)

    weights = {f"s{number}": 1 + number % 7 for number in range(SOURCES)}
    config = {"data_sampling": {"mixture": {"weights": weights}}}
    sampler = CurriculumSampler(config, SIZE, BATCH, sources=dict.fromkeys(weights, SIZE // SOURCES))
    mixed = grain.MapDataset.mix([shuffled(SIZE // SOURCES, seed) for seed in range(SOURCES)], list(weights.values()))
    ours, theirs = per_step(endless(sampler), steps_of(mixed), after=10)
    compare(f"a step of {SOURCES} sources", ours, "Grain", theirs)


if __name__ == "__main__":
    main()
