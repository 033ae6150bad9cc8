"""Score a dataset's files and write a difficulty index per metric."""

import argparse

from curriculum_sampler.analysis.files import METRICS, analyze_files
from curriculum_sampler.analysis.readers.columns import Wanted
from curriculum_sampler.analysis.readers.csv_files import TableOptions
from curriculum_sampler.analysis.readers.records import open_corpus
from curriculum_sampler.cli.common import add_indexing_flags, indexing_options, print_indexes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="+",
        metavar="DATA",
        help="files or globs: JSON, JSON Lines, text or CSV (also compressed), Parquet, Arrow, save_to_disk, Megatron",
    )
    listing = "; ".join(f"{name} ({meaning})" for name, meaning in METRICS.items())
    parser.add_argument("--metric", required=True, action="extend", nargs="+", help=f"one or more of: {listing}")
    add_indexing_flags(parser)
    parser.add_argument("--tokenizer", help="a hub name or a folder (default: the model's, else words)")
    parser.add_argument("--model", help="for loss: a causal language model's hub name or folder")
    parser.add_argument("--device", help="for loss (default: a GPU when there is one)")
    parser.add_argument("--num-workers", type=int, default=0, metavar="N", help="worker processes (default: none)")


def run(arguments: argparse.Namespace) -> int:
    metrics = [name.strip() for given in arguments.metric for name in given.split(",")]
    options = {key: getattr(arguments, key) for key in ("column", "tokenizer", "model", "device", "num_workers")}
    folders = analyze_files(arguments.data, metrics, arguments.output, **options, **indexing_options(arguments))
    table_options = TableOptions(arguments.quoting, arguments.header)
    wanted = Wanted.of(arguments.column)
    corpus = open_corpus(arguments.data, wanted, arguments.file_format, arguments.encoding, table_options)
    print_indexes(folders, arguments, corpus.columns)
    return 0
