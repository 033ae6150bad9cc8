"""Setting a DeepSpeed engine's accumulation. It imports no DeepSpeed, since Accelerate's adapter uses it too."""

from typing import Any


def set_accumulation(engine: Any, accumulation: int) -> None:
    # This calls the method of the engine's class, since our stand-in on the engine would move the sampler.
    stride = engine.train_micro_batch_size_per_gpu() * engine.dp_world_size
    type(engine).set_train_batch_size(engine, accumulation * stride)
