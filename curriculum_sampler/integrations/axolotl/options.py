"""Axolotl's options that touch order, size, steps or ranks: those that are refused, and what packing means."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.integrations.axolotl.block import ORIGIN

_OWN_ORDER = "asks for another order than the curriculum's"
_TRL = "trains with one of TRL's trainers, whose rows Axolotl prepares in another way"
_STREAM = "gives a stream, whose rows have no ids"
# Each with what it does.
REFUSED = {
    "curriculum_sampling": _OWN_ORDER,
    "balance_labels": _OWN_ORDER,
    "group_by_length": _OWN_ORDER,
    "sample_packing_sequentially": _OWN_ORDER,
    "streaming": _STREAM,
    "pretraining_dataset": _STREAM,
    "rl": _TRL,
    "reward_model": _TRL,
    "process_reward_model": _TRL,
    "skip_prepare_dataset": "leaves the rows untokenized, so that their lengths are not known",
    "processor_type": "makes tokens in its collator, so that the rows' lengths are not known",
    "use_pose": "moves the positions that keep packed samples apart",
    "use_ray": "loads the data without asking plugins",
}
_SPLITTING_SEQUENCES = ("context_parallel_size", "sequence_parallel_degree")
_REMOTE_TRAINER = "hatchery"


def check_options(yaml: Mapping[str, Any], settings: Settings) -> None:
    for key, reason in REFUSED.items():
        if yaml.get(key):
            raise ConfigError(f"{ORIGIN}: {key} is {show(yaml[key])}, which {reason}.", "Leave it out, or the plugin.")
    for key in _SPLITTING_SEQUENCES:
        if yaml.get(key) not in (None, 1):
            raise ConfigError(
                f"{ORIGIN}: {key} is {show(yaml[key])}, and Axolotl deals batches to those ranks in its own way.",
                "Leave it out, or the plugin.",
            )
    if any(_REMOTE_TRAINER in plugin for plugin in yaml.get("plugins") or ()):
        raise ConfigError(
            f"{ORIGIN}: the {_REMOTE_TRAINER} plugin trains in a loop of its own.", "Keep one of the two."
        )
    _check_budget(yaml, settings)


def _check_budget(yaml: Mapping[str, Any], settings: Settings) -> None:
    budget = settings.budget
    packs = yaml.get("sample_packing")
    if packs and budget is not None:
        raise ConfigError(
            f"{settings.origin} has dynamic_batching, and sample_packing sets a budget of its own.", "Keep one of them."
        )
    if budget is not None and budget.cost == "packed" and not yaml.get("batch_flattening"):
        raise ConfigError(
            f'{settings.origin} has the cost "packed", and Axolotl pads these batches.',
            "Use sample_packing in place of dynamic_batching.",
        )
    if yaml.get("auto_find_batch_size") and (packs or budget is not None):
        raise ConfigError(
            f"{ORIGIN}: auto_find_batch_size lowers a batch size, and a budget of tokens has none.", "Leave it out."
        )


class Packing(NamedTuple):
    """Says how `sample_packing` shapes a micro-batch. Each row is one of the sampler's micro-batches."""

    rows: int
    tokens_per_row: int
    samples_per_row: int | None

    @classmethod
    def of(cls, yaml: Mapping[str, Any]) -> "Packing | None":
        """Read the packing from the config that Axolotl has completed."""
        if not yaml.get("sample_packing"):
            return None
        has_real_batches = yaml.get("multipack_real_batches")
        if has_real_batches is None:
            has_real_batches = not yaml.get("attn_supports_packing")
        rows = yaml["micro_batch_size"] if has_real_batches else 1
        tokens = yaml["micro_batch_size"] * yaml["sequence_len"]
        return cls(rows, tokens // rows, yaml.get("sample_packing_bin_size"))

    def applied_to(self, settings: Settings) -> Settings:
        budget = DynamicBatching(
            enabled=True,
            max_tokens=self.tokens_per_row,
            cost="packed",
            tight_epochs=True,
            max_batch_size=self.samples_per_row,
            pad_to_multiple_of=1,  # Axolotl fills its own rows to `sequence_len`, whatever it then pads them to
        )
        return settings.with_budget(budget)


def check_attention_keeps_samples_apart(yaml: Mapping[str, Any]) -> None:
    """Transformers' own attention goes by the positions, which begin anew with each sample."""
    attention = yaml.get("attn_implementation")
    if attention is not None and not yaml.get("attn_decontaminates_packing"):
        raise ConfigError(
            f"{ORIGIN}: attn_implementation is {show(attention)}, which lets packed samples attend to each other.",
            "Use sdpa, eager, flex_attention or flash_attention_2, or turn sample_packing off.",
        )
