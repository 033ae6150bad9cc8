"""Score a dataset's files and write a difficulty index per metric."""

import argparse

from curriculum_sampler.analysis.built_in import METRICS
from curriculum_sampler.analysis.dataset import analyze
from curriculum_sampler.analysis.files import analyze_files
from curriculum_sampler.analysis.readers.columns import Wanted
from curriculum_sampler.analysis.readers.csv_files import TableOptions
from curriculum_sampler.analysis.readers.records import open_corpus
from curriculum_sampler.cli.common import add_indexing_flags, check_config_flags, indexing_options, print_indexes
from curriculum_sampler.cli.data import add_token_flags, opened_as_tokens
from curriculum_sampler.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="+",
        metavar="DATA",
        help="files or globs: JSON, JSON Lines, text or CSV (also compressed), Parquet, Arrow, save_to_disk, Megatron; "
        "with --window or --documents, token files",
    )
    listing = "; ".join(f"{name} ({meaning})" for name, meaning in METRICS.items())
    parser.add_argument("--metric", required=True, action="extend", nargs="+", help=f"one or more of: {listing}")
    add_indexing_flags(parser)
    parser.add_argument("--window", type=int, metavar="N", help="score token files in windows of this length")
    add_token_flags(parser)
    parser.add_argument("--tokenizer", help="a hub name or a folder (default: the model's, else words)")
    parser.add_argument("--model", help="for loss: a causal language model's hub name or folder")
    parser.add_argument("--device", help="for loss (default: a GPU when there is one)")
    parser.add_argument("--num-workers", type=int, default=0, metavar="N", help="worker processes (default: none)")


def run(arguments: argparse.Namespace) -> int:
    metrics = [name.strip() for given in arguments.metric for name in given.split(",")]
    if arguments.window is None and arguments.documents is None:
        _analyze_records(arguments, metrics)
    else:
        _analyze_windows(arguments, metrics)
    return 0


def _analyze_records(arguments: argparse.Namespace, metrics: list[str]) -> None:
    opened_as_tokens(arguments.data, arguments)  # which refuses the flags of token files
    options = {key: getattr(arguments, key) for key in ("column", "tokenizer", "model", "device", "num_workers")}
    folders = analyze_files(arguments.data, metrics, arguments.output, **options, **indexing_options(arguments))
    table_options = TableOptions(arguments.quoting, arguments.header)
    wanted = Wanted.of(arguments.column)
    corpus = open_corpus(arguments.data, wanted, arguments.file_format, arguments.encoding, table_options)
    print_indexes(folders, arguments, corpus.columns)


def _analyze_windows(arguments: argparse.Namespace, metrics: list[str]) -> None:
    for_records = {
        "--column": arguments.column,
        "--tokenizer": arguments.tokenizer,
        "--format": arguments.file_format,
        "--encoding": arguments.encoding,
        "--quoting": arguments.quoting,
        "--no-header": None if arguments.header else True,
    }
    for flag, value in for_records.items():
        if value is not None:
            raise ConfigError(f"{flag} does not apply to token files.", "Leave it out.")
    check_config_flags(arguments)
    data = opened_as_tokens(arguments.data, arguments)
    options = {key: getattr(arguments, key) for key in ("model", "device", "num_workers", "overwrite", "progress")}
    print_indexes(analyze(data, metrics, arguments.output, **options), arguments)
