"""Holds what all adapters share. Nothing in here imports a framework.

An adapter reaches the sampler through a `Binding`, which makes it follow the framework. A binding's `view` answers
questions about the run, and its `progress` knows how far training has come. To an adapter a `Position` is opaque: it
keeps one, compares it by identity, and hands it back.
"""

from curriculum_sampler.integrations.common.binding import Binding
from curriculum_sampler.integrations.common.floors import FLOORS, require_floor
from curriculum_sampler.integrations.common.progress import Progress
from curriculum_sampler.integrations.common.view import SamplerView, unknown_batch_error
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.stream.position import Position

__all__ = [
    "FLOORS",
    "Binding",
    "Position",
    "Progress",
    "SamplerView",
    "ScheduleFunctions",
    "require_floor",
    "unknown_batch_error",
]
