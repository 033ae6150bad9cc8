"""Weighting the losses of one DeepSpeed engine, under the config's key `loss`."""

from functools import partial
from typing import Any

from curriculum_sampler.integrations.common.loss_scaling import LossScaler
from curriculum_sampler.integrations.deepspeed.loader import EngineLoader, is_pipeline


def scale_losses(engine: Any, loader: EngineLoader) -> None:
    """The engine is changed once, and only for a loader whose losses need it."""
    scaler = vars(engine).get("curriculum_loss_scaler")
    if scaler is None:
        scaler = LossScaler()
        if loader.binding.view.has_loss_to_scale:
            engine.curriculum_loss_scaler = scaler
            change = _scale_in_pipeline if is_pipeline(engine) else _scale_in_backward
            change(engine, scaler)
    loader.scaler = scaler


def _scale_in_backward(engine: Any, scaler: LossScaler) -> None:
    engines_step = engine.step

    def step(*args: Any, **kwargs: Any) -> Any:
        scaler.check_was_scaled()  # DeepSpeed also allows loss.backward()
        return engines_step(*args, **kwargs)

    engine.backward = partial(scaler.backward, engine.backward)
    engine.step = step


def _scale_in_pipeline(engine: Any, scaler: LossScaler) -> None:
    """The last stage reads each micro-batch just before it works out that one's loss."""
    if not engine.is_last_stage():
        return
    module = engine.module
    loss_function = module.loss_fn

    def in_training(loss: Any) -> Any:
        return scaler.scaled(loss) if module.training else loss

    if loss_function is None:  # the model's output is its loss
        module.register_forward_hook(lambda _module, _inputs, loss: in_training(loss))
    else:  # past `setattr`, which lets only a module replace a module
        vars(module)["loss_fn"] = lambda outputs, labels: in_training(loss_function(outputs, labels))
