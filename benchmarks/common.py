"""What the benchmarks share: timing, memory, configs, and a one-process DeepSpeed."""

import contextlib
import io
import logging
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def private_megabytes() -> float:
    """Anonymous memory of this process. Pages of mapped files are shared, and the system can drop them. Linux only."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if "RssAnon" in line)
    return int(fields["RssAnon"].split()[0]) / 1000


def peak_growth(work: Callable[[], object]) -> float:
    """The most that private memory grew during `work`, in MB, sampled every 2 ms."""
    readings, done = [private_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            readings.append(private_megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(*readings, private_megabytes()) - readings[0]


def start_deepspeed(folder: Path) -> None:
    with quiet():
        import deepspeed
        import torch

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/group", rank=0, world_size=1)
        deepspeed.init_distributed("gloo")
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """DeepSpeed prints several lines for each file that it opens."""
    with contextlib.redirect_stdout(io.StringIO()):
        yield


def print_versions(*packages: str) -> None:
    listed = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"Python {platform.python_version()}, {listed}, {platform.machine()}\n")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", file=sys.__stdout__, flush=True)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"
