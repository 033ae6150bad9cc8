"""The callback that every Trainer of `lightning.pytorch` gets through the package's entry point."""

from curriculum_sampler.errors import needing

with needing("lightning"):
    from lightning.pytorch import Callback
    from lightning.pytorch.utilities.combined_loader import CombinedLoader

from curriculum_sampler.integrations.lightning.hooks import FollowTrainer


class CurriculumCallback(FollowTrainer, Callback):
    """Pass it to the Trainer yourself only where this package is on the path without being installed."""

    combined_loader = CombinedLoader
