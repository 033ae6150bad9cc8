"""torch.distributed.checkpoint. A loader needs nothing to be saved and loaded; this is for older checkpoints."""

from collections.abc import Collection
from functools import reduce
from operator import getitem
from typing import Any

from curriculum_sampler.errors import needing

with needing("torch"):
    from torch.distributed import checkpoint

from curriculum_sampler.loader import CurriculumLoader
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.files import PathLike

_TORCHDATA_KEYS = ("_iterator_finished", "_steps_since_snapshot", "_snapshot_step", "late_feedback")


def load(state_dict: dict[str, Any], checkpoint_id: PathLike, **options: Any) -> None:
    """`torch.distributed.checkpoint.load`, except that a state may have another format, and that none is a warning."""
    metadata = checkpoint.FileSystemReader(checkpoint_id).read_metadata()  # type: ignore[attr-defined]
    present, nested = dict(state_dict), {}
    for key, value in state_dict.items():
        sampler = value.sampler if isinstance(value, CurriculumLoader) else value
        if not isinstance(sampler, CurriculumSampler):
            continue
        if template := _template((metadata.planner_data or {}).values(), key):
            present[key], nested[key] = template, value
        else:
            sampler.messenger.warn_no_saved_position(checkpoint_id)
            del present[key]
    checkpoint.load(present, checkpoint_id=checkpoint_id, **options)  # type: ignore[attr-defined]
    for key, value in nested.items():
        value.load_state_dict(present.pop(key))
    state_dict.update(present)


def _template(paths: Collection[tuple[Any, ...]], key: str) -> dict[str, Any]:
    """The dicts for torch to fill: our state, with the keys that it was saved with. Empty if there is none."""
    below = [path[1:] for path in paths if path[0] == key]
    home = next((path[:-1] for path in below if path[-1:] == ("checksum",)), None)
    if home is None:
        return {}
    template: dict[str, Any] = {}
    for path in below:
        if path[: len(home)] == home or path[-1] in _TORCHDATA_KEYS:
            node = template
            for name in path[:-1]:
                node = node.setdefault(name, {})
            node[path[-1]] = None
    # torch saves nothing for an empty dict, which is what a plain shuffle's difficulties are.
    reduce(getitem, home, template).setdefault("current_difficulties", {})
    return template
