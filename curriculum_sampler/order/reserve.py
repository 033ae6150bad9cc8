"""Samples that were drawn and have gone back. Each comes before any new sample of its source."""

from typing import NamedTuple

import numpy as np

from curriculum_sampler.support.files import Array


class Reserve(NamedTuple):
    ids: Array
    sources: Array  # the number of each one's source; 0 without a mixture
    is_offered: Array  # a flag for each: whether it may be given now

    def counts(self, source_count: int) -> Array:
        return np.bincount(self.sources, minlength=source_count)

    def turns(self, flags: Array) -> Array:
        """For each flagged sample, how many flagged ones of its source come before it."""
        flagged = np.flatnonzero(flags)
        in_turn = flagged[self.sources[flagged].argsort(kind="stable")]
        sources = self.sources[in_turn]
        turns = np.zeros(len(flags), np.int64)
        turns[in_turn] = np.arange(len(in_turn)) - sources.searchsorted(sources)
        return turns

    def split(self, wanted: Array) -> tuple["Reserve", "Reserve"]:
        """The first that are offered, up to a count per source, and the rest."""
        is_given = self.is_offered & (self.turns(self.is_offered) < wanted[self.sources])
        return self.only(is_given), self.only(~is_given)

    def only(self, flags: Array) -> "Reserve":
        return Reserve(self.ids[flags], self.sources[flags], self.is_offered[flags])
