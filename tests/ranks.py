"""Running a test module's function in new processes, as gloo ranks on loopback."""

import json
import logging
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from support import STRESS, TOO_SHORT, environment

WARNINGS = []

# Importing these takes a new interpreter longer than most tests take. None of them reads a rank while it loads.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch", "torch._dynamo", "transformers.trainer"])


class _Forked(_SERVER.Process):
    """A new process, forked from a server that has imported the libraries and done nothing else."""

    def __init__(self, call, folder, env, log):
        super().__init__()
        self.given = call, str(folder), env, log
        self.start()

    def run(self):
        import numpy as np
        import torch

        call, folder, env, log = self.given
        multiprocessing.set_start_method("fork", force=True)
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(env)
        np.random.seed()
        torch.seed()
        try:
            main(*call)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(function, world_size, folder, *arguments, launcher=True, preloaded=False):
    """Each rank's result of `function(*arguments)`, run in `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        job = {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size), "MASTER_PORT": str(free_port())}
        processes = []
        for rank in range(world_size):
            variables = {**job, "RANK": str(rank), "LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1"}
            call = [function.__code__.co_filename, function.__name__, json.dumps(arguments), f"{scratch}/{rank}.json"]
            with Path(scratch, f"{rank}.log").open("w") as log:
                env = environment(GLOO_SOCKET_IFNAME="lo", **(variables if launcher else {}))
                processes.append(
                    _Forked(call, folder, env, log.name)
                    if preloaded
                    else subprocess.Popen(
                        [sys.executable, __file__, *call], cwd=folder, env=env, stdout=log, stderr=log
                    )
                )
        deadline = time.monotonic() + (1600 if STRESS else 400)
        while None in (codes := [p.poll() for p in processes]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in processes:
            process.kill()
            process.wait()
        logs = "".join(f"\n--- {path.name}\n{path.read_text()[-5000:]}" for path in sorted(Path(scratch).glob("*.log")))
        assert codes == [0] * world_size, logs
        return [json.loads(Path(scratch, f"{rank}.json").read_text()) for rank in range(world_size)]


def new_warnings(short=False):
    """In a rank: what the package has warned of since the last call, but for a short run, as most here are."""
    found, WARNINGS[:] = [each for each in WARNINGS if short or TOO_SHORT not in each], []
    return found


def skip_compiling_deepspeed():
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def main(file, name, arguments, output):
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: WARNINGS.append(record.getMessage())
    logging.getLogger("curriculum_sampler").addHandler(handler)
    Path(output).write_text(json.dumps(runpy.run_path(file)[name](*json.loads(arguments))))
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        distributed.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


if __name__ == "__main__":
    import ranks

    ranks.main(*sys.argv[1:])
