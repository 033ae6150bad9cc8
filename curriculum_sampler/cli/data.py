"""The flag `--data`: the run's files, which tell a command the sizes of the data and each sample's text."""

import argparse
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from curriculum_sampler.analysis.notices import UncountedText
from curriculum_sampler.analysis.readers.columns import Wanted
from curriculum_sampler.analysis.readers.csv_files import TableOptions
from curriculum_sampler.analysis.readers.records import open_corpus
from curriculum_sampler.analysis.samples import SampleReader
from curriculum_sampler.analysis.tokens import holds_ids, load_tokenizer, text_of, token_ids
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.windows.dataset import TokenWindows
from curriculum_sampler.windows.documents import TokenDocuments
from curriculum_sampler.windows.samples import TokenSamples


class Sample(NamedTuple):
    text: str
    file: str
    where: str  # in that file


def add_data_flags(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--data", action="extend", nargs="+", metavar="[SOURCE=]PATH", help=meaning)
    add_token_flags(parser)


def add_token_flags(parser: argparse.ArgumentParser) -> None:
    """The flag `--window` goes with these."""
    parser.add_argument("--documents", type=int, metavar="N", help="read token files as documents, in pieces up to N")
    parser.add_argument("--eos", type=int, metavar="ID", help="with --documents: the token that ends each")
    parser.add_argument("--dtype", help="of token files with no header, such as uint16")
    parser.add_argument("--overlap", type=int, metavar="N", help="with --window: further tokens in each (default: 0)")
    parser.add_argument("--split", type=float, metavar="SHARE", help="leave out what split(SHARE) holds out")


def _paths_by_source(given: list[str]) -> dict[str, list[str]]:
    """A path without a source's name goes by the empty one."""
    by_source: dict[str, list[str]] = {}
    for each in given:
        name, has_equals, path = each.partition("=")
        is_named = has_equals and "/" not in name and not Path(each).exists()
        by_source.setdefault(name if is_named else "", []).append(path if is_named else each)
    if "" in by_source and len(by_source) > 1:
        raise ConfigError(
            f"--data names a source for some paths, and none for {by_source[''][0]}.", "Name all or none."
        )
    return by_source


def token_samples(arguments: argparse.Namespace) -> TokenSamples | None:
    """Open the files of `--data`, if `--window` or `--documents` says that they hold tokens."""
    if arguments.data is None:
        return None
    by_source = _paths_by_source(arguments.data)
    return opened_as_tokens(by_source.get("") or by_source, arguments)


def opened_as_tokens(paths: Any, arguments: argparse.Namespace) -> TokenSamples | None:
    """Open the paths as token files, or give None where no flag says that they hold tokens."""
    data: TokenSamples
    if arguments.window is not None:
        _refuse_flags(arguments, ["documents", "eos"], "does not go with --window", "Leave one of the two out.")
        data = TokenWindows(paths, arguments.window, arguments.dtype, arguments.overlap or 0)
    elif arguments.documents is not None:
        _refuse_flags(arguments, ["overlap"], "does not go with --documents", "Leave one of the two out.")
        data = TokenDocuments(paths, arguments.documents, arguments.dtype, arguments.eos)
    else:
        flags = ["dtype", "overlap", "eos", "split"]
        _refuse_flags(arguments, flags, "is for token files", "Pass --window too, or --documents.")
        return None
    return data if arguments.split is None else data.split(arguments.split)[0]


def _refuse_flags(arguments: argparse.Namespace, names: list[str], why: str, remedy: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            raise ConfigError(f"--{name} {why}.", remedy)


def sizes_of(windows: TokenSamples | None) -> dict[str, Any]:
    return {} if windows is None else {"lengths": windows.lengths, "sources": windows.sources}


class Samples:
    """The samples of `--data`, as text."""

    def __init__(self, arguments: argparse.Namespace, windows: TokenSamples | None) -> None:
        self._arguments = arguments
        self._windows = windows
        self._tokenizer = None if arguments.tokenizer is None else load_tokenizer(arguments.tokenizer)

    def count(self) -> int:
        return sum(1 for _ in self._rows()) if self._windows is None else len(self._windows)

    def find(self, ids: Collection[int], size: int | None) -> dict[int, Sample]:
        """`size` is that of the run's data, if it is known. Other data would show the wrong texts."""
        found, count = self._from_rows(ids) if self._windows is None else self._from_windows(self._windows, ids)
        if count < (size or 0) or count <= max(ids, default=0):
            raise ConfigError(
                f"--data has {count:,} samples, and the run has {size or max(ids) + 1:,}{'' if size else ' or more'}.",
                "Give the files that it trained on, in the same order.",
            )
        return found

    def _from_windows(self, windows: TokenSamples, ids: Collection[int]) -> tuple[dict[int, Sample], int]:
        located = {sample: windows.where(sample) for sample in ids if 0 <= sample < len(windows)}
        found = {
            sample: Sample(self._text_of(windows[sample]), path, f"token {start}")
            for sample, (path, start) in located.items()
        }
        return found, len(windows)

    def _from_rows(self, ids: Collection[int]) -> tuple[dict[int, Sample], int]:
        found = {}
        readers: dict[Path, SampleReader] = {}
        count = 0
        for file, place, row in self._rows():
            if count in ids:
                readers[file.path] = readers.get(file.path) or SampleReader(file, UncountedText())
                unit = file.origin.rpartition(" ")[2]
                found[count] = Sample(self._text_of(readers[file.path](count, row)), str(file.path), f"{unit} {place}")
            count += 1
        return found, count

    def _rows(self) -> Iterator[tuple[Any, int, Any]]:
        arguments = self._arguments
        paths = [path for own in _paths_by_source(arguments.data).values() for path in own]
        table_options = TableOptions(arguments.quoting, arguments.header)
        corpus = open_corpus(
            paths, Wanted.of(arguments.column), arguments.file_format, arguments.encoding, table_options
        )
        for file in corpus.files:
            for place, row in file.rows():
                yield file, place, row

    def _text_of(self, record: Any) -> str:
        if not holds_ids(record):
            return text_of(record) if record is None or not isinstance(record, int | float | dict) else str(record)
        tokens = token_ids(record).tolist()
        if self._tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self._tokenizer.decode([token for token in tokens if token >= 0], skip_special_tokens=False))
