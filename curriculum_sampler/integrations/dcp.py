"""torch.distributed.checkpoint. A loader needs nothing to be saved and loaded; this is for older checkpoints."""

from typing import Any

from torch.distributed import checkpoint

from curriculum_sampler.loader import CurriculumLoader
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.files import PathLike


def load(state_dict: dict[str, Any], checkpoint_id: PathLike, **options: Any) -> None:
    """`torch.distributed.checkpoint.load`, except that a loader or sampler with no saved state is a warning."""
    saved = checkpoint.FileSystemReader(checkpoint_id).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
    present = dict(state_dict)
    for key, value in state_dict.items():
        sampler = value.sampler if isinstance(value, CurriculumLoader) else value
        if isinstance(sampler, CurriculumSampler) and f"{key}.format_version" not in saved:
            sampler.messenger.warn_no_saved_position(checkpoint_id)
            del present[key]
    checkpoint.load(present, checkpoint_id=checkpoint_id, **options)  # type: ignore[attr-defined]
    state_dict.update(present)
