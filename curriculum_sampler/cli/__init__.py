"""The `curriculum-sampler` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import os
import sys
from collections.abc import Sequence

from curriculum_sampler import __version__
from curriculum_sampler.cli import analyze, batches, index, inspect, plan, recover
from curriculum_sampler.errors import CurriculumError, printable

_EXIT_CODES = "Exit codes: 0 done, 1 bad input or a failed check, 2 wrong usage."


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="curriculum-sampler",
        description="Score data, see a curriculum, and look into its runs.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (analyze, index, plan, batches, inspect, recover):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, epilog=_EXIT_CODES)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (CurriculumError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
