"""Axolotl: a curriculum from a `curriculum` block in the YAML. Only `plugin.py` imports Axolotl."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from curriculum_sampler.errors import ConfigError, needing

if TYPE_CHECKING:
    from curriculum_sampler.integrations.axolotl.plugin import CurriculumPlugin

__all__ = ["CurriculumPlugin"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.plugin"), name)


@contextmanager
def importing_loudly() -> Iterator[None]:
    """Axolotl logs a plugin's ImportError and trains on without it. So under Axolotl, ours is another kind of error."""
    try:
        with needing("axolotl"):
            yield
    except ImportError as error:
        if "axolotl.integrations.base" not in sys.modules:
            raise
        raise ConfigError(
            f"CurriculumPlugin cannot be loaded: {error.__cause__ or error}.",
            "Use a release of Axolotl that the manual lists, with its own dependencies.",
        ) from error
