"""Cluster storage: finding documents, a batch from S3, many shards, and a metric that sources share."""

import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import s3fs
from common import cpu_seconds, duration, peak_growth, print_versions, row
from sampler import BATCH, QUANTILE, Bench, endless, run

from curriculum_sampler import CurriculumSampler, TokenDocuments, TokenWindows

EOS = 50_256
LATENCY = 0.03
SPAWN = multiprocessing.get_context("spawn")


def finding_documents(folder: Path) -> None:
    tokens = np.random.default_rng(0).integers(0, EOS, 2 * 10**8, np.uint16)
    tokens[np.random.default_rng(1).integers(0, len(tokens), len(tokens) // 700)] = EOS
    tokens.tofile(folder / "tokens.bin")
    first, again = (
        cpu_seconds(lambda: TokenDocuments(folder / "tokens.bin", 2048, "uint16", EOS, cache=folder)) for _ in range(2)
    )
    row("finding the documents of 2 x 10^8 tokens", f"{len(tokens) / first / 1e6:.0f} million a second")
    row("the same from the cache", duration(again))


def serve(ports: multiprocessing.Queue) -> None:
    """Moto's server on loopback, with a wait before each answer."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    application = DomainDispatcherApplication(create_backend_app)

    def slowly(request: dict, respond: object) -> object:
        time.sleep(LATENCY)
        return application(request, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, slowly, threaded=True)
    ports.put(server.port)
    server.serve_forever()


def batch_from_s3() -> None:
    ports = SPAWN.Queue()
    server = SPAWN.Process(target=serve, args=(ports,), daemon=True)
    server.start()
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://127.0.0.1:{ports.get()}"}
    storage = s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": 128})
    storage.mkdir("bucket")
    for shards in (4, 64):
        tokens = np.random.default_rng(0).integers(0, EOS, 2**17, np.uint16)
        storage.pipe({f"bucket/{shards}/{number}.bin": tokens.tobytes() for number in range(shards)})
        data = TokenWindows(f"s3://bucket/{shards}/*.bin", 2048, "uint16", storage_options=options)
        turns = []
        for windows in np.random.default_rng(0).integers(0, len(data), (15, 64)).tolist():
            urls, starts = zip(*map(data.where, windows), strict=True)
            began = time.perf_counter()
            data.__getitems__(windows)
            between = time.perf_counter()
            storage.cat_ranges(list(urls), [2 * start for start in starts], [2 * start + 4096 for start in starts])
            turns.append((between - began, time.perf_counter() - between))
        own, bare = (duration(statistics.median(times)) for times in zip(*turns, strict=True))
        row(f"64 windows from {shards} shards on S3, with 30 ms a request", own, f"{bare} for s3fs's `cat_ranges`")
    server.kill()


def many_shards(folder: Path) -> None:
    for number in range(2000):
        with (folder / f"{number}.shard").open("wb") as file:
            file.truncate(2**22)
    time.sleep(0.1)
    data = TokenWindows(f"{folder}/*.shard", 2048, "uint16")
    calls = dict.fromkeys(("open", "fstat", "pread"), 0)
    real = {name: getattr(os, name) for name in calls}
    for name in calls:

        def counting(*arguments: object, name: str = name) -> object:
            calls[name] += 1
            return real[name](*arguments)

        setattr(os, name, counting)
    for step, windows in zip((1, 2), CurriculumSampler(None, len(data), 2048), strict=False):
        data.__getitems__(windows)
        row(f"step {step} of 2,048 windows over 2,000 shards", calls)
        calls.update(dict.fromkeys(calls, 0))
    vars(os).update(real)


def memory_of_a_shared_metric(config: dict, size: int) -> str:
    sources = {f"s{number}": size // 10 for number in range(10)}
    began = time.process_time()
    megabytes = peak_growth(lambda: run(endless(CurriculumSampler(config, size, BATCH, sources=sources)), 200))
    return f"{megabytes:.0f} MB; {duration(time.process_time() - began)}"


def shared_metric(folder: Path) -> None:
    size = 10**8
    config = Bench(folder).config(size, QUANTILE)
    for title in ("preparing it", "once prepared"):
        with ProcessPoolExecutor(1, SPAWN) as pool:
            found = pool.submit(memory_of_a_shared_metric, config, size).result()
        row(f"10 sources with one metric of 10^8 scores, 200 steps, {title}", found)


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    print_versions("numpy", "s3fs", "moto")
    with tempfile.TemporaryDirectory() as scratch:
        finding_documents(Path(scratch))
        batch_from_s3()
        many_shards(Path(scratch))
        shared_metric(Path(scratch))
