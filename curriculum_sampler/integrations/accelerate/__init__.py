"""The adapter for Accelerate."""

from curriculum_sampler.integrations.accelerate.loader import AcceleratedLoader, prepare

__all__ = ["AcceleratedLoader", "prepare"]
