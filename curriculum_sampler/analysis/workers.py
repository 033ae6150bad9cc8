"""Running a function over a stream of items in worker processes, with few items in flight."""

import multiprocessing
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from curriculum_sampler.errors import AnalysisError

_function: Any = None


def map_in_turn(function: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    if workers == 0:
        yield from map(function, items)
        return
    # A forked worker inherits the function, so lambdas and large datasets need no pickling.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    if context.get_start_method() != "fork":
        _check_can_be_sent(function)
    waiting: deque[Future[Any]] = deque()
    try:
        with ProcessPoolExecutor(workers, context, initializer=_start, initargs=(function, os.getpid())) as pool:
            for item in items:
                waiting.append(pool.submit(_call, item))
                if len(waiting) > 2 * workers:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
    except BrokenProcessPool:
        raise AnalysisError(
            "A worker process died, perhaps for lack of memory.", "Finished chunks are kept: run again with fewer."
        ) from None


def _check_can_be_sent(function: object) -> None:
    try:
        with Path(os.devnull).open("wb") as nowhere:
            pickle.dump(function, nowhere)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise AnalysisError(
            f"Workers start anew on this system, and a metric or the dataset cannot be sent to them ({error}).",
            "Define the metric as a function at the top level of a module, and not as a lambda. Or use num_workers=0.",
        ) from None


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.set_num_threads(1)  # its thread pool does not survive a fork
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
