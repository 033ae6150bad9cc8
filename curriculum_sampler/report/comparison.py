"""The path under which `compare` was released."""

from curriculum_sampler.report.compare.comparison import compare

__all__ = ["compare"]
