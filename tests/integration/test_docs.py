"""The code in the README, the docs and the examples, run as a reader would run it."""

import ast
import inspect
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

import curriculum_sampler

import api_page
import compatibility_page
from ranks import free_port
from support import (
    ROOT,
    adaptive,
    config,
    environment,
    flat,
    python,
    scores,
    with_budget,
    with_mixture,
    with_sampling_keys,
)

PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```" in page.read_text()]
# Set-up, and what the tests and benchmarks are themselves run by.
NOT_RUN = ("make ", "pip ")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """Shell blocks first, then the Python blocks as one script, in an empty folder but for the examples they run."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = environment(PATH=path, GLOO_SOCKET_IFNAME="lo", PET_MASTER_PORT=str(free_port()))
    for block in blocks(page, "bash"):
        script = "\n".join(line for line in block.splitlines() if not line.startswith(NOT_RUN))
        done = subprocess.run(["bash", "-ec", script], env=variables, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stderr[-4000:]
        if "train_deepspeed" in script:
            steps = re.findall(r"^step (\d+)", done.stdout, re.MULTILINE)
            assert steps == [str(step) for step in range(1, 11) for _ in range(2)]
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    python("page.py")


def test_links_lead_somewhere():
    assert len(PAGES) >= 7
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text()):
            name, _, anchor = target.partition("#")
            path = page.parent / name if name else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


def test_the_api_reference_is_that_of_the_docstrings():
    assert api_page.PAGE.read_text() == api_page.page(), "Run `make api`."
    assert set(curriculum_sampler.__all__) <= set(flat(api_page.SECTIONS.values()))


def test_the_page_of_options_is_that_of_the_tests():
    assert compatibility_page.PAGE.read_text() == compatibility_page.page(), "Run `make api`."
    assert "| the same" not in compatibility_page.page()


def test_each_message_in_troubleshooting_is_one_of_ours():
    source = "".join(path.read_text() for path in (ROOT / "curriculum_sampler").rglob("*.py"))
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    assert len(messages) >= 10 and [message for message in messages if message not in source] == []


def test_the_api_reference_has_each_argument_of_the_sampler_and_each_key_of_a_plan():
    explained = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (.*?) \|", api_page.page(), re.MULTILINE))))
    assert set(inspect.signature(curriculum_sampler.CurriculumSampler).parameters) <= explained
    data = {"num_samples": 60, "scores": {"a": scores("a")}, "lengths": scores("lengths")}
    in_tokens = with_sampling_keys(with_mixture(config()), total_tokens="2K", batch_schedule="0:2 1K:4")
    plans = [
        curriculum_sampler.plan(with_budget(config({"a": adaptive()})), world_size=1, **data),
        curriculum_sampler.plan(in_tokens, sources={"x": 30, "y": 30}, **data),
    ]
    assert set(flat(plans)) <= explained


def test_the_demo():
    assert "Final weights: bit-identical" in python(ROOT / "examples" / "demo.py").stdout


def test_the_mixture_example():
    printed = python(ROOT / "examples" / "mixture.py").stdout
    assert "step 500: web 20%, code 40%, math 40%; the best 20% of each" in printed


def test_the_staged_example_trains_on_what_its_config_says():
    example = runpy.run_path(ROOT / "examples" / "staged_text.py")
    sources = example["read_sources"]()
    steps = example["train"](sources).given
    assert max(len(batch) * max(map(len, batch)) for batch in steps) <= 1024
    prose = set(sources["prose"])
    for first in [*range(129), *range(149, 281)]:
        texts = flat(steps[first : first + 20])
        share = sum(len(text) for text in texts if text in prose) / sum(map(len, texts))
        assert share == pytest.approx(0.8 if first < 149 else 0.2, abs=0.05)
    for texts in map(set, sources.values()):
        bar = sorted(map(example["variety"], texts), reverse=True)[math.ceil(len(texts) / 4) - 1]
        early, late = ([text for text in flat(part) if text in texts] for part in (steps[:240], steps[240:]))
        assert min(map(example["variety"], early)) < bar <= min(map(example["variety"], late))
        unseen_best = {text for text in texts if example["variety"](text) >= bar} - set(early)
        assert len(unseen_best & set(late)) == min(len(unseen_best), len(late))


def test_the_repaired_run_loses_and_repeats_nothing_else(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "repair.py"))
    texts = example["read_texts"]()

    def trained_rows(trainer, checkpoint=None):
        rows = []

        def note(model, positional, named):
            starts = (named["position_ids"][0] == 0).nonzero().flatten()[1:]
            rows.extend(texts.index(bytes(row.tolist()).decode()) for row in named["input_ids"][0].tensor_split(starts))

        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        trainer.train(checkpoint)
        return rows

    first = trained_rows(example["make_trainer"](tmp_path, texts[:600], []))
    assert sorted(first) == list(range(600))
    trainer, checkpoint = example["repair"](tmp_path, texts)
    kept = first[: 8 * int(checkpoint.name.removeprefix("checkpoint-"))]
    whole = kept + trained_rows(trainer, str(checkpoint))
    assert sorted(whole) == sorted(set(range(720)) - set(example["PLANTED"]))
    assert flat(step["indices"] for step in curriculum_sampler.batches(tmp_path / "steps.jsonl")) == whole


def test_the_examples_quality_ranks_noise_and_repeats_below_text():
    text = np.frombuffer("\n".join(topics.values()).encode()[: 64 * 4000], np.uint8).reshape(-1, 64)
    surprise = runpy.run_path(str(ROOT / "examples" / "score_quality.py"))["Surprise"](text[:2000])
    noise = np.random.default_rng(0).integers(32, 127, (100, 64))
    repeats = np.array([np.resize(list(word), 64) for word in (b" ", b"the ", b"=", b"and then ")])
    assert surprise(np.concatenate([noise, repeats])).min() > np.quantile(surprise(text[2000:]), 0.8)


def test_the_bandit_example():
    given = ast.literal_eval(python(ROOT / "examples" / "bandit.py").stdout.splitlines()[-1])
    assert given["hard"] > 3 * given["easy"] > 3 * given["noise"]


def test_the_grpo_example():
    levels = re.findall(r"level (\d)", python(ROOT / "examples" / "grpo_arithmetic.py", 100).stdout)
    assert levels[0] == "1" < levels[-1]


def test_a_wheel_runs_the_readme_examples_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "curriculum_sampler", source / "curriculum_sampler")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--quiet"]
    python("-m", "pip", "wheel", *offline, "--no-build-isolation", "--wheel-dir", tmp_path, source)
    python("-m", "pip", "install", *offline, "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    example = (
        "".join(blocks(ROOT / "README.md", "python")) + "import curriculum_sampler; print(curriculum_sampler.__file__)"
    )
    assert str(tmp_path / "site") in python("-c", example, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")).stdout
    assert (tmp_path / "site" / "curriculum_sampler" / "py.typed").exists()
