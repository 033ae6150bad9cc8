"""Scores as people hold them (lists, arrays, tensors), as one checked NumPy array."""

from decimal import Decimal
from typing import Any

import numpy as np

from curriculum_sampler.errors import AnalysisError, IndexFileError, show
from curriculum_sampler.index.score_text import ScoreParser
from curriculum_sampler.support.files import Array, pieces


def _whole_column(scores: Any) -> Any:
    """A column of a `datasets.Dataset` in one read. NumPy would ask for it row by row, which takes minutes."""
    return scores[:] if hasattr(scores, "column_name") and hasattr(scores, "source") else scores


def to_numbers(scores: Any) -> Array:
    """Give one number per sample. Raises ValueError with a description of what is there instead."""
    scores = _whole_column(scores)
    if hasattr(scores, "full_tensor"):  # a DTensor
        scores = scores.full_tensor()
    if isinstance(scores, list | tuple) and scores and hasattr(scores[0], "detach"):
        scores = [score.tolist() if hasattr(score, "tolist") else score for score in scores]
    elif hasattr(scores, "detach"):
        scores = scores.detach().cpu()
        if scores.is_floating_point() and scores.element_size() < 4:  # NumPy has no bfloat16
            scores = scores.float()
    elif np.ma.is_masked(scores):
        scores = scores.astype(np.float64).filled(np.nan)
    try:
        array = np.asarray(scores)
    except (ValueError, TypeError):
        raise ValueError(f"rows of unequal length ({show(scores)})") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"values that are not all numbers ({show(scores)})")
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"shape {array.shape}")
    if array.itemsize > 8:
        return array.astype(np.float64)
    return array.view(np.uint8) if array.dtype.kind == "b" else array


def first_nan(scores: Array) -> int | None:
    if scores.dtype.kind == "f":
        for start, piece in pieces(scores):
            missing = np.isnan(piece)
            if missing.any():
                return start + int(missing.argmax())
    return None


def _is_written(scores: Any) -> bool:
    """Tell whether there are texts, decimals or nulls among them."""
    if isinstance(scores, list | tuple):
        return not {str, np.str_, Decimal, type(None)}.isdisjoint(map(type, scores))
    dtype = getattr(scores, "dtype", None)
    holds_objects_or_text = getattr(dtype, "kind", "") in ("O", "U")
    return holds_objects_or_text and getattr(scores, "ndim", 0) == 1


def _parsed(scores: Any, metric: str) -> list[int | float]:
    parse = ScoreParser()
    found: list[int | float] = []
    for sample, value in enumerate(scores):
        try:
            number = parse(value)
        except AnalysisError:
            number = None
        if number is None:
            raise IndexFileError(
                f"The scores of metric {metric!r} are not all numbers, written in one way: sample {sample} has "
                f"{show(value)}.",
                "Give every sample a number, or use `curriculum-sampler index` with --labels or --missing.",
            )
        found.append(number)
    return found


def checked_scores(scores: Any, metric: str) -> Array:
    scores = _whole_column(scores)
    try:
        array = to_numbers(_parsed(scores, metric) if _is_written(scores) else scores)
    except ValueError as error:
        raise IndexFileError(f"The scores of metric {metric!r} have {error}.", "Give one number per sample.") from None
    if len(array) == 0:
        raise IndexFileError(f"Metric {metric!r} has 0 scores.", "Give one number per sample.")
    sample = first_nan(array)
    if sample is not None:
        raise IndexFileError(
            f"The score of sample {sample} for metric {metric!r} is NaN.", "Give every sample a number."
        )
    return array


def run_starts(ascending: Array) -> Array:
    """Give where each distinct value of a sorted array begins."""
    return np.flatnonzero(np.concatenate([[True], ascending[1:] != ascending[:-1]]))
