"""A figure that is written to a file: what the pictures of `plan` and `compare` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from curriculum_sampler.errors import ConfigError, require
from curriculum_sampler.support.files import PathLike, atomic_file

BLUE = "#2b6cb0"
ORANGE = "#c05621"

_STYLE = {
    "text.parse_math": False,  # metric names are text, even with dollar signs in them
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def check_plot_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"The plot's name is {path}.", "End it in .png or .svg.")


@contextmanager
def drawing(path: PathLike, width: float, height: float) -> Iterator[Any]:
    matplotlib = require("matplotlib", "plot", "--plot")
    figures = require("matplotlib.figure", "plot", "--plot")
    with matplotlib.rc_context(_STYLE):
        figure = figures.Figure(figsize=(width, height), layout="constrained")
        yield figure
        file_format = Path(path).suffix.removeprefix(".").lower()
        try:
            with atomic_file(Path(path)) as file:
                figure.savefig(file, format=file_format, dpi=110)
        except OSError as error:
            raise ConfigError(f"Cannot write the plot {path}: {error.strerror}.", "Choose another path.") from None
