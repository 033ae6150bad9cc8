import ast

from support import ROOT

PACKAGE = ROOT / "curriculum_sampler"
# From the top down. A module may import from its own layer and those below.
LAYERS = [
    ["__init__", "__main__", "cli", "integrations"],
    ["analysis", "report"],
    ["loader", "sampler", "lengths", "seeding"],
    ["stream", "checkpoint"],
    ["curriculum", "clusters", "intersection", "filters", "orders"],
    ["config", "schedule", "index"],
    ["cache", "collective", "dataset", "messages", "process", "progress", "storage"],
    ["errors"],
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def nodes():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(PACKAGE), node


def test_imports_point_down():
    upward = []
    for path, node in nodes():
        modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            modules = [node.module]
        for package, target, *_ in ([*module.split("."), "__init__"] for module in modules):
            if package == "curriculum_sampler" and DEPTH[target] < DEPTH[path.parts[0].removesuffix(".py")]:
                upward.append((str(path), target))
    assert upward == []


def test_the_architecture_page_names_every_part():
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert [name for name in DEPTH if not name.startswith("__") and f"`{name}" not in page] == []
