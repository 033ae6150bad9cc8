"""Mixes into Axolotl's own trainer, so that its training batches are the curriculum's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.integrations.axolotl.options import Packing
from curriculum_sampler.integrations.common import Position
from curriculum_sampler.integrations.transformers.loader import TrainerLoader
from curriculum_sampler.integrations.transformers.trainer import CurriculumTrainerMixin
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.dataset import fetch_samples
from curriculum_sampler.support.numbers import divided_up

_UNKNOWN_COLLATOR = "Use Axolotl's own collator with sample_packing."


@dataclass(frozen=True)
class _RowsOfSamples:
    dataset: Any

    def __getitems__(self, rows: list[list[int]]) -> list[Any]:
        return [fetch_samples(self.dataset, ids) for ids in rows]


class PackedLoader(TrainerLoader):
    """Gives each of the sampler's micro-batches as one packed row. In a worker, Axolotl's collator joins several."""

    def __init__(self, dataset: Any, sampler: CurriculumSampler, packing: Packing, **options: Any) -> None:
        super().__init__(dataset, sampler, **options)
        self.joined_batches = packing.rows
        multiple = getattr(options["collate_fn"], "pad_to_multiple_of", None) or 1
        self._most_tokens = packing.rows * divided_up(packing.tokens_per_row, multiple) * multiple

    @property
    def readable(self) -> Any:
        return _RowsOfSamples(self.dataset)

    def next_request(self, position: Position) -> tuple[list[Any], Position]:
        rows = []
        for _ in range(self.joined_batches):
            ids, position = super().next_request(position)
            rows.append(ids)
        return rows, position

    def next_batch(self, batches: Iterator[Any]) -> Any:
        batch = self.binding.progress.fetch(batches)
        self.binding.check_collated(batch, _UNKNOWN_COLLATOR, self._most_tokens)
        return batch


class AxolotlCurriculum(CurriculumTrainerMixin):
    keeps_to_epochs = True
    packing: Packing | None = None

    def sampler_keywords(self: Any, settings: Settings) -> dict[str, Any]:
        keywords = super().sampler_keywords(settings)
        if self.packing is not None:
            keywords["gradient_accumulation_steps"] *= self.packing.rows
        return keywords

    def loader_around(self: Any, sampler: CurriculumSampler) -> TrainerLoader:
        if self.packing is None:
            return super().loader_around(sampler)
        # With no mask, attention goes by the positions, and so stays within each sample.
        unwanted = {"length", "attention_mask"} & set(self.train_dataset.column_names)
        dataset = self.train_dataset.remove_columns(sorted(unwanted))
        return PackedLoader(dataset, sampler, self.packing, collate_fn=self.data_collator, **self.loader_keywords())


def mix_into(trainer: Any) -> None:
    """The trainer keeps its class as a base, whichever option or plugin has chosen that."""
    own_class = type(trainer)
    trainer.__class__ = type(own_class.__name__, (AxolotlCurriculum, own_class), {})
