"""Taking in samples' results and exclusions: their checks, and the rows of all ranks."""

import math
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import ConfigError, show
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


def exclude(cursor: Cursor, ids: object, step: object, group: Any) -> None:
    feedback = cursor.position.feedback
    if cursor.curriculum.settings.results is None or feedback is None:
        raise ConfigError(
            f"exclude got {show(ids)}, but sample_results is not enabled.",
            'Add "sample_results": {"enabled": true} to data_sampling.',
        )
    at, by_rank = gathered("exclude", group, lambda: (_ids_of(cursor, ids, "exclude"), checked_step(cursor, step, 0)))
    feedback.log.add_exclusions(at, np.concatenate(by_rank))
    feedback.log.result_watch.has_heard = True


def _plain(value: Any) -> Any:
    """Give the number in a tensor, also in one of the shape (1,) beside plain numbers."""
    if hasattr(value, "full_tensor"):
        value = value.full_tensor()
    return value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value


def _rows_of(cursor: Cursor, ids: object, values: Any) -> _Rows:
    checked_ids = _ids_of(cursor, ids, "report_samples")
    if isinstance(values, list):  # a reward function gives None for a row that it cannot judge
        values = [np.nan if value is None else _plain(value) for value in values]
    if hasattr(values, "to_local") and len(values) != len(checked_ids):  # a DTensor of all ranks' rows
        values = values.to_local()
    try:
        results = to_numbers(values).astype(np.float64)
    except ValueError as error:
        raise ConfigError(f"The values for report_samples have {error}.", "Give one number per row.") from None
    if len(results) != len(checked_ids):
        raise ConfigError(
            f"report_samples got {len(checked_ids):,} ids and {len(results):,} values.",
            "Give one value per row, with each id repeated as it is in the batch.",
        )
    return _Rows(checked_ids, results)


def _ids_of(cursor: Cursor, given: object, call: str) -> Array:
    if isinstance(given, set | frozenset):
        given = list(given)
    remedy = "Give a list of the samples' numbers in the dataset, as the sampler gave them."
    try:
        ids = to_numbers(given)
    except ValueError as error:
        raise ConfigError(f"The ids for {call} have {error}.", remedy) from None
    if len(ids) and _is_a_mask(given):
        raise ConfigError(f"The ids for {call} are true or false: {show(given)}.", remedy)
    size = cursor.curriculum.data.num_samples
    is_whole = np.floor(ids) == ids
    if not is_whole.all():
        raise ConfigError(f"{call} got the id {ids[is_whole.argmin()]}, which is no whole number.", remedy)
    is_in_range = (ids >= 0) & (ids < size)
    if not is_in_range.all():
        raise ConfigError(f"{call} got the id {ids[is_in_range.argmin()]}, and ids go from 0 to {size - 1:,}.", remedy)
    return ids.astype(np.int64)


def _is_a_mask(given: Any) -> bool:
    kind = given.dtype if hasattr(given, "dtype") else type(given[0])
    return "bool" in str(kind)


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
