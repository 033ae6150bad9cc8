"""The adapters' only door to a sampler's insides. Nothing in here knows any one framework.

| class | adds |
| --- | --- |
| `SamplerView` | questions about the sampler and its run |
| `Progress` | how far training has come, which may be behind what is fetched, and moves along the stream |
| `Binding` | making the sampler follow the framework's rank, sizes, seed and run length; loading |

To an adapter a `Position` is opaque: it keeps one, compares it by identity, and hands it back.
"""

from curriculum_sampler.integrations.binding.following import Binding
from curriculum_sampler.integrations.binding.progress import Progress
from curriculum_sampler.integrations.binding.view import SamplerView, unknown_batch_error
from curriculum_sampler.integrations.floors import FLOORS, require_floor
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
