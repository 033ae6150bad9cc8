"""Does a curriculum help this run? The same training on several seeds, beside a shuffle and two controls."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np

from curriculum_sampler.config.settings import ConfigLike
from curriculum_sampler.config.values import MAX_SEED
from curriculum_sampler.errors import ConfigError, require, show, whole_number
from curriculum_sampler.pool.curriculum import ScheduleFunctions
from curriculum_sampler.report.compare.arms import Arms
from curriculum_sampler.report.compare.runs import Points, Runs, Train
from curriculum_sampler.report.compare.speedup import CONFIDENCE, judge, statistics
from curriculum_sampler.report.plot import check_plot_path, draw_comparison
from curriculum_sampler.report.table import print_table
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.messages import Messenger, logger
from curriculum_sampler.support.progress_bars import progress_bar

_FEWEST_SEEDS, _MOST_SEEDS = 3, 10_000


def compare(
    train: Train,
    config: ConfigLike,
    num_samples: int | None = None,
    seeds: int | Iterable[int] = 5,
    *,
    higher_is_better: bool = False,
    folder: PathLike | None = None,
    plot: PathLike | None = None,
    baseline: ConfigLike = None,
    schedules: ScheduleFunctions | None = None,
    progress: bool = True,
    **sampler_arguments: Any,
) -> dict[str, Any]:
    """Train under "curriculum", "shuffle", "random scores" and "reversed", and say if the curriculum is faster.

    Args:
        train: `train(sampler, seed)` trains a new model, and yields (cost so far, validation value) pairs.
        seeds: How many, from 0, or which.
        folder: Keeps each finished run, so that a comparison that was killed goes on. It does not know your `train`.
        plot: A .png or .svg for the curves.
        baseline: The config of "shuffle". By default it is `config` without its metrics.
        schedules: Functions for `custom` schedules.
        progress: Whether to show a progress bar and print the table.
    """
    listed, speaks = _seed_list(seeds), progress and Messenger().speaks
    if not callable(train):
        raise ConfigError(f"train is {show(train)}.", "Give a function of the sampler and the seed.")
    statistics()
    if plot is not None:
        check_plot_path(plot)
        require("matplotlib", "compare", "plot=")
    with _each_warning_once():
        arms, runs = Arms(config, num_samples, baseline, schedules, sampler_arguments), Runs(train, folder)
        for arm in arms.names:  # so that none fails after hours of training
            arms.sampler(arm, listed[0])
        curves: dict[str, list[Points]] = {arm: [] for arm in arms.names}
        try:
            for seed, arm in progress_bar("Comparing", "runs", speaks, iterable=[*product(listed, arms.names)]):
                curves[arm].append(runs.curve(arms.sampler(arm, seed), seed))
        except ConfigError as error:
            raise ConfigError(error.cause, f"{error.remedy} {runs.rescue()}".strip()) from error
        except BaseException:
            if kept := runs.rescue():
                Messenger().warn(kept)
            raise
    result = _result(curves, listed, higher_is_better)
    if speaks:
        _print(result)
    if plot is not None and Messenger().speaks:
        try:
            draw_comparison(result, plot)
        except ConfigError as error:  # the result is worth more than its picture
            Messenger().warn(str(error))
    return result


def _seed_list(seeds: int | Iterable[int]) -> list[int]:
    given = seeds if isinstance(seeds, Iterable) else range(whole_number("seeds", seeds, 0, _MOST_SEEDS))
    listed = list(dict.fromkeys(whole_number("A seed", seed, 0, MAX_SEED - 1) for seed in given))
    if len(listed) < _FEWEST_SEEDS:
        raise ConfigError(
            f"seeds is {show(seeds)}, which is too few for a verdict.",
            f"Give {_FEWEST_SEEDS} different seeds or more; 5 tell much more.",
        )
    return listed


@contextmanager
def _each_warning_once() -> Iterator[None]:
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(said)
        said.add(record.getMessage())
        return len(said) > count

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def _result(curves: dict[str, list[Points]], seeds: list[int], higher_is_better: bool) -> dict[str, Any]:
    falling = {
        arm: [np.array(each) * (1, -1 if higher_is_better else 1) for each in own] for arm, own in curves.items()
    }
    arms = {
        arm: judge(falling[arm], falling["shuffle"])
        | {"last_value": float(np.mean([each[-1][1] for each in own])), "curves": own}
        for arm, own in curves.items()
    }
    return {
        "verdict": arms["curriculum"]["verdict"],
        "seeds": seeds,
        "higher_is_better": higher_is_better,
        "arms": arms,
    }


def _print(result: dict[str, Any]) -> None:
    rows: list[list[object]] = [["arm", "speedup", f"{CONFIDENCE:.0%} interval", "got there", "ends on", "verdict"]]
    for name, arm in result["arms"].items():
        (low, high), reached = arm["interval"], f"{arm['reached']} of {len(result['seeds'])}"
        figures = [f"{arm['speedup']:.2f}x", f"{low:.2f} to {high:.2f}", reached, f"{arm['last_value']:.4g}"]
        rows.append([name, *figures, arm["verdict"]] if name != "shuffle" else [name, "", "", "", figures[-1], ""])
    print_table(rows)
    curriculum, control = result["arms"]["curriculum"], result["arms"].get("random scores", {})
    print(f"\nThe cost to reach what the shuffle ends on, curriculum against shuffle: {result['verdict']}.")
    if curriculum["ends"] in ("better", "worse"):
        print(f"The curriculum ends on a {curriculum['ends']} value.")
    if result["verdict"] == control.get("verdict") == "faster":
        print("Random scores are faster too, so some of the gain is not from your scores.")
