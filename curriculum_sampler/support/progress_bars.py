"""Progress bars that show only when the work takes a while."""

import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread in the background of a process that forks


# tqdm's own lock is shared with forked processes, and one that is killed while holding it blocks the rest for ever.
_Bar.set_lock(threading.RLock())


def progress_bar(title: str, unit: str, show: bool, **options: Any) -> Any:
    return _Bar(desc=title, unit=f" {unit}", delay=1, mininterval=0.5, disable=not show, **options)


def replay_bar(steps: range, show: bool) -> Iterable[int]:
    bar: Iterable[int] = progress_bar("Replaying the data order", "steps", show, iterable=steps, leave=False)
    return bar
