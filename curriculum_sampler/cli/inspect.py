"""Describe and check an index, a checkpoint or a record, without running code from it."""

import argparse
import json
from typing import Any

from curriculum_sampler.cli.common import (
    add_generations_flag,
    add_run_flags,
    add_sample_flags,
    add_size_flags,
    run_options,
    sizes,
)
from curriculum_sampler.report.inspection import inspect
from curriculum_sampler.report.table import cell, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="an index's folder or file, a saved state, a checkpoint folder, or a record"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw a record to a .png or .svg")
    parser.add_argument("--config", help="also say whether this config can load the checkpoint, and what differs")
    add_size_flags(parser)
    add_sample_flags(parser)
    add_generations_flag(parser)
    add_run_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    report = inspect(
        arguments.path, arguments.config, plot=arguments.plot, **sizes(arguments), **run_options(arguments)
    )
    if arguments.json:
        print(json.dumps(report))
    else:
        _print_report(report)
    return 0 if report.get("loads", True) else 1


def _print_report(report: dict[str, Any]) -> None:
    for key, value in report.items():
        if key not in ("notes", "sources", "highest_losses"):
            _print_line(key.replace("_", " "), value)
    sources = [{"source": name, **figures} for name, figures in report.get("sources", {}).items()]
    for title, rows in {"sources": sources, "highest losses": report.get("highest_losses")}.items():
        if rows:
            print(f"{title}:")
            print_table([list(rows[0]), *(list(row.values()) for row in rows)])
    for note in report.get("notes", []):
        _print_line("note", note)
    if report["kind"] == "index":
        _print_line("full check", "every sample id is there exactly once")


def _print_line(label: str, value: object) -> None:
    print(f"{label + ':':<19}{cell(value)}")
