"""A check for your own tests: that a loader, with your dataset and collator in it, resumes exactly."""

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from curriculum_sampler.errors import PastLastEpochError, show, whole_number
from curriculum_sampler.support.nested import Leaf, children

__all__ = ["assert_resumes"]


def assert_resumes(make_loader: Callable[[], Any], batches: int) -> list[Any]:
    """Run a loader for `batches` batches, restore a new one before each, and compare all that follows.

    It also checks that a fresh loader would have differed, and returns the batches. It reads about `batches ** 2 / 2`.

    Args:
        make_loader: Makes a new loader or sampler, as a restarted job would: anything with `state_dict`,
            `load_state_dict` and an iteration per epoch.
        batches: Enough to cross an epoch's end and a change of difficulty.
    """
    batches = whole_number("batches", batches, 2, 2**31)
    first = make_loader()
    run, saves = _record(first, batches)
    fresh = make_loader()
    if fresh is first:
        raise AssertionError("make_loader returned the same loader twice. Make a new one at each call.")
    _check_that_loading_matters(fresh, run)
    for done in range(batches):
        resumed = make_loader()
        resumed.load_state_dict(pickle.loads(saves[done]))
        _check_goes_on(resumed, run, done)
    return run


def _record(loader: Any, batches: int) -> tuple[list[Any], list[bytes]]:
    """An uninterrupted run's batches, and its pickled state before each."""
    run = []
    saves = [pickle.dumps(loader.state_dict())]
    for batch in islice(_epochs(loader), batches):
        run.append(batch)
        saves.append(pickle.dumps(loader.state_dict()))
    if len(run) < batches:
        raise AssertionError(f"The run ends after {len(run)} batches, before the {batches} that were asked for.")
    return run, saves


def _check_that_loading_matters(fresh: Any, run: list[Any]) -> None:
    unrestored = list(islice(_epochs(fresh), len(run)))
    for done in range(1, len(run)):
        rest = run[done:]
        if _difference(rest, unrestored[: len(rest)], ""):
            return
    raise AssertionError("A fresh loader gives the same batches as a resumed one, so this check shows nothing.")


def _check_goes_on(resumed: Any, run: list[Any], done: int) -> None:
    resumed_run = _epochs(resumed)
    for number in range(done, len(run)):
        difference = _difference(run[number], next(resumed_run, "missing"), "the batch")
        if difference:
            raise AssertionError(
                f"Restored after {done} batches, batch {number + 1} differs from the uninterrupted run: {difference}. "
                "If the dataset or the collator draws random numbers, "
                "use CurriculumLoader, and draw them from the global generators."
            )


def _epochs(loader: Any) -> Iterator[Any]:
    """Copies of the batches to the run's end. torchdata's first iteration after a load may be empty, but not two."""
    empty_epochs = 0  # in a row
    with suppress(PastLastEpochError):
        while empty_epochs < 2:
            empty_epochs += 1
            for batch in loader:
                empty_epochs = 0
                yield copy.deepcopy(batch)  # a loader may reuse its buffers


def _difference(expected: Any, found: Any, where: str) -> str | None:
    """Words for the first place at which the two differ, or None."""
    expected_parts = _parts(expected)
    found_parts = _parts(found)
    if expected_parts is None and found_parts is None:
        if _same_values(expected, found):
            return None
    elif expected_parts is not None and found_parts is not None and _keys(expected_parts) == _keys(found_parts):
        return _difference_among(expected_parts, found_parts, where)
    return f"{where} is {show(found)}, not {show(expected)}"


def _difference_among(expected_parts: list[Leaf], found_parts: list[Leaf], where: str) -> str | None:
    for expected, found in zip(expected_parts, found_parts, strict=True):
        difference = _difference(expected.value, found.value, f"{where}[{expected.key!r}]")
        if difference:
            return difference
    return None


def _keys(parts: list[Leaf]) -> list[Any]:
    return [part.key for part in parts]


def _parts(node: Any) -> list[Leaf] | None:
    """A batch class with no `==` of its own, or a dataclass, whose `==` fails on tensors, goes by its attributes."""
    is_dataclass = hasattr(node, "__dataclass_fields__")
    has_own_equality = any("__eq__" in vars(cls) for cls in type(node).__mro__ if cls is not object)
    if hasattr(node, "__dict__") and (is_dataclass or not has_own_equality):
        return children(vars(node))
    return children(node)


def _same_values(expected: Any, found: Any) -> bool:
    if getattr(expected, "shape", None) != getattr(found, "shape", None) or type(expected) is not type(found):
        return False
    if isinstance(expected, list | tuple):
        return len(expected) == len(found) and all(map(_same_values, expected, found))
    both_are_nan = (expected != expected) & (found != found)
    is_same = (expected == found) | both_are_nan
    return bool(is_same.all() if hasattr(is_same, "all") else np.all(is_same))
