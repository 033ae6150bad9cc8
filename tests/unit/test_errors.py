import ast
import pickle
from importlib.util import find_spec
from pathlib import Path

import pytest

import curriculum_sampler
from curriculum_sampler import CheckpointError, ConfigError, CurriculumSampler
from curriculum_sampler.errors import Wording, require, speaking

from support import ROOT, config, make, metric, python


@pytest.mark.slow
def test_every_error_is_raised_with_a_remedy():
    kinds = {name for name in curriculum_sampler.__all__ if name.endswith("Error")}
    calls = [
        (path.name, node.lineno, len(node.args))
        for path in (ROOT / "curriculum_sampler").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in kinds
    ]
    assert len(calls) > 100
    assert [call for call in calls if call[2] != 2] == []


def test_cause_and_remedy_survive_a_trip_between_processes():
    with pytest.raises(CheckpointError) as caught:
        make(seed=5).load_state_dict(make().state_dict())
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.cause.endswith("5 here.")
    assert error.remedy.startswith("To go on regardless")
    assert str(error) == f"{error.cause} {error.remedy}" == str(caught.value)


def test_a_remedy_has_the_innermost_wording():
    with (
        pytest.raises(CheckpointError) as caught,
        speaking(Wording(load_not_strictly="outer")),
        speaking(Wording(load_not_strictly="inner")),
    ):
        make(seed=5).load_state_dict(make().state_dict())
    assert "To go on regardless, inner," in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_missing_extra_keeps_what_an_import_error_has():
    with pytest.raises(ImportError) as caught, speaking(Wording()):
        require("no_such_package", "plot", "A picture")
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.name == "no_such_package"
    assert error.msg == caught.value.msg == str(caught.value)


def test_a_config_fault_has_both():
    with pytest.raises(ConfigError) as caught:
        CurriculumSampler(config({"a": metric(low=101)}), 60, 4)
    assert caught.value.cause.endswith("min_difficulty 101 is above max_difficulty 100.")
    assert caught.value.remedy == "Lower it."


def test_a_message_alone_is_still_an_error():
    assert (str(ConfigError("mine")), ConfigError("mine").args, str(ConfigError())) == ("mine", ("mine",), "")


def test_a_path_with_a_full_stop_is_not_cut_short(tmp_path):
    (tmp_path / "v1. final.json").write_text('{"seed": 1}')
    with pytest.raises(ConfigError, match=r"v1\. final\.json has no batch size\. Pass --global-batch-size"):
        curriculum_sampler.plan(tmp_path / "v1. final.json", num_samples=8)


def test_an_adapter_without_its_framework_names_the_extra(tmp_path):
    """In a Python that has only the package's own dependencies."""
    for name in (
        "numpy",
        "pydantic",
        "pydantic_core",
        "annotated_types",
        "typing_extensions",
        "typing_inspection",
        "hjson",
        "xxhash",
        "tqdm",
        "packaging",
    ):
        origin = Path(find_spec(name).origin)
        origin = origin.parent if origin.stem == "__init__" else origin
        (tmp_path / origin.name).symlink_to(origin)
    extras = {name: name for name in ("accelerate", "deepspeed", "transformers", "trl", "lightning")}
    extras |= {"pytorch_lightning": "lightning", "dcp": "torch"}
    script = f"""
for name in {list(extras)}:
    try:
        __import__("curriculum_sampler.integrations." + name, fromlist=["*"])
    except ModuleNotFoundError as error:
        print(error.remedy.split("'")[1])
"""
    assert python("-S", "-c", script, PYTHONPATH=f"{tmp_path}:{ROOT}").stdout.split() == list(extras.values())


def test_escape_codes_reach_no_terminal(tmp_path, command, warned):
    file = tmp_path / "\x1b[2Jdata.txt"
    file.write_text("a b\n\nc\n")
    command("analyze", file, "--metric", "seqlen", "--output", tmp_path / "out")
    with pytest.raises(ConfigError) as refusal:
        CurriculumSampler(tmp_path / "\x1b[2Jconfig.json", 9, 3)
    for message in (*warned(), str(refusal.value)):
        assert "\x1b" not in message and r"\x1b[2J" in message
    assert len(warned()) == 1
