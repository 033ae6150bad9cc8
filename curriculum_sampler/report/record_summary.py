"""Sums up a record: how much of the data was seen, how often, and from which sources."""

import heapq
import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.report.plot import BLUE, ORANGE, check_plot_path, drawing
from curriculum_sampler.report.record import Line, RecordFile, as_json
from curriculum_sampler.report.table import cell
from curriculum_sampler.support.files import PathLike

MAX_COUNTED_SAMPLES = 2**32
_LISTED_LOSSES = 10
_MOST_PLOTTED_SOURCES = 10


class _Moment(NamedTuple):
    """The figures after one step."""

    step: int
    seen: int
    loss: float  # the mean over its rows; NaN where it is not known
    samples_by_source: dict[str, int]


class _RowLoss(NamedTuple):
    rank: float  # the loss, or infinity for one that is NaN
    step: int
    sample: int
    loss: float


def describe_record(path: PathLike, plot: PathLike | None) -> dict[str, Any]:
    if plot is not None:
        check_plot_path(plot)
    record = RecordFile(path)
    summary = _Summary(record)
    for line in record.lines():
        summary.add(line)
    if not summary.moments:
        raise ConfigError(f"{path} has no whole step.", "Look at it once the run has made one.")
    if plot is not None:
        _draw(summary, plot)
    return summary.report()


class _Summary:
    def __init__(self, record: RecordFile) -> None:
        if record.data is None:
            raise ConfigError(
                f"{record.path} does not say how large its data is.", "Keep the first line that a run writes."
            )
        self.size = record.data.num_samples
        if self.size > MAX_COUNTED_SAMPLES:
            raise ConfigError(
                f"{record.path} is of {self.size:,} samples.", f"Up to {MAX_COUNTED_SAMPLES:,} are counted."
            )
        self._record = record
        self._sizes = record.data.sources
        self._visits = np.zeros(self.size, np.uint32)
        self._seen = 0
        self._tokens: int | None = None
        self.samples_by_source = Counter[str]()
        self._tokens_by_source = Counter[str]()
        self._highest_losses: list[_RowLoss] = []
        self.moments: list[_Moment] = []

    def add(self, line: Line) -> None:
        ids = np.array(line.ids, np.int64)
        distinct, counts = np.unique(ids[(ids >= 0) & (ids < self.size)], return_counts=True)  # a source may have left
        self._seen += int(np.count_nonzero(self._visits[distinct] == 0))
        self._visits[distinct] += counts.astype(np.uint32)
        if line.tokens is not None:
            self._tokens = (self._tokens or 0) + line.tokens
        self.samples_by_source.update(line.samples_by_source or {})
        self._tokens_by_source.update(line.tokens_by_source or {})
        rows = [
            _RowLoss(math.inf if math.isnan(loss) else loss, line.step, sample, loss)
            for sample, loss in zip(line.ids, line.losses or (), strict=False)
            if loss is not None
        ]
        self._highest_losses = heapq.nlargest(_LISTED_LOSSES, [*self._highest_losses, *rows])
        mean_loss = sum(row.loss for row in rows) / len(rows) if rows else math.nan
        self.moments.append(_Moment(line.step, self._seen, mean_loss, line.samples_by_source or {}))

    def report(self) -> dict[str, Any]:
        samples_by_visits = np.bincount(self._visits)
        samples = int(self._visits.sum(dtype=np.int64))
        report = {
            "kind": "record",
            "path": str(self._record.path),
            "steps": len(self.moments),
            "last_step": self.moments[-1].step,
            "num_samples": self.size,
            "samples": samples,
            "tokens": self._tokens,
            "seen_share": self._seen / self.size,
            "mean_visits": samples / self.size,
            "most_visits": len(samples_by_visits) - 1,
            "samples_by_visits": {
                str(visits): count for visits, count in enumerate(samples_by_visits.tolist()) if count
            },
        }
        if self._sizes:
            report["sources"] = {name: self._of_source(name, size) for name, size in self._sizes.items()}
        if self._highest_losses:
            report["highest_losses"] = [
                {"step": row.step, "id": row.sample, "loss": as_json(row.loss)} for row in self._highest_losses
            ]
        return {**report, "notes": self._notes()}

    def _of_source(self, name: str, size: int) -> dict[str, Any]:
        samples = self.samples_by_source[name]
        tokens = None if self._tokens is None else self._tokens_by_source[name]
        return {"samples": samples, "tokens": tokens, "passes": samples / size if size else 0}

    def _notes(self) -> list[str]:
        last_step = self.moments[-1].step
        written = self._record.last_written
        notes = []
        if len(self.moments) < last_step:
            notes.append(f"{last_step - len(self.moments):,} of the steps up to {last_step:,} are not in the record.")
        if written < last_step:
            notes.append(f"The steps after {written:,} are from before a resume that went back. They are counted too.")
        return notes


def _draw(summary: _Summary, path: PathLike) -> None:
    steps = [moment.step for moment in summary.moments]
    losses = np.array([moment.loss for moment in summary.moments])
    sources = [name for name, _ in summary.samples_by_source.most_common(_MOST_PLOTTED_SOURCES)]
    has_losses = bool(np.isfinite(losses).any())
    count = 1 + bool(sources) + has_losses
    with drawing(path, 8, 1 + 2 * count) as figure:
        panels = list(figure.subplots(count, sharex=True, squeeze=False)[:, 0])
        panels[-1].set_xlabel("step")
        panels[-1].xaxis.get_major_locator().set_params(integer=True)
        panels[0].plot(steps, [100 * moment.seen / summary.size for moment in summary.moments], color=BLUE)
        panels[0].set(ylabel="data seen (%)", ylim=(0, 102))
        if sources:
            totals = [np.cumsum([each.samples_by_source.get(name, 0) for each in summary.moments]) for name in sources]
            panels[1].legend(panels[1].plot(steps, np.transpose(totals)), list(map(cell, sources)), frameon=False)
            panels[1].set_ylabel("samples so far")
        if has_losses:
            panels[-1].plot(steps, losses, color=ORANGE)
            panels[-1].set_ylabel("mean loss of the rows")
