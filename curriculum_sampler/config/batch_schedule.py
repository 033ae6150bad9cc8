"""The key `batch_schedule`: the global batch from each mark on, as a list or as Megatron's string."""

from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator

from curriculum_sampler.config.marks import StepOrZero, are_rising, short_number
from curriculum_sampler.config.values import Count, Section

MAX_BATCH_STAGES = 1000
_FORM = 'Give pairs of TOKENS:SIZE, as in "0:256 500M:512 2B:1024".'


class BatchStage(Section):
    from_step: StepOrZero
    batch_size: Count


class _Pair(NamedTuple):
    tokens: int
    size: int


def _listed(raw: Any) -> Any:
    if not isinstance(raw, str):
        return raw
    pairs = sorted(map(_pair, raw.replace(",", " ").split()))
    if not pairs:
        raise ValueError(_FORM)
    if pairs[0].tokens:
        raise ValueError(f'Begin with the first size, as in "0:{pairs[0].size}".')
    if len({pair.tokens for pair in pairs}) < len(pairs):
        raise ValueError("Give each number of tokens once.")
    return [{"from_step": f"{pair.tokens} tokens", "batch_size": pair.size} for pair in pairs]


def _pair(text: str) -> _Pair:
    written_tokens, _, written_size = text.partition(":")
    tokens = short_number(written_tokens)
    size = short_number(written_size)
    if tokens is None or not size or size.denominator > 1:
        raise ValueError(f"{text[:40]!r} is not understood. {_FORM}")
    return _Pair(int(tokens), int(size))


def _checked(stages: list[BatchStage]) -> list[BatchStage]:
    if not 1 <= len(stages) <= MAX_BATCH_STAGES:
        raise ValueError(f"Give 1 to {MAX_BATCH_STAGES:,} sizes.")
    if not are_rising([stage.from_step for stage in stages], strictly=True):
        raise ValueError("Give the sizes in the order of their from_step.")
    return stages


BatchSchedule = Annotated[list[BatchStage], BeforeValidator(_listed), AfterValidator(_checked)]
