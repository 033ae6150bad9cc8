"""The package's exceptions, and the wording that their messages share."""

import difflib
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast


class CurriculumError(Exception):
    """Base of every error that bad input can cause. Its message is its `cause` and then its `remedy`."""

    def __init__(self, cause: object = "", remedy: "str | Callable[[Wording], str]" = "") -> None:
        self.cause = str(cause)
        self.remedy = remedy(OWN_WORDING) if callable(remedy) else remedy
        self._given_remedy = remedy  # a function, where it names keywords that an adapter may have its own for
        super().__init__(self._message())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as any exception, but with text in place of a remedy's function."""
        kind, arguments, attributes = cast(tuple[Any, ...], super().__reduce__())
        return kind, arguments, {**attributes, "_given_remedy": self.remedy}

    def _message(self) -> str:
        message = f"{self.cause} {self.remedy}" if self.remedy else self.cause
        return "\n".join(map(printable, message.split("\n")))


class ConfigError(CurriculumError):
    """A setting or an argument is wrong."""


class PastLastEpochError(ConfigError):
    """An iteration began after the last of the run's `num_epochs`."""


class IndexFileError(CurriculumError):
    """An index, or the scores given in its place, cannot be used or written."""


class CheckpointError(CurriculumError):
    """A saved state is damaged or belongs to another run."""


class AnalysisError(CurriculumError):
    """A dataset cannot be read or scored."""


class MissingExtraError(CurriculumError, ModuleNotFoundError):
    """An optional dependency is not installed."""


@dataclass(frozen=True)
class Wording:
    """Says how a remedy names what the user can do. An adapter or a command has its own keywords for some of these."""

    scores_keyword: str = "scores"
    lengths_keyword: str = "lengths"
    sources_keyword: str = "sources"
    strict_keyword: str = "strict"
    epochs_keyword: str = "num_epochs"
    load_not_strictly: str = "load with strict=False"
    load_allowing: str = "load with allow_changes="  # a set of changes follows
    start_from_weights: str = ""  # a sentence on beginning a new run from a checkpoint's model, if there is a way
    give_run_length: str = "Set total_steps or num_epochs"
    give_schedules: str = "Call set_custom_curriculum_learning_schedule({schedules}) before the first batch"
    give_feedback: str = "Call sampler.report at each step"


USE_ANOTHER = "Use another checkpoint."
OWN_WORDING = Wording()
# Where a framework calls `load_state_dict`, nobody can pass it a keyword.
LOADED_FOR_YOU = Wording(
    load_not_strictly="make the sampler with strict=False", load_allowing="make the sampler with allow_changes="
)


@contextmanager
def speaking(wording: Wording) -> Iterator[None]:
    """Word the remedy of an error that comes out of here. The innermost wording stays."""
    try:
        yield
    except CurriculumError as error:
        if callable(error._given_remedy):
            error.remedy = error._given_remedy(wording)
            error._given_remedy = error.remedy
            error.args = (error._message(),)
        raise


def about_file(name: object, error: CheckpointError) -> CheckpointError:
    return CheckpointError(f"{name}: {error.cause}", error._given_remedy)


def override_remedy(wording: Wording) -> str:
    """Word the remedy for a state that is refused."""
    go_on = f"To go on regardless, {wording.load_not_strictly}, which keeps the step and the generator"
    return f"{wording.start_from_weights} {go_on} and starts new passes, so samples may be repeated or lost.".lstrip()


def mismatch_error(differences: list[str]) -> CheckpointError:
    cause = f"The sampler state is from another run, so the batches would differ: {'; '.join(differences)}."
    return CheckpointError(cause, override_remedy)


def damaged(fault: str) -> CheckpointError:
    return CheckpointError(f"The sampler state is damaged: {fault}.", USE_ANOTHER)


def stop_iteration_error(culprit: str) -> CurriculumError:
    """Make the error for a StopIteration from users' code, which a loop would take for the end of the data."""
    return CurriculumError(
        f"{culprit} raised StopIteration, which would end the epoch early and in silence.",
        "Look there for next() on an iterator that has run out, and raise another error.",
    )


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def show(value: object) -> str:
    """A value for a message: quoted, on one line, and short whatever its size."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def printable(text: str) -> str:
    """Users' text on one line, with no control character that a terminal would obey or XML would refuse."""
    return "".join(char if char.isprintable() else _escaped(char) for char in text)


def _escaped(char: str) -> str:
    return ascii(char).strip("'")


def suggest(word: object, choices: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest right spelling, else all of them."""
    known = list(choices)
    nearest = difflib.get_close_matches(str(word)[:200].lower(), known, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Use one of: {', '.join(known)}."


def whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    """An argument as a Python int, or an error that names it."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not lowest <= number <= highest:
        raise ConfigError(f"{name} is {show(value)}.", f"Give a whole number from {lowest} to {highest:,}.")
    return number


@contextmanager
def needing(extra: str, purpose: str = "This adapter") -> Iterator[None]:
    """Wrap the import of an optional dependency, to say how to get it."""
    try:
        yield
    except ImportError as error:
        package = (error.name or extra).partition(".")[0]
        missing = MissingExtraError(
            f"{purpose} needs {package} ({error}).",
            f'Install the {extra!r} extra: run `pip install ".[{extra}]"` in a clone of curriculum-sampler.',
        )
        missing.name = error.name
        raise missing from error


def require(module: str, extra: str, purpose: str) -> Any:
    with needing(extra, purpose):
        return import_module(module)
