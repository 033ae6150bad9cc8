"""Making a Trainer's sampler from its `curriculum_*` keywords, its training set and its collator."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.data.ids import Numbering, configured_ids
from curriculum_sampler.errors import Wording, speaking
from curriculum_sampler.integrations.accelerate.loader import data_parallel_placement, gathering_ranks
from curriculum_sampler.integrations.common import ScheduleFunctions
from curriculum_sampler.integrations.common.columns import (
    MovedRows,
    check_rows_follow,
    column_names,
    lengths_in,
    weights_in,
    with_columns_read,
)
from curriculum_sampler.integrations.transformers.loader import TRAINER_WORDING, TrainerSampler
from curriculum_sampler.integrations.transformers.trl_trainers import ROWS_PER_PAIR, kind_of
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.dataset import dataset_size
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.windows.samples import TokenSamples


@dataclass(frozen=True)
class SamplerRecipe:
    """The keywords that are the sampler's."""

    settings: Settings
    scores: Mapping[str, Any] | None
    lengths: Any
    sources: Any
    schedules: ScheduleFunctions
    strict: bool
    allow_changes: Collection[str]
    record: PathLike | None = None
    sample_weights: Any = None
    wording: Wording = TRAINER_WORDING

    def build(self, trainer: Any, moved_rows: MovedRows | None, numbering: Numbering | None) -> CurriculumSampler:
        settings = self.settings.overridden(num_epochs=MAX_STEPS)  # the Trainer ends the run
        settings = self._with_collators_padding(settings, trainer)
        if moved_rows is not None:
            check_rows_follow(moved_rows, settings, self.scores, self.lengths, self.sources, self.sample_weights)
        if numbering is not None:
            settings = self._in_samples_own_ids(settings, numbering)
        options = trainer.sampler_keywords(settings) | self._data(trainer) | _placement(trainer.accelerator)
        options |= {"strict": self.strict, "allow_changes": self.allow_changes, "record": self.record}
        with speaking(self.wording):
            sampler = TrainerSampler(settings, dataset_size(trainer.train_dataset), **options)
            sampler.set_custom_curriculum_learning_schedule(self.schedules)
        sampler.whole_run = True
        sampler.numbering = numbering
        sampler.training = trainer.curriculum_training
        return sampler

    def _in_samples_own_ids(self, settings: Settings, numbering: Numbering) -> Settings:
        if self.record is not None:
            numbering.check()
        return with_renumbered_exclusions(settings, numbering)

    def _data(self, trainer: Any) -> dict[str, Any]:
        sampling = self.settings.sampling
        lengths = self.lengths
        needs_lengths = self.settings.budget is not None or sampling.loss == "tokens" or any(sampling.uses_of_tokens())
        if needs_lengths and not sampling.dynamic_batching.metrics_path and lengths is None:
            lengths = _lengths_of_own_rows(trainer)
        if self.settings.budget is not None and isinstance(lengths, str) and _has_decoders_labels(trainer):
            lengths = (lengths, "labels")
        scores = self.scores if self.settings.metrics else None  # so that a baseline needs no column
        sources = self.sources
        if isinstance(trainer.train_dataset, TokenSamples):
            lengths = trainer.train_dataset.lengths if lengths is None else lengths
            has_weights = self.settings.mixture is not None
            sources = trainer.train_dataset.sources if sources is None and has_weights else sources
        weights = weights_in(trainer.train_dataset, self.sample_weights)
        return with_columns_read(trainer.train_dataset, scores, lengths, sources) | {"sample_weights": weights}

    def _with_collators_padding(self, settings: Settings, trainer: Any) -> Settings:
        """The config's `pad_to_multiple_of` wins, so that a run can move to a device with another default."""
        budget = settings.budget
        if budget is None:
            return settings
        if "pad_to_multiple_of" in budget.model_fields_set:
            multiple = budget.pad_to_multiple_of
        else:
            multiple = getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1
        if multiple == 1:
            return settings
        return settings.padded_to(multiple * kind_of(trainer).rows_per_sample)


def with_renumbered_exclusions(settings: Settings, numbering: Numbering) -> Settings:
    """The config's `exclude` has the user's row numbers."""
    if not settings.sampling.exclude:
        return settings
    rows = configured_ids(settings.sampling.exclude, numbering.size, settings.origin)
    return settings.excluding(numbering.samples_of(rows).tolist())


def _has_decoders_labels(trainer: Any) -> bool:
    is_encoder_decoder = getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False)
    if not is_encoder_decoder or "labels" not in column_names(trainer.train_dataset):
        return False
    return np.ndim(trainer.train_dataset[0]["labels"]) > 0  # such a model may also classify


def _placement(accelerator: Any) -> dict[str, int]:
    """The ranks of a sequence-parallel group all read the same batches."""
    rank, world_size = data_parallel_placement(accelerator)
    gathering = gathering_ranks(accelerator)
    return {"rank": rank // gathering, "world_size": world_size // gathering}


def _lengths_of_own_rows(trainer: Any) -> Any:
    dataset = trainer.train_dataset
    columns = getattr(dataset, "column_names", None) or ()
    if kind_of(trainer).rows_per_sample != ROWS_PER_PAIR:
        return "input_ids" if "input_ids" in columns else None
    # A pair costs two rows, padded to the longer.
    if "chosen_input_ids" in columns:  # whole rows, already cut
        longer_row = np.maximum(lengths_in(dataset, "chosen_input_ids"), lengths_in(dataset, "rejected_input_ids"))
    elif "chosen_ids" in columns:
        longer_answer = np.maximum(lengths_in(dataset, "chosen_ids"), lengths_in(dataset, "rejected_ids"))
        prompt = lengths_in(dataset, "prompt_ids") if "prompt_ids" in columns else 0
        longer_row = np.clip(prompt + longer_answer, 0, trainer.args.max_length)
    else:  # only the collator makes tokens
        return None
    return ROWS_PER_PAIR * longer_row.astype(np.int64)
