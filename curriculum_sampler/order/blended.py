"""What a source offers besides, where it is a mixture of sources."""

from typing import Protocol, cast

from curriculum_sampler.order.reserve import Reserve
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.plans.truncation import LengthLimit
from curriculum_sampler.support.files import Array


class Blended(Source, Protocol):
    @property
    def shares(self) -> Array:
        """Those that were in force at the last move, by the sources' numbers."""

    def planned_shares(self, thresholds: Thresholds) -> Array:
        """Before any source has run out."""

    def left_after(self, given_back: Array, thresholds: Thresholds) -> int:
        """As `left_in_run`, if these ids had not been drawn."""

    def delivering(self, thresholds: Thresholds, held: Array, is_replanned: bool) -> Source:
        """As `at`, but a source has not run out while some of its ids are held."""

    def amounts(self, ids: Array) -> tuple[Array, Array]:
        """Each one's source, and what it counts for in the mixture's unit."""

    def debts_without(self, ids: Array) -> Array:
        """What each source would owe if these ids of the last take had not been drawn."""

    def recounted(self, ids: Array, counted_under: LengthLimit | None) -> Source:
        """With these ids, which are drawn already, counted as they are cut now."""

    def given_back(self, ids: Array, shares: Array | None, limit: LengthLimit | None) -> Source:
        """With the debts that it had before it gave these ids, under those shares and that limit. Else with none."""

    def take_after(self, reserve: Reserve, thresholds: Thresholds, count: int) -> tuple[Array, Source, Reserve]:
        """As `take`, but each source gives from the reserve first. Also what is left of that."""

    def left_in_passes(self) -> Array:
        """What each source will give before it repeats a sample, where the order gives unseen ones first."""

    def lasting_share(self, reserve: Reserve, thresholds: Thresholds, ids: Array, shortfall: float) -> float:
        """Of a take that would give these ids, the part before a source runs out and falls short by that much."""

    @property
    def shares_by_name(self) -> dict[str, float]:
        """As `shares`, in the dataset's order."""

    def consumed_by_name(self, held: Array) -> dict[str, int]:
        """What each source has given, less the ids that a batcher still holds."""


def as_blended(source: Source) -> Blended | None:
    return None if source.curriculum.data.layout is None else cast(Blended, source)
