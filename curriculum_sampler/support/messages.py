"""Logging that speaks on global rank 0 only."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from curriculum_sampler.errors import OWN_WORDING, Wording, printable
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
    _expects_changes: bool = False

    @property
    def speaks(self) -> bool:
        return not self.is_silent and global_rank(self.fallback_rank) == 0

    def info(self, message: str) -> None:
        if self.speaks:
            logger.info(printable(message))

    def warn(self, message: str) -> None:
        if self.speaks:
            logger.warning(printable(message))

    def note_change(self, message: str) -> None:
        """Say that the batches differ from here on, in a way that the user has asked for."""
        self.info(message)

    def warn_of_change(self, message: str) -> None:
        """Say that the batches differ from here on. That is no news in a load whose changes were allowed."""
        if self._expects_changes:
            self.note_change(message)
        else:
            self.warn(message)

    @contextmanager
    def expecting_changes(self, are_expected: bool) -> Iterator[None]:
        self._expects_changes = are_expected
        try:
            yield
        finally:
            self._expects_changes = False

    def warn_once(self, message: str, subject: str | None = None) -> None:
        """Warn once per process, or once for all messages on a subject. A rank that stays silent has not used it up."""
        subject = subject or message
        if self.speaks and subject not in _already_said:
            _already_said.add(subject)
            logger.warning(printable(message))

    def warn_once_in_run(self, message: str) -> None:
        """Warn once of what a loader that reads ahead may come upon twice."""
        if message not in self._said_in_run:
            self._said_in_run.add(message)
            self.warn(message)

    def info_once_in_run(self, message: str) -> None:
        if message not in self._said_in_run:
            self._said_in_run.add(message)
            self.info(message)

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Wrap a walk over steps that are yet to come. What it meets is said when the run gets there."""
        was_silent = self.is_silent
        said = set(self._said_in_run)
        self.is_silent = True
        try:
            yield
        finally:
            self.is_silent = was_silent
            self._said_in_run = said


SILENT = Messenger(is_silent=True)
