"""The picture of a comparison: each arm's value against its cost."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from curriculum_sampler.report.plot import BLUE, ORANGE, drawing
from curriculum_sampler.support.files import PathLike

_ARM_COLOURS = (BLUE, "#1a202c", "#38a169", ORANGE)
_POINTS_OF_MEAN = 400


def draw_comparison(result: Mapping[str, Any], path: PathLike) -> None:
    with drawing(path, width=7, height=4) as figure:
        axes = figure.add_subplot(title=f"The curriculum: {result['verdict']}", xlabel="cost", ylabel="value")
        draw_curves(axes, result)


def draw_curves(axes: Any, result: Mapping[str, Any]) -> None:
    """Draw each seed faintly, and their mean. A run that has ended stays at its last value."""
    for (name, arm), colour in zip(result["arms"].items(), _ARM_COLOURS, strict=False):
        curves = [np.array(each).T for each in arm["curves"]]
        for costs, values in curves:
            axes.plot(costs, values, color=colour, alpha=0.15, linewidth=0.8)

        latest_start = max(costs[0] for costs, _ in curves)
        latest_end = max(costs[-1] for costs, _ in curves)
        grid = np.linspace(latest_start, latest_end, _POINTS_OF_MEAN)
        mean = np.mean([np.interp(grid, costs, values) for costs, values in curves], axis=0)
        label = name if name == "shuffle" else f"{name}, {arm['speedup']:.2f}x"
        axes.plot(grid, mean, color=colour, label=label)
    axes.axhline(result["arms"]["shuffle"]["last_value"], color="#718096", linestyle=":", linewidth=1)
    axes.legend()
