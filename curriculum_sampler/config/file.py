"""Reading a config file the way DeepSpeed does: hjson, with duplicate keys refused."""

import codecs
from pathlib import Path
from typing import Any

import hjson

from curriculum_sampler.config.paths import anchored
from curriculum_sampler.errors import ConfigError, show

MAX_CONFIG_BYTES = 2**20


def read_config_file(path: Path) -> dict[str, Any]:
    text = _read_text(path)

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise ConfigError(f"{path}: duplicate key {show(key)}.", "Keep one of the two.")
            result[key] = value
        return result

    try:
        config = hjson.loads(text, object_pairs_hook=without_duplicates)
    except hjson.HjsonDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON or Hjson ({error.msg}).", "Fix it.") from None
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not valid JSON or Hjson ({error}).",
            "Look for an unclosed comment, quote or bracket, or an outsize number.",
        ) from None
    if not isinstance(config, dict) or not config:
        raise ConfigError(f"{path} holds no settings.", "Give a DeepSpeed config or its data_efficiency section.")
    return anchored(config, path)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"Cannot read the config {path}: {reason}.", "Check the path.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes for a config.", "Check the path.")
    is_utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf_16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}).", "Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is binary or UTF-16 without a BOM.", "Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
