"""The keys that repair a run: `skip` and `exclude`."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator

from curriculum_sampler.config.values import Count, Section, plain_path, whole

MAX_SKIPPED_STEPS = 100_000  # each is drawn


class Skip(Section):
    at_step: Count
    steps: Count


def _checked_skips(skips: list[Skip]) -> list[Skip]:
    if len({skip.at_step for skip in skips}) < len(skips):
        raise ValueError("Give each at_step once.")
    if sum(skip.steps for skip in skips) > MAX_SKIPPED_STEPS:
        raise ValueError(f"Skip at most {MAX_SKIPPED_STEPS:,} steps in all.")
    return skips


def _ids_or_path(raw: Any) -> list[int] | str | None:
    if raw is None or isinstance(raw, str | os.PathLike):
        return plain_path(raw)
    ids = raw.tolist() if hasattr(raw, "tolist") else raw
    if not isinstance(ids, list | tuple | set | frozenset | range):
        raise ValueError("Give a list of ids, or the path of a file of them.")
    return [each if type(each) is int else _whole_id(each) for each in ids]


def _whole_id(raw: object) -> int:
    try:
        return whole(raw, 0)
    except ValueError:
        raise ValueError(f"It holds {raw!r:.40}. Give the samples' numbers in the dataset, without quotes.") from None


Skips = Annotated[list[Skip], AfterValidator(_checked_skips)]
Exclude = Annotated[list[int] | str | None, PlainValidator(_ids_or_path)]
