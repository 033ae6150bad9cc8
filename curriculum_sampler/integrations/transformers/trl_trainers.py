"""Every trainer that TRL ships, with how it takes its batches. It goes by names, so that it needs no TRL."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

from packaging.version import Version

from curriculum_sampler.errors import ConfigError

ROWS_PER_PAIR = 2


@dataclass(frozen=True)
class TrainerKind:
    """Says how one trainer differs from the Trainer.

    Args:
        takes: "micro-batches" as the Trainer does. Or one large batch several times over, which it generates for and
            splits by itself: that of "steps", or that of "generations" that may serve several steps.
        counter: For those two, the attribute in which it counts its micro-batches.
        sample_key: Where its loss is a mean over samples, an entry of a batch whose length goes with their number.
        rows_per_sample: In the batch that the model gets.
        token_term: Where its loss also has a mean over tokens, the entry of a batch that says which count.
        sums_gradients: Whether it calls `backward` by itself, on a loss that it has not divided by the accumulation.
    """

    takes: Literal["micro-batches", "steps", "generations"] = "micro-batches"
    counter: str = "_step"
    sample_key: str | None = None
    rows_per_sample: int = 1
    token_term: str | None = None
    sums_gradients: bool = False


_PAIRS = TrainerKind(sample_key="input_ids", rows_per_sample=ROWS_PER_PAIR)
_GENERATIONS = TrainerKind(takes="generations")
_STEPS = TrainerKind(takes="steps")

KINDS = {
    "SFTTrainer": TrainerKind(),
    "GKDTrainer": TrainerKind(),
    "DPOTrainer": _PAIRS,
    "RewardTrainer": _PAIRS,
    "KTOTrainer": TrainerKind(sample_key="input_ids"),
    "OnlineDPOTrainer": TrainerKind(sample_key="prompt", sums_gradients=True),  # up to TRL 1.20
    "CPOTrainer": TrainerKind(sample_key="chosen_labels", rows_per_sample=ROWS_PER_PAIR, token_term="chosen_labels"),
    "ORPOTrainer": TrainerKind(
        sample_key="chosen_labels", rows_per_sample=ROWS_PER_PAIR, token_term="chosen_attention_mask"
    ),
    "GRPOTrainer": _GENERATIONS,
    "GMPOTrainer": _GENERATIONS,
    "RLOOTrainer": _GENERATIONS,
    "SDFTTrainer": _GENERATIONS,
    "SDPOTrainer": _GENERATIONS,
    "DistillationTrainer": _STEPS,
    "ServerDistillationTrainer": _STEPS,
    "GOLDTrainer": _STEPS,
    "IWOPDTrainer": TrainerKind(takes="steps", counter="_buffer_step"),
}
# The trainers that need more than the floor of TRL.
LATER_FLOORS = dict.fromkeys(("DistillationTrainer", "SDFTTrainer"), "1.20.0")
ASYNCHRONOUS = ("AsyncGRPOTrainer", "HarnessAsyncGRPOTrainer", "AsyncDistillationTrainer")

# Each of these mixes the pairs of a micro-batch, so no factor per micro-batch gives the loss of the whole step.
_LOSSES_OVER_A_BATCH = ("aot", "aot_unpaired", "sft")


def trl_name(trainer: object) -> str | None:
    """Name the nearest of TRL's trainers that this one is made from."""
    for base in type(trainer).__mro__:
        if base.__module__.startswith("trl.") and not base.__name__.endswith("BaseTrainer"):
            return base.__name__
    return None


def kind_of(trainer: object) -> TrainerKind:
    name = trl_name(trainer)
    if name is None:
        return TrainerKind()
    if name in ASYNCHRONOUS:
        raise ConfigError(
            f"{name} trains on rollouts in the order in which a worker ends them, and drops stale ones, so no "
            "curriculum can decide its batches.",
            "Use CurriculumGRPOTrainer or CurriculumDistillationTrainer, or train it without a curriculum.",
        )
    if name not in KINDS:
        raise ConfigError(
            f"{name} is no trainer of TRL that this release knows, so it may not train on the curriculum's batches.",
            "Upgrade curriculum-sampler, or train it without a curriculum.",
        )
    if name in LATER_FLOORS and Version(version("trl")) < Version(LATER_FLOORS[name]):
        raise release_error(name)
    return KINDS[name]


def release_error(name: str) -> ConfigError:
    return ConfigError(
        f"trl is at {version('trl')}, and its {name} needs {LATER_FLOORS[name]} or later for a curriculum.",
        "Upgrade it, or use another trainer.",
    )


def check_uneven_batches(trainer: Any, has_budget: bool) -> None:
    for loss_type in getattr(trainer, "loss_types", []):
        if kind_of(trainer).sample_key is not None and loss_type in _LOSSES_OVER_A_BATCH:
            raise ConfigError(
                f"loss_type {loss_type!r} is no mean over pairs, so it needs micro-batches of one size.",
                'Use another loss, or batches of a fixed size with last_step "fill".',
            )
    if has_budget and _generates_its_rows(trainer):
        raise ConfigError(
            f"{trl_name(trainer)} generates the rows that it trains on, so dynamic_batching cannot know their lengths.",
            "Use batches of a fixed size.",
        )


def _generates_its_rows(trainer: Any) -> bool:
    if trl_name(trainer) == "GKDTrainer":
        return bool(trainer.lmbda > 0 or trainer.seq_kd)
    return trl_name(trainer) == "OnlineDPOTrainer"
