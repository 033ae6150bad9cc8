"""Decides which class each slot of a step takes its sample from.

Samples stand in lines. A slot picks a line by its length times its weight, among the first group of lines that has any.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from curriculum_sampler.config.results import ClassWeights
from curriculum_sampler.config.values import exact
from curriculum_sampler.order.learning import FAILED, MIXED, SOLVED, UNSEEN

# Two lines besides those of the classes.
NOT_YET_ADMITTED = 4  # unseen samples, for which the schedules must run ahead
ON_FIRST_VISIT = 5  # samples whose first result is still to count


class Picks(NamedTuple):
    lines: list[int]  # of each slot
    has_weightless: bool


@lru_cache
def _whole_weights(weights: ClassWeights) -> list[int]:
    """Give whole numbers by line, in the same ratios."""
    by_class = [weights.unseen, weights.failed, weights.mixed, weights.solved]
    fractions = [Fraction(exact(weight)) for weight in (*by_class, weights.unseen, weights.mixed)]
    denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * denominator) for fraction in fractions]


def _groups(weights: list[int]) -> Iterator[dict[int, int]]:
    """Yield groups, each with a weight by line. Lines without a weight come last, and count alike."""
    ranked = ([UNSEEN, FAILED, MIXED, SOLVED], [NOT_YET_ADMITTED], [ON_FIRST_VISIT])
    for lines in ranked:
        yield {line: weights[line] for line in lines if weights[line]}
    for lines in ranked:
        yield {line: 1 for line in lines if not weights[line]}


def pick(draws: list[int], lengths: list[int], class_weights: ClassWeights) -> Picks:
    """Pick from a raw draw per slot, and the lines' lengths, which add up to at least as many."""
    weights = _whole_weights(class_weights)
    picked: list[int] = []
    for group in _groups(weights):
        tickets = {line: weight * lengths[line] for line, weight in group.items()}
        total = sum(tickets.values())
        while total and len(picked) < len(draws):
            line = _holder_of(draws[len(picked)] * total >> 64, tickets)
            picked.append(line)
            tickets[line] -= group[line]
            total -= group[line]
    return Picks(picked, has_weightless=bool(picked) and not weights[picked[-1]])


def _holder_of(ticket: int, tickets: dict[int, int]) -> int:
    for line, count in tickets.items():
        if ticket < count:
            return line
        ticket -= count
    raise IndexError(ticket)
