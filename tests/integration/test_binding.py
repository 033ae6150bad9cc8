"""The binding by itself, and the floors. The matrix has it under each framework."""

import ast
import pickle
import re
import subprocess
import sys
from importlib import import_module

import pytest

from curriculum_sampler import CheckpointError, ConfigError, CurriculumLoader, CurriculumSampler
from curriculum_sampler.integrations.common import FLOORS, Binding, require_floor

from support import ROOT, adaptive, make, metric, take

ADAPTERS = ROOT / "curriculum_sampler" / "integrations"
INNER_PACKAGES = ("curriculum_sampler.stream", "curriculum_sampler.pool")
# The ways from a sampler, or from a position, to what is inside.
INNER_NAMES = {"cursor", "batcher", "order", "feedback", "curriculum", "plan"}


def reaches_inside(code):
    """The imports and attributes by which this code goes past the binding."""
    found = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            found += [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Import):
            found += [each.name for each in node.names]
        elif isinstance(node, ast.Attribute):
            found.append(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr":
            found.append(str(getattr(node.args[1], "value", "")))
        elif isinstance(node, ast.Call) and ast.unparse(node).endswith(".bind()"):
            found.append("cursor")
    return [name for name in found if name in INNER_NAMES or name.startswith(INNER_PACKAGES)]


@pytest.mark.parametrize(
    "code",
    [
        "loader.sampler.cursor",
        "sampler.bind().shape",
        "binding.progress.position.batcher",
        "getattr(position, 'order')",
        "from curriculum_sampler.stream.position import Position",
        "from curriculum_sampler import pool",
        "import curriculum_sampler.pool.layout",
    ],
)
def test_a_way_past_the_binding_is_noticed(code):
    assert reaches_inside(code)


def test_the_binding_is_the_adapters_only_door():
    files = [path for path in ADAPTERS.rglob("*.py") if path.parent != ADAPTERS / "common"]
    assert ADAPTERS / "transformers" / "trainer.py" in files
    found = {path.name: reaches_inside(path.read_text()) for path in files}
    assert {name: ways for name, ways in found.items() if ways} == {}


def test_the_binding_knows_no_framework():
    code = "import sys, curriculum_sampler.integrations.common; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "curriculum_sampler.sampler" in modules
    assert set(modules).isdisjoint({"torch", *FLOORS})


def behind_wrappers(sampler, count):
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            return iter(self.inner)

    for _ in range(count):
        sampler = Wrapper(sampler)
    return sampler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch deletes a half-made iterator
@pytest.mark.parametrize("wrappers", [0, 30])
def test_a_loader_that_reads_ahead_is_seen_behind_any_number_of_wrappers(wrappers):
    from torch.utils.data import DataLoader

    sampler = behind_wrappers(make({"a": adaptive()}, accumulation=1), wrappers)
    with pytest.raises(ConfigError, match="reads 4 batches ahead"):
        iter(DataLoader(range(60), batch_sampler=sampler, num_workers=1, prefetch_factor=4))


def test_a_sampler_inside_a_dataset_is_not_taken_for_its_loaders():
    from torch.utils.data import DataLoader, IterableDataset

    class Batches(IterableDataset):
        def __iter__(self):
            return iter(make({"a": adaptive()}, accumulation=1))

    loader = DataLoader(Batches(), batch_size=None, num_workers=1, prefetch_factor=4, multiprocessing_context="fork")
    assert list(loader) == list(Batches())


def test_a_state_is_that_of_the_last_batch_trained_on():
    sampler, behind, trained = make({"a": metric()}), make(), []
    binding, batches = Binding(sampler, "a loop", trained=trained.__len__), iter(sampler)
    fetched = [binding.progress.fetch(batches) for _ in range(5)]
    sampler.set_custom_curriculum_learning_schedule({})
    for batch in fetched[:3]:
        trained.append(batch)
        assert take(behind, 1) == [batch]
        assert binding.progress.state_dict() == behind.state_dict() != sampler.state_dict()
    assert pickle.loads(pickle.dumps(binding)).progress.state_dict() == sampler.state_dict()
    binding.progress.rewind()
    assert [binding.progress.fetch(batches) for _ in range(2)] == fetched[3:]
    sampler.skip(1)
    assert binding.progress.state_dict() == sampler.state_dict()


def test_a_change_inside_a_step_waits_for_its_end(warned):
    sampler = make()
    binding = Binding(sampler, "a loop")
    for count, size in ((1, 8), (1, 12)):
        take(sampler, count)
        binding.follow_batch(4, 3)
        assert sampler.global_batch_size == size
    assert take(pickle.loads(pickle.dumps(sampler))) == take(sampler)
    assert warned() == []


def test_a_refused_load_keeps_the_frameworks_seed():
    sampler = CurriculumSampler(None, 60, 4)
    binding = Binding(sampler, "a loop")
    binding.follow_seed(5)
    with pytest.raises(CheckpointError, match="61 in the checkpoint"):
        binding.load(sampler, CurriculumSampler(None, 61, 4, seed=6).state_dict(), "here")
    assert take(sampler, 20) == take(CurriculumSampler(None, 60, 4, seed=5), 20)


def use_lightning(package):
    module = type(
        "Module", (package.LightningModule,), {"training_step": lambda *_: None, "configure_optimizers": lambda _: None}
    )
    package.Trainer(logger=False, enable_checkpointing=False).fit(module(), CurriculumLoader(range(60), make()))


@pytest.mark.parametrize(
    ("name", "older", "use"),
    [
        ("accelerate", "1.8.1", lambda adapter, _: adapter.prepare(None, None)),
        ("deepspeed", "0.16.8+abc", lambda adapter, _: adapter.initialize()),
        ("transformers.trainer", "4.57.5", lambda adapter, _: adapter.CurriculumTrainer()),
        ("lightning", "2.3.3", lambda _, package: use_lightning(package)),
        ("pytorch_lightning", "2.3.3", lambda _, package: use_lightning(package)),
    ],
)
def test_a_release_below_the_floor_is_refused_with_both_versions(name, older, use, monkeypatch):
    adapter = import_module(f"curriculum_sampler.integrations.{name}")
    name = name.partition(".")[0]
    package, floor = getattr(adapter, name, None) or import_module(name), FLOORS[name.removeprefix("pytorch_")]
    monkeypatch.setattr(package, "__version__", f"{floor}.dev0")
    require_floor(package)
    monkeypatch.setattr(package, "__version__", older)
    with pytest.raises(ConfigError, match=f"{name} is at {re.escape(older)}.*{floor} or later"):
        use(adapter, package)


def test_the_floors_are_the_same_everywhere():
    makefile, metadata, page = (
        (ROOT / name).read_text() for name in ("Makefile", "pyproject.toml", "docs/frameworks.md")
    )
    pins = [
        (ROOT / name).read_text() for name in ("constraints.txt", "tests/with_axolotl/0.19.0/requirements-no-deps.txt")
    ]
    for name, floor in FLOORS.items():
        assert f"{name}=={floor}" in " ".join([makefile, *pins]).split()
        assert set(re.findall(f'"{name}>=(.*?)[,"]', metadata)) == {floor.removesuffix(".0")}
        assert re.search(rf"\| {name} \| {floor} \|", page, re.IGNORECASE)


def test_a_refused_load_keeps_the_frameworks_steps(warned):
    sampler = make(accumulation=1)
    binding = Binding(sampler, "a loop")
    binding.follow_batch(4, 3)
    with pytest.raises(CheckpointError, match="the seed"):
        binding.load(sampler, make(accumulation=1, seed=6).state_dict(), "here")
    assert warned() == []
    assert take(pickle.loads(pickle.dumps(sampler))) == take(sampler) == take(make(accumulation=3))
