"""The keys of `dynamic_batching`: a budget of tokens per micro-batch."""

from typing import Any, Literal

from pydantic import StrictBool, model_validator

from curriculum_sampler.config.values import Count, Natural, OptionalPath, Section

MAX_TOKENS = 2**24
MAX_LOOKAHEAD = 2**20


class DynamicBatching(Section):
    enabled: bool = False
    max_tokens: Count | None = None
    cost: Literal["padded", "packed"] = "padded"
    pad_to_multiple_of: Count = 1
    too_long: Literal["error", "skip", "alone"] = "error"
    lookahead: Count | None = None
    metrics_path: OptionalPath = None
    min_batch_size: Natural = 1
    max_batch_size: Natural | None = None  # as in DeepSpeed, 0 is no limit
    lr_scaling_method: Literal["linear", "sqrt", "none"] | None = None
    sequence_picking_order: Literal["dataloader", "random", "seqlen"] = "dataloader"
    verbose: StrictBool = False

    @property
    def usable_tokens(self) -> int:
        """A padded batch costs a multiple of `pad_to_multiple_of`, so the rest of the budget is never used."""
        return (self.max_tokens or 0) // self.pad_to_multiple_of * self.pad_to_multiple_of

    @model_validator(mode="before")
    @classmethod
    def _as_deepspeed_reads_it(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        if str(raw.get("enabled", False)).lower() in ("false", "0", "no", "off"):
            # Its other keys may hold anything. With no flag at all, a budget is kept as a sign, for a warning.
            return {"max_tokens": 1} if "max_tokens" in raw and "enabled" not in raw else {}
        is_none = str(raw.get("lr_scaling_method")).lower() == "none"
        return {**raw, "lr_scaling_method": "none"} if is_none else raw

    @model_validator(mode="after")
    def _check(self) -> "DynamicBatching":
        if self.enabled and self.max_tokens is None:
            raise ValueError("max_tokens is missing.", "Give the most tokens that a micro-batch may cost.")
        for key, limit in (("max_tokens", MAX_TOKENS), ("lookahead", MAX_LOOKAHEAD)):
            if (getattr(self, key) or 0) > limit:
                raise ValueError(f"{key} is {getattr(self, key)}.", f"Give at most {limit:,}.")
        if self.enabled and not self.usable_tokens:
            raise ValueError(
                f"pad_to_multiple_of {self.pad_to_multiple_of} is above max_tokens {self.max_tokens}.",
                "Raise max_tokens.",
            )
        if 0 < (self.max_batch_size or 0) < self.min_batch_size:
            raise ValueError(
                f"min_batch_size {self.min_batch_size} is above max_batch_size {self.max_batch_size}.", "Lower it."
            )
        return self
