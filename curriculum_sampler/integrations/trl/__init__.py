"""The adapter for TRL's trainers."""

from curriculum_sampler.integrations.trl.trainers import (
    CurriculumDistillationTrainer,
    CurriculumDPOTrainer,
    CurriculumGroupsMixin,
    CurriculumGRPOTrainer,
    CurriculumRewardTrainer,
    CurriculumRLOOTrainer,
    CurriculumSFTTrainer,
)

__all__ = [
    "CurriculumDPOTrainer",
    "CurriculumDistillationTrainer",
    "CurriculumGRPOTrainer",
    "CurriculumGroupsMixin",
    "CurriculumRLOOTrainer",
    "CurriculumRewardTrainer",
    "CurriculumSFTTrainer",
]
