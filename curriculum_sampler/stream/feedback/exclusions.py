"""Taking in a call of `exclude`."""

from typing import Any

import numpy as np

from curriculum_sampler.data.ids import Numbering, checked_ids, distinct
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.deepspeed import DeepSpeedOrder
from curriculum_sampler.order.kinds import excluded_ids
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.feedback.reporting import checked_step, gathered
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.files import Array


def exclude(cursor: Cursor, ids: object, step: object, group: Any, numbering: Numbering | None) -> None:
    """Exclude as feedback does, since a loader may have read ahead. Where none can have, it counts at once."""
    position = cursor.position
    if isinstance(position.order, DeepSpeedOrder) or position.feedback is None:
        raise ConfigError(
            'The run is in the "deepspeed" order, which gives DeepSpeed\'s own batches and so has no exclude.',
            'Start a run in the "keyed" order, or do without.',
        )
    if cursor.reader is not None:
        cursor.reader.check(cursor)

    def checked() -> tuple[Array, int]:
        size = cursor.curriculum.data.num_samples if numbering is None else numbering.size
        given = checked_ids(ids, size, "exclude")
        return given if numbering is None else numbering.samples_of(given), checked_step(cursor, step, 0)

    at, by_rank = gathered("exclude", group, checked)
    all_ids = np.concatenate(by_rank)
    _check_leaves_samples(position, all_ids)
    log = position.feedback.log
    log.result_watch.has_heard = True
    # Under `sample_results`, it may belong to the reports of the saved step, which must count as they would have.
    repairs_a_load = cursor.is_freshly_loaded and step is None and cursor.curriculum.settings.results is None
    if repairs_a_load or not position.step:
        cursor.seek(position.excluding(all_ids))
    elif len(all_ids):
        log.add_exclusions(at, all_ids)


def _check_leaves_samples(position: Position, ids: Array) -> None:
    """Refuse to exclude too many. Under `sample_results`, the run ends by itself once too few are left."""
    curriculum = position.curriculum
    if curriculum.settings.results is not None:
        return
    all_ids = np.concatenate([excluded_ids(position.order), position.pending_exclusions, ids])
    layout = curriculum.data.layout
    fewest = curriculum.data.num_samples if layout is None else layout.sizes[layout.sizes > 0].min()
    if len(all_ids) >= fewest:
        curriculum.check_leaves_samples(distinct(all_ids))
