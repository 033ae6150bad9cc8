"""The repairs that a resume may bring: data that has grown, further exclusions, and skips that lie ahead."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.data.layout import Layout
from curriculum_sampler.data.mixture import MixedData
from curriculum_sampler.errors import CheckpointError, show
from curriculum_sampler.order.kinds import excluded_ids
from curriculum_sampler.order.members import saved_sizes
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.growth import with_first_of_sources, with_first_samples
from curriculum_sampler.pool.mixture import MIXTURE
from curriculum_sampler.stream.position import Position


class Growth(NamedTuple):
    before: Curriculum  # today's, without the samples that the saved run did not have
    words: list[str]


def growth_since(saved: Mapping[str, Any], curriculum: Curriculum) -> Growth | None:
    """Find the samples that were added. It is None if there are none."""
    layout = curriculum.data.layout
    if (layout is None) == (saved["source"]["order"] == MIXTURE):
        return None
    if layout is None:
        then = saved["fingerprint"]["num_samples"]
        now = curriculum.data.num_samples
        words = f"the dataset's size (num_samples) is {then} in the checkpoint and {now} here"
        return Growth(with_first_samples(curriculum, then), [words]) if now > then else None

    known = saved_sizes(saved["source"])
    sizes = {name: min(size, known.get(name, size)) for name, size in layout.listed.items()}
    grown = [
        f"source {name!r} has {sizes[name]:,} samples in the checkpoint and {size:,} here"
        for name, size in layout.listed.items()
        if size > sizes[name]
    ]
    return Growth(with_first_of_sources(curriculum, cast(MixedData, curriculum.data), sizes), grown) if grown else None


def saved_layout(saved: Mapping[str, Any]) -> dict[str, int]:
    """Give each source's size, in the order of the saved run's dataset. It is empty where they do not lie in turn."""
    names = saved["cursor"]["listed_sources"]
    sizes = saved_sizes(saved["source"]) if names else {}
    return {name: sizes[name] for name in names}


def check_skips_lie_ahead(saved: Mapping[str, Any], curriculum: Curriculum) -> None:
    step = saved["cursor"]["curriculum_step"]
    done, *_ = saved["batcher"]["thrown"] or [[]]
    steps_done_at = dict(done)
    for at_step, steps in curriculum.plan.skips.items():
        has_passed = at_step <= step or at_step in steps_done_at
        if has_passed and steps_done_at.get(at_step) != steps:
            raise CheckpointError(
                f"skip has {steps:,} steps at step {at_step:,}, which lies in the past: the checkpoint is at step "
                f"{step:,}, and its run skipped {steps_done_at.get(at_step, 0):,} there.",
                f"Load a checkpoint from before step {at_step:,}, or make skip say what the run did.",
            )


def check_exclusions_follow(saved: Mapping[str, Any], position: Position) -> None:
    """Refuse a config that excludes by the old ids, after a source has grown and moved the ids behind it."""
    curriculum = position.curriculum
    layout = curriculum.data.layout
    listed_then = saved_layout(saved)
    if layout is None or not listed_then or not len(curriculum.excluded) or layout.has_order_of(listed_then):
        return
    excluded = excluded_ids(position.order)
    then = Layout(listed_then)
    numbers_then = then.from_portable(layout.portable(excluded.tolist()), layout.names, layout.sizes.tolist())
    outdated = np.intersect1d(np.setdiff1d(curriculum.excluded, excluded), numbers_then)
    if len(outdated):
        raise CheckpointError(
            f"exclude has {show(outdated.tolist())}. The sources have moved in the dataset, so those ids now name "
            "other samples than in the checkpoint's run.",
            "Take them out of exclude. The checkpoint keeps the right samples out.",
        )
