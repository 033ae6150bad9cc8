"""Values and tables as text for a terminal."""

from collections.abc import Mapping, Sequence

from curriculum_sampler.errors import printable


def cell(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{cell(key)} {cell(entry)}" for key, entry in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(cell, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.6g}"
    return "unknown" if value is None else printable(str(value))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)))
