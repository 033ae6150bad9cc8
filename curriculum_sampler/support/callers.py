"""Knowing which framework is calling."""

import sys
from types import FrameType


def called_from(module: str | tuple[str, ...], within: int = 8) -> bool:
    """Whether code of `module` is among the nearest callers.

    Only for frameworks that offer no hook, where not knowing would mean wrong batches.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(within):
        if frame is None:
            break
        if str(frame.f_globals.get("__name__")).startswith(module):
            return True
        frame = frame.f_back
    return False
