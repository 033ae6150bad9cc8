"""torch.distributed.checkpoint. A loader needs nothing to be saved and loaded; this is for older checkpoints."""

from collections.abc import Collection, Sequence
from typing import Any

from curriculum_sampler.errors import LOADED_FOR_YOU, needing, speaking

with needing("torch"):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint._storage_utils import _storage_setup

from curriculum_sampler.checkpoint.restore import without_state
from curriculum_sampler.loader import CurriculumLoader
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.files import PathLike

_TORCHDATA_KEYS = ("_iterator_finished", "_steps_since_snapshot", "_snapshot_step", "late_feedback")


def load(state_dict: dict[str, Any], checkpoint_id: PathLike | None = None, **options: Any) -> None:
    """`torch.distributed.checkpoint.load`, but also for a state of an older format or of a StatefulDataLoader."""
    reader: Any = _storage_setup(options.get("storage_reader"), checkpoint_id, reader=True)  # as torch's load finds it
    metadata = reader.read_metadata()
    saved_paths = (metadata.planner_data or {}).values()
    to_load = dict(state_dict)
    ours = {}
    for key, value in state_dict.items():
        sampler = value.sampler if isinstance(value, CurriculumLoader) else value
        if not isinstance(sampler, CurriculumSampler):
            continue
        template = _template(saved_paths, key)
        if template:
            to_load[key] = template
            ours[key] = value
        else:
            with speaking(LOADED_FOR_YOU):
                without_state(sampler.run, checkpoint_id, sampler.arguments["strict"])
            del to_load[key]
    checkpoint.load(to_load, checkpoint_id=checkpoint_id, **options)  # type: ignore[attr-defined]
    for key, value in ours.items():
        value.load_state_dict(to_load.pop(key))
    state_dict.update(to_load)


def _template(paths: Collection[tuple[Any, ...]], key: str) -> dict[str, Any]:
    """The dicts for torch to fill: our state, with the keys that it was saved with. Empty if there is none."""
    below_key = [path[1:] for path in paths if path[0] == key]
    homes = [path[:-1] for path in below_key if path[-1:] == ("checksum",)]
    if not homes:
        return {}
    home = homes[0]
    template: dict[str, Any] = {}
    for path in below_key:
        *parents, name = path
        if path[: len(home)] == home or name in _TORCHDATA_KEYS:
            _dict_at(parents, template)[name] = None
    # torch saves nothing for an empty dict, which is what a plain shuffle's difficulties are.
    _dict_at(home, template).setdefault("current_difficulties", {})
    return template


def _dict_at(path: Sequence[Any], root: dict[str, Any]) -> dict[str, Any]:
    """Give the dict at this path, and make it if need be."""
    node = root
    for name in path:
        node = node.setdefault(name, {})
    return node
