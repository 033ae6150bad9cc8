"""Logging that speaks on global rank 0 only."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from curriculum_sampler.errors import OWN_WORDING, Wording
from curriculum_sampler.support.ranks import global_rank

logger = logging.getLogger("curriculum_sampler")

_already_said: set[str] = set()


@dataclass
class Messenger:
    """A run has one, which all of its parts use. It decides no batch, so an adapter may change its wording."""

    fallback_rank: int = 0
    wording: Wording = OWN_WORDING
    is_silent: bool = False
    _said_in_run: set[str] = field(default_factory=set)

    @property
    def speaks(self) -> bool:
        return not self.is_silent and global_rank(self.fallback_rank) == 0

    def info(self, message: str) -> None:
        if self.speaks:
            logger.info(message)

    def warn(self, message: str) -> None:
        if self.speaks:
            logger.warning(message)

    def warn_once(self, message: str) -> None:
        """Once per process. A rank that stays silent has not used the warning up."""
        if self.speaks and message not in _already_said:
            _already_said.add(message)
            logger.warning(message)

    def warn_once_in_run(self, message: str) -> None:
        """For what a loader that reads ahead may come upon twice."""
        if message not in self._said_in_run:
            self._said_in_run.add(message)
            self.warn(message)

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Around a walk over steps that are yet to come. What it meets is said when the run gets there."""
        was_silent = self.is_silent
        said = set(self._said_in_run)
        self.is_silent = True
        try:
            yield
        finally:
            self.is_silent = was_silent
            self._said_in_run = said

    def warn_no_saved_position(self, checkpoint: object) -> None:
        self.warn(
            f"The checkpoint {checkpoint} has no sampler state, so the data position was not restored: a new sampler "
            f"starts over at step 1 of its curriculum. To go on from a later step, {self.wording.skip_steps}."
        )


SILENT = Messenger(is_silent=True)
