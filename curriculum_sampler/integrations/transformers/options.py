"""Refusing a trainer that asks for batches of its own kind, since the curriculum's would replace those in silence."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.support.dataset import dataset_size

# Training arguments that ask for another order, with the value that does no harm.
_ORDERING_OPTIONS = {
    "train_sampling_strategy": "random",
    "group_by_length": False,
    "batch_sampler": "batch_sampler",  # sentence-transformers'
}
_BATCH_BUILDERS = ("get_train_dataloader", "_get_train_sampler", "get_batch_sampler")
# Their ways to build batches are those that the options above, or an adapter of ours, account for.
_KNOWN_MODULES = ("transformers.", "trl.", "axolotl.core.", "sentence_transformers.", "curriculum_sampler.")


def check_takes_our_batches(trainer: Any, mixin: type) -> None:
    _check_dataset(trainer.train_dataset)
    for option, harmless in _ORDERING_OPTIONS.items():
        value = getattr(trainer.args, option, harmless)
        if value != harmless:
            shown = show(getattr(value, "value", value))
            raise ConfigError(f"{option} is {shown}, but the curriculum decides the order.", f"Use {harmless!r}.")
    classes = type(trainer).__mro__
    for place, base in enumerate(classes):
        if base.__module__.startswith(_KNOWN_MODULES):
            continue
        # Above the mixin, `get_train_dataloader` is called, and may well call ours.
        replaced = _BATCH_BUILDERS if place > classes.index(mixin) else _BATCH_BUILDERS[1:]
        for method in vars(base).keys() & replaced:
            raise ConfigError(
                f"{base.__name__} builds its batches in its own {method}, which the curriculum would replace.",
                "Take that method out, or train it without a curriculum.",
            )


def keeps_all_columns(trainer: Any) -> bool:
    """Tell whether its collator reads columns that the model does not name, as that of sentence-transformers does."""
    return any(base.__module__.startswith("sentence_transformers.") for base in type(trainer).__mro__)


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, Mapping) and any(isinstance(name, str) for name in dataset):
        raise ConfigError(
            f"train_dataset is a {type(dataset).__name__} of {show(list(dataset))}, and not one dataset.",
            "Pass one of them. To mix them, concatenate them, and name a column of labels in curriculum_sources.",
        )
    dataset_size(dataset)  # which refuses a dataset that has no ids
