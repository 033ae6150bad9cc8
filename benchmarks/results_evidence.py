"""Does `sample_results` save rollouts? The table of docs/evidence.md.

Every arm gets as many rollouts as the shuffle, and every rollout counts, also those that an arm throws away.
Finished runs are kept in the given folder, so a run that was killed goes on.
"""

import argparse
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import print_versions, row
from rl_tasks import (
    GENERATIONS,
    Groups,
    Learner,
    Pretrained,
    Simulated,
    pretrained_difficulties,
    simulated_difficulties,
)

from curriculum_sampler import CurriculumSampler, compare

PROMPTS = 8
MOST_TRIES = 10  # batches that DAPO may generate for one update
CORRELATION = 0.6  # of the noisy labels' ranks with the true ones
ENDLESS = {"enabled": True, "num_epochs": 10**6}


class Task(NamedTuple):
    learner: Callable[[int, int, float], Learner]
    difficulties: Callable[[int], np.ndarray]
    size: int
    passes: int
    rate: float
    seeds: range
    measurements: int


TASKS = {
    "simulation, one pass": Task(Simulated, simulated_difficulties, 4000, 1, 0.15, range(1, 9), 100),
    "simulation, 20 passes": Task(Simulated, simulated_difficulties, 200, 20, 0.15, range(1, 9), 100),
    "SmolLM2, one pass": Task(Pretrained, pretrained_difficulties, 1000, 1, 3e-5, range(1, 6), 12),
    "SmolLM2, 8 passes": Task(Pretrained, pretrained_difficulties, 200, 8, 3e-5, range(1, 6), 12),
}


class Arm(NamedTuple):
    keys: dict
    labels: str | None = None
    drops_equal_groups: bool = False


LEVEL = {
    "difficulty_type": "quantile",
    "min_difficulty": 0.1,
    "max_difficulty": 1,
    "window": 0.3,
    "schedule_type": "adaptive",
    "schedule_config": {"target": 0.5, "gain": 0.2, "difficulty_step": 0.05},
}
ADAPTIVE = {"curriculum_learning": {"enabled": True, "curriculum_metrics": {"level": LEVEL}}}
ARMS = {
    "sample results": Arm({"sample_results": {"enabled": True}}),
    "adaptive, true labels": Arm(ADAPTIVE, labels="true"),
    "adaptive, noisy labels": Arm(ADAPTIVE, labels="noisy"),
    "dropping equal groups": Arm({}, drops_equal_groups=True),
}


def labels_of(task: Task, kind: str, seed: int) -> np.ndarray:
    ranks = task.difficulties(task.size).argsort().argsort()
    standard = (ranks - ranks.mean()) / ranks.std()
    noise = np.random.default_rng([seed, 1]).normal(size=task.size)
    return standard if kind == "true" else CORRELATION * standard + np.sqrt(1 - CORRELATION**2) * noise


def generated(sampler: CurriculumSampler, learner: Learner) -> Iterator[Groups]:
    while True:
        for ids in sampler:
            groups = learner.roll_out(np.array(ids))
            sampler.report({"level": groups.rewards.mean()} if sampler.current_difficulties else {})
            sampler.report_samples(np.repeat(ids, GENERATIONS), groups.rewards.ravel())
            yield groups


def with_unequal_rewards(batches: Iterator[Groups]) -> tuple[Groups, int]:
    """As DAPO does: generate until a batch of such groups is full. Also the batches that this took."""
    kept = []
    for tries, groups in enumerate(batches, 1):
        is_unequal = groups.rewards.std(axis=1) > 0
        kept.append(Groups(*(column[is_unequal] for column in groups)))
        if sum(len(each.ids) for each in kept) >= PROMPTS or tries == MOST_TRIES:
            break
    columns = zip(*kept, strict=True)
    return Groups(*(np.concatenate(column)[:PROMPTS] for column in columns)), tries


def curve(task: Task, sampler: CurriculumSampler, seed: int, drops_equal: bool) -> Iterator[tuple[int, float]]:
    learner = task.learner(task.size, seed, task.rate)
    batches = generated(sampler, learner)
    most_batches = task.passes * task.size // PROMPTS
    spent = 0
    measurements = 0
    while spent < most_batches:
        groups, tries = with_unequal_rewards(batches) if drops_equal else (next(batches), 1)
        spent += tries
        if len(groups.ids):
            learner.learn(groups)
        if spent * task.measurements // most_batches > measurements:
            measurements = spent * task.measurements // most_batches
            yield spent * PROMPTS * GENERATIONS, learner.value()


def against_a_shuffle(task: Task, arm: Arm, folder: Path) -> dict:
    """The labels are drawn for each seed, so the runs make their own samplers, and `compare` judges the curves."""
    shuffle = {"enabled": True, "data_sampling": ENDLESS}

    def train(given: CurriculumSampler, seed: int) -> Iterator[tuple[int, float]]:
        if given.arm == "shuffle":
            return curve(task, given, seed, drops_equal=False)
        scores = None if arm.labels is None else {"level": labels_of(task, arm.labels, seed)}
        config = {"enabled": True, "data_sampling": ENDLESS | arm.keys}
        own = CurriculumSampler(config, task.size, PROMPTS, scores=scores, seed=seed)
        return curve(task, own, seed, arm.drops_equal_groups)

    # An epoch count of its own keeps each arm's runs apart in the folder, in which the shuffle's are shared.
    marked = {"enabled": True, "data_sampling": ENDLESS | {"num_epochs": 1 + list(ARMS.values()).index(arm)}}
    options = {"higher_is_better": True, "progress": False, "micro_batch_size": PROMPTS}
    return compare(train, marked, task.size, task.seeds, baseline=shuffle, folder=folder, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a part of the names of the tasks to run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("curriculum_sampler").setLevel(logging.ERROR)
    print_versions("numpy", "torch", "transformers")
    row("task", "arm", "verdict", "speedup", "ends on; shuffle")
    row(*["---"] * 5)
    for title, task in TASKS.items():
        for name, arm in ARMS.items() if arguments.only in title else ():
            arms = against_a_shuffle(task, arm, arguments.folder / title)["arms"]
            own = arms["curriculum"]
            speedup = "{:.2f} ({:.2f} to {:.2f})".format(own["speedup"], *own["interval"])
            row(title, name, own["verdict"], speedup, f"{own['last_value']:.1%}; {arms['shuffle']['last_value']:.1%}")


if __name__ == "__main__":
    main()
