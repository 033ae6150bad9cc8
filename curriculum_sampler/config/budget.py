"""The keys of `dynamic_batching`: a budget of tokens per micro-batch."""

from fractions import Fraction
from typing import Any, Literal

from pydantic import StrictBool, model_validator

from curriculum_sampler.config.values import Count, Natural, OptionalPath, Section, refuse_missing_switch

MAX_TOKENS = 2**24
MAX_LOOKAHEAD = 2**20

ScalingMethod = Literal["linear", "sqrt", "none"]


class DynamicBatching(Section):
    enabled: bool = False
    max_tokens: Count | None = None
    cost: Literal["padded", "packed"] = "padded"
    pad_to_multiple_of: Count = 1
    too_long: Literal["error", "skip", "alone"] = "error"
    lookahead: Count | None = None
    tight_epochs: StrictBool | None = None  # by default, only under the "sorted" order
    metrics_path: OptionalPath = None
    min_batch_size: Natural = 1
    max_batch_size: Natural | None = None  # as in DeepSpeed, 0 is no limit
    lr_scaling_method: ScalingMethod | None = None
    sequence_picking_order: Literal["dataloader", "random", "seqlen"] = "dataloader"
    verbose: StrictBool = False

    @property
    def usable_tokens(self) -> int:
        """A padded batch costs a multiple of `pad_to_multiple_of`, so the rest of the budget is never used."""
        budget = self.max_tokens or 0
        return budget - budget % self.pad_to_multiple_of

    def scaled(self, fraction: Fraction) -> "DynamicBatching":
        max_tokens = max(self.pad_to_multiple_of, int((self.max_tokens or 0) * fraction))
        return self.model_copy(update={"max_tokens": max_tokens})

    @model_validator(mode="before")
    @classmethod
    def _as_deepspeed_reads_it(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        is_off = str(raw.get("enabled")).lower() in ("false", "0", "no", "off")
        if is_off:
            return {}  # its other keys may hold anything
        if str(raw.get("lr_scaling_method")).lower() == "none":
            return {**raw, "lr_scaling_method": "none"}
        return raw

    @model_validator(mode="after")
    def _check(self) -> "DynamicBatching":
        refuse_missing_switch(self, {"max_tokens"})
        if self.enabled and self.max_tokens is None:
            raise ValueError("max_tokens is missing.", "Give the most tokens that a micro-batch may cost.")
        for key, limit in (("max_tokens", MAX_TOKENS), ("lookahead", MAX_LOOKAHEAD)):
            value = getattr(self, key)
            if value is not None and value > limit:
                raise ValueError(f"{key} is {value}.", f"Give at most {limit:,}.")
        if self.enabled and not self.usable_tokens:
            raise ValueError(
                f"pad_to_multiple_of {self.pad_to_multiple_of} is above max_tokens {self.max_tokens}.",
                "Raise max_tokens.",
            )
        if self.max_batch_size and self.max_batch_size < self.min_batch_size:
            raise ValueError(
                f"min_batch_size {self.min_batch_size} is above max_batch_size {self.max_batch_size}.", "Lower it."
            )
        return self
