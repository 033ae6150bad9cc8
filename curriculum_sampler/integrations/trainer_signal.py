"""The Trainer's `curriculum_signal`: what it reports to the adaptive metrics after each optimizer step."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from transformers import TrainerCallback

from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.sampler import CurriculumSampler

OneSignal: TypeAlias = Literal["loss"] | Callable[[int], Any]
Signal: TypeAlias = OneSignal | Mapping[str, OneSignal]


class SignalReporter(TrainerCallback):
    """It goes first among the callbacks, so that whichever of them saves, the step's report is in the state."""

    def __init__(self, signal: Signal) -> None:
        for each in signal.values() if isinstance(signal, Mapping) else [signal]:
            if each != "loss" and not callable(each):
                raise ConfigError(
                    f"curriculum_signal has {show(each)}.",
                    'Give "loss", a function of the step, or a dict with one of these per metric.',
                )
        self.signal, self.loss = signal, 0.0
        self._sampler: CurriculumSampler | None = None

    def check(self, sampler: CurriculumSampler) -> None:
        curriculum = sampler.cursor.curriculum
        names = self.signal if isinstance(self.signal, Mapping) else curriculum.adaptive
        if curriculum.metrics and (not names or any(name not in curriculum.adaptive for name in names)):
            raise ConfigError(
                f"curriculum_signal is {show(self.signal)}, and the config's adaptive metrics are "
                f"{list(curriculum.adaptive)}.",
                'Give it only for metrics whose schedule_type is "adaptive".',
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"]
        self._sampler = getattr(loader, "dl", loader).sampler

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.loss = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._sampler is None or not (adaptive := self._sampler.cursor.curriculum.adaptive):
            return
        if isinstance(self.signal, Mapping):
            values = {name: self._value(each, state.global_step) for name, each in self.signal.items()}
        elif not isinstance(values := self._value(self.signal, state.global_step), Mapping):
            values = dict.fromkeys(adaptive, values)
        self._sampler.report({name: value for name, value in values.items() if value is not None})

    def _value(self, signal: OneSignal, step: int) -> Any:
        return signal(step) if callable(signal) else self.loss
