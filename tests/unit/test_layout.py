"""The shape of the package, as docs/architecture.md gives it."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

from support import ROOT

PACKAGE = ROOT / "curriculum_sampler"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def depths():
    """Each part's row in the table of modules. The package's own two files count to the first."""
    section = (ROOT / "docs" / "architecture.md").read_text().partition("## Modules")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)(?:/|\.py)`", cell) for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)]
    return {"__init__": 0, "__main__": 0} | {name: depth for depth, row in enumerate(rows) for name in row}


def part_of(path):
    return path.parts[0].removesuffix(".py")


def test_the_table_names_every_part():
    assert set(depths()) == set(map(part_of, TREES))


def test_imports_point_down():
    depth, upward = depths(), []
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0
                modules = [node.module]
            for package, target, *_ in ([*module.split("."), "__init__"] for module in modules):
                if package == "curriculum_sampler" and depth[target] < depth[part_of(path)]:
                    upward.append((str(path), target))
    assert upward == []


def test_no_module_imports_anothers_underscore_names():
    imports = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = [each.name for node in imports if node.module.startswith("curriculum_sampler") for each in node.names]
    assert "ConfigError" in ours
    assert [name for name in ours if re.fullmatch("_[^_].*", name)] == []


def test_no_modules_import_each_other_in_a_circle():
    imports = {module_of(path): imported_modules(tree) for path, tree in TREES.items() if path.stem != "__init__"}
    assert "curriculum_sampler.pool.pool" in imports["curriculum_sampler.pool.curriculum"]
    TopologicalSorter(imports).prepare()  # it raises on a circle, and names it


def module_of(path):
    return ".".join(["curriculum_sampler", *path.with_suffix("").parts])


def imported_modules(tree):
    return {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}


def test_unit_tests_mirror_the_package():
    unit = ROOT / "tests" / "unit"
    folders = {path.parent.relative_to(unit) for path in unit.rglob("test_*.py")}
    parts = {Path(path.parts[0]) for path in TREES if len(path.parts) > 1}
    assert folders <= {path.parent for path in TREES}
    assert parts - {Path("integrations")} <= {Path(folder.parts[0]) for folder in folders if folder.parts}


def test_no_run_has_left_files_among_the_fixtures():
    files = list((ROOT / "tests" / "fixtures").rglob("*"))
    assert len(files) > 100
    assert [path.name for path in files if path.suffix in (".cache", ".lock", ".partial")] == []
