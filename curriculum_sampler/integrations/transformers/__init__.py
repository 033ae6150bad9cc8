"""The adapter for the Trainer of Transformers."""

from curriculum_sampler.integrations.transformers.trainer import CurriculumTrainer, CurriculumTrainerMixin

__all__ = ["CurriculumTrainer", "CurriculumTrainerMixin"]
