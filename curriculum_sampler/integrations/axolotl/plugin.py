"""The plugin. Axolotl prepares the data and builds its trainer as always, and this follows along."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import numpy as np

from curriculum_sampler.data.ids import Numbering
from curriculum_sampler.errors import speaking
from curriculum_sampler.integrations.axolotl import importing_loudly

with importing_loudly():
    import axolotl
    from axolotl.common.datasets import load_datasets
    from axolotl.integrations.base import BasePlugin
    from axolotl.utils.data import sft, utils, wrappers
    from axolotl.utils.dict import DictDefault

    from curriculum_sampler.integrations.axolotl.trainer import mix_into
    from curriculum_sampler.integrations.transformers.sampler import SamplerRecipe, with_renumbered_exclusions

from unittest.mock import patch

from curriculum_sampler.integrations.axolotl.block import AXOLOTL_WORDING, CurriculumArgs, read_block
from curriculum_sampler.integrations.axolotl.options import Packing, check_attention_keeps_samples_apart, check_options
from curriculum_sampler.integrations.axolotl.tags import (
    RAW_ROW,
    BlindToTags,
    KeepingRawRow,
    Tags,
    source_names,
    tagged,
    without_tags,
)
from curriculum_sampler.integrations.common import Binding
from curriculum_sampler.integrations.common.floors import require_floor
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.support.files import digest

_NUMBER = "curriculum_sampler_number"  # in a dataset's config: its place in `datasets`


class CurriculumPlugin(BasePlugin):  # type: ignore[misc]
    """List it under `plugins`, and give it a `curriculum` block. docs/axolotl.md has the keys."""

    _recipe: SamplerRecipe | None = None
    _numbering: Numbering | None = None

    def get_input_args(self) -> str:
        return f"{CurriculumArgs.__module__}.{CurriculumArgs.__name__}"

    def register(self, cfg: Any) -> None:
        require_floor(axolotl)
        yaml = DictDefault(cfg).to_dict()
        check_options(yaml, read_block(yaml).settings())

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> Any:
        yaml = cfg.to_dict()
        block = read_block(yaml)
        settings = block.settings()
        check_options(yaml, settings)
        packing = Packing.of(yaml)
        if packing is not None:
            check_attention_keeps_samples_apart(yaml)
            settings = packing.applied_to(settings)

        numbers_rows = block.record is not None or bool(settings.sampling.exclude)
        tags = Tags(
            settings, source_names(yaml["datasets"], settings), block.labels, numbers_rows, block.sample_weights
        )
        with _tagging_rows(cfg, tags):
            loaded = load_datasets(cfg=cfg)
        self._recipe = SamplerRecipe(
            settings=settings,
            **tags.sampler_data(loaded.train_dataset),
            schedules={},
            strict=block.strict,
            allow_changes=block.allow_changes,
            record=block.record,
            wording=AXOLOTL_WORDING,
        )
        self._numbering = tags.numbering(loaded.train_dataset)
        loaded.train_dataset = without_tags(loaded.train_dataset)
        if loaded.eval_dataset is not None:
            loaded.eval_dataset = without_tags(loaded.eval_dataset)
        if not preprocess:
            loaded.total_num_steps = _count_steps(cfg, self._recipe, packing, self._numbering)
        return loaded

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        if self._recipe is None:  # a command that does not train, such as `evaluate`
            return
        yaml = cfg.to_dict()
        mix_into(trainer)
        trainer.curriculum_numbering = self._numbering
        trainer.packing = Packing.of(yaml)
        trainer.take_curriculum(self._recipe, signal=read_block(yaml).signal)
        # Axolotl has put its count there. Without it, the run is in epochs, and stays so if a resume changes the batch.
        trainer.args.max_steps = cfg.max_steps or self._recipe.settings.sampling.total_steps or -1


def _count_steps(cfg: Any, recipe: SamplerRecipe, packing: Packing | None, numbering: Numbering) -> int:
    """Count the steps, for Axolotl's warm-up. This also finds what the sampler refuses, before the model is loaded."""
    accumulation = cfg.gradient_accumulation_steps * (1 if packing is None else packing.rows)
    ranks = cfg.batch_size // (cfg.micro_batch_size * cfg.gradient_accumulation_steps)
    options = {"scores": recipe.scores, "lengths": recipe.lengths, "sources": recipe.sources}
    options |= {"sample_weights": recipe.sample_weights, "drop_last": cfg.dataloader_drop_last}
    with speaking(AXOLOTL_WORDING):
        settings = with_renumbered_exclusions(recipe.settings, numbering)
        sampler = CurriculumSampler(
            settings, len(recipe.lengths), cfg.micro_batch_size, accumulation, 0, max(1, ranks), **options
        )
    binding = Binding(sampler, "Axolotl", AXOLOTL_WORDING)
    binding.follow_seed(cfg.seed or 0)
    if binding.view.total_tokens is not None:
        binding.check_agrees_with_total_tokens(cfg.max_steps, "max_steps is", "Leave max_steps out.")
        return binding.steps_for_total_tokens()
    given = cfg.max_steps or binding.view.own_total_steps
    if given:
        return int(given)
    epochs = Fraction(str(cfg.num_epochs))
    return (
        binding.follow_epochs(epochs)
        if binding.view.has_uneven_epochs
        else math.ceil(epochs * binding.view.steps_per_epoch)
    )


