"""Write a difficulty index from scores computed elsewhere."""

import argparse
import re
from pathlib import Path

from curriculum_sampler.analysis.files import index_scores
from curriculum_sampler.cli.common import add_indexing_flags, indexing_options, print_indexes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scores", nargs="+", metavar="SCORES", help="an .npy file, or files with a column of numbers")
    add_indexing_flags(parser)
    parser.add_argument("--name", help="the metric's name (default: the column's, else the file's)")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.name
    if name is None:
        name = re.sub(r"\W+", "_", arguments.column or Path(arguments.scores[0]).name.partition(".")[0]) or "score"
    print_indexes(
        {name: index_scores(arguments.scores, arguments.output, name, **indexing_options(arguments))}, arguments
    )
    return 0
