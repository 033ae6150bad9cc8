"""The picture of a plan: its mix, and its scores, thresholds and pool."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.data.filters import Filter
from curriculum_sampler.errors import printable
from curriculum_sampler.index.reader import Index
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.report.plot import BLUE, ORANGE, drawing
from curriculum_sampler.support.files import PathLike

_ROW_HEIGHT = 3.2
_HISTOGRAM_POINTS = 20_000
_MOST_BANDS = 10
_BATCH_ROWS = 0.75


class _Strip(NamedTuple):
    """A part of the picture, over its whole width."""

    rows: float
    draw: Callable[[Any], None]


def draw_plan(curriculum: Curriculum, plan: Mapping[str, Any], path: PathLike) -> None:
    if "known_steps" in plan:
        plan = {**plan, "steps": plan["known_steps"]}
    metrics = len(curriculum.plan.metrics)
    strips: list[_Strip] = []
    if "mixture" in plan:
        strips.append(_Strip(1, lambda part: _draw_mix(part, plan)))
    if "batch_sizes" in plan:
        strips.append(_Strip(_BATCH_ROWS, lambda part: _draw_batch_sizes(part, plan)))
    if metrics or "mixture" not in plan:
        strips.append(_Strip(max(1, metrics), lambda part: _draw_thresholds(part, curriculum, plan)))
    heights = [strip.rows for strip in strips]
    with drawing(path, width=12, height=_ROW_HEIGHT * sum(heights)) as figure:
        parts = figure.subfigures(len(strips), 1, height_ratios=heights, squeeze=False)[:, 0]
        for strip, part in zip(strips, parts, strict=True):
            strip.draw(part)
        if "known_steps" in plan:
            figure.suptitle(f"Only the steps up to {plan['steps']:,} are known: the rest depend on reports.")


def _draw_mix(figure: Any, plan: Mapping[str, Any]) -> None:
    mixture = plan["mixture"]
    tally = mixture["course"]
    edges = [each["first_step"] for each in tally] + [plan["steps"] + 1]
    shares_at_edges = [each["shares"] for each in [*tally, tally[-1]]]
    labels = []
    heights = []
    for label, names in _bands(mixture["sources"]):
        labels.append(_label(label))
        heights.append([100 * sum(shares[name] for name in names) for shares in shares_at_edges])

    axes = figure.add_subplot(title="Mix", xlabel="step", ylabel=f"% of {mixture['unit']}", ylim=(0, 100))
    areas = axes.stackplot(edges, heights, step="post", alpha=0.85)
    axes.legend(areas[::-1], labels[::-1], loc="center left", bbox_to_anchor=(1, 0.5))
    axes.margins(x=0)
    _add_token_axis(axes, plan)


def _draw_batch_sizes(figure: Any, plan: Mapping[str, Any]) -> None:
    stages = plan["batch_sizes"]
    full_size = plan["global_batch_size"] or max(stage["size"] or 1 for stage in stages)
    edges = [stage["first_step"] for stage in stages] + [plan["steps"] + 1]
    axes = figure.add_subplot(title="Batch size", xlabel="step", ylabel="samples")
    axes.stairs([stage["size"] or full_size for stage in stages], edges, fill=True, color=ORANGE, alpha=0.75)
    axes.margins(x=0)
    _add_token_axis(axes, plan)


def _add_token_axis(axes: Any, plan: Mapping[str, Any]) -> None:
    """Add an axis along the top, where tokens are the clock."""
    points = plan.get("tokens_by_step")
    if not points or not points[-1]["tokens"]:
        return
    from matplotlib.ticker import EngFormatter

    # A point far beyond the end, since ticks out there would else pile up on the last one.
    steps, tokens = (
        np.array([*(each[key] for each in points), 9 * points[-1][key]], float) for key in ("step", "tokens")
    )
    top = axes.secondary_xaxis(
        "top", (partial(np.interp, xp=steps, fp=tokens), partial(np.interp, xp=tokens, fp=steps))
    )
    top.set_xlabel("tokens")
    in_powers_of_1000 = EngFormatter(sep="")
    top.xaxis.set_major_formatter(lambda count, _: in_powers_of_1000(count).replace("k", "K").replace("G", "B"))


def _bands(sources: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    """A label and its sources for each, largest first. If there are too many sources, the smallest share a band."""
    names = sorted(sources, key=lambda name: -sources[name]["share"])
    if len(names) <= _MOST_BANDS:
        return [(name, [name]) for name in names]
    alone = names[: _MOST_BANDS - 1]
    others = names[_MOST_BANDS - 1 :]
    return [*((name, [name]) for name in alone), (f"{len(others):,} others", others)]


def _label(name: str) -> str:
    """A legend hides a label that begins with an underscore, in older releases even if it is given."""
    return f" {printable(name)[:60]}"


def _draw_thresholds(figure: Any, curriculum: Curriculum, plan: Mapping[str, Any]) -> None:
    metrics = curriculum.plan.metrics
    stages = plan["stages"]
    grid = figure.add_gridspec(max(1, len(metrics)), 3)
    # A long flat tail would squeeze the ramp into a corner.
    end = plan["steps"] if len(stages) == 1 else min(plan["steps"], 3 * stages[-1]["first_step"])
    edges = [stage["first_step"] for stage in stages] + [end + 1]
    step_label = "step" if end == plan["steps"] else f"step (unchanged up to {plan['steps']:,})"

    for row, name in enumerate(metrics):
        thresholds = [stage["difficulties"][name] for stage in stages]
        _draw_scores(figure.add_subplot(grid[row, 0]), curriculum, name, thresholds)
        title = f"{_label(name)}: threshold"
        axes = figure.add_subplot(grid[row, 1], title=title, xlabel=step_label, ylabel=plan["units"][name])
        axes.stairs(thresholds, edges, baseline=None, color=BLUE, linewidth=2)
        _add_token_axis(axes, plan)

    axes = figure.add_subplot(grid[:, 2] if metrics else grid[:, :], title="Pool", xlabel=step_label)
    axes.stairs([100 * stage["pool_share"] for stage in stages], edges, fill=True, color=BLUE, alpha=0.75)
    axes.set(ylabel=f"% of {plan['num_samples']:,} samples", ylim=(0, 102))
    _add_token_axis(axes, plan)


def _draw_scores(axes: Any, curriculum: Curriculum, name: str, thresholds: list[float]) -> None:
    axes.set_title(f"{_label(name)}: scores")
    given = curriculum.data.given_indexes.get(name)
    metric = None if given is None else Filter(name, curriculum.plan.metrics[name], given)
    index = None if metric is None else metric.index_with_scores()
    if metric is None or index is None or index.values is None:
        axes.text(0.5, 0.5, "no scores to show", ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    _draw_histogram(axes, index)

    is_shared_by_sources = curriculum.data.layout is not None and "/" not in name
    if is_shared_by_sources and not metric.by_value:
        return  # a share of each source is another score in each
    for label, threshold, style in (("first", thresholds[0], "-"), ("last", thresholds[-1], "--")):
        score = threshold if metric.by_value else metric.score_at(metric.cut(threshold) - 1, index)
        axes.axvline(score, color=ORANGE, linestyle=style, label=f"{label} threshold")
    axes.legend(framealpha=0.9)


def _draw_histogram(axes: Any, index: Index) -> None:
    places = np.linspace(0, len(index) - 1, min(len(index), _HISTOGRAM_POINTS)).astype(np.int64)
    scores = np.array([index.score_at(place) for place in places.tolist()], np.float64)
    scores = scores[np.isfinite(scores)]
    samples_per_point = len(index) / len(places)
    axes.hist(scores, bins=40, weights=np.full(len(scores), samples_per_point), color="#a0aec0")
    axes.set(xlabel="score", ylabel="samples")
