"""Flags and printing for several commands."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from curriculum_sampler.analysis.readers.paths import FORMATS
from curriculum_sampler.checkpoint.changes import CHANGES
from curriculum_sampler.config.paths import made_portable
from curriculum_sampler.config.values import MAX_MAGNITUDE
from curriculum_sampler.data.data import EachLength
from curriculum_sampler.errors import ConfigError, whole_number
from curriculum_sampler.index.reader import open_with_siblings
from curriculum_sampler.index.token_counts import MAX_LENGTH
from curriculum_sampler.report.inspection import describe_index
from curriculum_sampler.report.starter import STARTERS, starter_config
from curriculum_sampler.report.table import cell, print_table
from curriculum_sampler.support.files import atomic_file, partial_path
from curriculum_sampler.support.ranks import global_rank


def add_size_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-samples", type=int, metavar="N", help="the dataset's size (default: the index's)")
    parser.add_argument("--global-batch-size", type=int, metavar="N", help="samples per step (default: the config's)")
    parser.add_argument("--world-size", type=int, metavar="N", help="the run's data-parallel ranks")


def add_sample_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--window", type=int, metavar="N", help="the tokens of every sample, as of token windows")
    parser.add_argument("--sample-weights", metavar="FILE", help="an .npy file with a weight for each sample")


def add_generations_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--num-generations", type=int, metavar="N", help="GRPO's rows per prompt; the global batch is one generation's"
    )


def sizes(arguments: argparse.Namespace) -> dict[str, Any]:
    keys = ("num_samples", "global_batch_size", "world_size", "num_generations", "sample_weights")
    given = {key: getattr(arguments, key) for key in keys if key in arguments}
    if "window" in arguments and arguments.window is not None:
        given["lengths"] = EachLength(whole_number("--window", arguments.window, 1, MAX_LENGTH))
    return given


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--total-steps", type=int, metavar="N", help="the run's length, in place of the config's")
    parser.add_argument(
        "--allow-changes",
        action="append",
        default=[],
        metavar="WHAT",
        help=f"what may differ from the checkpoint: {', '.join(CHANGES)}",
    )


def run_options(arguments: argparse.Namespace) -> dict[str, Any]:
    words = [word.strip() for given in arguments.allow_changes for word in given.split(",")]
    return {"total_steps": arguments.total_steps, "allow_changes": words}


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        action="append",
        help="a name or a dotted path; may be repeated (default: a usual form; for `index`, score)",
    )
    parser.add_argument("--format", choices=FORMATS, dest="file_format", help="default: by the file's name")
    parser.add_argument("--encoding", help="of text files without a BOM (default: UTF-8)")
    parser.add_argument(
        "--quoting", action=argparse.BooleanOptionalAction, help="whether quotes in a CSV or TSV enclose fields"
    )
    parser.add_argument(
        "--no-header", action="store_false", dest="header", help="a CSV or TSV has none: its columns are 0, 1, ..."
    )


def add_indexing_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="gets a folder per metric")
    add_reading_flags(parser)
    parser.add_argument(
        "--write-config", type=Path, metavar="FILE", help="also save the config, with paths from its own folder"
    )
    parser.add_argument(
        "--starter",
        choices=STARTERS,
        default=STARTERS[0],
        help="the config to print: one that sees every sample once an epoch (default), or one that DeepSpeed reads too",
    )
    parser.add_argument("--easy", choices=("low", "high"), default="low", help="which scores come first (default: low)")
    parser.add_argument("--num-epochs", type=int, metavar="N", help="in that config (default: 1, or 3 for deepspeed)")
    parser.add_argument("--overwrite", action="store_true", help="replace an index or config that exists")
    parser.add_argument("--no-progress", action="store_false", dest="progress", help="show no progress bar")


def indexing_options(arguments: argparse.Namespace) -> dict[str, Any]:
    check_config_flags(arguments)
    keys = ("file_format", "encoding", "quoting", "header", "overwrite", "progress")
    return {key: getattr(arguments, key) for key in keys}


def check_config_flags(arguments: argparse.Namespace) -> None:
    """Check the flags before the work, so that no analysis ends in such an error."""
    if arguments.num_epochs is not None:
        whole_number("--num-epochs", arguments.num_epochs, 1, MAX_MAGNITUDE)
    if arguments.write_config is not None:
        _check_config_path(arguments.write_config, arguments.overwrite)


def _check_config_path(path: Path, overwrite: bool) -> None:
    try:
        if path.is_dir():
            raise ConfigError(f"--write-config is {path}, which is a folder.", "Name a file.")
        if path.exists() and not overwrite:
            raise ConfigError(f"{path} already exists.", "Choose another name for the config, or pass --overwrite.")
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = partial_path(path)
        probe.write_bytes(b"{}")
        probe.unlink()
    except OSError as error:
        raise ConfigError(
            f"Cannot write the config {path}: {error.strerror}.", "Choose another --write-config."
        ) from None


def print_indexes(folders: Mapping[str, Path], arguments: argparse.Namespace, columns: Sequence[str] = ()) -> None:
    """Print each metric's quantiles, and a config that uses the new files."""
    if global_rank(0) != 0:
        return
    indexes = {name: open_with_siblings(folder / f"{name}_index_to_sample") for name, folder in folders.items()}
    reports = {name: describe_index(index) for name, index in indexes.items()}
    config = starter_config(indexes, arguments.output, arguments.starter, arguments.easy, arguments.num_epochs)
    if arguments.write_config is not None:
        with atomic_file(arguments.write_config) as file:
            file.write(json.dumps(made_portable(config, arguments.write_config), indent=2).encode() + b"\n")
    if arguments.json:
        print(json.dumps({"metrics": reports, "config": config, "columns": list(columns)}))
        return
    _print_quantiles(reports, arguments, columns)
    if arguments.starter == "one-pass":
        print("\nA config that sees every sample once an epoch. `curriculum-sampler plan` shows what it does.\n")
    else:
        print(
            "\nA config to start from. Fit total_curriculum_step to your run; `curriculum-sampler plan` shows the "
            "effect."
        )
        print("It repeats easy samples, so a short run misses others. To see each one, leave --starter out.\n")
    print(json.dumps(config, indent=2))


def _print_quantiles(reports: Mapping[str, Any], arguments: argparse.Namespace, columns: Sequence[str]) -> None:
    first = next(iter(reports.values()))
    summary = f"Indexed {first['samples']:,} samples in {cell(arguments.output)}"
    if columns:
        noun = "column" if len(columns) == 1 else "columns"
        summary += f", from the {noun} {cell(list(columns))}"
    print(f"{summary}. Quantiles ({arguments.easy} is easy):\n")
    header = ["metric", *first["quantiles"]]
    rows = [[name, *report["quantiles"].values()] for name, report in reports.items()]
    print_table([header, *rows])
