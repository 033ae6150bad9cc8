"""Which of a window's batches is delivered when. Each function takes batches of ids, and rearranges them."""

from collections import Counter, deque
from itertools import chain

import numpy as np

from curriculum_sampler.batching.budget.packing import Batches
from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.support.files import Array

# Only this many of the largest sources are balanced. Each of the others has a share of 3% at most.
_SOURCES_FOLLOWED = 32
# Debts are counted in whole sixteenths of a sample or token, so that every machine makes the same choice.
_PARTS = 16
_MOST_PARTS = 2**26  # so that no sum of squares overflows


def extremes_first(batches: Batches, lengths: Array) -> Batches:
    """The widest batch and the narrowest lead. Where scores go with length, they hold what a rise has admitted."""
    widths = [int(lengths.take(batch).max()) for batch in batches]
    widest = int(np.argmax(widths))
    narrowest = int(np.argmin(widths))
    extremes = [widest] if widest == narrowest else [widest, narrowest]
    others = [number for number in range(len(batches)) if number not in extremes]
    return [batches[number] for number in extremes + others]


def by_visits(batches: Batches) -> Batches:
    """Those that repeat a sample come after those that do not."""
    distinct_ids = set(chain.from_iterable(batches))
    if len(distinct_ids) == sum(map(len, batches)):
        return batches
    visits = Counter[int]()
    earlier_visits = []  # per batch, of its most visited sample
    for batch in batches:
        earlier_visits.append(max(visits[sample] for sample in batch))
        visits.update(batch)
    return [batches[number] for number in np.argsort(earlier_visits, kind="stable").tolist()]


def balanced(batches: Batches, sources: Array, amounts: Array, shares: Array, debts: Array) -> Batches:
    """Gives each short stretch the mix of the whole, though a padded batch may be all of one source.

    Each batch joins the line of the source that it holds most of, beyond that source's share. The next to be delivered
    is that head of a line which leaves the smallest debts.

    `sources` and `amounts` are those of the batches' samples, end to end. `shares` and `debts` go by source.
    """
    followed = np.argsort(-shares, kind="stable")[:_SOURCES_FOLLOWED]
    excess = _excess(batches, sources, amounts, shares, followed)
    owed = _in_parts(debts[followed])

    lines: dict[int, deque[int]] = {}
    for number, column in enumerate(excess.argmax(axis=1).tolist()):
        lines.setdefault(column, deque()).append(number)
    open_lines = list(lines.values())
    delivered = []
    while open_lines:
        heads = [line[0] for line in open_lines]
        owed_after = owed - excess[heads]
        best = int((owed_after * owed_after).sum(axis=1).argmin())
        owed = owed_after[best]
        delivered.append(open_lines[best].popleft())
        open_lines = [line for line in open_lines if line]
    return [batches[number] for number in delivered]


def _excess(batches: Batches, sources: Array, amounts: Array, shares: Array, followed: Array) -> Array:
    """What each batch (a row) holds of each followed source (a column), beyond that source's share of the batch."""
    column_of_source = np.full(len(shares), len(followed))  # one more column takes all that are not followed
    column_of_source[followed] = np.arange(len(followed))
    row_of_sample = np.arange(len(batches)).repeat([len(batch) for batch in batches])
    held = np.zeros((len(batches), len(followed) + 1), np.int64)
    np.add.at(held, (row_of_sample, column_of_source[sources]), amounts)
    due = held.sum(axis=1, keepdims=True) * shares[followed]
    return _in_parts(held[:, :-1] - due)


def _in_parts(amounts: Array) -> Array:
    parts = np.clip(amounts * _PARTS, -_MOST_PARTS, _MOST_PARTS)
    return np.asarray(parts.round().astype(np.int64))


def shuffled_within_steps(batches: Batches, per_step: int, key: int) -> Batches:
    """Sources take turns among `balanced` batches, so without this each rank would keep getting the same source."""
    numbers = np.arange(len(batches))
    steps = numbers // per_step
    lots = derive(np.array([key], np.uint64), numbers)
    by_step_then_lot = np.lexsort((lots, steps))
    return [batches[number] for number in by_step_then_lot.tolist()]
