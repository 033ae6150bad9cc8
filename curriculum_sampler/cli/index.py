"""Write a difficulty index from scores computed elsewhere."""

import argparse
import re
from pathlib import Path

from curriculum_sampler.analysis.files import index_scores
from curriculum_sampler.analysis.score_files import MISSING
from curriculum_sampler.cli.common import add_indexing_flags, indexing_options, print_indexes
from curriculum_sampler.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scores", nargs="+", metavar="SCORES", help="an .npy file, or files with a column of numbers")
    add_indexing_flags(parser)
    parser.add_argument("--name", help="the metric's name (default: the column's, else the file's)")
    parser.add_argument("--labels", metavar="A,B,C", help="the names that the column holds, from easy to hard")
    parser.add_argument("--missing", choices=MISSING, help="where samples with no score go (default: an error)")
    parser.add_argument("--id-column", metavar="COLUMN", help="each score's row number, or its key in --data")
    parser.add_argument("--data", nargs="+", metavar="DATA", help="with --id-column: the dataset, to join by key")
    parser.add_argument("--num-samples", type=int, metavar="N", help="with --id-column: the dataset's size")


def run(arguments: argparse.Namespace) -> int:
    named = _columns_by_name(arguments)
    keys = ("labels", "missing", "easy", "id_column", "data", "num_samples")
    options = {key: getattr(arguments, key) for key in keys} | indexing_options(arguments)
    folders = {
        name: index_scores(arguments.scores, arguments.output, name, column=column, **options)
        for name, column in named.items()
    }
    print_indexes(folders, arguments)
    return 0


def _columns_by_name(arguments: argparse.Namespace) -> dict[str, str | None]:
    """The name of each index to write, and its column."""
    columns = arguments.column or [None]
    file_stem = Path(arguments.scores[0]).name.partition(".")[0]
    named = {}
    for column in columns:
        default_name = re.sub(r"\W+", "_", column or file_stem) or "score"
        name = default_name if arguments.name is None else arguments.name
        named[name] = column
    if len(named) < len(set(columns)):
        raise ConfigError(f"Each of the columns {columns} needs a name of its own.", "Index them one at a time.")
    return named
