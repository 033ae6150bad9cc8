"""What exclusions, the record and growth cost."""

import json
import tempfile
from pathlib import Path

import numpy as np
from common import cpu_seconds, duration, print_versions, row
from sampler import BATCH, PERCENTILE, Bench, endless, ours, per_step, run

from curriculum_sampler import CurriculumSampler

SIZE = 10**8
EXCLUDED = 10**6


def load_seconds(config: dict, size: int, state: dict) -> float:
    """From a state as JSON to the first batch."""
    text = json.dumps(state)

    def load() -> None:
        sampler = CurriculumSampler(config, size, BATCH, allow_changes={"grow"})
        sampler.load_state_dict(json.loads(text))
        next(iter(sampler))

    return cpu_seconds(load)


def exclusions(title: str, config: dict, ids_file: Path) -> None:
    excluding = {**config, "data_sampling": {**config["data_sampling"], "exclude": str(ids_file)}}
    sampler = CurriculumSampler(excluding, SIZE, BATCH)
    with_them, without = per_step(endless(sampler), ours(config, SIZE))
    load = load_seconds(excluding, SIZE, sampler.state_dict())
    row(f"10^6 excluded, {title}", f"a step {with_them / without:.1f} times; a load {duration(load)}")


def record(bench: Bench) -> None:
    config = bench.config(SIZE, PERCENTILE)
    recording = CurriculumSampler(config, SIZE, BATCH, record=bench.folder / "steps.jsonl")
    with_it, without = per_step(endless(recording), ours(config, SIZE))
    row("the record", f"{duration(with_it - without)} a step")


def growth() -> None:
    config = {"data_sampling": {}}
    sampler = CurriculumSampler(config, SIZE * 9 // 10, BATCH)
    run(endless(sampler), 1000)
    row("a shuffle that grew by a ninth", f"a load {duration(load_seconds(config, SIZE, sampler.state_dict()))}")


def main() -> None:
    print_versions("numpy")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        ids_file = bench.folder / "excluded.txt"
        np.savetxt(ids_file, np.random.default_rng(0).choice(SIZE, EXCLUDED, replace=False), "%d")
        exclusions("a shuffle", {"data_sampling": {}}, ids_file)
        exclusions("keyed", bench.config(SIZE, PERCENTILE), ids_file)
        exclusions('"once"', bench.config(SIZE, PERCENTILE, order="once"), ids_file)
        record(bench)
        growth()


if __name__ == "__main__":
    main()
