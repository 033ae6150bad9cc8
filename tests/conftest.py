import logging
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from curriculum_sampler.cli import main
from curriculum_sampler.support import messages

from support import DEEPSPEED_MADE, TOO_SHORT

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer
os.environ["OMP_NUM_THREADS"] = "1"  # two workers share the cores
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setattr(messages, "_already_said", set())
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def warned(caplog):
    """A function that gives the warnings logged so far. Most runs here are too short, so it leaves that one out."""
    caplog.set_level(logging.INFO, "curriculum_sampler")
    return lambda short=False: [
        r.message
        for r in caplog.records
        if r.name == "curriculum_sampler" and r.levelno >= logging.WARNING and (short or TOO_SHORT not in r.message)
    ]


@pytest.fixture
def noted(caplog):
    """A function that gives the messages so far that are no warnings."""
    caplog.set_level(logging.INFO, "curriculum_sampler")
    return lambda: [r.message for r in caplog.records if r.name == "curriculum_sampler" and r.levelno == logging.INFO]


@pytest.fixture
def made(tmp_path, monkeypatch):
    """A copy of DeepSpeed's files, as the working directory."""
    folder = shutil.copytree(DEEPSPEED_MADE, tmp_path / "made")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def command(capsys):
    """Runs the command line in this process. Gives what it printed, or its one-line error."""

    def run(*arguments, code=0):
        assert main([str(argument) for argument in arguments]) == code, capsys.readouterr()
        printed = capsys.readouterr()
        if code and not printed.out:
            assert printed.err.startswith("error: ")
            assert printed.err.count("\n") == 1
            return printed.err
        return printed.out

    return run
