"""Print the global batches that training sees at given steps."""

import argparse
import json
import re
from typing import Any

from curriculum_sampler.cli.common import add_generations_flag, add_run_flags, add_size_flags, run_options, sizes
from curriculum_sampler.report.lookup import batches
from curriculum_sampler.report.table import cell


def _step_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a step or a range. Write 70 or 70-72.")
    first, last = match.groups()
    return int(first), int(last or first)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the run's config")
    parser.add_argument("--steps", required=True, type=_step_range, help="a step or a range, from 1, inclusive: 70-72")
    parser.add_argument("--rank", type=int, help="only this rank's samples (with --world-size)")
    parser.add_argument(
        "--micro-batch-size", type=int, metavar="N", help="with --rank, or for short last steps (default: the config's)"
    )
    parser.add_argument("--checkpoint", metavar="PATH", help="start from this saved state")
    parser.add_argument("--sample", type=int, metavar="ID", help="only the steps that saw this sample")
    add_size_flags(parser)
    add_generations_flag(parser)
    add_run_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    options = {key: getattr(arguments, key) for key in ("rank", "micro_batch_size", "checkpoint", "sample")}
    first, last = arguments.steps
    has_found_any = False
    for batch in batches(arguments.config, first, last, **options, **sizes(arguments), **run_options(arguments)):
        has_found_any = True
        if arguments.json:
            print(json.dumps(batch))
        elif arguments.sample is not None:
            print(_title(batch))
        else:
            _print_batch(batch)
    if not has_found_any and not arguments.json:
        print("No step in that range saw the sample.")
    return 0


def _title(batch: dict[str, Any]) -> str:
    title = f"step {batch['step']}"
    return f"{title} ({cell(batch['difficulties'])})" if batch["difficulties"] else title


def _print_batch(batch: dict[str, Any]) -> None:
    source_of = dict(zip(batch["indices"], batch["sources"], strict=True)) if "sources" in batch else {}
    if "tokens" not in batch:
        print(f"{_title(batch)}: {_listed(batch['indices'], source_of)}")
        return
    print(f"{_title(batch)}:")
    for ids, tokens in zip(batch["micro_batches"], batch["tokens"], strict=True):
        print(f"  {len(ids)} samples, {tokens:,} tokens: {_listed(ids, source_of)}")


def _listed(ids: list[int], source_of: dict[int, str]) -> str:
    return " ".join(f"{cell(source_of[sample])}:{sample}" if source_of else str(sample) for sample in ids)
