"""A sampler as a pickle: the arguments that make its run again, and its state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from curriculum_sampler.checkpoint.restore import restore
from curriculum_sampler.config.settings import load_settings
from curriculum_sampler.data.data import GivenData
from curriculum_sampler.errors import CheckpointError
from curriculum_sampler.plans.truncation import Truncation
from curriculum_sampler.pool.arguments import curriculum_arguments
from curriculum_sampler.sampler.following import Following
from curriculum_sampler.stream.run import Run


def pickled_run(following: Following, arguments: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Give all of a pickle but its state. `attributes` are those of the sampler that are kept as they are."""
    curriculum = following.run.curriculum
    of_following = {"_followed": following.followed, "_refused_changes": following.refused_changes}
    return {
        "arguments": {**arguments, **curriculum_arguments(curriculum)},
        "job": following.placement.job,
        "truncation": tuple(curriculum.rules.truncation or ()),
        "schedules": curriculum.plan.functions,
        "attributes": {**attributes, **of_following},
    }


class Unpickled(NamedTuple):
    following: Following
    arguments: dict[str, Any]
    attributes: dict[str, Any]


def unpickled_run(pickled: dict[str, Any]) -> Unpickled:
    """Make the run again, at the start."""
    attributes = dict(pickled["attributes"])
    arguments = dict(pickled["arguments"])
    settings = load_settings(arguments.pop("config"))
    given = GivenData(*(arguments.pop(field, None) for field in GivenData._fields))
    followed = attributes.pop("_followed", {})
    following = Following(settings, given, arguments, followed, pickled["job"], attributes.get("global_rank"))
    following.refused_changes = attributes.pop("_refused_changes", ("content",))
    following.run.set_functions(pickled["schedules"])
    if pickled.get("truncation"):
        following.follow_truncation(Truncation(*pickled["truncation"]))
    return Unpickled(following, arguments, attributes)


def go_to_pickled_state(run: Run, state: Mapping[str, Any]) -> None:
    try:
        run.cursor.seek(restore(run, state, checks_functions=False))
    except CheckpointError as error:
        raise CheckpointError(
            f"This pickled or copied sampler cannot go on here. {error.cause}",
            "Put its files back as they were, and use the same number of ranks. Or make a new sampler.",
        ) from None
