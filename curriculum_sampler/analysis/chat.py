"""Conversations: their text, and their tokens under a chat template."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from curriculum_sampler.errors import AnalysisError, require, show

_SHAREGPT_KEYS, _SHAREGPT_ROLES = {"from": "role", "value": "content"}, {"human": "user", "gpt": "assistant"}
# Keys that hold what a message or a part of one says. Roles, ids and images are no text.
_SAID = ("reasoning_content", "thinking", "content", "text", "parts", "tool_calls", "function_call", "function")


def as_message(raw: Any) -> dict[str, Any]:
    if not isinstance(raw, dict) or not raw.keys() & {"role", *_SHAREGPT_KEYS, *_SAID}:
        raise AnalysisError(f"{show(raw)} is no chat message.", "Give each a role and a content, or choose a --column.")
    if raw.keys() & {"role", "content"}:
        return dict(raw)
    message = {_SHAREGPT_KEYS.get(key) or key: value for key, value in raw.items()}
    return message | {"role": _SHAREGPT_ROLES.get(str(message.get("role")), message.get("role"))}


def _said(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _said(item)
    elif isinstance(node, dict):
        for key in filter(node.__contains__, _SAID):
            yield from _said(node[key])
        if (arguments := node.get("arguments", node.get("input"))) is not None:  # a call of a tool
            compact = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"), default=float)
            yield from _said([node.get("name"), arguments if isinstance(arguments, str) else compact])
    elif node is not None and node != "":
        yield str(node)


def text_of_message(message: Mapping[str, Any]) -> str:
    return "\n".join(_said(message))


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    options: dict[str, Any] = field(default_factory=dict)  # for the template

    @cached_property
    def text(self) -> str:
        return "\n".join(_said(self.messages))

    def __len__(self) -> int:
        return len(self.text)


class ChatTemplate:
    """Transformers renders it, as it does for a trainer. It is loaded when the first chat comes."""

    def __init__(self, tokenizer: str) -> None:
        self._name = str(Path(tokenizer).parent) if Path(tokenizer).is_file() else tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        folder = Path(self._name)
        if folder.is_dir() and not (folder / "tokenizer_config.json").exists():
            return None
        transformers = require("transformers", "transformers", "A chat template")
        try:
            return transformers.AutoTokenizer.from_pretrained(self._name, trust_remote_code=False)
        except Exception as error:  # the hub and the tokenizer's files each fail in their own way
            raise AnalysisError(
                f"Cannot load the chat template of {self._name} ({str(error).strip().splitlines()[0]}).",
                "Give a tokenizer that Transformers loads.",
            ) from None

    @property
    def source(self) -> Any:
        """None if the tokenizer has no template."""
        return getattr(self._tokenizer, "chat_template", None)

    def tokens(self, chat: Chat) -> list[int]:
        messages, options = json.loads(json.dumps([chat.messages, chat.options], default=float))
        try:
            return self._apply(messages, options)
        except TypeError:  # a template for plain strings has met a null or a list of parts
            return self._apply([{"role": m.get("role"), "content": text_of_message(m)} for m in messages], options)

    def _apply(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> list[int]:
        return list(
            self._tokenizer.apply_chat_template(messages, tokenize=True, return_dict=True, **options)["input_ids"]
        )
