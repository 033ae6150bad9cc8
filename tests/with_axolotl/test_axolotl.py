"""The plugin under the real `axolotl train`, by the tokens that reach the model. `make test-axolotl` runs this.

Sample n is the word "wn", over and over, and then the end token.
"""

import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).parent
PLUGIN = "curriculum_sampler.integrations.axolotl.CurriculumPlugin"
SIZE = 1200
END = SIZE
PADDING = SIZE + 1
LEVELS = np.random.default_rng(0).permutation(SIZE) % 50
WORDS = np.random.default_rng(1).lognormal(2.5, 0.7, SIZE).astype(int).clip(2, 60)
FILES = {"easy": range(40), "medium": range(40, 64), "hard": range(64, 96)}
LARGE_FILES = {"first": range(400), "second": range(400, 800), "third": range(800, 1200)}
PACKED = {"sample_packing": True, "attn_implementation": "sdpa", "sequence_len": 128, "micro_batch_size": 2}


def text_of(sample):
    return " ".join([f"w{sample}"] * WORDS[sample])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    vocabulary = {f"w{sample}": sample for sample in range(SIZE)} | {"<end>": END, "<pad>": PADDING}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>").save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(vocabulary), initializer_range=0.5, eos_token_id=END, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


class Trained:
    def __init__(self, folder, done):
        self.folder = folder
        self.printed = done.stdout + done.stderr
        self.has_failed = done.returncode != 0

    def _records(self, name, rank=0):
        assert not self.has_failed, self.printed[-6000:]
        return [json.loads(line) for line in (self.folder / f"{name}-{rank}.jsonl").read_text().splitlines()]

    def batches(self, rank=0):
        """Each a list of rows, and each row a list of samples."""
        return [[samples_in(row) for row in record["rows"]] for record in self._records("batches", rank)]

    @property
    def samples(self):
        return [sample for batch in self.batches() for row in batch for sample in row]

    @property
    def rates(self):
        return self._records("rates")

    @property
    def fill(self):
        tokens = np.concatenate([np.ravel(record["rows"]) for record in self._records("batches")])
        return np.mean(tokens != PADDING)

    @property
    def leak(self):
        return max(record["leak"] for record in self._records("batches") if record["leak"] is not None)


def samples_in(row):
    return [token for token, _ in itertools.groupby(row) if token < SIZE]


