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
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.report.compare.arms import Arms
from curriculum_sampler.report.compare.plot import draw_comparison
from curriculum_sampler.report.compare.runs import Points, Runs, Train
from curriculum_sampler.report.compare.speedup import CONFIDENCE, Curve, judge, statistics
from curriculum_sampler.report.plot import check_plot_path
from curriculum_sampler.report.table import print_table
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.messages import Messenger, logger
from curriculum_sampler.support.progress_bars import progress_bar

_FEWEST_SEEDS = 3
_MOST_SEEDS = 10_000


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
    version: str | None = None,
    **sampler_arguments: Any,
) -> dict[str, Any]:
    """Train under "curriculum", "shuffle", "random scores" and "reversed", and say if the curriculum is faster.

    Args:
        train: `train(sampler, seed)` trains a new model, and yields (cost so far, validation value) pairs.
        seeds: How many, from 0, or which.
        folder: Keeps each finished run, so that a comparison that was killed goes on. A run is made again if
            `train`, or a value that it uses, has changed.
        plot: A .png or .svg for the curves.
        baseline: The config of "shuffle". By default it is `config` without its metrics. That arm's
            `sample_weights` are all equal.
        schedules: Functions for `custom` schedules.
        progress: Whether to show a progress bar and print the table.
        version: Names `train` in `folder`, in place of a digest of its code and values.
    """
    seed_list = _seed_list(seeds)
    speaks = progress and Messenger().speaks
    if not callable(train):
        raise ConfigError(f"train is {show(train)}.", "Give a function of the sampler and the seed.")
    statistics()  # so that a missing SciPy is noticed before the training
    if plot is not None:
        check_plot_path(plot)
        require("matplotlib", "compare", "plot=")
    with _each_warning_once():
        arms = Arms(config, num_samples, baseline, schedules, sampler_arguments)
        curves = _train_all(arms, Runs(train, folder, version), seed_list, speaks)
    result = _result(curves, seed_list, higher_is_better)
    if speaks:
        _print(result)
    if plot is not None and Messenger().speaks:
        try:
            draw_comparison(result, plot)
        except ConfigError as error:  # the result is worth more than its picture
            Messenger().warn(str(error))
    return result


def _train_all(arms: Arms, runs: Runs, seeds: list[int], shows_progress: bool) -> dict[str, list[Points]]:
    """Train each arm on each seed, and give the curves. After a failure, the finished ones are saved."""
    for arm in arms.names:  # so that none fails after hours of training
        arms.sampler(arm, seeds[0])
    curves: dict[str, list[Points]] = {arm: [] for arm in arms.names}
    seeds_and_arms = list(product(seeds, arms.names))
    try:
        for seed, arm in progress_bar("Comparing", "runs", shows_progress, iterable=seeds_and_arms):
            curves[arm].append(runs.curve(arms.sampler(arm, seed), seed))
    except ConfigError as error:
        raise ConfigError(error.cause, f"{error.remedy} {runs.rescue()}".strip()) from error
    except BaseException:
        where_kept = runs.rescue()
        if where_kept:
            Messenger().warn(where_kept)
        raise
    runs.close()
    return curves


def _seed_list(seeds: int | Iterable[int]) -> list[int]:
    given = seeds if isinstance(seeds, Iterable) else range(whole_number("seeds", seeds, 0, _MOST_SEEDS))
    checked = [whole_number("A seed", seed, 0, MAX_SEED - 1) for seed in given]
    distinct = list(dict.fromkeys(checked))
    if len(distinct) < _FEWEST_SEEDS:
        raise ConfigError(
            f"seeds is {show(seeds)}, which is too few for a verdict.",
            f"Give {_FEWEST_SEEDS} different seeds or more; 5 tell much more.",
        )
    return distinct


@contextmanager
def _each_warning_once() -> Iterator[None]:
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if message in said:
            return False
        said.add(message)
        return True

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def _result(curves: dict[str, list[Points]], seeds: list[int], higher_is_better: bool) -> dict[str, Any]:
    shuffle = _lower_is_better(curves["shuffle"], higher_is_better)
    arms = {}
    for arm, own in curves.items():
        last_points = [points[-1] for points in own]
        last_value = float(np.mean([value for _, value in last_points]))
        judged = judge(_lower_is_better(own, higher_is_better), shuffle)
        arms[arm] = judged | {"last_value": last_value, "curves": own}
    return {
        "verdict": arms["curriculum"]["verdict"],
        "seeds": seeds,
        "higher_is_better": higher_is_better,
        "arms": arms,
    }


def _lower_is_better(curves: list[Points], higher_is_better: bool) -> list[Curve]:
    """Give the curves as `judge` takes them."""
    value_sign = -1 if higher_is_better else 1
    return [np.array(points) * (1, value_sign) for points in curves]


def _row(name: str, arm: dict[str, Any], seed_count: int) -> list[str]:
    last_value = f"{arm['last_value']:.4g}"
    if name == "shuffle":  # what the others are measured against
        return [name, "", "", "", last_value, ""]
    low, high = arm["interval"]
    reached = f"{arm['reached']} of {seed_count}"
    return [name, f"{arm['speedup']:.2f}x", f"{low:.2f} to {high:.2f}", reached, last_value, arm["verdict"]]


def _print(result: dict[str, Any]) -> None:
    header = ["arm", "speedup", f"{CONFIDENCE:.0%} interval", "got there", "ends on", "verdict"]
    rows = [_row(name, arm, len(result["seeds"])) for name, arm in result["arms"].items()]
    print_table([header, *rows])
    curriculum = result["arms"]["curriculum"]
    control = result["arms"].get("random scores", {})
    print(f"\nThe cost to reach what the shuffle ends on, curriculum against shuffle: {result['verdict']}.")
    if curriculum["ends"] in ("better", "worse"):
        print(f"The curriculum ends on a {curriculum['ends']} value.")
    if result["verdict"] == control.get("verdict") == "faster":
        print("Random scores are faster too, so some of the gain is not from your scores.")
