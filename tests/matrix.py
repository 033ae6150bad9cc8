"""The conformance matrix: per option of a framework, a small check and its verdict, "exact" or "refused by name".

A launch is slow, so the rows for one number of ranks share it. The tables in docs/frameworks.md list the same rows.
"""

import contextlib
import copy
import os
import re
import runpy
import sys
import traceback
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import pytest
from packaging.version import Version

from curriculum_sampler import ConfigError, CurriculumSampler, one_pass
from curriculum_sampler.support import messages

from ranks import launch, new_warnings
from support import (
    MIXTURE,
    ROOT,
    adaptive,
    batches,
    config,
    metric,
    reward_at,
    scores,
    take,
    with_budget,
    with_mixture,
    with_short_steps,
)

# The threshold moves at nearly every step, so a step that is counted wrongly shows in the ids.
RAMP = config({"a": metric(total_curriculum_step=30, difficulty_step=2)}, epochs=99)
ONE_PASS = one_pass("a", start=0.1, ramp="40%", seed=1234)
# What RAMP's checkpoints go on under, with allow_changes.
SLOWER = config({"a": metric(total_curriculum_step="90%", difficulty_step=3)}, epochs=99)
BUDGET = with_budget(ONE_PASS, 200, lookahead=24)
MIXED = with_mixture(RAMP, **MIXTURE)
SHORT = with_short_steps(ONE_PASS)
PACED = config({"a": adaptive()}, epochs=99)
WORLD = int(os.environ.get("WORLD_SIZE", "1"))  # read once, since Lightning unsets it after a fit


def sampler_of(settings, size, *shape, **options):
    return CurriculumSampler(settings, size, *shape, **data_for(settings, size) | options)


def data_for(settings, size):
    """The sampler's keywords that describe the data."""
    sampling = settings["data_efficiency"]["data_sampling"] if settings else {}
    data = {"scores": {"a": scores("a", size)}}
    data |= {"lengths": scores("lengths", size)} if "dynamic_batching" in sampling else {}
    return data | ({"sources": {"x": size - size // 3, "y": size // 3}} if "mixture" in sampling else {})


def stream(settings, size, count, *shape, **options):
    """The plain sampler's micro-batches."""
    return take(sampler_of(settings, size, *shape, **{"num_epochs": 999, **options}), count)


def own_reward(step):
    """Two ranks differ, and their mean is `reward_at`."""
    return reward_at(step) + (rank() - 0.5) * (WORLD - 1)


def paced(size, count, *shape, settings=PACED, **options):
    """The plain sampler's micro-batches, with a report after each."""
    sampler, run = sampler_of(settings, size, *shape, **options), []
    for batch in islice(batches(sampler), count):
        run.append(batch)
        sampler.report({"a": reward_at(sampler.curriculum_step)})
    assert run != stream(settings, size, count, *shape, **options)
    return run


def changed(size, done, total_steps, *shape):
    """The rest of a run that goes from RAMP to SLOWER after some micro-batches."""
    first, second = sampler_of(RAMP, size, *shape), sampler_of(SLOWER, size, *shape, total_steps=total_steps)
    take(first, done)
    second.load_state_dict(first.state_dict(), allow_changes={"schedule"})
    new_warnings()
    rest = take(second)
    assert rest != take(first, len(rest))
    return rest


def with_total_steps(settings, steps):
    settings = copy.deepcopy(settings)
    settings["data_efficiency"]["data_sampling"]["total_steps"] = steps
    return settings


def rank():
    return int(os.environ.get("RANK", "0"))


def expect_warnings(*parts):
    found = new_warnings()
    assert len(found) == len(parts) * (rank() == 0), found
    assert all(part in warning for part, warning in zip(parts, found, strict=False)), found


@dataclass(frozen=True)
class Row:
    option: str
    check: object
    refused: str | None  # what the error must name
    ranks: tuple
    restarts: bool  # called with False, and then with True in new processes
    since: str  # the release of the framework that brought the option
    apart: str  # names a launch of its own, for what changes a process for good


def on_ranks(file, *arguments):
    return runpy.run_path(file)["MATRIX"].run(*arguments)


class Matrix:
    def __init__(self, heading, package):
        self.heading, self.package, self.rows, self._failures = heading, package, [], {}

    def row(self, option, refused=None, ranks=(1,), restarts=False, since="0", apart=""):
        return lambda check: self.rows.append(Row(option, check, refused, ranks, restarts, since, apart))

    def _applies(self, row):
        return Version(import_module(self.package).__version__) >= Version(row.since)

    def run(self, world, apart, restarted):
        """In a rank: each row's failure, or None."""
        if Version(version("accelerate")) < Version("1.10"):  # it says "cpu:0", which torch cannot load onto
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        home, failures = Path.cwd(), {}
        for number, row in enumerate(self.rows):
            is_wanted = row.restarts or not restarted
            if not (world in row.ranks and row.apart == apart and is_wanted and self._applies(row)):
                continue
            print("Row:", row.option, file=sys.stderr, flush=True)
            (home / str(number)).mkdir(exist_ok=True)
            os.chdir(home / str(number))
            messages._already_said.clear()
            try:
                with pytest.raises(ConfigError, match=row.refused) if row.refused else contextlib.nullcontext():
                    row.check(*[restarted] * row.restarts)
                expect_warnings()
                failures[row.option] = None
            except BaseException:
                if world > 1:  # the other ranks would wait for this one
                    raise
                failures[row.option] = traceback.format_exc()
                new_warnings()
        return failures

    def tests(self, file):
        """A test for each row, and one for the docs. `file` is the module that has this matrix as `MATRIX`."""
        cases = [pytest.param(row, world, id=f"{row.option}, {world}") for row in self.rows for world in row.ranks]

        @pytest.mark.parametrize(("row", "world"), cases)
        def test_row(row, world, tmp_path_factory):
            self._check(file, row, world, tmp_path_factory)

        return test_row, lambda: self._check_docs()

    def _check(self, file, row, world, tmp_path_factory):
        if not self._applies(row):
            pytest.skip(f"{self.package} has had this option since {row.since}")
        if (key := (world, row.apart)) not in self._failures:
            self._failures[key], folder = [], tmp_path_factory.mktemp("matrix")
            restarts = any(each.restarts and world in each.ranks and each.apart == row.apart for each in self.rows)
            self._failures[key] = [
                result
                for restarted in [False, True][: 1 + restarts]
                for result in launch(
                    on_ranks,
                    world,
                    folder,
                    file,
                    *key,
                    restarted,
                    launcher=world > 1 or bool(row.apart),
                    preloaded=True,
                )
            ]
        outcomes = [failures[row.option] for failures in self._failures[key] if row.option in failures]
        assert not any(outcomes), next(filter(None, outcomes))
        assert len(outcomes) == world * (1 + row.restarts), "The launch has failed: see the first of its rows."

    def _check_docs(self):
        section = (ROOT / "docs" / "frameworks.md").read_text().partition(f"\n## {self.heading}\n")[2]
        listed = re.findall(r"^\| (.*?) \| (exact|refused by name) \|", section.partition("\n## ")[0], re.MULTILINE)
        assert listed == [(row.option, "refused by name" if row.refused else "exact") for row in self.rows]
