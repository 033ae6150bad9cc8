"""A lock among processes, which the system frees when its holder dies."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_NOT_SUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked_if_possible(path: Path) -> Iterator[bool]:
    """Tell whether the lock is held. Some file systems have no locks, such as certain Lustre mounts.

    A marker file is no substitute there: after a crash, a restart on another node would wait for it without end.
    """
    from filelock import FileLock  # slow to import, and most runs never get here

    with ExitStack() as held:
        try:
            held.enter_context(FileLock(path, fallback_to_soft=False))
            is_locked = True
        except OSError as error:
            if error.errno not in _NOT_SUPPORTED:
                raise
            is_locked = False
        yield is_locked
