"""Makes docs/api.md from the docstrings. `make api` runs this, and a test checks that the page is up to date."""

import inspect
import re

from release_record import FOR_ADAPTERS, resolve
from support import ROOT

PAGE = ROOT / "docs" / "api.md"
OPENING = """# API reference

This page is made from the docstrings, by `make api`. [The config's keys](config.md) have a page of their own.
Each name is within `curriculum_sampler`."""
SECTIONS = {
    "Sampling": ["CurriculumSampler", "CurriculumLoader", "TokenWindows", "TokenDocuments", "truncate", "reshape"],
    "Configs": ["one_pass", "sorted_pass", "balanced"],
    "Scoring": ["analyze", "analyze_files", "index_scores", "write_index"],
    "Looking at a run": ["plan", "batches", "inspect", "recover", "compare", "testing.assert_resumes"],
    "Frameworks": [
        "integrations.transformers.CurriculumTrainerMixin",
        "integrations.transformers.CurriculumTrainer",
        "integrations.trl.CurriculumGroupsMixin",
        "integrations.accelerate.prepare",
        "integrations.deepspeed.initialize",
        "integrations.deepspeed.attach",
        "integrations.dcp.load",
    ],
    "Errors": ["CurriculumError", "ConfigError", "CheckpointError", "IndexFileError", "AnalysisError"],
}
WITH_MEMBERS = ("CurriculumSampler", "CurriculumLoader", "TokenWindows", "TokenDocuments")
TABLE_HEADS = {"Args": "argument", "Returns": "key of the result"}


def call_of(name, value):
    """Without the types, which the tables put in words."""
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def as_table(paragraph):
    head, _, entries = paragraph.partition(":\n")
    rows = [f"| {TABLE_HEADS[head]} | meaning |", "| --- | --- |"]
    for entry in re.split(r"\n    (?=\S)", entries):
        names, _, meaning = " ".join(entry.split()).partition(": ")
        in_code = ", ".join(f"`{name}`" for name in names.split(", "))
        rows.append(f"| {in_code} | {meaning} |")
    return "\n".join(rows)


def paragraphs_of(value):
    for paragraph in inspect.cleandoc(value.__doc__).split("\n\n"):
        yield as_table(paragraph) if paragraph.startswith(("Args:", "Returns:")) else paragraph


def members_of(cls):
    shown = {
        name: value
        for name, value in vars(cls).items()
        if not name.startswith("_") and name not in FOR_ADAPTERS and value.__doc__
    }
    rows = [f"| `{name}` | {value.__doc__} |" for name, value in shown.items() if isinstance(value, property)]
    yield "\n".join(["| property | meaning |", "| --- | --- |", *rows])
    for name, value in shown.items():
        if inspect.isfunction(value):
            yield f"#### {call_of(name, value)}"
            yield from paragraphs_of(value)


def entry_of(dotted):
    value = resolve(f"curriculum_sampler.{dotted}")
    yield f"### {dotted}"
    if inspect.isfunction(value) or dotted in WITH_MEMBERS:
        yield call_of(value.__name__, value)
    yield from paragraphs_of(value)
    if dotted in WITH_MEMBERS:
        yield from members_of(value)


def page():
    parts = [OPENING]
    for heading, names in SECTIONS.items():
        parts.append(f"## {heading}")
        for dotted in names:
            parts.extend(entry_of(dotted))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
