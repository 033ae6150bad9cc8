"""The runs of a comparison: checking what `train` yields, and keeping each finished curve."""

import json
import numbers
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.report.compare.arms import ArmSampler
from curriculum_sampler.support.collective import gather_or_fail
from curriculum_sampler.support.files import PathLike, atomic_file, digest
from curriculum_sampler.support.identity import code_digest
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.ranks import process_group

Train: TypeAlias = Callable[[Any, int], Iterable[tuple[Any, Any]]]
Points: TypeAlias = list[list[float]]

_MOST_UNKNOWN_STEPS = 100_000


class Runs:
    """A run's file is named by its config and data, so another config finds none of them.

    The file holds digests of `train`, and of the values that a custom schedule gave. With others, it is not used.
    """

    def __init__(self, train: Train, folder: PathLike | None, version: str | None) -> None:
        self._train = train
        self._version = version
        self._folder = None if folder is None else Path(folder)
        self._finished: dict[str, dict[str, Any]] = {}  # each file's content, by its name
        self._train_digest = self._digest_of_train()
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise ConfigError(f"Cannot write to {folder}: {error.strerror}.", "Choose another folder.") from None
        if process_group() is not None:  # the ranks must find the same runs
            self._train_digest = gather_or_fail(lambda: self._train_digest, None, ConfigError, "failed")[0]

    def _digest_of_train(self) -> str:
        return code_digest(self._train) if self._version is None else digest(str(self._version))

    def curve(self, sampler: ArmSampler, seed: int) -> Points:
        shape = sampler.micro_batch_size, sampler.gradient_accumulation_steps, sampler.num_epochs, sampler.total_steps
        stem = f"{sampler.arm}, seed {seed}, {digest(sampler.state_dict(), shape)[:16]}"
        candidates = [] if self._folder is None else sorted(self._folder.glob(f"{stem}-*.json"))
        for path in candidates:
            content = self._kept(path, sampler)
            if content is not None:
                self._finished[path.name] = content
                return checked(content["curve"], str(path))

        points = checked(self._train(sampler, seed), f"In arm {sampler.arm!r}, seed {seed}")
        name = f"{stem}-{self._train_digest[:8]}.json"
        self._finished[name] = {"curve": points, "train": [self._train_digest], **_schedule_record(sampler)}
        if self._folder is not None:
            self._write(self._folder, name)
        return points

    def _kept(self, path: Path, sampler: ArmSampler) -> dict[str, Any] | None:
        """Read what an earlier call saved here, if it still holds."""
        try:
            content: dict[str, Any] = json.loads(path.read_bytes())
            checked(content["curve"], str(path))
            has_same_schedules = content["thresholds"] == _thresholds_digest(sampler, content["steps"])
            if has_same_schedules and self._train_digest in list(content["train"]):
                return content
            Messenger().info(f"{path} is from another train or custom schedule, so it is not used.")
        except (ValueError, KeyError, TypeError, ConfigError):
            Messenger().info(f"{path} is damaged, so that run is made again.")
        return None

    def _write(self, folder: Path, name: str) -> None:
        if Messenger().speaks:
            with atomic_file(folder / name) as file:
                file.write(json.dumps(self._finished[name]).encode())

    def close(self) -> None:
        """Training may have changed values that `train` uses, such as a log. It is still the same function."""
        if self._folder is None:
            return
        now = self._digest_of_train()
        for name, content in self._finished.items():
            content["train"] = sorted({*content["train"], now})
            self._write(self._folder, name)

    def rescue(self) -> str:
        """Save the finished runs after a failure, if no folder has them yet, and say where they are."""
        if not self._finished or not Messenger().speaks:
            return ""
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="curriculum-compare-"))
        self.close()
        return f"The finished runs are kept: go on with folder={str(self._folder)!r}."


def _schedule_record(sampler: ArmSampler) -> dict[str, Any]:
    steps = 0
    if sampler.cursor.curriculum.plan.functions:
        # A `train` that works on a copy leaves the sampler at its start, and may have run to its end.
        steps = sampler.curriculum_step or min(sampler.run.steps_left(), _MOST_UNKNOWN_STEPS)
    return {"steps": steps, "thresholds": _thresholds_digest(sampler, steps)}


def _thresholds_digest(sampler: ArmSampler, steps: int) -> str:
    return digest([sampler.cursor.curriculum.plan.difficulties(Reading.of_step(step)) for step in range(1, steps + 1)])


def checked(pairs: object, where: str) -> Points:
    if not isinstance(pairs, Iterable):
        raise ConfigError(f"{where}, train returned {show(pairs)}.", "Make it yield (cost, value) pairs.")
    points = list(_points(pairs, where))
    if not points:
        raise ConfigError(f"{where}, train yields nothing.", "Yield a (cost, value) pair at each validation.")
    last_cost, _ = points[-1]
    if not last_cost:
        raise ConfigError(f"{where}, every cost is 0.", "Yield the steps, tokens or seconds so far.")
    return points


def _points(pairs: Iterable[Any], where: str) -> Iterator[list[float]]:
    cost_so_far = 0.0
    for pair in pairs:
        try:
            cost, value = map(_as_scalar, pair)
        except (TypeError, ValueError, RuntimeError):
            cost = value = None
        if not isinstance(cost, numbers.Real) or not isinstance(value, numbers.Real):
            raise ConfigError(f"{where}, train yields {show(pair)}.", "Yield a pair of numbers: (cost, value).")
        if not (_fits_a_float(cost) and _fits_a_float(value)):
            raise ConfigError(
                f"{where}, train yields NaN or an infinity, or a number too large for a float: {show((cost, value))}.",
                "If the run has diverged, lower its learning rate, or return at that point.",
            )
        if float(cost) < cost_so_far:
            raise ConfigError(
                f"{where}, the cost falls from {cost_so_far:g} to {float(cost):g}.",
                "Yield the steps, tokens or seconds so far, in all.",
            )
        cost_so_far = float(cost)
        yield [cost_so_far, float(value)]


def _as_scalar(number: Any) -> Any:
    """The Python number in a tensor or an array."""
    return number.item() if hasattr(number, "item") else number


def _fits_a_float(number: Any) -> bool:
    """`math.isfinite` would fail on a huge integer."""
    return bool(abs(number) <= sys.float_info.max)
