"""When a curriculum helps: the table and the plot of docs/evidence.md, on two cores.

Each arm gets the learning rate whose curve is best on average, on seeds that are not reported.
Finished runs are kept in the given folder, so a run that was killed goes on.
"""

import argparse
import json
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import print_versions, row
from evidence_tasks import Task, digits, language_model, parity, policy
from matplotlib.figure import Figure

from curriculum_sampler import compare, one_pass
from curriculum_sampler.report.compare.arms import Arms
from curriculum_sampler.report.compare.plot import draw_curves

# By family, whose tasks share their shuffle. Those in seconds do not, since a machine's speed drifts.
TASKS = {
    "budget": {"language model: budget alone": partial(language_model, None)},
    "short first": {
        "language model: budget, short first": partial(
            language_model, one_pass("score", start=0.1, ramp=100, num_epochs=99)
        ),
    },
    "parity": {"parity, few set bits first": parity},
    "policy": {"sparse reward, adaptive": policy},
    "noisy": {"digits, 40% wrong labels": partial(digits, 0.4)},
    "clean": {"digits, clean labels": partial(digits, 0)},
    **{
        f"one pass, {labels}": {
            f"one pass, {labels}: from {start:.0%}, ramp {ramp}": partial(
                digits, wrong, one_pass("score", start=start, ramp=ramp), 8
            )
            for start, ramp in ((0.5, "20%"), (0.1, "40%"))
        }
        for labels, wrong in (("40% wrong", 0.4), ("clean", 0))
    },
}


def best_rate(task: Task, arms: Arms, arm: str) -> float:
    curves = [
        [np.array([*task.run(arms.sampler(arm, seed), seed, rate)]).T for seed in task.tuning_seeds]
        for rate in task.rates
    ]
    costs = np.linspace(0, max(curve[0, -1] for each in curves for curve in each), 200)
    # The second half of the run, so that a quick start does not win over a good end.
    costs = costs[100:] if task.runs_to_its_end else costs
    means = [np.mean([np.interp(costs, *curve) for curve in each]) for each in curves]
    return task.rates[(np.argmax if task.options.get("higher_is_better") else np.argmin)(means)]


def run_family(family: str, folder: Path) -> dict[str, dict]:
    torch.set_num_threads(1)
    logging.getLogger("curriculum_sampler").setLevel(logging.ERROR)
    (folder := folder / family).mkdir(parents=True, exist_ok=True)
    results, kept = {}, folder / "rates.json"
    known = json.loads(kept.read_text()) if kept.exists() else {}
    for title, make in TASKS[family].items():
        task = make()
        arguments = dict(task.arguments)
        arms, rates = Arms(task.config, arguments.pop("num_samples"), task.options.get("baseline"), None, arguments), {}
        for arm in arms.names:
            key = arm if arm == "shuffle" else f"{title}, {arm}"
            rates[arm] = known[key] = known.get(key) or best_rate(task, arms, arm)
            kept.write_text(json.dumps(known))

        def train(sampler, seed: int, task: Task = task, rates: dict = rates):
            return task.run(sampler, seed, rates[sampler.arm])

        result = compare(train, task.config, folder=folder, progress=False, **task.arguments, **task.options)
        results[title] = result | {"rates": rates, "labels": (task.cost, task.value)}
    return results


def print_row(title: str, result: dict) -> None:
    def speedup(name: str) -> str:
        arm = result["arms"].get(name)
        return "" if arm is None else "{:.2f} ({:.2f} to {:.2f})".format(arm["speedup"], *arm["interval"])

    ends = "; ".join(f"{result['arms'][name]['last_value']:.3f}" for name in ("curriculum", "shuffle"))
    reached, rates = f"{result['arms']['curriculum']['reached']} of 5", ", ".join(map(str, result["rates"].values()))
    row(
        title,
        result["verdict"],
        speedup("curriculum"),
        reached,
        speedup("random scores"),
        speedup("reversed"),
        ends,
        rates,
    )


def draw(results: dict[str, dict], path: Path) -> None:
    figure = Figure(figsize=(13, 7), layout="constrained")
    for axes, (title, result) in zip(figure.subplots(2, 3).T.flat, results.items(), strict=False):
        draw_curves(axes, result)
        cost, value = result["labels"]
        axes.set(title=title, xlabel=cost, ylabel=value)
        axes.spines[["top", "right"]].set_visible(False)
        if title.startswith("digits"):
            axes.set_ylim(0.8, 1)
        elif cost == "steps":
            axes.set_xlim(0, 2 * max(each[-1][0] for each in result["arms"]["shuffle"]["curves"]))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print_versions("numpy", "torch", "scipy", "scikit-learn")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = {
            title: result
            for each in pool.map(partial(run_family, folder=folder), TASKS)
            for title, result in each.items()
        }
    row("task", "verdict", "speedup", "got there", "random scores", "reversed", "ends on; shuffle", "learning rates")
    row(*["---"] * 8)
    for title, result in results.items():
        print_row(title, result)
    draw(results, Path(__file__).parent.parent / "docs" / "evidence.png")


if __name__ == "__main__":
    main()
