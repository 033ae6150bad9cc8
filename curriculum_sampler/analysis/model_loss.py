"""A causal language model's mean loss per token, as a difficulty."""

import os
from typing import Any

from curriculum_sampler.analysis.tokens import Tokenizer
from curriculum_sampler.errors import AnalysisError, require
from curriculum_sampler.support.identity import data_digest

# Bounds the logits of one forward pass, which take vocabulary x 4 bytes per token.
_TOKENS_PER_PASS = 2048


class ModelLoss:
    def __init__(self, name: str, tokenizer: Tokenizer, device: str | None) -> None:
        self._torch = require("torch", "transformers", "--model")
        transformers = require("transformers", "transformers", "--model")
        if device is None:
            device = _default_device(self._torch.cuda.device_count())
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False)
            parameters = data_digest(dict(model.state_dict()))
            self._model = model.to(device).eval()
        except Exception as error:  # the hub, the model's files and the device each fail in their own way
            raise AnalysisError(
                f"Cannot load the model {name} on {device} ({str(error).strip().splitlines()[0]}).",
                "Give the hub name or folder of a causal language model.",
            ) from None
        self._tokenizer = tokenizer
        self._longest = min(getattr(model.config, "max_position_embeddings", _TOKENS_PER_PASS), _TOKENS_PER_PASS)
        self.identity = [parameters, model.config.to_json_string(), self._longest]

    def __call__(self, records: Any) -> list[float]:
        rows = [self._with_start(tokens.tolist())[: self._longest] for tokens in self._tokenizer(records)]
        self._check_known(rows)
        losses = [0.0] * len(rows)
        predictable = [place for place, row in enumerate(rows) if len(row) > 1]
        waiting = sorted(predictable, key=lambda place: len(rows[place]), reverse=True)
        while waiting:  # rows of like length go together, to waste little on padding
            longest = len(rows[waiting[0]])
            group = waiting[: _TOKENS_PER_PASS // longest]
            waiting = waiting[len(group) :]
            group_losses = self._losses([rows[place] for place in group])
            for place, loss in zip(group, group_losses, strict=True):
                losses[place] = loss
        return losses

    def _check_known(self, rows: list[list[int]]) -> None:
        """Refuse an id that the model does not know. On a GPU it would stop the device with no word of the cause."""
        vocabulary = self._model.get_input_embeddings().num_embeddings
        for row in rows:
            for token in (min(row, default=0), max(row, default=0)):
                if not 0 <= token < vocabulary:
                    raise ValueError(f"it has the token id {token}, and the model knows {vocabulary:,} tokens")

    def _with_start(self, tokens: list[int]) -> list[int]:
        """Put a start token first, so that the first token is predicted too."""
        start = getattr(self._model.config, "bos_token_id", None)
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

    def _losses(self, rows: list[list[int]]) -> list[float]:
        torch = self._torch
        # Padding on the right needs no mask: a causal model never looks there.
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        tokens = tokens.to(self._model.device)
        with torch.inference_mode():
            logits = self._model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits
            losses = []
            for row, row_logits, row_tokens in zip(rows, logits, tokens, strict=True):
                predictions = row_logits[: len(row) - 1].float()
                targets = row_tokens[1 : len(row)]
                losses.append(torch.nn.functional.cross_entropy(predictions, targets).item())
            return losses


def _default_device(gpus: int) -> str:
    if gpus == 0:
        return "cpu"
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    return f"cuda:{local_rank % gpus}"
