"""Getting the exact order back for a checkpoint of DeepSpeed's sampler."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from curriculum_sampler.checkpoint.envelope import encode, is_ours
from curriculum_sampler.checkpoint.files import CheckpointLike, read_state, write_json_state
from curriculum_sampler.checkpoint.restore import restore
from curriculum_sampler.config.settings import ConfigLike, load_settings
from curriculum_sampler.data.data import GivenData
from curriculum_sampler.errors import CheckpointError
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.report.opening import Sizes, open_run
from curriculum_sampler.support.files import PathLike


def recover(
    checkpoint: CheckpointLike,
    config: ConfigLike,
    output: PathLike | None = None,
    *,
    num_samples: int | None = None,
    global_batch_size: int | None = None,
    world_size: int | None = None,
    scores: Mapping[str, Any] | None = None,
    schedules: ScheduleFunctions | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Turn a checkpoint of DeepSpeed's sampler into our state, by replaying its run from the seed.

    Args:
        checkpoint: The file, the folder or the dict. The replay must agree with it.
        output: A file that gets the state as JSON. The state is also returned.
        overwrite: Replace that file if it exists.
        config, num_samples, global_batch_size, world_size, scores, schedules: As for `plan`.
    """
    file, state, _ = read_state(checkpoint)
    if is_ours(state):
        raise CheckpointError(
            f"{file or 'The checkpoint'} is already in our format and resumes exactly.", "Load it as it is."
        )
    if output is not None and Path(output).exists():
        if file is not None and Path(output).samefile(file):
            raise CheckpointError(
                f"{output} is the checkpoint itself, which is never changed.", "Choose another output."
            )
        if not overwrite:
            raise CheckpointError(f"{output} already exists.", "Choose another output, or pass --overwrite.")
    sizes = Sizes(global_batch_size, world_size)
    run = open_run(load_settings(config), GivenData(num_samples, scores), sizes, schedules=schedules)
    recovered = encode(restore(run, state, recover=True))
    if output is not None:
        write_json_state(recovered, Path(output))
    return recovered
