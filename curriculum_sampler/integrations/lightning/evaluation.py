"""Defines what Lightning iterates in place of a validation, test or prediction loader that has our sampler."""

from collections.abc import Iterator
from typing import Any

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.integrations.common import Binding
from curriculum_sampler.integrations.lightning.loader import as_curriculum_loader, follow_placement
from curriculum_sampler.sampler import CurriculumSampler


class EvaluationLoader:
    """Every evaluation gets the same epoch, even after a sanity check that took only a part of it."""

    def __init__(self, trainer: Any, given: Any, sampler: CurriculumSampler) -> None:
        self._loader = as_curriculum_loader(given, sampler)
        self.dataset = self._loader.dataset
        self.curriculum_sampler = sampler  # Lightning would take a `sampler` for that of a DataLoader
        self._binding = Binding(sampler, "Lightning")
        follow_placement(trainer, self._binding)
        self._start = self._binding.view.fetched

    def __len__(self) -> int:
        self.go_back()
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self.go_back()
        return iter(self._loader)

    def go_back(self) -> None:
        self._binding.progress.return_to(self._start)


def evaluation_provider(trainer: Any, stage: str) -> Any:
    """Give what Lightning asks for the evaluation loaders of this stage."""
    loops = {"fit": trainer.fit_loop.epoch_loop.val_loop, "validate": trainer.validate_loop}
    loops |= {"test": trainer.test_loop, "predict": trainer.predict_loop}
    return next(loop._data_source for name, loop in loops.items() if name == stage)


def shared_sampler_error() -> ConfigError:
    return ConfigError(
        "A validation loader has the training loader's sampler, so validating would move the training on.",
        "Give it a sampler of its own, or use a plain DataLoader.",
    )
