"""Axolotl: a curriculum from a `curriculum` block in the YAML. Only `plugin.py` imports Axolotl."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curriculum_sampler.integrations.axolotl.plugin import CurriculumPlugin

__all__ = ["CurriculumPlugin"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.plugin"), name)