@pytest.fixture
def train(model, tmp_path):
    numbers = itertools.count()

    def write_rows(name, rows):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    for name, samples in (FILES | LARGE_FILES).items():
        write_rows(name, [{"text": text_of(n), "level": int(LEVELS[n]), "back": -n} for n in samples])

    def run(curriculum, files=FILES, ranks=1, command="train", **options):
        output = tmp_path / f"run-{next(numbers)}"
        config = {
            "base_model": model,
            "plugins": ["recorder.Recorder", *([] if curriculum is None else [PLUGIN])],
            "datasets": [{"path": f"{name}.jsonl", "type": "completion"} for name in files],
            "dataset_prepared_path": "prepared",
            "dataset_num_proc": 1,
            "output_dir": str(output),
            "sequence_len": 64,
            "micro_batch_size": 4,
            "num_epochs": 1,
            "optimizer": "adamw_torch",
            "learning_rate": 1e-3,
            "lr_scheduler": "linear",
            "warmup_steps": 0,
            "bf16": False,
            "save_steps": 5,
            "save_total_limit": 100,
            **({} if curriculum is None else {"curriculum": curriculum}),
            **options,
        }
        (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
        search = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        variables = {"AXOLOTL_DO_NOT_TRACK": "1", "PYTHONPATH": search, "OMP_NUM_THREADS": "1"}
        variables |= {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        variables |= {
            "ACCELERATE_USE_CPU": "true",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_DATASETS_CACHE": str(tmp_path / "hf"),
        }
        line = ["axolotl", command, "config.yml", *(launcher(ranks) if command == "train" else [])]
        done = subprocess.run(line, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
        return Trained(output, done)

    run.write_rows = write_rows
    return run


def launcher(ranks):
    if ranks == 1:
        return ["--launcher", "python"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return ["--launcher", "torchrun", "--", f"--nproc_per_node={ranks}", f"--master_port={port}"]


def test_datasets_come_one_after_the_other_under_one_schedule(train):
    run = train({"by": "dataset"}, num_epochs=2, dataloader_num_workers=0, dataloader_prefetch_factor=None)
    first, second = run.samples[:96], run.samples[96:]
    for epoch in (first, second):
        assert [sorted(epoch[rows.start : rows.stop]) for rows in FILES.values()] == [*map(list, FILES.values())]
    assert sorted(first) != first != second
    assert run.rates == pytest.approx([1e-3 * (1 - step / 48) for step in range(48)])

    options = {"num_epochs": 2, "resume_from_checkpoint": str(run.folder / "checkpoint-20")}
    assert train({"by": "dataset"}, **options).samples == run.samples[80:]
    turned = train({"by": "dataset"}, files=list(FILES)[::-1])
    assert sorted(turned.samples[:32]) == list(FILES["hard"])


def test_scores_follow_their_rows_and_no_other_cache_is_misread(train):
    options = {"sequence_len": 20, "val_set_size": 0.1, "dataset_exact_deduplication": True, "micro_batch_size": 1}
    chats = [
        {"messages": [{"role": "assistant", "content": text_of(n % 96)}], "level": int(LEVELS[n]), "back": -n}
        for n in range(110)
    ]
    train.write_rows("chats", chats)
    template = "{% for each in messages %}{{ each.content }} <end> {% endfor %}"
    options["datasets"] = [{"path": "chats.jsonl", "type": "chat_template"}]
    options |= {"chat_template": "jinja", "chat_template_jinja": template, "train_on_inputs": True}
    options["shuffle_merged_datasets"] = False  # so that of two duplicates, the one that is kept is known
    stock = train(None, **options).samples
    assert 40 < len(stock) == len(set(stock)) < 80

    by_level = train({"by": "level", "sorted": True}, **options).samples
    assert sorted(by_level) == sorted(stock)
    assert LEVELS[by_level].tolist() == sorted(LEVELS[by_level])
    assert not train({"by": "back", "sorted": True}, command="preprocess", **options).has_failed
    by_back = train({"by": "back", "sorted": True}, **options)
    assert "Loading prepared dataset from disk" in by_back.printed
    assert by_back.samples == sorted(stock, reverse=True)


def test_a_row_that_is_cut_into_several_keeps_its_score(train):
    run = train({"by": "level", "sorted": True, "easy": "high"}, sequence_len=16, micro_batch_size=1)
    assert len(run.samples) > 110
    assert set(run.samples) == set(range(96))
    assert LEVELS[run.samples].tolist() == sorted(LEVELS[run.samples], reverse=True)


def test_a_ramp_by_length_ends_with_its_epoch_after_a_resume_on_fewer_ranks(train):
    curriculum = {"by": "length", "start": 0.25, "ramp": "50%"}
    run = train(curriculum, ranks=2)
    by_step = [first + second for first, second in zip(run.batches(0), run.batches(1), strict=True)]
    samples = [row[0] for step in by_step for row in step]
    assert sorted(samples) == list(range(96))
    assert WORDS[samples[:8]].max() <= np.quantile(WORDS[:96], 0.42) < WORDS[samples[48:]].mean()

    checkpoint = str(run.folder / "checkpoint-5")
    assert train(curriculum, resume_from_checkpoint=checkpoint, gradient_accumulation_steps=2).samples == samples[40:]
    smaller = train(curriculum, resume_from_checkpoint=checkpoint)
    assert sorted(smaller.samples) == sorted(samples[40:])


def test_a_config_has_the_datasets_as_its_sources(train):
    mixture = {
        "weights": {"easy": 3, "medium.jsonl": 1, "2": 0},
        "stages": [{"from_step": "50%", "weights": {"2": 1}}],
    }
    run = train({"config": {"data_sampling": {"mixture": mixture}}}, max_steps=10)
    kinds = [sorted(int(np.searchsorted([40, 64], row[0], "right")) for row in batch) for batch in run.batches()]
    assert kinds == [[0, 0, 0, 1]] * 4 + [[2, 2, 2, 2]] * 6


@pytest.mark.parametrize("curriculum", [{"by": "dataset"}, {"by": "level"}])
def test_packed_rows_are_as_full_as_axolotls_own(train, curriculum):
    run = train(curriculum, LARGE_FILES, **PACKED)
    stock = train(None, LARGE_FILES, **PACKED)
    print(f"Fill by {curriculum['by']}: {run.fill:.2%}, and {stock.fill:.2%} without the plugin.")
    assert sorted(run.samples) == list(range(SIZE))
    assert {len(batch) for batch in run.batches()} == {2}
    assert run.leak < 1e-4
    if curriculum["by"] == "dataset":
        datasets = np.array(run.samples) // 400
        assert np.mean(datasets != np.sort(datasets)) < 0.05
    else:
        assert LEVELS[run.samples[:100]].mean() < 0.7 * LEVELS.mean()
    assert run.fill >= stock.fill


def test_packing_resumes_from_two_ranks_on_one(train):
    options = {**PACKED, "files": LARGE_FILES, "attn_implementation": None, "max_steps": 12}
    run = train({"by": "level"}, ranks=2, **options)
    assert run.leak < 1e-4
    steps = [sorted(first + second) for first, second in zip(run.batches(0), run.batches(1), strict=True)]
    options |= {"gradient_accumulation_steps": 2}
    rest = train({"by": "level"}, resume_from_checkpoint=str(run.folder / "checkpoint-5"), **options).batches()
    assert [sorted(first + second) for first, second in zip(rest[::2], rest[1::2], strict=True)] == steps[5:]


def test_the_example(train):
    for name, samples in FILES.items():
        train.write_rows(name, [{"messages": [{"role": "assistant", "content": text_of(n)}]} for n in samples])
    example = yaml.safe_load((HERE.parents[1] / "examples" / "axolotl.yml").read_text())
    for key in ("base_model", "plugins", "output_dir"):
        del example[key]
    template = "{% for each in messages %}{{ each.content }} <end> {% endfor %}"
    example |= {"chat_template": "jinja", "chat_template_jinja": template, "train_on_inputs": True}
    run = train(**example | {"sequence_len": 64})
    assert sorted(run.samples) == list(range(96))
    assert set(run.samples[:30]) < set(FILES["easy"])
    assert set(run.samples[-20:]) < set(FILES["hard"])


@pytest.mark.parametrize(
    ("curriculum", "options", "message"),
    [
        ({"by": "dataset"}, {"group_by_length": True}, "group_by_length is True, which asks for another order"),
        (
            {"by": "dataset"},
            {"plugins": ["recorder.Breaker", PLUGIN]},
            "ConfigError: CurriculumPlugin cannot be loaded",
        ),
        ({"by": "levle"}, {}, "needs column 'levle' of datasets[0] (easy.jsonl), which it lacks. Did you mean"),
    ],
)
def test_a_refusal_comes_before_the_model_loads(train, curriculum, options, message):
    run = train(curriculum, **options)
    assert message in run.printed
    assert not (run.folder / "model-was-loaded").exists()


@pytest.mark.parametrize("options", [{}, PACKED], ids=["padded", "packed"])
def test_the_record_and_exclude_go_by_the_rows_of_the_files(train, tmp_path, options):
    trained = train({"by": "level", "record": "steps.jsonl", "exclude": [3, 50, 95]}, **options)
    assert sorted(trained.samples) == [sample for sample in range(96) if sample not in (3, 50, 95)]
    steps = [json.loads(line) for line in (tmp_path / "steps.jsonl").read_text().splitlines()]
    assert [sample for step in steps for sample in step["ids"]] == trained.samples
    assert all(loss > 0 for step in steps for loss in step["losses"])


def test_a_resume_takes_a_further_dataset_and_a_skip(train):
    options = {"shuffle_merged_datasets": False, "save_steps": 4}
    first = train({"by": "dataset"}, ["easy", "medium"], **options)
    block = {"by": "dataset", "allow_changes": ["grow"], "skip": [{"at_step": 6, "steps": 2}]}
    second = train(block, resume_from_checkpoint=str(first.folder / "checkpoint-4"), **options)
    samples = first.samples[:16] + second.samples
    assert len(samples) == len(set(samples)) == 96 - 8
    assert set(samples) >= set(range(40, 96))


@pytest.mark.parametrize("order", [{}, {"by": "dataset"}], ids=["shuffled", "sorted"])
@pytest.mark.parametrize("options", [{}, PACKED], ids=["padded", "packed"])
def test_a_column_of_weights_repeats_its_rows(train, order, options):
    for name, samples in FILES.items():
        train.write_rows(name, [{"text": text_of(sample), "repeats": sample % 3} for sample in samples])
    trained = train({"sample_weights": "repeats", "record": "steps.jsonl", **order}, **options)
    tokens = np.concatenate([np.ravel(record["rows"]) for record in trained._records("batches")])
    assert (np.bincount(tokens, minlength=SIZE)[:96] == WORDS[:96] * (np.arange(96) % 3)).all()
