"""The record, from the sampler that writes it to the commands that read it."""

import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

from curriculum_sampler import ConfigError, CurriculumLoader, CurriculumSampler, batches, inspect, one_pass

from support import config, flat, scores, through_json, with_budget, with_mixture, with_sampling_keys

SIZE = 60
LENGTHS = 1 + scores("lengths") // 5
SOURCES = {"x": 20, "y": 40}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sampler_of(whole=None, *shape, **options):
    options = {"scores": {"a": scores("a")}, "lengths": LENGTHS, "record": "runs/steps.jsonl", **options}
    return CurriculumSampler(whole, SIZE, *shape or (4,), **options)


def lines_of(path="runs/steps.jsonl"):
    with open(path) as file:  # noqa: PTH123
        return [json.loads(line) for line in file]


@pytest.mark.parametrize(
    "whole", [None, one_pass("a"), with_mixture(config()), with_budget(with_mixture(), 50, cost="packed")]
)
def test_one_rank_writes_what_all_were_given(whole):
    sources = SOURCES if "mixture" in str(whole) else None
    ranks = [sampler_of(whole, 2, 2, rank, 2, sources=sources) for rank in range(2)]
    steps = {}
    for of_ranks in zip(*ranks, strict=True):
        steps.setdefault(ranks[0].curriculum_step, []).extend(flat(of_ranks))
        assert ranks[0].step_ids == ranks[1].step_ids == lines_of()[-1]["ids"]
    lines = lines_of()
    assert [(line["step"], line["ids"]) for line in lines] == list(steps.items())
    for line in lines:
        assert line["tokens"] == LENGTHS[line["ids"]].sum()
        assert line.get("samples_by_source") == (sources and Counter("xy"[each >= 20] for each in line["ids"]))
    assert lines[-1]["difficulties"] == ranks[0].current_difficulties


@pytest.mark.parametrize("kind", ["ours", "torch's"])
def test_what_workers_have_only_read_ahead_is_not_written(kind):
    sampler = sampler_of()
    if kind == "ours":
        loader = CurriculumLoader(range(SIZE), sampler, num_workers=2)
    else:
        loader = DataLoader(range(SIZE), batch_sampler=sampler, num_workers=2)
    seen = [batch.tolist() for batch in islice(loader, 3)]
    assert [line["ids"] for line in lines_of()] == seen
    seen += [batch.tolist() for batch in loader]
    assert [line["ids"] for line in lines_of()] == seen


def test_step_ids_are_whole_after_a_load_inside_a_step():
    first, second = sampler_of(None, 2, 3), sampler_of(None, 2, 3)
    seen = flat(islice(first, 4))
    second.load_state_dict(through_json(first.state_dict()))
    seen += flat(islice(second, 2))
    assert second.step_ids == seen[6:]


def test_groups_are_recorded_by_their_prompts():
    sampler = sampler_of(None, 6, 2, num_generations=3)
    rows = next(iter(sampler))
    assert sampler.step_ids == lines_of()[0]["ids"] == rows[::3]


def test_a_resume_erases_nothing_and_the_last_whole_line_counts(tmp_path):
    path = tmp_path / "runs" / "steps.jsonl"
    first = sampler_of()
    kept = list(islice(first, 2))
    state = first.state_dict()
    list(islice(first, 3))
    whole = path.read_bytes()
    last_line = len(whole.splitlines()[-1])
    for cut in range(2, last_line + 1):
        path.write_bytes(whole[:-cut])
        assert [each["step"] for each in batches(path)] == [1, 2, 3, 4]
        second = pickle.loads(pickle.dumps(sampler_of(with_sampling_keys(None, exclude=[0, 1, 2]))))
        second.load_state_dict(state)
        run = kept + list(islice(second, 4))
        assert path.read_bytes().startswith(whole[:-cut])
        assert [each["indices"] for each in batches(path)] == run
    assert [each["step"] for each in batches(path, 2, 5, sample=run[3][0])] == [4]


def test_no_other_file_is_written_to(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "mine"}\n')
    for record, message in [("train.jsonl", "something else"), (tmp_path, "Cannot write"), (7, "record is 7")]:
        with pytest.raises(ConfigError, match=message):
            sampler_of(record=record)
    with pytest.raises(ConfigError, match='"deepspeed".*has no record'):
        sampler_of(config(order="deepspeed"), lengths=None)


def test_a_line_may_be_cut_at_any_byte(tmp_path):
    whole = with_mixture(one_pass("a"), weights={"x": 3, "y": 1})
    first = next(iter(sampler_of(whole, sources=SOURCES)))
    line = (tmp_path / "runs/steps.jsonl").read_bytes()
    for length in range(len(line) - 1):
        for ending in (b"", b"\n", b"\0\0"):
            (tmp_path / "cut.jsonl").write_bytes(line + line[:length] + ending)
            assert [step["indices"] for step in batches("cut.jsonl")] == [first]


def test_a_step_that_cannot_be_written_is_not_lost(tmp_path):
    sampler = sampler_of()
    (tmp_path / "runs").touch()
    with pytest.raises(ConfigError, match="Cannot write the record"):
        next(iter(sampler))
    (tmp_path / "runs").unlink()
    assert list(sampler) == list(sampler_of(record=None))


