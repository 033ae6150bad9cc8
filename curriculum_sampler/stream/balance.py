"""The order in which a mixture's window is delivered, so that each short stretch has the mix of the whole.

Batches differ in their mix, and a padded one may be all of one source. Each stands in the line of the source that it
has most of, beyond that source's share. The next batch is the head of the line that leaves the smallest debts.
"""

from collections import deque

import numpy as np

from curriculum_sampler.stream.packing import Batches
from curriculum_sampler.stream.permutation import derive
from curriculum_sampler.support.files import Array

# The others count as one source. Each of them has a share of 3% at most.
_SOURCES_FOLLOWED = 32
# Debts are in integers, in these parts of a sample or token, so that every machine makes the same choice.
_PARTS = 16


def balanced(batches: Batches, sources: Array, amounts: Array, shares: Array, debts: Array) -> Batches:
    """`sources` and `amounts` are those of the batches' samples, end to end. `shares` and `debts` go by source."""
    followed = np.argsort(-shares, kind="stable")[:_SOURCES_FOLLOWED]
    column_of_source = np.full(len(shares), len(followed))
    column_of_source[followed] = np.arange(len(followed))
    given = np.zeros((len(batches), len(followed) + 1), np.int64)
    np.add.at(given, (np.arange(len(batches)).repeat(list(map(len, batches))), column_of_source[sources]), amounts)
    excess = _in_parts(given[:, :-1] - given.sum(axis=1, keepdims=True) * shares[followed])
    owed = _in_parts(debts[followed])

    lines: dict[int, deque[int]] = {}
    for number, column in enumerate(excess.argmax(axis=1).tolist()):
        lines.setdefault(column, deque()).append(number)
    open_lines = list(lines.values())
    order = []
    while open_lines:
        after = owed - excess[[line[0] for line in open_lines]]
        best = int((after * after).sum(axis=1).argmin())
        owed = after[best]
        order.append(open_lines[best].popleft())
        open_lines = [line for line in open_lines if line]
    return [batches[number] for number in order]


def _in_parts(amounts: Array) -> Array:
    """Bounded, so that no sum of squares overflows."""
    return np.asarray(np.clip(amounts * _PARTS, -(2**26), 2**26).round().astype(np.int64))


def shuffled_within_steps(batches: Batches, per_step: int, key: int) -> Batches:
    """Sources take turns in a balanced order, and so each rank would keep getting the same one."""
    numbers = np.arange(len(batches))
    order = np.lexsort((derive(np.array([key], np.uint64), numbers), numbers // per_step))
    return [batches[number] for number in order.tolist()]
