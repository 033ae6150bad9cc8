"""The conformance matrix: per option of a framework, a small check and its verdict, "exact" or "refused by name".

A launch is slow, so the rows that pytest has selected for one number of ranks share it. A check's
docstring is its note in docs/compatibility.md, which `make api` writes.
"""

import contextlib
import copy
import os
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

import curriculum_sampler
from curriculum_sampler import ConfigError, CurriculumSampler, one_pass, sorted_pass
from curriculum_sampler.support import messages

from ranks import launch, new_warnings
from support import (
    MIXTURE,
    adaptive,
    batches,
    config,
    flat,
    metric,
    reward_at,
    scores,
    take,
    with_budget,
    with_mixture,
    with_sampling_keys,
    with_short_steps,
)

# The threshold moves at nearly every step, so a step that is counted wrongly shows in the ids.
RAMP = config({"a": metric(total_curriculum_step=30, difficulty_step=2)}, epochs=99)
ONE_PASS = one_pass("a", start=0.1, ramp="40%", seed=1234)
# What RAMP's checkpoints go on under, with allow_changes.
SLOWER = config({"a": metric(total_curriculum_step="90%", difficulty_step=3)}, epochs=99)
BUDGET = with_sampling_keys(with_budget(ONE_PASS, 200, lookahead=24), loss="weighted")
SORTED = sorted_pass("a", seed=1234)
TIGHT = with_sampling_keys(with_budget(SORTED, 200), loss="weighted")  # whose epochs take just the steps that they need
MIXED = with_mixture(RAMP, **MIXTURE)
SHORT = with_short_steps(ONE_PASS)
# A batch warm-up, alone and under tokens as the clock. Its sizes fit an accumulation of 2 on one rank and on two.
WARM_UP = with_sampling_keys(RAMP, batch_schedule="0:4 1K:8")
IN_TOKENS = with_sampling_keys(
    config({"a": metric(total_curriculum_step="70%")}), total_tokens="6K", batch_schedule="0:4 1K:8"
)
# Its sizes fit micro-batches of 2, on one rank and on two.
GROWING = with_sampling_keys(RAMP, batch_schedule="0:4 500:12 2K:16", batch_schedule_grows="accumulation")
GROWING_IN_TOKENS = with_sampling_keys(GROWING, total_tokens="6K")
WRONG_LENGTH = r"total_tokens is 6,000, which takes \d+ steps, but .* 99"
PACED = config({"a": adaptive()}, epochs=99)
# Where the scores are the lengths, good rewards make each step several times as large as at first.
PACED_IN_TOKENS = with_sampling_keys(PACED, total_tokens="3K")
ENDS_APART = "because feedback chose samples of other lengths"
OVER_BUDGET = r"input_ids of \d+ x \d+, which is \d+ tokens, and max_tokens is 200.*count them in lengths"
WORLD = int(os.environ.get("WORLD_SIZE", "1"))  # read once, since Lightning unsets it after a fit


def sampler_of(settings, size, *shape, **options):
    return CurriculumSampler(settings, size, *shape, **data_for(settings, size) | options)


