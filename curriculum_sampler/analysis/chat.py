"""Conversations: their text, and their tokens under a chat template."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from curriculum_sampler.errors import AnalysisError, require, show

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# Keys that hold what a message or a part of one says. Roles, ids and images are no text.
_SAID = ("reasoning_content", "thinking", "content", "text", "parts", "tool_calls", "function_call", "function")
# A turn holds both sides of an exchange, under one of these pairs of keys.
_TURNS = (("human", "assistant"), ("human", "gpt"), ("user", "assistant"), ("input", "output"))
# The items of OpenAI's Responses API that are no messages.
_RESPONSES_ITEMS = ("reasoning", "function_call", "function_call_output")
# The keys of a chat's item that are read, or that hold no text.
KNOWN_KEYS = frozenset({"role", "name", "summary", "arguments", *_SHAREGPT_KEYS, *_SAID}.union(*_TURNS))
_MEDIA = ("image", "audio", "video", "file")


def as_messages(raw: Any) -> list[dict[str, Any]]:
    """Give the messages in one item of a chat, which is a message or a turn."""
    keys = raw.keys() if isinstance(raw, dict) else set()
    if keys and "role" not in keys and raw.get("type") in _RESPONSES_ITEMS:
        return [_from_responses_item(raw)]
    if keys & {"role", "content"}:
        return [_with_usual_parts(raw)]
    for asks, answers in _TURNS:
        if keys >= {asks, answers}:
            said = {"system": raw.get("system"), "user": raw[asks], "assistant": raw[answers]}
            return [{"role": role, "content": content} for role, content in said.items() if content]
    if not keys & {*_SHAREGPT_KEYS, *_SAID}:
        raise AnalysisError(f"{show(raw)} is no chat message.", "Give each a role and a content, or choose a --column.")
    return [_with_usual_parts(_from_sharegpt(raw))]


def _from_responses_item(item: dict[str, Any]) -> dict[str, Any]:
    if item["type"] == "reasoning":
        thoughts = _said([item.get("summary"), item.get("content")])
        return {"role": "assistant", "content": "", "reasoning_content": "\n".join(thoughts)}
    if item["type"] == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments") or ""}
        return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    return {"role": "tool", "content": item.get("output")}


def _from_sharegpt(raw: dict[str, Any]) -> dict[str, Any]:
    message = {_SHAREGPT_KEYS.get(key, key): value for key, value in raw.items()}
    speaker = message.get("role")
    message["role"] = _SHAREGPT_ROLES.get(str(speaker), speaker)
    return message


def _with_usual_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    if not isinstance(content, list):
        return dict(message)
    return {**message, "content": [_usual_part(part) for part in content]}


def _usual_part(part: Any) -> Any:
    """Turn a part of the form {type, value} into text, as templates know it, unless its value names a file."""
    if not isinstance(part, dict) or part.get("value") is None or part.get("text") is not None:
        return part
    is_media = str(part.get("type")).startswith(_MEDIA)
    return part if is_media else {"type": "text", "text": part["value"]}


def _said(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _said(item)
    elif isinstance(node, dict):
        for key in _SAID:
            if key in node:
                yield from _said(node[key])
        arguments = node.get("arguments", node.get("input"))
        if arguments is not None:  # a call of a tool
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"), default=float)
            yield from _said([node.get("name"), arguments])
    elif node is not None and node != "":
        yield str(node)


def texts_in(value: Any) -> list[str]:
    """Give the texts in a text, a list of texts or a chat."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    if isinstance(value, dict):
        return list(_said(_from_sharegpt(value)))
    return []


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
    def jinja(self) -> Any:
        """The template as it is written, or None if the tokenizer has none."""
        return getattr(self._tokenizer, "chat_template", None)

    def tokens(self, chat: Chat) -> list[int]:
        messages, options = json.loads(json.dumps([chat.messages, chat.options], default=float))
        try:
            return self._apply(messages, options)
        except TypeError:  # a template for plain strings has met a null or a list of parts
            plain = [{"role": message.get("role"), "content": text_of_message(message)} for message in messages]
            return self._apply(plain, options)

    def _apply(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> list[int]:
        encoded = self._tokenizer.apply_chat_template(messages, tokenize=True, return_dict=True, **options)
        return list(encoded["input_ids"])
