"""The path under which `plan` was released."""

from curriculum_sampler.report.plan.planning import plan

__all__ = ["plan"]
