"""The callback that every Trainer of `lightning.pytorch` gets through the package's entry point."""

from lightning.pytorch import Callback

from curriculum_sampler.integrations.lightning_hooks import RestoreLoaders


class CurriculumCallback(RestoreLoaders, Callback):
    """Pass it to the Trainer yourself only where this package is on the path without being installed."""
