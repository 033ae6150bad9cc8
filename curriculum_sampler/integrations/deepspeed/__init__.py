"""The adapter for DeepSpeed's engine."""

from curriculum_sampler.integrations.deepspeed.engine import attach, initialize
from curriculum_sampler.integrations.deepspeed.loader import EngineLoader
from curriculum_sampler.integrations.deepspeed_sampler import DeepSpeedDataSampler

__all__ = ["DeepSpeedDataSampler", "EngineLoader", "attach", "initialize"]
