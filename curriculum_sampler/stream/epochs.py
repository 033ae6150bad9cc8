"""Decides what `set_epoch` means to a sampler that counts its own epochs."""

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.position import Position


class EpochRequests:
    """A loop that counts up by one moves nothing, so it may break an epoch off. A loop that leaves numbers out does.

    The move waits until the position is needed, since a load may come first.
    """

    def __init__(self) -> None:
        self.are_ignored = False  # a framework's epochs need not be the sampler's
        self._next_number: int | None = 0  # of a loop that counts up by one; None where a load has made it unknown
        self._wanted = 0

    def note(self, epoch: int) -> None:
        leaves_numbers_out = self._next_number is not None and epoch > self._next_number
        if (leaves_numbers_out or self.is_pending) and not self.are_ignored:
            self._wanted = epoch
        self._next_number = epoch + 1

    @property
    def is_pending(self) -> bool:
        return self._wanted > 0

    def give_way_to_load(self) -> None:
        self._next_number = None
        self._wanted = 0

    def fulfil(self, cursor: Cursor) -> None:
        if self._wanted > cursor.position.progress.epoch:
            cursor.seek(_start_of_epoch(cursor, self._wanted))
        self._wanted = 0


def _start_of_epoch(cursor: Cursor, epoch: int) -> Position:
    """Skip to the start of the epoch, or to the run's end if that comes first."""
    position = cursor.position
    curriculum = position.curriculum
    if curriculum.plan.adaptive or curriculum.order_kind.learns_from_results:
        raise ConfigError(
            f"set_epoch({epoch}) leaves out the epochs from {position.progress.epoch} on, and the batches after those "
            "depend on their feedback.",
            "Count the epochs from sampler.epoch. To resume, load the sampler's state.",
        )
    return cursor.up_to(position, Ending(num_epochs=epoch)).settled()
