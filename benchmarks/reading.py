"""Reading data files: how time grows with a record, and how memory grows with a file."""

import contextlib
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
from analyzer import in_new_process
from common import cpu_seconds, duration, print_versions, row
from xopen import xopen

from curriculum_sampler import CurriculumError, analyze_files, index_scores

USUAL = 30_000
# What a pattern might backtrack over.
UNITS = [".", "\u0301\u0316", "1", "a", " ", "a'", "a ", "1,", "1.", "[1 ", "[", "-", '"', "a1"]
METRICS = ["seqlen", "voc", "compression", "mtld", "flesch"]


def seconds_for(folder: Path, work: str, unit: str, count: int) -> float:
    text = unit * (count // len(unit)) + "x"
    path = folder / "one.jsonl"
    path.write_text(json.dumps({"text": text, "tokens": f"[{text}", "score": text}))
    options = {"overwrite": True, "progress": False}

    def run() -> None:
        with contextlib.suppress(CurriculumError):
            if work == "a score":
                index_scores(path, folder, "score", **options)
            elif work == "token ids as text":
                analyze_files(path, "seqlen", folder, column="tokens", **options)
            else:
                analyze_files(path, work, folder, **options)

    return cpu_seconds(run)


def growth(folder: Path) -> None:
    for work in [*METRICS, "a score", "token ids as text"]:
        worst = []
        for size in (USUAL, 10 * USUAL, 100 * USUAL):
            worst.append(max(seconds_for(folder, work, unit, size) for unit in UNITS))
        row(f"{work}: the slowest record of 30,000; 300,000; 3 million characters", "; ".join(map(duration, worst)))


def memory(folder: Path) -> None:
    chat = {"messages": [{"role": "user", "content": " ".join(f"word{number}" for number in range(120))}]}
    for count in (20_000, 200_000):
        chats = [chat] * count
        pa.feather.write_feather(pa.Table.from_pylist(chats), folder / "d.arrow", "uncompressed", chunksize=count)
        for name in ("d.json", "d.jsonl.zst", "d.jsonl.xz", "d.jsonl.bz2", "d.arrow"):
            if "json" in name:
                with xopen(folder / name, "w", compresslevel=1, threads=0) as file:
                    file.write(json.dumps(chats) if name == "d.json" else "\n".join(map(json.dumps, chats)))
            in_new_process(
                f"seqlen of {count:,} chats in {name}",
                analyze_files,
                folder / name,
                "seqlen",
                folder / f"{name} {count}",
            )


if __name__ == "__main__":
    print_versions("numpy", "xopen")
    with tempfile.TemporaryDirectory() as scratch:
        growth(Path(scratch))
        memory(Path(scratch))