@contextmanager
def _tagging_rows(cfg: Any, tags: Tags) -> Iterator[None]:
    """Axolotl has no hook between reading a dataset and tokenizing it, so some of its functions are stood in for."""
    own_configs = sft.datasets_with_name_generator
    own_wrapper = sft.get_dataset_wrapper
    own_hash = sft.generate_dataset_hash_from_config
    own_tokenizing = wrappers.wrap_dataset_for_tokenized_prompt
    own_deduplication = utils._deduplicate_dataset
    rows_before = 0

    def numbered_configs(listed: Any) -> Iterator[Any]:
        for number, entry in enumerate(listed):
            for config in own_configs([entry]):  # several, for a list of names or for shards
                yield DictDefault({**config, _NUMBER: number}) if listed is cfg.datasets else config

    def wrapper(dataset_config: Any, dataset: Any, **options: Any) -> Any:
        nonlocal rows_before
        number = dataset_config.pop(_NUMBER, None)
        if number is None:
            return own_wrapper(dataset_config=dataset_config, dataset=dataset, **options)
        columns = tags.read(dataset, number, rows_before)
        rows_before += len(dataset)
        if tags.needed_columns[number] or tags.numbers_rows or tags.weights_column is not None:
            dataset = dataset.add_column(RAW_ROW, np.arange(len(dataset)))
        tokenized, prompter = own_wrapper(dataset_config=dataset_config, dataset=dataset, **options)
        return tagged(tokenized, columns, f"the type of datasets[{number}]"), prompter

    def tokenizing(strategy: Any, dataset: Any, **options: Any) -> Any:
        keeps_rows = RAW_ROW in dataset.column_names
        return own_tokenizing(KeepingRawRow(strategy) if keeps_rows else strategy, dataset, **options)

    def cache_name(config: Any, listed: Any, tokenizer: str) -> str:
        """Axolotl's is the same for any order of the datasets, and knows nothing of our columns."""
        if listed is not cfg.datasets:
            return str(own_hash(config, listed, tokenizer))
        in_turn = [own_hash(config, [entry], tokenizer) for entry in listed]
        return digest(in_turn, tags.needed_columns, tags.labels, tags.numbers_rows, tags.weights_column)

    def deduplication(dataset: Any, *options: Any) -> Any:
        return own_deduplication(BlindToTags(dataset), *options)

    stand_ins: dict[str, Any] = {
        "datasets_with_name_generator": numbered_configs,
        "get_dataset_wrapper": wrapper,
        "generate_dataset_hash_from_config": cache_name,
    }
    with (
        patch.multiple(sft, **stand_ins),
        patch.multiple(wrappers, wrap_dataset_for_tokenized_prompt=tokenizing),
        patch.multiple(utils, _deduplicate_dataset=deduplication),
    ):
        yield
