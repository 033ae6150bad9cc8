"""The analyzer beside Hugging Face's libraries and DeepSpeed's writer, and under torchrun."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch

from curriculum_sampler import analyze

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
    ],
)
def test_ids_are_the_row_numbers_of_load_dataset(command, builder, suffix, content):
    import datasets

    for name, text in (("part10", content), ("part2", content.replace("a", "a a a a a"))):
        Path(f"{name}.{suffix}").write_bytes(gzip.compress(text.encode()) if "gz" in suffix else text.encode())
    for number, files in enumerate([[f"part*.{suffix}"], [f"part2.{suffix}", f"part10.{suffix}"]]):
        rows = datasets.load_dataset(builder, data_files=files, split="train", cache_dir="cache")
        command("analyze", *files, "--metric", "seqlen", "--output", number)
        assert stored_scores(str(number), "seqlen") == [len((row["text"] or "").split()) for row in rows]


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


def test_ranks_and_workers_write_the_same_bytes(command):
    Path("d.txt").write_text("".join(f"w{n % 97} " * (n % 13) + f"{n}\n" for n in range(14_000)))
    job = ["analyze", "d.txt", "--metric", "seqlen", "voc", "compression", "--output"]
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
