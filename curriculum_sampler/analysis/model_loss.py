"""A causal language model's mean loss per token, as a difficulty."""

import os
from typing import Any

from curriculum_sampler.analysis.identity import data_digest
from curriculum_sampler.analysis.tokens import Tokenizer
from curriculum_sampler.errors import AnalysisError, require

# Bounds the logits of one forward pass, which take vocabulary x 4 bytes per token.
_TOKENS_PER_PASS = 2048


class ModelLoss:
    def __init__(self, name: str, tokenizer: Tokenizer, device: str | None) -> None:
        self._torch = torch = require("torch", "transformers", "--model")
        transformers = require("transformers", "transformers", "--model")
        if device is None:
            gpus = torch.cuda.device_count()
            device = f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % gpus}" if gpus else "cpu"
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False)
            weights = data_digest(dict(model.state_dict()))
            self._model = model.to(device).eval()
        except Exception as error:  # the hub, the model's files and the device each fail in their own way
            raise AnalysisError(
                f"Cannot load the model {name} on {device} ({str(error).strip().splitlines()[0]}).",
                "Give the hub name or folder of a causal language model.",
            ) from None
        self._tokenizer = tokenizer
        self._longest = min(getattr(model.config, "max_position_embeddings", _TOKENS_PER_PASS), _TOKENS_PER_PASS)
        self.identity = [weights, model.config.to_json_string(), self._longest]

    def __call__(self, records: list[Any]) -> list[float]:
        rows = [self._with_start(tokens.tolist())[: self._longest] for tokens in self._tokenizer(records)]
        losses = [0.0] * len(rows)
        waiting = sorted((place for place, row in enumerate(rows) if len(row) > 1), key=lambda place: -len(rows[place]))
        while waiting:  # rows of like length go together, to waste little on padding
            count = _TOKENS_PER_PASS // len(rows[waiting[0]])
            group, waiting = waiting[:count], waiting[count:]
            for place, loss in zip(group, self._losses([rows[place] for place in group]), strict=True):
                losses[place] = loss
        return losses

    def _with_start(self, tokens: list[int]) -> list[int]:
        """So that the first token is predicted too."""
        start = getattr(self._model.config, "bos_token_id", None)
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

    def _losses(self, rows: list[list[int]]) -> list[float]:
        torch = self._torch
        # Padding on the right needs no mask: a causal model never looks there.
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        tokens = tokens.to(self._model.device)
        with torch.inference_mode():
            logits = self._model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits
            return [
                torch.nn.functional.cross_entropy(scores[: len(row) - 1].float(), targets[1 : len(row)]).item()
                for row, scores, targets in zip(rows, logits, tokens, strict=True)
            ]
