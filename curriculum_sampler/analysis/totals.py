"""A spreadsheet's totals row under a column of scores, which would become the hardest sample."""

import math
import re
import sys
from pathlib import Path
from typing import Any

from curriculum_sampler.analysis.readers.csv_files import CsvRow
from curriculum_sampler.errors import AnalysisError, show
from curriculum_sampler.support.messages import Messenger

_LABEL = re.compile(r"(?:grand |sub-?)?(?:totals?|sum|average|avg|mean|median)(?![\w-])[^a-z]*", re.IGNORECASE)
_LONGEST_LABEL = 40
_ROUNDING = 1e-3
# Among fewer scores, the last is often the sum of the others by chance.
_FEWEST_SUMMED = 3


class TotalsRow:
    """Watches one file. Its last row is refused if it is a total by both label and value, and reported if by one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = 0
        self._sum = 0.0
        self._largest = 0.0
        self._last_sample = 0
        self._last_row: Any = None
        self._last_score: float | None = None

    def see(self, sample: int, row: Any, score: float | None) -> None:
        if score is not None and abs(score) > sys.float_info.max:  # a whole number in JSON may be of any size
            score = None
        if score is None and _label_in(row) is None:  # blank rows and notes may follow the total
            return
        if self._last_score is not None:
            self._count += 1
            self._sum += self._last_score
            self._largest = max(self._largest, abs(self._last_score))
        self._last_sample = sample
        self._last_row = row
        self._last_score = score

    def check(self) -> None:
        if self._count == 0:
            return
        label = _label_in(self._last_row)
        score = self._last_score
        is_the_sum = score is not None and math.isclose(score, self._sum, rel_tol=_ROUNDING)
        stands_out = score is not None and abs(score) > self._largest and self._count >= _FEWEST_SUMMED
        where = f"Sample {self._last_sample}, at the end of {self._path},"
        summed = f"its score {score} is the sum of those above it"
        if label and is_the_sum:
            raise AnalysisError(f"{where} is a totals row: it says {show(label)}, and {summed}.", "Delete that row.")
        if label or (is_the_sum and stands_out):
            sign = f"it says {show(label)}" if label else summed
            Messenger().warn_once(f"{where} looks like a totals row: {sign}. If it is no sample, delete that row.")


def _label_in(row: Any) -> str | None:
    if isinstance(row, CsvRow):
        cells = row.cells
    elif isinstance(row, dict):
        cells = list(row.values())
    else:
        cells = [row]
    for cell in cells:
        if isinstance(cell, str) and len(cell) <= _LONGEST_LABEL and _LABEL.fullmatch(cell.strip()):
            return cell.strip()
    return None
