"""Weights in the keyed order. A cluster is picked by its weight, and its pass has as many draws as it has samples."""

from typing import NamedTuple, cast

import numpy as np

from curriculum_sampler.data.weights import Weights
from curriculum_sampler.order.shuffle.permutation import derive, permute_runs
from curriculum_sampler.order.weighted.ruler import BLOCK, Ruler, Spacing, Stretches, block_starts
from curriculum_sampler.order.weighted.visits import listed, ruler_by_id
from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.pool.pool import Pool
from curriculum_sampler.support.files import Array, digest

_CHANCE_BITS = 32  # so that a lottery has many tickets for each chance
_OF_THE_OFFSET, _OF_THE_SHUFFLES = np.array([[-1], [-2]])  # counters for `derive`


class WeighedClusters(NamedTuple):
    clusters: Clusters
    ruler: Ruler  # along their ordering
    marks: Array  # the clusters' edges on the ruler

    @classmethod
    def of(cls, clusters: Clusters, pool: Pool) -> "WeighedClusters":
        ruler = _ruler_along(clusters, pool)
        weighed = cls(clusters, ruler, ruler.marks_before(clusters.edges))
        if not weighed.pool_units:
            raise pool.weightless_error("in the pool")
        return weighed

    @property
    def pool_units(self) -> int:
        return int(np.diff(self.marks)[self.clusters.admitted].sum())

    @property
    def chances(self) -> Array:
        shift = max(0, self.pool_units.bit_length() - _CHANCE_BITS)
        return np.asarray((np.diff(self.marks) * self.clusters.admitted) >> shift)

    def read(self, keys: Array, draws: Array, picks: Array) -> Array:
        """Give the id of each pick. `draws` counts each cluster's earlier ones."""
        clusters = self.clusters
        queue = np.argsort(picks.astype(np.min_scalar_type(len(clusters))), kind="stable")
        taken = np.bincount(picks, minlength=len(clusters))
        turns = np.arange(len(picks)) + (draws - taken.cumsum() + taken).repeat(taken)
        owners = np.arange(len(clusters)).repeat(taken)
        passes, turns_in_pass = np.divmod(turns, clusters.sizes.repeat(taken))

        # The slots of one pass of one cluster are a run.
        firsts = np.flatnonzero(np.diff(owners, prepend=-1) | np.diff(passes, prepend=-1))
        runs = np.diff(firsts, append=len(picks))
        own = owners[firsts]
        pass_keys = derive(keys[own], passes[firsts])
        offset_keys = derive(pass_keys, _OF_THE_OFFSET.repeat(len(runs)))
        shuffle_keys = derive(pass_keys, _OF_THE_SHUFFLES.repeat(len(runs)))
        spacing = Spacing.of(clusters.sizes[own], np.diff(self.marks)[own], offset_keys).repeated(runs)

        marks = self.marks[:-1].repeat(taken)
        points = marks + spacing.points(permute_runs(turns_in_pass, clusters.sizes[own], pass_keys, runs))
        stretches = Stretches(clusters.edges[:-1].repeat(taken), clusters.edges[1:].repeat(taken))
        places = np.empty(len(picks), np.int64)
        places[queue] = self.ruler.places_at(points, shuffle_keys.repeat(runs), stretches, marks)
        return places if clusters.ordering is None else clusters.ordering.take(places)


def _ruler_along(clusters: Clusters, pool: Pool) -> Ruler:
    """Make the ruler. Under several metrics the ordering may change, so only the last is kept, and none is cached."""
    weights = cast(Weights, pool.data.weights)
    if clusters.ordering is None:
        return ruler_by_id(weights, pool)
    known = weights.derived("last ordering", dict)
    if known and known["ordering"] is clusters.ordering:
        return cast(Ruler, known["ruler"])
    ordering = cast(Array, listed(pool, clusters.ordering))

    def build() -> list[Array]:
        by_place = weights.values[ordering]
        return [by_place, block_starts(by_place, weights.units_per_weight)]

    name = digest("ordered weights", BLOCK, weights.fingerprint, ordering)
    by_place, starts = pool.cache.fetch(name, build) if len(pool.filters) == 1 else build()
    known.update(ordering=clusters.ordering, ruler=Ruler(by_place, weights.units_per_weight, starts))
    return cast(Ruler, known["ruler"])
