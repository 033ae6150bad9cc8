"""The binding by itself, and the floors. The matrix has it under each framework."""

import pickle
import re
from importlib import import_module

import pytest

from curriculum_sampler import CheckpointError, ConfigError, CurriculumLoader, CurriculumSampler
from curriculum_sampler.integrations.binding import FLOORS, Binding, require_floor

from support import ROOT, make, metric, take


def test_a_state_is_that_of_the_last_batch_trained_on():
    sampler, behind, trained = make({"a": metric()}), make(), []
    binding, batches = Binding(sampler, "a loop", trained=trained.__len__), iter(sampler)
    fetched = [binding.fetch(batches) for _ in range(5)]
    sampler.set_custom_curriculum_learning_schedule({})
    for batch in fetched[:3]:
        trained.append(batch)
        assert take(behind, 1) == [batch]
        assert binding.state_dict() == behind.state_dict() != sampler.state_dict()
    assert pickle.loads(pickle.dumps(binding)).state_dict() == sampler.state_dict()
    binding.rewind()
    assert [binding.fetch(batches) for _ in range(2)] == fetched[3:]
    sampler.skip(1)
    assert binding.state_dict() == sampler.state_dict()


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
        ("transformers", "4.57.5", lambda adapter, _: adapter.CurriculumTrainer()),
        ("lightning", "2.3.3", lambda _, package: use_lightning(package)),
        ("pytorch_lightning", "2.3.3", lambda _, package: use_lightning(package)),
    ],
)
def test_a_release_below_the_floor_is_refused_with_both_versions(name, older, use, monkeypatch):
    adapter = import_module(f"curriculum_sampler.integrations.{name}")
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
    for name, floor in FLOORS.items():
        assert f"{name}=={floor} " in (makefile + (ROOT / "constraints.txt").read_text()).replace("\n", " ")
        assert set(re.findall(f'"{name}>=(.*?)"', metadata)) == {floor.removesuffix(".0")}
        assert re.search(rf"\| {name} \| {floor} \|", page, re.IGNORECASE)


def test_a_refused_load_keeps_the_frameworks_steps(warned):
    sampler = make(accumulation=1)
    binding, own = Binding(sampler, "a loop"), sampler.cursor.shape
    binding.follow_batch(4, 3)
    with pytest.raises(CheckpointError, match="the seed"):
        binding.load(sampler, make(accumulation=1, seed=6).state_dict(), "here", own)
    assert (binding.follows_accumulation, warned()) == (True, [])
    assert take(pickle.loads(pickle.dumps(sampler))) == take(sampler) == take(make(accumulation=3))
