"""Following the user's rows through a trainer that drops or shuffles them. A column of row numbers goes along."""

from typing import Any

import numpy as np

from curriculum_sampler.data.ids import Numbering
from curriculum_sampler.integrations.common.columns import MovedRows

_ROW = "curriculum_sampler/row"


def numbered(dataset: Any) -> Any:
    """A format or a transform of the user's would stumble over the column, so such a dataset gets none."""
    return dataset.add_column(_ROW, np.arange(len(dataset))) if dataset.format["type"] is None else dataset


def unnumbered(dataset: Any) -> Any:
    return dataset.remove_columns(_ROW) if _ROW in dataset.column_names else dataset


def numbering_of(prepared: Any, given_size: int, moved: MovedRows | None) -> Numbering | None:
    """Map the rows to their given numbers, or give None where every row has kept its number."""
    if _ROW not in prepared.column_names:
        return None if moved is None else Numbering(np.zeros(0, np.int64), given_size, lost_by=moved.how)
    rows = prepared.with_format("arrow")[_ROW].to_numpy()
    return None if np.array_equal(rows, np.arange(given_size)) else Numbering(rows, given_size)


def filtered(given: Any, kept: Any) -> MovedRows:
    return MovedRows(f"TRL has filtered {len(given):,} rows to {len(kept):,} (see max_length)")
