"""Indexes from data files: by built-in metrics, or from scores computed elsewhere."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.analysis import text_metrics
from curriculum_sampler.analysis.model_loss import ModelLoss
from curriculum_sampler.analysis.records import open_corpus, records_of
from curriculum_sampler.analysis.run import read_chunk, start_run
from curriculum_sampler.analysis.scoring import Metric, Scorer
from curriculum_sampler.analysis.tokens import Rarity, TokenCounter, Tokenizer, composed, text_of
from curriculum_sampler.errors import AnalysisError, ConfigError, IndexFileError, show, suggest
from curriculum_sampler.index.scores import checked_scores
from curriculum_sampler.index.writer import write_index
from curriculum_sampler.support.files import PathLike, digest

METRICS = {
    "seqlen": "sequence length: tokens, or words without a tokenizer",
    "voc": "vocabulary rarity: the sum of -log p(token)",
    "compression": "compression ratio: compressed size over original size",
    "mtld": "lexical diversity (MTLD)",
    "flesch": "Flesch reading ease, negated",
    "loss": "a language model's mean loss per token",
}
_TEXT_METRICS = {
    "compression": text_metrics.compression_ratio,
    "mtld": text_metrics.mtld,
    "flesch": text_metrics.flesch_difficulty,
}
_BATCH_SIZE = 256
_NUMBER = re.compile(r"[-+]?(?:(\d+)|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan)", re.IGNORECASE)


@dataclass(frozen=True)
class _EachText:
    score: Callable[[str], float]

    def __call__(self, records: list[Any]) -> list[float]:
        return [self.score(composed(text_of(record))) for record in records]


def analyze_files(
    data: PathLike | Sequence[PathLike],
    metrics: Sequence[str],
    output_dir: PathLike,
    *,
    column: str | None = None,
    tokenizer: str | None = None,
    model: str | None = None,
    device: str | None = None,
    file_format: str | None = None,
    encoding: str | None = None,
    num_workers: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    distributed: bool = True,
) -> dict[str, Path]:
    """`curriculum-sampler analyze`: score files with built-in metrics, and return each index's folder."""
    names = list(dict.fromkeys([metrics] if isinstance(metrics, str) else metrics))
    for name in names or [""]:
        if name not in METRICS:
            raise ConfigError(f"There is no built-in metric {show(name)}.", suggest(name, METRICS))
    if ("loss" in names) != (model is not None):
        raise ConfigError("--metric loss and --model go together.", "Give both or neither.")
    if model is not None and num_workers:
        raise ConfigError(
            "A model cannot be shared with workers.", "Leave --num-workers out; for more GPUs use torchrun."
        )
    corpus = open_corpus(data, ("text", "input_ids") if column is None else (column,), file_format, encoding)
    with start_run(names, output_dir, num_workers, overwrite, progress, distributed) as run:
        tokens = Tokenizer(tokenizer or model)
        functions: dict[str, Metric] = {name: _EachText(score) for name, score in _TEXT_METRICS.items()}
        functions["seqlen"] = tokens.lengths
        identities: list[object] = [names, tokens.identity]
        if model is not None:
            functions["loss"] = loss = ModelLoss(model, tokens, device)
            identities.append(loss.identity)
        if "voc" in names:
            counter = TokenCounter(tokens)
            files = run.process(counter, digest("counts", tokens.identity), corpus.chunks(), "Counting tokens", None)
            functions["voc"] = rarity = Rarity(tokens, map(read_chunk, files))
            identities.append(rarity.identity)
        scorer = Scorer(records_of, {name: functions[name] for name in names}, 32 if model else _BATCH_SIZE)
        chunks = corpus.chunks(most_records=512) if model else corpus.chunks()
        return run.publish(run.process(scorer, digest(identities), chunks, "Scoring", None))


def index_scores(
    scores: PathLike | Sequence[PathLike],
    output_dir: PathLike,
    name: str,
    *,
    column: str | None = None,
    file_format: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """`curriculum-sampler index`: index an `.npy` file or a column of numbers, and return the index's folder."""
    paths = [Path(scores)] if not isinstance(scores, Sequence) or isinstance(scores, str) else list(map(Path, scores))
    if len(paths) == 1 and paths[0].suffix.lower() == ".npy":
        return write_index(_read_npy(paths[0], name), output_dir, name, overwrite=overwrite)
    corpus = open_corpus(paths, ("score" if column is None else column,), file_format, encoding)
    with start_run([name], output_dir, 0, overwrite, progress, distributed=False) as run:
        scorer = Scorer(records_of, {name: _parse_numbers}, batch_size=4096)
        return run.publish(run.process(scorer, digest("scores"), corpus.chunks(2**16), "Reading", None))[name]


def _read_npy(path: Path, name: str) -> Any:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy's header parser raises many kinds
        raise AnalysisError(f"Cannot read {path} ({error}).", "Save an array of numbers with numpy.save.") from None
    try:
        return checked_scores(array, name)
    except IndexFileError as error:
        raise AnalysisError(f"{path}: {error.cause}", error.remedy) from None


def _parse_numbers(records: list[Any]) -> list[int | float]:
    return [_parse_number(record) for record in records]


def _parse_number(record: Any) -> int | float:
    if isinstance(record, int | float):
        return record
    if isinstance(record, str | Decimal) and (match := _NUMBER.fullmatch(str(record).strip())):
        return int(match[0]) if match[1] else float(match[0])
    raise ValueError(f"{show(record)} is not a number. Write it with a decimal point, and no separators or units")
