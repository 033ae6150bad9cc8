"""The callback that every Trainer of `pytorch_lightning` gets through the package's entry point."""

from pytorch_lightning import Callback

from curriculum_sampler.integrations.lightning_hooks import RestoreLoaders


class CurriculumCallback(RestoreLoaders, Callback):
    """Pass it to the Trainer yourself only where this package is on the path without being installed."""
