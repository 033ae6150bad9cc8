"""What every source of ids offers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

from curriculum_sampler.pool.curriculum import Curriculum, Difficulties
from curriculum_sampler.pool.truncation import LengthLimit
from curriculum_sampler.stream.shuffle.generator import RngState
from curriculum_sampler.stream.sources.reserve import Reserve
from curriculum_sampler.support.files import Array


class Thresholds(NamedTuple):
    step: int
    values: Difficulties
    shares: Array | None = None  # by source's number, where weights were set in place of the config's
    is_trial: bool = False  # the move will be thrown away, so it warns of nothing


class Source(Protocol):
    """An order of ids, at one place in it. It is immutable: a move returns the source at its new place."""

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "Source":
        """After `step`, with every pass still to begin."""

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> "Source":
        """From what `encode` gave after `step`, or a CheckpointError if that does not fit the curriculum."""

    def encode(self) -> dict[str, Any]: ...

    def rescheduled(self, curriculum: Curriculum, step: int) -> "Source":
        """The same place, after `step`, in a curriculum that differs only in its schedules."""

    @property
    def curriculum(self) -> Curriculum: ...

    @property
    def difficulties(self) -> Difficulties:
        """The thresholds that were in force at the last move."""

    @property
    def epoch_is_a_pass(self) -> bool:
        """Whether each epoch visits the samples anew. If not, an epoch is only a window on the stream."""

    @property
    def left_in_pass(self) -> int:
        """Where an epoch is a pass, the ids that it has still to give. Further ones are repeats from its start."""

    @property
    def left_before_repeats(self) -> int | None:
        """The admitted samples that were never seen, if it gives those before any repeat and epochs are no passes."""

    @property
    def recalls_last_take(self) -> bool:
        """Whether it has `last_taken`. If not, a batcher keeps the ids of a step that is not done."""

    @property
    def pool_size(self) -> int:
        """The samples that the thresholds in force admit."""

    @property
    def ever_admitted(self) -> int:
        """The samples that any thresholds so far have admitted."""

    @property
    def rng_state(self) -> RngState: ...

    def begin_epoch(self) -> "Source": ...

    def at(self, thresholds: Thresholds) -> "Source":
        """Under these thresholds, for a step that takes no ids."""

    def take(self, thresholds: Thresholds, count: int, slots: Array | None) -> tuple[Array, "Source"]:
        """Move on by `count` ids, and read those in `slots`, which ascend; None is all."""

    def skip(self, thresholds: Thresholds, count: int, steps: int) -> "Source":
        """Move as `steps` takes would under these thresholds, reading nothing."""

    def last_taken(self, count: int, slots: Array | None) -> Array:
        """The ids of the take that led here, for a run that resumes inside a step."""


class Blended(Source, Protocol):
    """What a source offers besides, where its curriculum has a layout of sources."""

    @property
    def weights(self) -> dict[str, float]:
        """The shares that were in force at the last move."""

    @property
    def shares(self) -> Array:
        """The same, by the sources' numbers."""

    def planned_shares(self, thresholds: Thresholds) -> Array:
        """Before any source has run out."""

    def given_by_source(self, held: Array) -> dict[str, int]:
        """Less those that a batcher still holds."""

    def left_in_run(self, thresholds: Thresholds, given_back: Array | None = None) -> int:
        """The ids that the sources with a weight may still give."""

    # The rest serves a batcher that delivers ids later than it takes them.

    def delivering(self, thresholds: Thresholds, held: Array, is_replanned: bool) -> Source:
        """As `at`, but a source has not run out while some of its ids are held."""

    def amounts(self, ids: Array) -> tuple[Array, Array]:
        """Each one's source, and what it counts for in the mixture's unit."""

    def debts_without(self, ids: Array) -> Array:
        """What each source would owe if these ids of the last take had not been drawn."""

    def given_back(self, ids: Array, shares: Array | None, limit: LengthLimit | None) -> Source:
        """With the debts that it had before it gave these ids, under those shares and that limit. Else with none."""

    def take_after(self, reserve: Reserve, thresholds: Thresholds, count: int) -> tuple[Array, Source, Reserve]:
        """As `take`, but each source gives from the reserve first. Also what is left of that."""

    def left_in_passes(self) -> Array:
        """What each source will give before it repeats a sample, under the "once" order."""

    def lasting_share(self, reserve: Reserve, thresholds: Thresholds, ids: Array, shortfall: float) -> float:
        """Of a take that would give these ids, the part before a source runs out and falls short by that much."""


def as_blended(source: Source) -> Blended | None:
    return None if source.curriculum.layout is None else cast(Blended, source)


def reporting(source: Source, ran_ahead: Sequence[Difficulties]) -> Source:
    """The source, with thresholds in force that are at least as hard as these."""
    if not ran_ahead:
        return source
    difficulties = source.curriculum.hardest(source.difficulties, *ran_ahead)
    return cast(Source, cast(Any, source)._replace(difficulties=difficulties))