def data_for(settings, size):
    """The sampler's keywords that describe the data."""
    sampling = settings["data_efficiency"]["data_sampling"] if settings else {}
    data = {"scores": {"a": scores("a", size)}}
    data |= {"lengths": scores("lengths", size)} if sampling.keys() & {"dynamic_batching", "batch_schedule"} else {}
    return data | ({"sources": {"x": size - size // 3, "y": size // 3}} if "mixture" in sampling else {})


def stream(settings, size, count, *shape, **options):
    """The plain sampler's micro-batches."""
    return take(sampler_of(settings, size, *shape, **{"num_epochs": 999, **options}), count)


def repaired(settings):
    """The config of a run that was stopped before step 5."""
    return with_sampling_keys(settings, exclude=[0, 9, 18, 27, 36], skip=[{"at_step": 5, "steps": 1}])


def recorded(path="steps.jsonl"):
    return [step["indices"] for step in curriculum_sampler.batches(path)]


def check_repaired_pass(seen, size, step_size):
    """`seen` has this rank's batches of a whole pass under `repaired`. The record has those of all ranks."""
    steps = recorded()
    assert set(flat(seen)) <= set(flat(steps))
    assert len(flat(seen)) * WORLD == len(flat(steps))
    assert not {0, 9, 18, 27, 36} & set(flat(steps[4:]))
    excluded_in_time = {0, 9, 18, 27, 36} - set(flat(steps))
    kept = size - step_size - len(excluded_in_time)
    assert kept <= len(set(flat(steps))) <= len(flat(steps)) < kept + 2 * WORLD  # an even last step is filled up


def whole_steps(settings, size, **options):
    """The ids of each step of a run, from plain samplers with micro-batches of 2."""
    sampler = sampler_of(settings, size, 2, rank=0, world_size=WORLD, **options)
    others = [sampler_of(settings, size, 2, rank=each, world_size=WORLD, **options) for each in range(1, WORLD)]
    steps = {}
    for of_ranks in zip(*(each.until_done() for each in (sampler, *others)), strict=True):
        steps.setdefault(sampler.curriculum_step, []).extend(sample for batch in of_ranks for sample in batch)
    assert {4, 12, 16} <= set(map(len, steps.values()))
    return list(steps.values())


def mean_ids(steps):
    """The gradients of a loss that is a weight times a batch's mean id."""
    return pytest.approx([sum(ids) / len(ids) for ids in steps], rel=1e-3)


def is_one_sorted_pass(ids, size):
    in_turn = scores("a", size)[ids].tolist()
    return in_turn == sorted(in_turn) and (WORLD > 1 or sorted(ids) == list(range(size)))


def first_gradient(trainer, train):
    """What `train(trainer)` gives, and the gradient of the Trainer's first step."""
    import torch
    from transformers import TrainerCallback

    gradients = []

    class Noting(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]))

    trainer.add_callback(Noting())
    return train(trainer), gradients[0]


def assert_close(gradient, right):
    assert (gradient - right).norm() < 1e-4 * right.norm(), (gradient.norm(), right.norm())


def own_reward(step):
    """Two ranks differ, and their mean is `reward_at`."""
    return reward_at(step) + (rank() - 0.5) * (WORLD - 1)


def paced(size, count, *shape, settings=PACED, **options):
    """The plain sampler's micro-batches, with a report after each."""
    sampler = sampler_of(settings, size, *shape, **options)
    run = []
    for batch in islice(batches(sampler), count):
        run.append(batch)
        sampler.report({"a": reward_at(sampler.curriculum_step)})
    assert run != stream(settings, size, count, *shape, **options)
    return run


def changed(size, done, total_steps, *shape):
    """The rest of a run that goes from RAMP to SLOWER after some micro-batches."""
    first = sampler_of(RAMP, size, *shape)
    second = sampler_of(SLOWER, size, *shape, total_steps=total_steps)
    take(first, done)
    second.load_state_dict(first.state_dict(), allow_changes={"schedule"})
    new_warnings()
    rest = take(second)
    assert rest != take(first, len(rest))
    return rest


def padded_rows(lengths, extra=0):
    """A collator that pads to the longest row, with `extra` tokens that the lengths leave out. Rows hold their id."""

    def collate(ids):
        import torch

        width = max(lengths[sample] for sample in ids) + extra
        return {"input_ids": torch.tensor([[int(sample)] * width for sample in ids])}

    return collate


def with_total_steps(settings, steps):
    settings = copy.deepcopy(settings)
    settings["data_efficiency"]["data_sampling"]["total_steps"] = steps
    return settings


def rank():
    return int(os.environ.get("RANK", "0"))


@contextlib.contextmanager
def accepted():
    """In a row that ends with a refusal: a part that must not be refused."""
    try:
        yield
    except ConfigError as error:
        raise AssertionError(f"This was refused: {error}") from error


def expect_warnings(*parts):
    found = new_warnings()
    expected = len(parts) if rank() == 0 else 0
    assert len(found) == expected, found
    assert all(part in warning for part, warning in zip(parts, found, strict=False)), found


@dataclass(frozen=True)
class Row:
    option: str
    check: object
    refused: str | None  # what the error must name
    ranks: tuple
    restarts: bool  # called with False, and then with True in new processes
    since: str  # the release of the framework that brought the option
    before: str  # the release that removed it
    apart: str  # names a launch of its own, for what changes a process for good
    is_listed: bool  # in docs/compatibility.md

    @property
    def name(self):
        return self.check.__name__

    def run(self, restarted):
        arguments = [restarted] if self.restarts else []
        with pytest.raises(ConfigError, match=self.refused) if self.refused else contextlib.nullcontext():
            self.check(*arguments)
        expect_warnings()


def on_ranks(file, *arguments):
    return runpy.run_path(file)["MATRIX"].run(*arguments)


class Matrix:
    def __init__(self, heading, package):
        self.heading = heading
        self.package = package
        self.rows = []
        self._failures = {}  # by launch: what `run` gave in each of its processes

    def row(self, option, refused=None, ranks=(1,), restarts=False, since="0", before="999", apart="", is_listed=True):
        return lambda check: self.rows.append(
            Row(option, check, refused, ranks, restarts, since, before, apart, is_listed)
        )

    def _applies(self, row):
        return Version(row.since) <= Version(import_module(self.package).__version__) < Version(row.before)

    def run(self, world, names, restarted):
        """In a rank: the failure of each of these rows, or None."""
        if Version(version("accelerate")) < Version("1.10"):  # it says "cpu:0", which torch cannot load onto
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        home = Path.cwd()
        failures = {}
        for number, row in enumerate(self.rows):
            if row.name not in names or (restarted and not row.restarts) or not self._applies(row):
                continue
            print("Row:", row.name, file=sys.stderr, flush=True)
            (home / str(number)).mkdir(exist_ok=True)
            os.chdir(home / str(number))
            messages._already_said.clear()
            try:
                row.run(restarted)
                failures[row.name] = None
            except BaseException:
                if world > 1:  # the other ranks would wait for this one
                    raise
                failures[row.name] = traceback.format_exc()
                new_warnings()
        return failures

    def test(self, file):
        """Make a test for each row. `file` is the module that has this matrix as `MATRIX`."""
        cases = [pytest.param(row, world, id=f"{row.name}-{world}") for row in self.rows for world in row.ranks]

        @pytest.mark.parametrize(("row", "world"), cases)
        def test_row(row, world, request, tmp_path_factory):
            if not self._applies(row):
                pytest.skip(f"{self.package} has this option from {row.since}, and before {row.before}")
            key = world, row.apart
            if key not in self._failures:
                self._failures[key] = []  # so that a launch that fails is not made again
                chosen = [
                    item.callspec.params
                    for item in request.session.items
                    if getattr(item, "function", None) is test_row
                ]
                rows = [each["row"] for each in chosen if (each["world"], each["row"].apart) == key]
                self._failures[key] = self._launch(file, rows, *key, tmp_path_factory.mktemp("matrix"))
            outcomes = [failures[row.name] for failures in self._failures[key] if row.name in failures]
            assert not any(outcomes), next(filter(None, outcomes))
            launches = 2 if row.restarts else 1
            assert len(outcomes) == world * launches, "The launch has failed: see the first of its rows."

        return test_row

    def _launch(self, file, rows, world, apart, folder):
        names = [row.name for row in rows]
        options = {"launcher": world > 1 or bool(apart), "preloaded": True}
        results = launch(on_ranks, world, folder, file, world, names, False, **options)
        if any(row.restarts for row in rows):
            results += launch(on_ranks, world, folder, file, world, names, True, **options)
        return results

    def table(self):
        assert len({row.name for row in self.rows} - {"_", "<lambda>"}) == len(self.rows)
        lines = [f"## {self.heading}", "", "| option | result | note |", "| --- | --- | --- |"]
        for row in self.rows:
            if row.is_listed:
                note = " ".join((row.check.__doc__ or "").split())
                lines.append(f"| {row.option} | {'refused by name' if row.refused else 'exact'} | {note} |")
        return "\n".join(lines)