def test_inspect_counts_visits_and_sources(command, tmp_path):
    sampler = sampler_of(with_mixture(weights={"x": 3, "y": 1}), sources=SOURCES)
    seen = flat(islice(sampler.until_done(), 20))
    report = inspect("runs/steps.jsonl")
    visits = np.bincount(seen, minlength=SIZE)
    assert (report["steps"], report["samples"], report["tokens"]) == (20, 80, LENGTHS[seen].sum())
    assert report["seen_share"] == np.mean(visits > 0) < 1
    assert report["samples_by_visits"] == Counter(map(str, visits))
    of_x = [sample for sample in seen if sample < 20]
    assert report["sources"]["x"] == {"samples": 60, "tokens": LENGTHS[of_x].sum(), "passes": 3}
    assert "seen share" in command("inspect", "runs/steps.jsonl", "--plot", "seen.svg")
    assert "samples so far" in (tmp_path / "seen.svg").read_text()


def test_ids_from_before_a_source_grew_are_given_as_they_are_now():
    def new(size_of_x):
        return CurriculumSampler(None, None, 4, sources={"x": size_of_x, "y": 40}, record="steps.jsonl")

    first, second = new(20), new(30)
    before = flat(islice(first, 5))
    second.load_state_dict(first.state_dict(), allow_changes={"grow"})
    after = flat(islice(second, 5))
    assert flat(each["indices"] for each in batches("steps.jsonl")) == [n + 10 * (n >= 20) for n in before] + after


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hello", "line 3, is no step"),
        ('{"step":3,"ids":"x"}', "ids is 'x'"),
        ('{"step":3,"ids":[60]}', "do not fit"),
        ('{"step":3,"ids":[1]},', "is no JSON"),
        ('{"step":2,"ids":[1,]}', "is no JSON"),
    ],
)
def test_a_damaged_record_is_named(command, tmp_path, line, message):
    list(islice(sampler_of(record="steps.jsonl"), 2))
    with (tmp_path / "steps.jsonl").open("a") as file:
        print(line, file=file)
    assert message in command("inspect", "steps.jsonl", code=1)


@pytest.mark.parametrize("name", ["train.jsonl", "train.csv", "train.txt"])
def test_batches_prints_each_samples_text(command, tmp_path, name):
    texts = [f"text number {sample}\x1b[2J" for sample in range(SIZE)]
    rows = {"train.jsonl": [json.dumps({"text": text}) for text in texts], "train.csv": ["text", *texts]}
    (tmp_path / name).write_text("\n".join(rows.get(name, texts)))
    *_, step = islice(sampler_of(), 3)
    printed = command("batches", "runs/steps.jsonl", "--steps", 3, "--data", name)
    first_line = 2 if name == "train.csv" else 1
    expected = [f"  {n} ({name}, line {n + first_line}): text number {n}\\x1b[2J" for n in step]
    assert printed.splitlines() == ["step 3:", *expected]

    (tmp_path / "config.json").write_text(json.dumps({"train_batch_size": 4}))
    found = json.loads(command("batches", "config.json", "--steps", 3, "--data", name, "--json"))
    assert [sample["text"] for sample in found["samples"]] == [texts[n] for n in step]
    (tmp_path / name).write_text("\n".join(rows.get(name, texts)[:-1]))
    assert "has 59 samples" in command("batches", "runs/steps.jsonl", "--steps", 3, "--data", name, code=1)


def test_token_files_give_sizes_and_texts(command, tmp_path):
    from tokenizers import Tokenizer, models

    Tokenizer(models.WordLevel({f"w{n}": n for n in range(300)}, unk_token="w0")).save("tokenizer.json")
    np.arange(100, dtype=np.uint16).tofile("x.bin")
    np.arange(100, 300, dtype=np.uint16).tofile("y.bin")
    whole = with_mixture(with_sampling_keys(None, total_tokens=400), weights={"x": 1, "y": 1})
    (tmp_path / "config.json").write_text(json.dumps(whole | {"train_batch_size": 4}))
    data = ["--data", "x=x.bin", "y=y.bin", "--window", 5, "--dtype", "uint16", "--json"]
    assert json.loads(command("plan", "config.json", *data))["mixture"]["sources"]["x"]["passes"] == 2

    found = json.loads(command("batches", "config.json", "--steps", 2, *data, "--tokenizer", "tokenizer.json"))
    assert found["indices"] == list(islice(sampler_of(whole, lengths=[5] * SIZE, sources=SOURCES), 2))[1]
    for number, sample in zip(found["indices"], found["samples"], strict=True):
        assert sample["text"] == " ".join(f"w{5 * number + n}" for n in range(5))
        assert sample["file"].endswith("xy"[number >= 20] + ".bin")
        assert sample["where"] == f"token {5 * number - 100 * (number >= 20)}"


@pytest.mark.parametrize("whole", [one_pass("a"), with_budget(one_pass("a"), 50)])
def test_a_checkpoint_supplies_the_settings_of_its_run(whole):
    sampler = sampler_of(whole, 2, 4, seed=42, record=None)
    steps = [sampler.step_ids for _ in islice(sampler, 13) if sampler.ends_step]
    state = sampler.state_dict()
    steps += [sampler.step_ids for _ in sampler if sampler.ends_step]
    data = {"scores": {"a": scores("a")}, "lengths": LENGTHS}
    assert [each["indices"] for each in batches(whole, 1, len(steps), checkpoint=state, **data)] == steps
    by_hand = {"seed": 42, "gradient_accumulation_steps": 4}
    by_hand |= {} if "dynamic_batching" in str(whole) else {"global_batch_size": 8}
    assert [each["indices"] for each in batches(whole, 1, len(steps), **by_hand, **data)] == steps
