"""The names of the built-in metrics, and what each needs."""

from collections.abc import Sequence

from curriculum_sampler.errors import ConfigError, show, suggest

METRICS = {
    "seqlen": "sequence length: tokens, or words without a tokenizer",
    "voc": "vocabulary rarity: the sum of -log p(token)",
    "compression": "compression ratio: compressed size over original size",
    "mtld": "lexical diversity (MTLD)",
    "flesch": "Flesch reading ease, negated",
    "loss": "a language model's mean loss per token",
}


def checked_names(metrics: Sequence[str], model: str | None, num_workers: int) -> list[str]:
    names = [metrics] if isinstance(metrics, str) else list(dict.fromkeys(metrics))
    for name in names or [""]:
        if name not in METRICS:
            raise ConfigError(f"There is no built-in metric {show(name)}.", suggest(name, METRICS))
    if ("loss" in names) != (model is not None):
        raise ConfigError("--metric loss and --model go together.", "Give both or neither.")
    if model is not None and num_workers:
        raise ConfigError(
            "A model cannot be shared with workers.", "Leave --num-workers out; for more GPUs use torchrun."
        )
    return names
