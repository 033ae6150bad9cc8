"""Taking in samples' results: their checks, and the rows of all ranks."""

import math
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.data.ids import checked_ids
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.index.scores import to_numbers
from curriculum_sampler.order.learning import as_learning
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.feedback.reporting import LARGEST, checked_step, gathered, warn_of_not_finite
from curriculum_sampler.support.files import Array


class _Rows(NamedTuple):
    ids: Array
    results: Array


def report_samples(cursor: Cursor, ids: object, values: object, step: object, group: Any) -> None:
    curriculum = cursor.curriculum
    bounds = curriculum.settings.results
    feedback = cursor.position.feedback
    if bounds is None or feedback is None:  # so that one script also runs the baseline
        return

    def checked() -> tuple[_Rows, int]:
        rows = _rows_of(cursor, ids, values)
        own_step = checked_step(cursor, step, 1)
        _check_delivered(cursor, rows.ids, own_step)
        return rows, own_step

    at, by_rank = gathered("report_samples", group, checked)
    all_ids = np.concatenate([rows.ids for rows in by_rank])
    results = np.concatenate([rows.results for rows in by_rank])
    is_finite = np.isfinite(results)
    if not is_finite.all():
        warn_of_not_finite(curriculum, "A sample's result", "value")
    kept = _Rows(all_ids[is_finite], results[is_finite].clip(-LARGEST, LARGEST))
    feedback.log.add_results(at, kept.ids, kept.results)
    feedback.log.result_watch.note_results(kept.ids, kept.results, bounds, curriculum.messenger)


def _plain(value: Any) -> Any:
    """Give the number in a tensor, also in one of the shape (1,) beside plain numbers."""
    if hasattr(value, "full_tensor"):
        value = value.full_tensor()
    return value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value


def _rows_of(cursor: Cursor, ids: object, values: Any) -> _Rows:
    own_ids = checked_ids(ids, cursor.curriculum.data.num_samples, "report_samples")
    if isinstance(values, list):  # a reward function gives None for a row that it cannot judge
        values = [np.nan if value is None else _plain(value) for value in values]
    if hasattr(values, "to_local") and len(values) != len(own_ids):  # a DTensor of all ranks' rows
        values = values.to_local()
    try:
        results = to_numbers(values).astype(np.float64)
    except ValueError as error:
        raise ConfigError(f"The values for report_samples have {error}.", "Give one number per row.") from None
    if len(results) != len(own_ids):
        raise ConfigError(
            f"report_samples got {len(own_ids):,} ids and {len(results):,} values.",
            "Give one value per row, with each id repeated as it is in the batch.",
        )
    return _Rows(own_ids, results)


def _check_delivered(cursor: Cursor, ids: Array, step: int) -> None:
    learning = as_learning(cursor.position.order)
    if learning is None:
        return
    is_delivered = np.isin(ids, learning.delivered_in(step))
    if not is_delivered.all():
        raise ConfigError(
            f"report_samples got the id {ids[is_delivered.argmin()]}, which step {step:,} did not deliver.",
            "Give the ids of that step's batch, and not places in it. For an earlier batch, pass its step=.",
        )
