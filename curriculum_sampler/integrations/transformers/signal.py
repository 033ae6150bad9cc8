"""The Trainer's `curriculum_signal`: what it reports to the adaptive metrics after each optimizer step."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from transformers import TrainerCallback

from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.integrations.common import SamplerView

OneSignal: TypeAlias = Literal["loss"] | Callable[[int], Any]
Signal: TypeAlias = OneSignal | Mapping[str, OneSignal]


class SignalReporter(TrainerCallback):
    """Reports each step's signal. It goes first among the callbacks, so that whichever saves has the report."""

    def __init__(self, signal: Signal) -> None:
        signals = signal.values() if isinstance(signal, Mapping) else [signal]
        for each in signals:
            if each != "loss" and not callable(each):
                raise ConfigError(
                    f"curriculum_signal has {show(each)}.",
                    'Give "loss", a function of the step, or a dict with one of these per metric.',
                )
        self.signal = signal
        self.loss = 0.0
        self._view: SamplerView | None = None

    def check(self, view: SamplerView) -> None:
        adaptive = view.adaptive_metrics
        names = set(self.signal if isinstance(self.signal, Mapping) else adaptive)
        is_heard = bool(names) and names.issubset(adaptive)
        if view.metric_names and not is_heard:
            raise ConfigError(
                f"curriculum_signal is {show(self.signal)}, and the config's adaptive metrics are {adaptive}.",
                'Give it only for metrics whose schedule_type is "adaptive".',
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"]
        self._view = SamplerView(getattr(loader, "dl", loader).sampler)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.loss = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._view is None or not self._view.adaptive_metrics:
            return
        values = self._by_metric(self._view.adaptive_metrics, state.global_step)
        self._view.sampler.report({name: value for name, value in values.items() if value is not None})

    def _by_metric(self, adaptive: list[str], step: int) -> Mapping[str, Any]:
        if isinstance(self.signal, Mapping):
            return {name: self._value(each, step) for name, each in self.signal.items()}
        value = self._value(self.signal, step)
        return value if isinstance(value, Mapping) else dict.fromkeys(adaptive, value)

    def _value(self, signal: OneSignal, step: int) -> Any:
        return signal(step) if callable(signal) else self.loss
