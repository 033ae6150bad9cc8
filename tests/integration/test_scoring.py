"""The analyzer beside Hugging Face's libraries and DeepSpeed's writer, and under torchrun."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from curriculum_sampler import analyze, write_index

from ranks import free_port, launch
from support import index_bytes, python, stored_scores

MODEL = "distilbert/distilgpt2"
TEXTS = ["", "The cat sat on the mat.", "Zyx qwv plugh 7 frob!", "a\u2028b\x0bc", " ", "word " * 1500]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("builder", "suffix", "content"),
    [
        ("text", "txt", "a\r\n\r\nb c\n \nd\u2028e\x0bf\rg h i j\n\n"),
        ("json", "jsonl.gz", '{"text": "a"}\n\n{"text": null}\r\n{"text": "b\u2028c"}\n  \n{"text": "d e f"}'),
        ("csv", "csv", 'id,text\n1,a\n\n  \n,\n2,"b\n\nc"\r\n3,d e f\n\n'),
        ("csv", "csv", 'text\na\n\n""\n \n" "\nb c\n'),
        ("json", "json", '[{"id": 1}, {"text": "a"},\n{"text": null}, {"text": "b c"}]'),
        ("json", "jsonl", '{"id": 1}\n{"text": "a"}\n{"id": 2}'),
        ("csv", "csv", 'id,text\n1,"a" b\n2,c "d" e\n'),
        ("text", "txt", "a\x0cb\n\x1c\nc\x85d\r\re\x00f"),
        ("json", "json", '[{"text": "a", "n": NaN}, {"text": NaN, "n": 1.5}, {"text": "b c", "n": Infinity}]'),
        ("json", "json", '["a", null, "b c"]'),
        ("json", "json", '{\n  "text": "a"\n}\n{\n  "text": "b c"\n}\n'),
        ("json", "jsonl", '{"text": "a"}{"text": "b c"}\n{}\r{"text": "d"} {"text": "e"}'),
        ("csv", "csv", "x;y;z,text\n1,a\n2,b c\n"),
        ("csv", "csv", ',text,\r\r\n0,a 5" disk,\r\r\n1,# b 3" disk,\r\r\n,,\r\r\n'),
        ("csv", "csv", "text\na;b\n\t\n\x0c\nc|d e\ntext\n"),
    ],
)
def test_ids_are_the_row_numbers_of_load_dataset(command, builder, suffix, content):
    import datasets

    for name, text in (("part10", content), ("part2", re.sub(r"\ba\b", "a a a a a", content))):
        Path(f"{name}.{suffix}").write_bytes(gzip.compress(text.encode()) if "gz" in suffix else text.encode())
    for number, files in enumerate([[f"part*.{suffix}"], [f"part2.{suffix}", f"part10.{suffix}"]]):
        rows = datasets.load_dataset(builder, data_files=files, split="train", cache_dir="cache")
        command("analyze", *files, "--metric", "seqlen", "--output", number)
        assert stored_scores(str(number), "seqlen") == [len((row["text"] or "").split()) for row in rows]


@pytest.mark.parametrize("pattern", ["data/**/*.json", "data/*/*.json", "data/**", "data/__*/*.json", "data/*"])
def test_a_glob_takes_the_files_that_load_dataset_takes(command, pattern):
    import datasets

    names = ["a.json", "B.json", "x/a.json", "x-1/a.json", "x.json", "x/y/a.json", "x/__a.json", "dataset_info.json"]
    names += ["__MACOSX/a.json", "x/__pycache__/a.json", ".cache/a.json", "x/._a.json", "README.md", "../far/a.json"]
    for words, name in enumerate(names, 1):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(json.dumps({"text": "w " * words}))
    Path("data/link").symlink_to("../far")
    Path("data/link.json").symlink_to("../far/a.json")
    rows = datasets.load_dataset("json", data_files=pattern, split="train", cache_dir="cache")
    command("analyze", pattern, "--metric", "seqlen", "--output", "out")
    assert stored_scores("out", "seqlen") == [len(text.split()) for text in rows["text"]]


def test_token_ids_as_datasets_writes_them_to_a_csv(command, capsys):
    import datasets

    rows = datasets.Dataset.from_dict({"input_ids": [list(range(count)) for count in (5, 20, 500, 2000)]})
    rows.select(range(3)).to_csv("d.csv")
    command("analyze", "d.csv", "--metric", "seqlen", "--output", "out")
    assert stored_scores("out", "seqlen") == [5, 20, 500]
    rows.to_csv("d.csv")
    capsys.readouterr()
    assert "cut short" in command("analyze", "d.csv", "--metric", "voc", "--output", "out", code=1)


def test_a_column_of_a_dataset_as_scores():
    import datasets

    rows = datasets.Dataset.from_list([{"n": n, "level": f"Level {n}", "meta": {"n": n}} for n in range(50)]).shuffle(1)
    for column in (rows["n"], rows["level"], rows["meta"]["n"], rows.with_format("torch")["n"]):
        write_index(column, "out", "a", overwrite=True)
        assert stored_scores("out", "a") == list(rows["n"])


def test_chat_lengths_are_those_that_trl_trains_on(command, warned):
    import datasets
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    from sequences import tiny_llama

    def says(*texts):
        return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained("bare")
    tokenizer.chat_template = (
        "{{ tools or '' }}{% for m in messages %}{{ '<' + m.role + '>' + m.content }}\n{% endfor %}"
    )
    tokenizer.save_pretrained("tokenizer")
    for rows in (
        [{"messages": says("Hi", "Hello there"), "tools": tools} for tools in (None, '[{"name": "find"}]')],
        [{"prompt": says("Hi"), "completion": says("", "Hello there")[1:]}],
    ):
        Path("d.json").write_text(json.dumps(rows))
        command("analyze", "d.json", "--metric", "seqlen", "--tokenizer", "tokenizer", "--output", "o", "--overwrite")
        arguments, dataset = SFTConfig("run", use_cpu=True, bf16=False), datasets.Dataset.from_list(rows)
        trainer = SFTTrainer(tiny_llama(9), arguments, train_dataset=dataset, processing_class=tokenizer)
        assert stored_scores("o", "seqlen") == list(map(len, trainer.train_dataset["input_ids"]))
    Path("d.json").write_text(json.dumps([{"messages": says([{"type": "text", "text": "Hi"}], None)}]))
    for folder in ("tokenizer", "bare"):
        command("analyze", "d.json", "--metric", "seqlen", "--tokenizer", folder, "--output", f"by {folder}")
    assert stored_scores("by tokenizer", "seqlen") == [len(tokenizer.apply_chat_template(says("Hi", ""))["input_ids"])]
    assert (stored_scores("by bare", "seqlen"), "no chat template" in warned()[0]) == ([1], True)


def test_a_late_chat_is_scored_again_under_a_new_template(command, capsys):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # The templates agree on the first batch of the chunk, so scoring that again does not tell them apart.
    rows = [{"messages": None}] * 300 + [{"messages": [{"role": "user", "content": "Hi"}]}]
    Path("a.json").write_text(json.dumps(rows))
    Path("b.json").write_text('[{"text": "Hi"}, {"text": 7}]')
    job = ["analyze", "a.json", "b.json", "--metric", "seqlen", "--tokenizer", "tokenizer", "--output", "out"]
    job.append("--no-progress")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained("tokenizer")
    capsys.readouterr()
    assert "chunks are kept" in command(*job, code=1)
    Path("b.json").write_text('[{"text": "Hi"}]')
    tokenizer.chat_template += " to you"
    tokenizer.save_pretrained("tokenizer")
    command(*job)
    assert stored_scores("out", "seqlen")[-2:] == [3, 1]


def test_parquet_saved_folders_and_dataset_objects(command):
    import datasets

    texts = ["w " * (number % 17) for number in range(1000)]
    rows = datasets.Dataset.from_dict({"text": texts, "input_ids": [[5] * len(t.split()) for t in texts]}).shuffle(1)
    rows.to_parquet("d.parquet", batch_size=300)
    datasets.DatasetDict(train=rows).save_to_disk("saved", num_shards={"train": 3})
    analyze(rows, {"seqlen": lambda batch: [len(row["input_ids"]) for row in batch]}, "object", collate_fn=list)
    assert stored_scores("object", "seqlen") == [len(row["input_ids"]) for row in rows]
    for data in ("d.parquet", "saved/train"):
        for column in ("text", "input_ids"):
            command("analyze", data, "--column", column, "--metric", "seqlen", "--output", "out", "--overwrite")
            assert index_bytes("out") == index_bytes("object")
    assert "splits train" in command("analyze", "saved", "--metric", "mtld", "--output", "out", code=1)
    assert "'text', 'input_ids'" in command(
        "analyze", "d.parquet", "--column", "x", "--metric", "mtld", "--output", "out", code=1
    )


def test_megatron_files(command):
    from deepspeed.runtime.data_pipeline.data_sampling.indexed_dataset import MMapIndexedDatasetBuilder

    builder = MMapIndexedDatasetBuilder("corpus.bin", np.uint16)
    for row in ([1, 1, 60000], [], [2]):
        builder.add_item_numpy(np.array(row))
        builder.end_document()
    builder.finalize("corpus.idx")
    for data in ("corpus", "corpus.bin", "corpus.*"):
        command("analyze", data, "--metric", "seqlen", "voc", "--output", "out", "--overwrite")
        assert stored_scores("out", "seqlen") == [3, 0, 1]
        assert stored_scores("out", "voc") == pytest.approx([np.log(16), 0, np.log(4)])
    assert "needs text" in command("analyze", "corpus", "--metric", "flesch", "--output", "out", code=1)


def test_tokenizer_and_model_loss(command):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer.save_pretrained("tokenizer")
    Path("d.txt").write_text("\n".join(TEXTS), "utf-8")
    command("analyze", "d.txt", "--metric", "seqlen", "loss", "--model", MODEL, "--output", "hub")
    command("analyze", "d.txt", "--metric", "seqlen", "--tokenizer", "tokenizer", "--output", "folder")
    rows = tokenizer(TEXTS)["input_ids"]
    assert stored_scores("hub", "seqlen") == stored_scores("folder", "seqlen") == list(map(len, rows))
    with torch.no_grad():
        inputs = [torch.tensor([[tokenizer.bos_token_id, *row][:1024]]) for row in rows[1:]]
        expected = [0, *(model(tokens, labels=tokens).loss.item() for tokens in inputs)]
    assert stored_scores("hub", "loss") == pytest.approx(expected, rel=1e-3)
    assert expected[1] < expected[2]


def text_file():
    Path("d.txt").write_text("".join(f"w{n % 97} " * (n % 13) + f"{n}\n" for n in range(14_000)))
    return ["d.txt"]


def file_of_documents():
    """Each of its 7,000 documents is two pieces."""
    tokens = np.random.default_rng(0).integers(1, 300, (7_000, 12), np.uint16)
    tokens[:, -1] = 0
    tokens.tofile("d.bin")
    return ["d.bin", "--documents", 8, "--eos", 0, "--dtype", "uint16"]


@pytest.mark.parametrize("data", [text_file, file_of_documents])
def test_ranks_and_workers_write_the_same_bytes(data, command):
    job = ["analyze", *data(), "--metric", "seqlen", "voc", "compression", "--output"]
    command(*job, "alone")
    command(*job, "workers", "--num-workers", 2)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port"]
    printed = python(*torchrun, free_port(), "-m", "curriculum_sampler", *job, "ranks", GLOO_SOCKET_IFNAME="lo").stdout
    assert index_bytes("alone") == index_bytes("workers") == index_bytes("ranks") != {}
    assert printed.count("Indexed 14,000 samples") == 1


def on_ranks_analyze():
    seen = []
    for name in ("before", "inside"):
        analyze(np.arange(400), {name: lambda batch: seen.extend(batch.tolist()) or batch % 7}, "out", 5)
        if name == "before":
            torch.distributed.init_process_group("gloo")
    with pytest.raises(Exception, match="failed on sample 50"):
        analyze(np.arange(400), {"bad": lambda batch: [1 // (n - 50) for n in batch.tolist()]}, "out", 5)
    return seen


def test_ranks_share_the_chunks_and_each_others_errors(tmp_path):
    one, other = launch(on_ranks_analyze, 2, tmp_path)
    assert (len(one), sorted(one + other)) == (400, sorted([*range(400)] * 2))
    assert stored_scores("out", "before") == stored_scores("out", "inside") == [n % 7 for n in range(400)]
