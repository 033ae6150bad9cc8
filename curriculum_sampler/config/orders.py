"""The orders that a config can name, and what each promises. Code asks for a promise, never for a name."""

from typing import NamedTuple


class OrderKind(NamedTuple):
    name: str
    is_in_deepspeed_configs: bool = False  # a config with only DeepSpeed's keys may run in it
    gives_unseen_first: bool = False  # no sample repeats while an admitted one is unseen
    is_sorted: bool = False  # the scores decide each sample's place, and no schedule moves
    is_deepspeeds: bool = False  # it gives DeepSpeed's own batches, so it takes nothing that DeepSpeed lacks
    learns_from_results: bool = False  # what was reported of a sample decides when it comes again

    @property
    def may_run_ahead(self) -> bool:
        """Tell whether its thresholds may be those of a later step, when too few unseen samples are admitted."""
        return self.gives_unseen_first or self.learns_from_results

    def stands_in_for(self, other: "OrderKind") -> bool:
        """Tell whether a checkpoint in this order may go on in it under a config that names the other."""
        return self == other or (self.is_in_deepspeed_configs and other.is_in_deepspeed_configs)


KEYED = OrderKind("keyed", is_in_deepspeed_configs=True)
ONCE = OrderKind("once", gives_unseen_first=True)
DEEPSPEED = OrderKind("deepspeed", is_in_deepspeed_configs=True, is_deepspeeds=True)
SORTED = OrderKind("sorted", gives_unseen_first=True, is_sorted=True)
BY_RESULTS = OrderKind("results", learns_from_results=True)  # `sample_results` turns it on

ORDERS = {order.name: order for order in (KEYED, ONCE, DEEPSPEED, SORTED)}
SAVED_ORDERS = {**ORDERS, BY_RESULTS.name: BY_RESULTS}
