"""Pictures: a plan's scores, thresholds and pool, and a comparison's curves."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.errors import ConfigError, printable, require
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.filters import Filter
from curriculum_sampler.support.files import PathLike, atomic_file

_HISTOGRAM_POINTS, _MOST_SOURCES = 20_000, 10
_BLUE, _ORANGE = "#2b6cb0", "#c05621"


def check_plot_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"The plot's name is {path}.", "End it in .png or .svg.")


@contextmanager
def _drawing(path: PathLike, width: float, height: float) -> Iterator[Any]:
    matplotlib = require("matplotlib", "plot", "--plot")
    # Metric names are text, even with dollar signs in them.
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = require("matplotlib.figure", "plot", "--plot").Figure(figsize=(width, height), layout="constrained")
        yield figure
        try:
            with atomic_file(Path(path)) as file:
                figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=110)
        except OSError as error:
            raise ConfigError(f"Cannot write the plot {path}: {error.strerror}.", "Choose another path.") from None


def draw_comparison(result: Mapping[str, Any], path: PathLike) -> None:
    with _drawing(path, 7, 4) as figure:
        axes = figure.add_subplot(title=f"The curriculum: {result['verdict']}", xlabel="cost", ylabel="value")
        draw_curves(axes, result)


def draw_curves(axes: Any, result: Mapping[str, Any]) -> None:
    """Each seed faintly, and their mean. A run that has ended stays at its last value."""
    for (name, arm), colour in zip(result["arms"].items(), (_BLUE, "#1a202c", "#38a169", _ORANGE), strict=False):
        curves = [np.array(each).T for each in arm["curves"]]
        costs = np.linspace(max(each[0, 0] for each in curves), max(each[0, -1] for each in curves), 400)
        for each in curves:
            axes.plot(*each, color=colour, alpha=0.15, linewidth=0.8)
        mean = np.mean([np.interp(costs, *each) for each in curves], axis=0)
        axes.plot(costs, mean, color=colour, label=name if name == "shuffle" else f"{name}, {arm['speedup']:.2f}x")
    axes.axhline(result["arms"]["shuffle"]["last_value"], color="#718096", linestyle=":", linewidth=1)
    axes.legend()


def draw_plan(curriculum: Curriculum, plan: Mapping[str, Any], path: PathLike) -> None:
    plan, rows = {**plan, "steps": plan.get("known_steps", plan["steps"])}, max(1, len(curriculum.plan.metrics))
    with _drawing(path, 12, 3.2 * rows) as figure:
        _draw_plan(figure, curriculum, plan, rows)
        if "known_steps" in plan:
            figure.suptitle(f"Only the steps up to {plan['steps']:,} are known: the rest depend on reports.")


def _draw_plan(figure: Any, curriculum: Curriculum, plan: Mapping[str, Any], rows: int) -> Any:
    if "mixture" in plan:
        figure.set_figheight(3.2 * (len(curriculum.plan.metrics) + 1))
        if not curriculum.plan.metrics:
            return _draw_mix(figure, plan)
        top, bottom = figure.subfigures(2, 1, height_ratios=[1, rows])
        _draw_mix(top, plan)
        _draw_thresholds(bottom, curriculum, plan)
    else:
        _draw_thresholds(figure, curriculum, plan)
    return figure


def _draw_mix(figure: Any, plan: Mapping[str, Any]) -> Any:
    mixture = plan["mixture"]
    course, names = mixture["course"], sorted(mixture["sources"], key=lambda name: -mixture["sources"][name]["share"])
    bands = [(name, [name]) for name in names[:_MOST_SOURCES]]
    if len(names) > _MOST_SOURCES:
        bands[-1] = f"{len(names) - _MOST_SOURCES + 1:,} others", names[_MOST_SOURCES - 1 :]
    edges = [each["first_step"] for each in course] + [plan["steps"] + 1]
    shares = [[100 * sum(each["shares"][name] for name in band) for each in [*course, course[-1]]] for _, band in bands]
    axes = figure.add_subplot(title="Mix", xlabel="step", ylabel=f"% of {mixture['unit']}", ylim=(0, 100))
    areas = axes.stackplot(edges, shares, step="post", alpha=0.85)
    axes.legend(areas[::-1], [_label(name) for name, _ in bands[::-1]], loc="center left", bbox_to_anchor=(1, 0.5))
    axes.margins(x=0)
    return figure


def _label(name: str) -> str:
    """A legend hides a label that begins with an underscore, in older releases even if it is given."""
    return f" {printable(name)[:60]}"


def _draw_thresholds(figure: Any, curriculum: Curriculum, plan: Mapping[str, Any]) -> None:
    rows, stages = max(1, len(curriculum.plan.metrics)), plan["stages"]
    grid = figure.add_gridspec(rows, 3)
    # A long flat tail would squeeze the ramp into a corner.
    end = plan["steps"] if len(stages) == 1 else min(plan["steps"], 3 * stages[-1]["first_step"])
    edges = [stage["first_step"] for stage in stages] + [end + 1]
    step_label = "step" if end == plan["steps"] else f"step (unchanged up to {plan['steps']:,})"
    filters = {
        name: Filter(name, curriculum.plan.metrics[name], index)
        for name, index in curriculum.data.given_indexes.items()
    }
    for row, name in enumerate(curriculum.plan.metrics):
        thresholds = [stage["difficulties"][name] for stage in stages]
        # A share of each source is another score in each.
        is_one_score = name in filters and (filters[name].by_value or curriculum.data.layout is None or "/" in name)
        _draw_scores(figure.add_subplot(grid[row, 0]), name, filters.get(name), thresholds * is_one_score)
        axes = figure.add_subplot(
            grid[row, 1], title=f"{_label(name)}: threshold", xlabel=step_label, ylabel=plan["units"][name]
        )
        axes.stairs(thresholds, edges, baseline=None, color=_BLUE, linewidth=2)
    axes = figure.add_subplot(grid[:, 2] if curriculum.plan.metrics else grid[:, :], title="Pool", xlabel=step_label)
    axes.stairs([100 * stage["pool_share"] for stage in stages], edges, fill=True, color=_BLUE, alpha=0.75)
    axes.set(ylabel=f"% of {plan['num_samples']:,} samples", ylim=(0, 102))


def _draw_scores(axes: Any, name: str, metric: Filter | None, thresholds: list[float]) -> None:
    axes.set_title(f"{_label(name)}: scores")
    index = None if metric is None else metric.index_with_scores()
    if metric is None or index is None or index.values is None:
        axes.text(0.5, 0.5, "no scores to show", ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    places = np.linspace(0, len(index) - 1, min(len(index), _HISTOGRAM_POINTS)).astype(np.int64)
    scores = np.array([index.score_at(place) for place in places.tolist()], np.float64)
    scores = scores[np.isfinite(scores)]
    axes.hist(scores, bins=40, weights=np.full(len(scores), len(index) / len(places)), color="#a0aec0")
    axes.set(xlabel="score", ylabel="samples")
    if not thresholds:
        return
    for label, threshold, style in (("first", thresholds[0], "-"), ("last", thresholds[-1], "--")):
        score = threshold if metric.by_value else metric.score_at(metric.cut(threshold) - 1, index)
        axes.axvline(score, color=_ORANGE, linestyle=style, label=f"{label} threshold")
    axes.legend(framealpha=0.9)
