"""Joining a batch of pieces into one row, with the keys of Transformers' `DataCollatorWithFlattening`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from curriculum_sampler.errors import ConfigError, require
from curriculum_sampler.windows.samples import IGNORED_LABEL


@dataclass(frozen=True)
class RowCollator:
    pad_to: int | None
    max_length: int  # of a piece
    padding_token: int
    key: str | None  # under which items hold their tokens
    flash_attention: bool

    def __call__(self, items: Sequence[Any]) -> dict[str, Any]:
        torch = require("torch", "torch", "The collator")
        pieces = [item if self.key is None else item[self.key] for item in items]
        real_tokens = sum(map(len, pieces))
        padding = 0 if self.pad_to is None else self.pad_to - real_tokens
        if padding < 0:
            raise ConfigError(
                f"A batch has {real_tokens:,} tokens, and pad_to is {self.pad_to:,}.",
                'Give the sampler a budget of that many max_tokens, with the cost "packed".',
            )
        tokens = np.concatenate([*pieces, np.full(padding, self.padding_token)], dtype=np.int64)
        # Padding is in pieces too, so that no position is beyond those that the model knows.
        padding_starts = np.arange(real_tokens, len(tokens), self.max_length)
        starts = np.append(np.cumsum([0, *map(len, pieces[:-1])]), padding_starts)
        lengths = np.diff(starts, append=len(tokens))
        positions = np.arange(len(tokens)) - starts.repeat(lengths)
        labels = np.where(positions == 0, IGNORED_LABEL, tokens)
        labels[real_tokens:] = IGNORED_LABEL

        rows = {"input_ids": tokens, "labels": labels, "position_ids": positions}
        batch = {name: torch.from_numpy(row[None]) for name, row in rows.items()}
        if self.flash_attention:
            edges = torch.tensor([*starts.tolist(), len(tokens)], dtype=torch.int32)
            longest = int(lengths.max())
            batch |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
        return batch
