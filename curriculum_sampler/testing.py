"""A check for your own tests: that a loader, with your dataset and collator in it, resumes exactly."""

import copy
import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from curriculum_sampler.errors import show, whole_number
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
    first, run = make_loader(), list[Any]()
    saves = [pickle.dumps(first.state_dict())]
    for batch in islice(_epochs(first), batches):
        run.append(batch)
        saves.append(pickle.dumps(first.state_dict()))
    if len(run) < batches:
        raise AssertionError(f"The run ends after {len(run)} batches, before the {batches} that were asked for.")
    if (fresh := make_loader()) is first:
        raise AssertionError("make_loader returned the same loader twice. Make a new one at each call.")
    unrestored = list(islice(_epochs(fresh), batches))
    if not any(_difference(run[done:], unrestored[: batches - done], "") for done in range(1, batches)):
        raise AssertionError("A fresh loader gives the same batches as a resumed one, so this check shows nothing.")
    for done in range(batches):
        resumed = make_loader()
        resumed.load_state_dict(pickle.loads(saves[done]))
        again = _epochs(resumed)
        for number in range(done, batches):
            if found := _difference(run[number], next(again, "missing"), "the batch"):
                raise AssertionError(
                    f"Restored after {done} batches, batch {number + 1} differs from the uninterrupted run: {found}. "
                    "If the dataset or the collator draws random numbers, give CurriculumLoader seed_batches=True."
                )
    return run


def _epochs(loader: Any) -> Iterator[Any]:
    """Copies of the batches to the run's end. torchdata's first iteration after a load may be empty, but not two."""
    empty = 0
    while empty < 2:
        empty += 1
        for batch in loader:
            empty = 0
            yield copy.deepcopy(batch)  # a loader may reuse its buffers


def _difference(expected: Any, found: Any, where: str) -> str | None:
    old, new = _parts(expected), _parts(found)
    if old is None or new is None:
        is_same = old is new and _same_values(expected, found)
    elif is_same := [part.key for part in old] == [part.key for part in new]:
        pairs = zip(old, new, strict=True)
        return next(filter(None, (_difference(a.value, b.value, f"{where}[{a.key!r}]") for a, b in pairs)), None)
    return None if is_same else f"{where} is {show(found)}, not {show(expected)}"


def _parts(node: Any) -> list[Leaf] | None:
    """A batch class with no `==` of its own, or a dataclass, whose `==` fails on tensors, goes by its attributes."""
    by_attributes = hasattr(node, "__dataclass_fields__") or not any(
        "__eq__" in vars(cls) for cls in type(node).__mro__[:-1]
    )
    return children(vars(node) if by_attributes and hasattr(node, "__dict__") else node)


def _same_values(expected: Any, found: Any) -> bool:
    if getattr(expected, "shape", None) != getattr(found, "shape", None) or type(expected) is not type(found):
        return False
    if isinstance(expected, list | tuple):
        return len(expected) == len(found) and all(map(_same_values, expected, found))
    is_same = (expected == found) | ((expected != expected) & (found != found))  # NaN is NaN
    return bool(is_same.all() if hasattr(is_same, "all") else np.all(is_same))
