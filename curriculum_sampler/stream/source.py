"""What every source of ids offers."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from curriculum_sampler.pool.curriculum import Curriculum, Difficulties
from curriculum_sampler.stream.generator import RngState
from curriculum_sampler.support.files import Array


class Thresholds(NamedTuple):
    step: int
    values: Difficulties
    shares: Array | None = None  # by source's number, where weights were set in place of the config's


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
    def pool_size(self) -> int:
        """The samples that the thresholds in force admit."""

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

    def given_by_source(self, held: Array) -> dict[str, int]: ...

    def left_in_run(self, thresholds: Thresholds) -> int: ...
