"""Indexes from data files: by built-in metrics, or from scores computed elsewhere."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from curriculum_sampler.analysis import text_metrics
from curriculum_sampler.analysis.built_in import checked_names
from curriculum_sampler.analysis.chat import Chat
from curriculum_sampler.analysis.model_loss import ModelLoss
from curriculum_sampler.analysis.readers.columns import Wanted
from curriculum_sampler.analysis.readers.csv_files import TableOptions
from curriculum_sampler.analysis.readers.paths import listed
from curriculum_sampler.analysis.readers.records import open_corpus, records_of
from curriculum_sampler.analysis.run import read_chunk, start_run
from curriculum_sampler.analysis.samples import sample_chunks
from curriculum_sampler.analysis.score_files import ScoreColumn, gap_filler, joined_scores, read_npy
from curriculum_sampler.analysis.scoring import Chunk, Metric, Scorer
from curriculum_sampler.analysis.tokens import Rarity, TokenCounter, Tokenizer, composed, holds_ids, text_of, token_ids
from curriculum_sampler.errors import ConfigError, whole_number
from curriculum_sampler.index.writer import check_replaceable, index_folder, write_index
from curriculum_sampler.support.files import Array, PathLike, digest
from curriculum_sampler.support.limits import MAX_SAMPLES
from curriculum_sampler.support.messages import Messenger

_BATCH_SIZE = 256
_MODEL_BATCH_SIZE = 32
_MODEL_CHUNK_RECORDS = 512  # a model is slow, so a killed run should lose few
_SCORES_BATCH_SIZE = 4096


@dataclass(frozen=True)
class _EachRecord:
    of_text: Callable[[str], float]
    of_ids: Callable[[Array], float] | None = None

    def __call__(self, records: list[Any]) -> list[float]:
        return [self._score(record) for record in records]

    def _score(self, record: Any) -> float:
        if self.of_ids is not None and holds_ids(record):
            return self.of_ids(token_ids(record))
        return self.of_text(composed(text_of(record)))


_TEXT_METRICS: dict[str, Metric] = {
    "compression": _EachRecord(text_metrics.compression_ratio, text_metrics.compression_ratio_of_ids),
    "mtld": _EachRecord(text_metrics.mtld, text_metrics.mtld_of_ids),
    "flesch": _EachRecord(text_metrics.flesch_difficulty),
}


def analyze_files(
    data: PathLike | Sequence[PathLike],
    metrics: Sequence[str],
    output_dir: PathLike,
    *,
    column: str | Sequence[str] | None = None,
    tokenizer: str | None = None,
    model: str | None = None,
    device: str | None = None,
    file_format: str | None = None,
    encoding: str | None = None,
    num_workers: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    distributed: bool = True,
    quoting: bool | None = None,
    header: bool = True,
) -> dict[str, Path]:
    """Score files with built-in metrics, and return each index's folder. This is `curriculum-sampler analyze`.

    Args:
        data: A path, a glob or a list of those.
        metrics: Names of built-in metrics, such as "seqlen".
        output_dir: It gets a folder for each metric.
        column: The column or columns to score. By default, a usual form of text or chat is looked for.
        tokenizer: A hub name or a folder. Without one, tokens are the model's, or else words.
        model, device: For the metric `loss`: a causal language model, and where it runs.
        file_format, encoding: By default, the format goes by the file's name, and text is UTF-8 or has a BOM.
        quoting, header: For a CSV or TSV: whether quotes enclose fields, and whether the first line has names.
        num_workers: Processes that read and score.
        overwrite, progress, distributed: As for `analyze`.
    """
    names = checked_names(metrics, model, num_workers)
    corpus = open_corpus(data, Wanted.of(column), file_format, encoding, TableOptions(quoting, header))
    with start_run(names, output_dir, num_workers, overwrite, progress, distributed) as run:
        tokens = Tokenizer(tokenizer or model)
        if column is None and corpus.columns:
            Messenger().info(f"Scoring the columns {corpus.columns}.")
        functions = dict(_TEXT_METRICS)
        functions["seqlen"] = tokens.lengths
        identities: list[object] = [names, tokens.identity]
        word_metrics = _counting_words(names, tokens)

        def chunks(**limits: int) -> Iterator[Chunk]:
            return (_with_template(chunk, tokens) for chunk in sample_chunks(corpus, word_metrics, **limits))

        if model is not None:
            loss = ModelLoss(model, tokens, device)
            functions["loss"] = loss
            identities.append(loss.identity)
        if "voc" in names:
            settings = digest("counts", tokens.identity)
            counted = run.process(TokenCounter(tokens), settings, chunks(), "Counting tokens", None)
            rarity = Rarity(tokens, map(read_chunk, counted))
            functions["voc"] = rarity
            identities.append(rarity.identity)
        chosen = {name: functions[name] for name in names}
        scorer = Scorer(records_of, chosen, _MODEL_BATCH_SIZE if model else _BATCH_SIZE)
        to_score = chunks(most_records=_MODEL_CHUNK_RECORDS) if model else chunks()
        return run.publish(run.process(scorer, digest(identities), to_score, "Scoring", None))


def _counting_words(names: Sequence[str], tokens: Tokenizer) -> list[str]:
    """Give the metrics that split text into words themselves."""
    counting = ["mtld", "flesch"]
    if tokens.identity is None:
        counting += ["seqlen", "voc"]
    return [name for name in names if name in counting]


def _with_template(chunk: Chunk, tokens: Tokenizer) -> Chunk:
    """A chunk of chats names its template, so that its scores are not kept for a run under another."""
    if tokens.template is None or not any(isinstance(record, Chat) for record in chunk.records or ()):
        return chunk
    if not tokens.template.jinja:
        Messenger().warn_once("The tokenizer has no chat template, so a chat's tokens are those of its text alone.")
    return replace(chunk, template=tokens.template.jinja)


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
    labels: Sequence[str] | None = None,
    missing: str | None = None,
    easy: str = "low",
    id_column: str | None = None,
    data: PathLike | Sequence[PathLike] | None = None,
    num_samples: int | None = None,
    quoting: bool | None = None,
    header: bool = True,
) -> Path:
    """`curriculum-sampler index`: index an `.npy` file or a column of scores, and return the index's folder.

    Args:
        labels: The names that the column holds, from easy to hard. The lowest score is 0.
        missing: "easiest" or "hardest": a gap gets the score of that end, which `easy` tells.
        id_column: Says which sample a score is for: by its row number, or by the same column of the files `data`.
        num_samples: The dataset's size, where its last row numbers may have no score.
    """
    paths = listed(scores)
    fill = gap_filler(missing, easy)
    if isinstance(labels, str):
        labels = labels.split(",")
    if labels and easy == "high":
        labels = labels[::-1]
    if num_samples is not None:
        num_samples = whole_number("--num-samples", num_samples, 1, MAX_SAMPLES)
    if id_column is None and (data is not None or num_samples is not None):
        raise ConfigError("--data and --num-samples are for a join.", "Pass --id-column too, or leave them out.")
    if len(paths) == 1 and Path(paths[0]).suffix.lower() == ".npy":
        if labels is not None or id_column is not None:
            raise ConfigError(f"{paths[0]} is one array of scores.", "Leave --labels and --id-column out.")
        return write_index(read_npy(Path(paths[0]), name, fill), output_dir, name, overwrite=overwrite)
    columns = ["score" if column is None else column]
    if id_column is not None:
        columns.append(id_column)
    table_options = TableOptions(quoting, header)
    corpus = open_corpus(paths, Wanted.of(columns), file_format, encoding, table_options)
    score_column = ScoreColumn(corpus, labels, fill)
    if id_column is not None:
        check_replaceable(index_folder(output_dir, name), overwrite)
        dataset = None if data is None else open_corpus(data, Wanted.of(id_column), None, encoding, table_options)
        joined = joined_scores(score_column, dataset, num_samples)
        return write_index(joined, output_dir, name, overwrite=overwrite)
    with start_run([name], output_dir, 0, overwrite, progress, distributed=False) as run:
        scorer = Scorer(records_of, {name: list}, _SCORES_BATCH_SIZE)
        files = run.process(scorer, digest("scores"), score_column.chunks(), "Reading", None)
        return run.publish(files)[name]
