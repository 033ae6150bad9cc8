"""The adapter for Lightning. Only `callback.py` imports `lightning`, since `pytorch_lightning` uses the rest too."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curriculum_sampler.integrations.lightning.callback import CurriculumCallback

__all__ = ["CurriculumCallback"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.callback"), name)
