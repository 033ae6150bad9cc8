"""Show what a curriculum will do, and warn of known mistakes."""

import argparse
import json
from typing import Any, NamedTuple

from curriculum_sampler.cli.common import add_generations_flag, add_sample_flags, add_size_flags, sizes
from curriculum_sampler.cli.data import add_data_flags, sizes_of, token_samples
from curriculum_sampler.errors import ConfigError, printable
from curriculum_sampler.report.plan.mistakes import with_unit
from curriculum_sampler.report.plan.planning import plan
from curriculum_sampler.report.table import print_table

_SPREAD_ROWS = 12


class _Column(NamedTuple):
    title: str
    key: str  # in a stage
    style: str


# A plan's stages have only some of these.
_STAGE_COLUMNS = (
    _Column("pool", "pool_size", ","),
    _Column("share", "pool_share", ".1%"),
    _Column("clusters", "clusters", "d"),
    _Column("easiest visits", "easiest_visits", ",.1f"),
    _Column("unseen", "never_seen_share", ".1%"),
    _Column("repeats", "repeats", ","),
    _Column("samples/step", "samples_per_step", ",.1f"),
    _Column("tokens/step", "tokens_per_step", ",.0f"),
    _Column("fill", "fill", ".1%"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a DeepSpeed config or its data_efficiency section")
    parser.add_argument("--steps", type=int, metavar="N", help="the run's length (default: the config's)")
    parser.add_argument("--plot", metavar="FILE", help="draw the plan to a .png or .svg")
    parser.add_argument("--exact", action="store_const", const=True, help="count visits even in a long run")
    parser.add_argument("--fail-on-warning", action="store_true", help="exit with 1 if there is a warning")
    add_data_flags(parser, "with --window: the token files, in place of their sizes")
    add_size_flags(parser)
    add_sample_flags(parser)
    add_generations_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.data is not None and arguments.window is None and arguments.documents is None:
        raise ConfigError("plan reads --data as token files, and there is no --window.", "Give that, or --documents.")
    data = sizes(arguments) | sizes_of(token_samples(arguments))
    result = plan(arguments.config, arguments.steps, exact=arguments.exact, plot=arguments.plot, **data)
    if arguments.json:
        print(json.dumps(result))
    else:
        _print_plan(result)
    return 1 if arguments.fail_on_warning and result["warnings"] else 0


def _print_plan(result: dict[str, Any]) -> None:
    if "mixture" not in result or result["units"]:
        _print_stages(result)
    else:
        print(_headline(result))
    if "mixture" in result:
        _print_mixture(result["mixture"])
    if result.get("visits_by_weight"):
        _print_visits(result["visits_by_weight"])
    if "marks" in result:
        _print_clock(result)
    if "known_steps" in result:
        _print_levels(result)
    else:
        _print_totals(result)
    for note in result["notes"]:
        print(f"note: {printable(note)}")
    for warning in result["warnings"]:
        print(f"warning: {printable(warning)}")


def _headline(result: dict[str, Any]) -> str:
    if "max_tokens" in result:
        step = f"{result['batches_per_step']:,} x {result['max_tokens']:,} tokens"
    else:
        step = f"{result['global_batch_size']:,}"
    if "batch_sizes" in result:
        step = f"up to {step}"
    return f"{result['num_samples']:,} samples, {result['steps']:,} steps of {step} ({result['epochs']:,.2f} epochs)."


def _print_visits(groups: list[dict[str, Any]]) -> None:
    rows = []
    for group in groups:
        bounds = dict.fromkeys(f"{group[key]:.4g}" for key in ("lowest_weight", "highest_weight"))
        visits = {"mean visits": f"{group['mean_visits']:,.2f}", "most visits": f"{group['most_visits']:,.0f}"}
        rows.append({"weight": " to ".join(bounds), "samples": f"{group['samples']:,}", **visits})
    print()
    _print_rows(rows)


def _print_clock(result: dict[str, Any]) -> None:
    about = "" if result["marks_are_exact"] else "about "
    rows = [
        {"mark": str(each["mark"]), "of": each["key"], **_when(each["step"], each["tokens"], about)}
        for each in result["marks"]
        if "batch_schedule" not in each["key"]
    ]
    for each in result.get("batch_sizes", ()):
        size = "the full batch" if each["size"] is None else f"a batch of {each['size']:,}"
        rows.append({"mark": size, "of": "batch_schedule", **_when(each["first_step"], each["tokens"], about)})
    if rows:
        print()
        _print_rows(rows)
    if result["tokens"] is not None:
        print(f"\nThe run consumes {about}{result['tokens']:,} tokens.")


def _when(step: int, tokens: int | None, about: str) -> dict[str, str]:
    cells = {"step": f"{about}{step:,}"}
    if tokens is not None:
        cells["tokens before it"] = f"{about}{tokens:,}"
    return cells


def _print_levels(result: dict[str, Any]) -> None:
    for name, levels in result["levels"].items():
        if levels[0]["admits"] is not None:
            print()
            rows = [[with_unit(each["threshold"], result["units"][name]), f"{each['admits']:,}"] for each in levels]
            print_table([[f"if {name} is at", "it admits"], *rows])
    print()


def _print_totals(result: dict[str, Any]) -> None:
    easiest = "The easiest samples of the most repeated source" if "mixture" in result else "The easiest samples"
    method = "counted" if result["exact"] else "estimated"
    print(
        f"\n{easiest} (the first pool) are seen {result['easiest_visits']:,.1f} times each, and "
        f"{result['never_seen_share']:.1%} of the data not at all ({method}). "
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
    rows = []
    for stage in mixture["stages"]:
        rows += _source_rows(_steps_of(stage), stage["sources"], mixture["unit"])
    if len(mixture["stages"]) > 1:
        rows += _source_rows("all", mixture["sources"], mixture["unit"])
    print()
    _print_rows(rows)


def _source_rows(steps: str, sources: dict[str, Any], unit: str) -> list[dict[str, str]]:
    rows: list[dict[str, str]] = []
    for name, figures in sources.items():
        row = {
            "steps": "" if rows else steps,
            "source": name,
            f"share of {unit}": f"{figures['share']:.1%}",
            "samples": f"{figures['samples']:,}",
        }
        if figures["tokens"] is not None:
            row["tokens"] = f"{figures['tokens']:,}"
        row["passes"] = f"{figures['passes']:,.2f}"
        rows.append(row)
    return rows


def _print_rows(rows: list[dict[str, str]]) -> None:
    """Print a table, with the rows' keys as its header."""
    header = list(rows[0])
    print_table([header, *(list(row.values()) for row in rows)])


def _steps_of(stage: dict[str, Any]) -> str:
    return f"{stage['first_step']}-{stage['last_step']}"


def _print_stages(result: dict[str, Any]) -> None:
    stages = result["stages"]
    units = result["units"]
    shown = _stages_to_show(stages)
    columns = [column for column in _STAGE_COLUMNS if column.key in stages[0]]
    metric_titles = [name if unit == "value" else f"{name} ({unit})" for name, unit in units.items()]

    rows = [["steps", *metric_titles, *(column.title for column in columns)]]
    for stage in shown:
        mark = "*" if stage["runs_ahead"] else ""
        thresholds = [with_unit(threshold, units[name]) for name, threshold in stage["difficulties"].items()]
        figures = [format(stage[column.key], column.style) for column in columns]
        rows.append([_steps_of(stage) + mark, *thresholds, *figures])

    print(f"{_headline(result)} Showing {len(shown)} of {len(stages):,} stages.\n")
    print_table(rows)
    if any(stage["runs_ahead"] for stage in shown):
        print("\n* Ahead of the schedule, which admits too few unseen samples for a step.")


def _stages_to_show(stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An even spread, with the longest, the widest and the narrowest."""
    lengths = [stage["last_step"] - stage["first_step"] for stage in stages]
    pools = [stage["pool_size"] for stage in stages]
    notable = {lengths.index(max(lengths)), pools.index(max(pools)), pools.index(min(pools))}
    spread = {row * (len(stages) - 1) // (_SPREAD_ROWS - 1) for row in range(_SPREAD_ROWS)}
    return [stages[place] for place in sorted(notable | spread)]
