"""The order in which a window's batches are delivered. Each function takes batches of ids, and gives the same ones."""

from collections import Counter, deque
from itertools import chain

import numpy as np

from curriculum_sampler.stream.batchers.budget.packing import Batches
from curriculum_sampler.stream.shuffle.permutation import derive
from curriculum_sampler.support.files import Array

# The others count as one source. Each of them has a share of 3% at most.
_SOURCES_FOLLOWED = 32
# Debts are in integers, in these parts of a sample or token, so that every machine makes the same choice.
_PARTS = 16


def extremes_first(batches: Batches, lengths: Array) -> Batches:
    """Where scores go with length, what a rise has admitted is all in the widest batch or in the narrowest."""
    widths = [int(lengths.take(batch).max()) for batch in batches]
    extremes = dict.fromkeys([int(np.argmax(widths)), int(np.argmin(widths))])
    others = (batch for number, batch in enumerate(batches) if number not in extremes)
    return [*(batches[number] for number in extremes), *others]


def by_visits(batches: Batches) -> Batches:
    """Those that repeat a sample come after those that do not."""
    if len(set(chain.from_iterable(batches))) == sum(map(len, batches)):
        return batches
    visits = Counter[int]()
    repeats = []
    for batch in batches:
        repeats.append(max(visits[sample] for sample in batch))
        visits.update(batch)
    return [batches[number] for number in np.argsort(repeats, kind="stable").tolist()]


def balanced(batches: Batches, sources: Array, amounts: Array, shares: Array, debts: Array) -> Batches:
    """So that each short stretch has the mix of the whole, though a padded batch may be all of one source.

    A batch stands in the line of the source that it has most of, beyond that source's share. The next batch is the head
    of the line that leaves the smallest debts.

    `sources` and `amounts` are those of the batches' samples, end to end. `shares` and `debts` go by source.
    """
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
