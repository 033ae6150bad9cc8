"""Show what a curriculum will do, and warn of known mistakes."""

import argparse
import json
from typing import Any

from curriculum_sampler.cli.common import add_generations_flag, add_size_flags, sizes
from curriculum_sampler.errors import printable
from curriculum_sampler.report.mistakes import with_unit
from curriculum_sampler.report.planning import plan
from curriculum_sampler.report.table import print_table

_SPREAD_ROWS = 12
_USAGE = {
    "samples/step": ("samples_per_step", ",.1f"),
    "tokens/step": ("tokens_per_step", ",.0f"),
    "fill": ("fill", ".1%"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a DeepSpeed config or its data_efficiency section")
    parser.add_argument(
        "--steps", type=int, metavar="N", help="the run's length (default: total_steps, else num_epochs)"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the plan to a .png or .svg")
    parser.add_argument("--exact", action="store_const", const=True, help="count visits even in a long run")
    parser.add_argument("--fail-on-warning", action="store_true", help="exit with 1 if there is a warning")
    add_size_flags(parser)
    add_generations_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    result = plan(arguments.config, arguments.steps, exact=arguments.exact, plot=arguments.plot, **sizes(arguments))
    if arguments.json:
        print(json.dumps(result))
    else:
        _print_plan(result)
    return int(arguments.fail_on_warning and bool(result["warnings"]))


def _print_plan(result: dict[str, Any]) -> None:
    has_budget = "max_tokens" in result
    step = (
        f"{result['batches_per_step']:,} x {result['max_tokens']:,} tokens"
        if has_budget
        else f"{result['global_batch_size']:,}"
    )
    print(
        f"{result['num_samples']:,} samples, {result['steps']:,} steps of {step} ({result['epochs']:,.2f} epochs).",
        end="",
    )
    if "mixture" not in result or result["units"]:
        _print_stages(result)
    else:
        print()
    if "mixture" in result:
        _print_mixture(result["mixture"])
    if "known_steps" in result:
        _print_levels(result)
    else:
        _print_totals(result)
    for label, texts in (("note", result["notes"]), ("warning", result["warnings"])):
        for text in texts:
            print(f"{label}: {printable(text)}")


def _print_levels(result: dict[str, Any]) -> None:
    for name, levels in result["levels"].items():
        if levels[0]["admits"] is not None:
            print()
            rows = [[with_unit(each["threshold"], result["units"][name]), f"{each['admits']:,}"] for each in levels]
            print_table([[f"if {name} is at", "it admits"], *rows])
    print()


def _print_totals(result: dict[str, Any]) -> None:
    easiest = "The easiest samples of the most repeated source" if "mixture" in result else "The easiest samples"
    print(
        f"\n{easiest} (the first pool) are seen {result['easiest_visits']:,.1f} times each, and "
        f"{result['never_seen_share']:.1%} of the data not at all ({'counted' if result['exact'] else 'estimated'}). "
        f"{result['repeats']:,} of the draws are repeats."
    )
    if "max_tokens" in result:
        is_padded = result["cost"] == "padded" and "real_share" in result
        real = f", and {result['real_share']:.1%} of the padded tokens are real" if is_padded else ""
        print(
            f"A step has {result['samples_per_step']:,.1f} samples and {result['tokens_per_step']:,.0f} tokens on "
            f"average. They fill {result['fill']:.1%} of the budget{real}."
        )


def _print_mixture(mixture: dict[str, Any]) -> None:
    parts = [(f"{stage['first_step']}-{stage['last_step']}", stage["sources"]) for stage in mixture["stages"]]
    rows: list[list[str]] = [["steps", "source", f"share of {mixture['unit']}", "samples", "tokens", "passes"]]
    for steps, sources in parts + [("all", mixture["sources"])] * (len(parts) > 1):
        for name, each in sources.items():
            tokens = "" if each["tokens"] is None else f"{each['tokens']:,}"
            rows.append([steps, name, f"{each['share']:.1%}", f"{each['samples']:,}", tokens, f"{each['passes']:,.2f}"])
            steps = ""
    print()
    print_table(rows if rows[1][4] else [row[:4] + row[5:] for row in rows])


def _print_stages(result: dict[str, Any]) -> None:
    stages, units = result["stages"], result["units"]
    longest = max(range(len(stages)), key=lambda place: stages[place]["last_step"] - stages[place]["first_step"])
    widest, narrowest = (pick(range(len(stages)), key=lambda place: stages[place]["pool_size"]) for pick in (max, min))
    spread = (row * (len(stages) - 1) // (_SPREAD_ROWS - 1) for row in range(_SPREAD_ROWS))
    shown = [stages[place] for place in sorted({longest, widest, narrowest, *spread})]
    usage, clusters = _USAGE if "fill" in stages[0] else {}, ["clusters"] * ("clusters" in stages[0])
    print(f" Showing {len(shown)} of {len(stages):,} stages.\n")
    rows = [
        [
            f"{stage['first_step']}-{stage['last_step']}{'*' * stage['runs_ahead']}",
            *(with_unit(threshold, units[name]) for name, threshold in stage["difficulties"].items()),
            f"{stage['pool_size']:,}",
            f"{stage['pool_share']:.1%}",
            *(stage[key] for key in clusters),
            f"{stage['easiest_visits']:,.1f}",
            f"{stage['never_seen_share']:.1%}",
            f"{stage['repeats']:,}",
            *(format(stage[key], style) for key, style in usage.values()),
        ]
        for stage in shown
    ]
    names = [name if unit == "value" else f"{name} ({unit})" for name, unit in units.items()]
    print_table([["steps", *names, "pool", "share", *clusters, "easiest visits", "unseen", "repeats", *usage], *rows])
    if any(stage["runs_ahead"] for stage in shown):
        print("\n* Ahead of the schedule, which admits too few unseen samples for a step.")
