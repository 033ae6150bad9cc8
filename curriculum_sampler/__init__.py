"""Curriculum sampling that resumes exactly: stop anywhere, resume anywhere, get the same batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from curriculum_sampler.config.presets import one_pass, sorted_pass
from curriculum_sampler.data.weights import balanced
from curriculum_sampler.errors import AnalysisError, CheckpointError, ConfigError, CurriculumError, IndexFileError
from curriculum_sampler.index.writer import write_index
from curriculum_sampler.lengths import reshape, truncate
from curriculum_sampler.sampler import CurriculumSampler

if TYPE_CHECKING:
    from curriculum_sampler.analysis.dataset import analyze
    from curriculum_sampler.analysis.files import analyze_files, index_scores
    from curriculum_sampler.loader import CurriculumLoader
    from curriculum_sampler.report.compare.comparison import compare
    from curriculum_sampler.report.inspection import inspect
    from curriculum_sampler.report.lookup import batches
    from curriculum_sampler.report.plan.planning import plan
    from curriculum_sampler.report.recovery import recover
    from curriculum_sampler.windows.dataset import TokenWindows
    from curriculum_sampler.windows.documents import TokenDocuments

__version__ = "0.3.0"

__all__ = [
    "AnalysisError",
    "CheckpointError",
    "ConfigError",
    "CurriculumError",
    "CurriculumLoader",
    "CurriculumSampler",
    "IndexFileError",
    "TokenDocuments",
    "TokenWindows",
    "analyze",
    "analyze_files",
    "balanced",
    "batches",
    "compare",
    "index_scores",
    "inspect",
    "one_pass",
    "plan",
    "recover",
    "reshape",
    "sorted_pass",
    "truncate",
    "write_index",
]

# Imported on first use: the loader needs torch, and most runs need none of the others.
_LAZY = {
    "CurriculumLoader": "loader",
    "TokenDocuments": "windows.documents",
    "TokenWindows": "windows.dataset",
    "analyze": "analysis.dataset",
    "analyze_files": "analysis.files",
    "index_scores": "analysis.files",
    "batches": "report.lookup",
    "compare": "report.compare.comparison",
    "inspect": "report.inspection",
    "plan": "report.plan.planning",
    "recover": "report.recovery",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
