"""Print the global batches that training sees at given steps, or that a record holds."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from typing import Any

from curriculum_sampler.cli.common import (
    add_generations_flag,
    add_reading_flags,
    add_run_flags,
    add_sample_flags,
    add_size_flags,
    run_options,
    sizes,
)
from curriculum_sampler.cli.data import Sample, Samples, add_data_flags, sizes_of, token_samples
from curriculum_sampler.config.settings import load_settings
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.report.lookup import batches
from curriculum_sampler.report.record import RecordFile, is_record
from curriculum_sampler.report.table import cell


def _step_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a step or a range. Write 70 or 70-72.")
    first, last = match.groups()
    return int(first), int(last or first)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the run's config, or its record")
    parser.add_argument("--steps", type=_step_range, help="a step or a range, such as 70-72 (default: all of a record)")
    parser.add_argument("--rank", type=int, help="only this rank's samples (with --world-size)")
    parser.add_argument(
        "--micro-batch-size", type=int, metavar="N", help="with --rank, or for short last steps (default: the config's)"
    )
    parser.add_argument("--checkpoint", metavar="PATH", help="take the run's seed, sizes and place from this state")
    parser.add_argument("--seed", type=int, help="in place of the config's, such as the Trainer's")
    parser.add_argument("--gradient-accumulation-steps", type=int, metavar="N", help="in place of the config's")
    parser.add_argument("--sample", type=int, metavar="ID", help="only the steps that saw this sample")
    add_data_flags(parser, "the run's files, to print each sample's text; with --window, token files")
    add_reading_flags(parser)
    parser.add_argument("--tokenizer", help="a hub name or a folder, to print tokens as text")
    add_size_flags(parser)
    add_sample_flags(parser)
    add_generations_flag(parser)
    add_run_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps is None and not is_record(arguments.config):
        raise ConfigError(f"{arguments.config} is no record, so --steps is needed.", "Give a step or a range: 70-72.")
    keys = ("rank", "micro_batch_size", "checkpoint", "sample", "seed", "gradient_accumulation_steps")
    windows = token_samples(arguments)
    options = {key: getattr(arguments, key) for key in keys} | sizes(arguments) | sizes_of(windows)
    samples = None if arguments.data is None else Samples(arguments, windows)
    if samples is not None and windows is None and arguments.num_samples is None and not is_record(arguments.config):
        options["num_samples"] = samples.count()
    first, last = arguments.steps or (None, None)
    found: Iterable[dict[str, Any]] = batches(arguments.config, first, last, **options, **run_options(arguments))
    if samples is not None:
        found = _with_samples(list(found), samples, arguments)

    has_found_any = False
    for batch in found:
        has_found_any = True
        if arguments.json:
            print(json.dumps(batch))
        elif samples is not None:
            _print_samples(batch, arguments.sample)
        elif arguments.sample is not None:
            print(_title(batch))
        else:
            _print_batch(batch)
    if not has_found_any and not arguments.json:
        print("No step in that range saw the sample.")
    _note_default_seed(arguments)
    return 0


def _note_default_seed(arguments: argparse.Namespace) -> None:
    if is_record(arguments.config) or arguments.checkpoint is not None or arguments.seed is not None:
        return
    settings = load_settings(arguments.config)
    if not settings.has_own_seed:
        print(
            f"note: The config has no seed, so these are the batches of seed {settings.seed}. A framework may use its "
            "own, such as the Trainer's 42. Pass --seed, or a --checkpoint of the run.",
            file=sys.stderr,
        )


def _with_samples(found: list[dict[str, Any]], samples: Samples, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    recorded = RecordFile(arguments.config).data if is_record(arguments.config) else None
    ids = {sample for batch in found for sample in batch["indices"]}
    by_id = samples.find(ids, arguments.num_samples if recorded is None else recorded.num_samples)
    gone = Sample("", "", "of a source that has left the mixture")
    return [batch | {"samples": [by_id.get(each, gone)._asdict() for each in batch["indices"]]} for batch in found]


def _print_samples(batch: dict[str, Any], only: int | None) -> None:
    print(f"{_title(batch)}:")
    for place, (number, sample) in enumerate(zip(batch["indices"], batch["samples"], strict=True)):
        if only in (None, number):
            loss = f", loss {cell(batch['losses'][place])}" if "losses" in batch else ""
            print(f"  {number} ({cell(sample['file'])}, {sample['where']}{loss}): {cell(sample['text'])}")


def _title(batch: dict[str, Any]) -> str:
    title = f"step {batch['step']}"
    return f"{title} ({cell(batch['difficulties'])})" if batch["difficulties"] else title


def _print_batch(batch: dict[str, Any]) -> None:
    source_of = dict(zip(batch["indices"], batch["sources"], strict=True)) if "sources" in batch else {}
    if not isinstance(batch.get("tokens"), list):
        print(f"{_title(batch)}: {_listed(batch['indices'], source_of)}")
        return
    print(f"{_title(batch)}:")
    for ids, tokens in zip(batch["micro_batches"], batch["tokens"], strict=True):
        print(f"  {len(ids)} samples, {tokens:,} tokens: {_listed(ids, source_of)}")


def _listed(ids: list[int], source_of: dict[int, str]) -> str:
    return " ".join(f"{cell(source_of[sample])}:{sample}" if source_of else str(sample) for sample in ids)
