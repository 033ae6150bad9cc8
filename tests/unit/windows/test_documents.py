"""Documents in token files: their boundaries, pieces, rows and splits, against plain lists of their tokens."""

import json
import os
import pickle
import struct
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DataCollatorWithFlattening, GPT2Config, GPT2LMHeadModel

from curriculum_sampler import (
    AnalysisError,
    CheckpointError,
    ConfigError,
    CurriculumLoader,
    CurriculumSampler,
    IndexFileError,
    TokenDocuments,
    TokenWindows,
    analyze,
    one_pass,
    truncate,
)
from curriculum_sampler.index.reader import open_scores

from sequences import tiny_llama
from support import config, metric, paths, with_budget

EOS = 9
VOCABULARY = 50


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def documents_of(lengths, seed=0):
    draw = np.random.default_rng(seed)
    return [[*draw.integers(10, VOCABULARY, length - 1).tolist(), EOS] for length in lengths]


def write(name, documents):
    np.array([token for each in documents for token in each], np.uint16).tofile(name)
    return name


def write_megatron(name, documents):
    """Each document of several tokens is two sequences."""
    rows = [[each[:1], each[1:]] if len(each) > 1 else [each] for each in documents]
    sizes = np.array([len(row) for own in rows for row in own], "<i4")
    first_rows = np.cumsum([0, *map(len, rows)], dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(sizes), len(first_rows))
    offsets = 2 * (sizes.cumsum(dtype="<i8") - sizes)
    Path(f"{name}.idx").write_bytes(header + sizes.tobytes() + offsets.tobytes() + first_rows.tobytes())
    return write(f"{name}.bin", documents)


def write_datatrove(name, documents):
    np.cumsum([len(each) for each in documents], dtype="<u8").tofile(f"{name}.ds.index")
    Path(f"{name}.ds.metadata").write_text("gpt2|2\n")
    return write(f"{name}.ds", documents)


def pieces_of(documents, most):
    return [each[start : start + most] for each in documents for start in range(0, len(each), most)]


def listed(data):
    return [each.tolist() for each in data]


@pytest.mark.slow
@given(st.lists(st.lists(st.integers(1, 12), max_size=6), min_size=1, max_size=3).filter(any), st.integers(1, 7))
def test_pieces_lose_no_token(lengths_by_file, most):
    by_file = [documents_of(lengths) for lengths in lengths_by_file]
    data = TokenDocuments([write(f"{n}.bin", each) for n, each in enumerate(by_file)], most, "uint16", EOS)
    documents = [each for own in by_file for each in own]
    pieces = pieces_of(documents, most)
    assert listed(data) == listed(data.__getitems__(range(len(data)))) == pieces
    assert (data.lengths.tolist(), data.num_documents) == (list(map(len, pieces)), len(documents))
    owners = [number for number, each in enumerate(documents) for _ in pieces_of([each], most)]
    assert data.per_piece(range(len(documents))).tolist() == owners
    path, start = data.where(-1)
    assert np.fromfile(path, np.uint16)[start:].tolist() == pieces[-1]


def test_tokens_after_the_last_eos_are_a_document():
    assert listed(TokenDocuments(write("a.bin", [[11, EOS], [12, 13]]), 8, "uint16", EOS)) == [[11, EOS], [12, 13]]


@pytest.mark.parametrize("write_indexed", [write_megatron, write_datatrove])
def test_an_index_says_where_documents_end(write_indexed):
    documents = [[11, EOS, 12], [13], [], [14, 15, 16, 17, 18]]
    path = write_indexed("a", documents)
    data = TokenDocuments(path, 4)
    assert listed(data) == pieces_of(documents, 4)
    assert data.per_piece([0, 1, 2, 3]).tolist() == [0, 1, 3, 3]
    windows = TokenWindows([path, write("b.bin", documents)], 4, "uint16", key="input_ids", eos=EOS)
    positions = [each["position_ids"].tolist() for each in windows]
    assert positions == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 0, 1], [0, 1, 2, 3]]


def models():
    torch.manual_seed(0)
    gpt2 = GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, n_positions=16, initializer_range=0.5)
    llama = tiny_llama(VOCABULARY)
    for weights in llama.parameters():
        torch.nn.init.normal_(weights, std=0.5)
    return [GPT2LMHeadModel(gpt2).eval(), llama.eval()]


def loss_one_by_one(model, pieces):
    rows = [torch.tensor([each]) for each in pieces if len(each) > 1]
    losses = [model(row, labels=row).loss.item() for row in rows]
    return pytest.approx(np.average(losses, weights=[row.numel() - 1 for row in rows]), rel=1e-5)


@pytest.mark.parametrize("model", models(), ids=["GPT-2", "Llama"])
def test_the_loss_of_windows_and_of_a_row_is_that_of_their_documents_one_by_one(model):
    documents = documents_of([5, 1, 7, 9, 4, 6])
    path = write("a.bin", documents)
    windows = TokenWindows(path, 16, "uint16", key="input_ids", eos=EOS)
    batch = torch.utils.data.default_collate([windows[0], windows[1]])
    in_windows = [*documents[:3], documents[3][:3], documents[3][3:], *documents[4:]]
    assert model(**batch, use_cache=False).loss.item() == loss_one_by_one(model, in_windows)
    unmarked = model(batch["input_ids"], labels=batch["labels"], use_cache=False).loss.item()
    assert unmarked != loss_one_by_one(model, in_windows)

    data = TokenDocuments(path, 8, "uint16", EOS)
    row = data.collator(pad_to=80)(list(data))
    assert model(**row, use_cache=False).loss.item() == loss_one_by_one(model, pieces_of(documents, 8))


@pytest.mark.parametrize("flash_attention", [False, True])
@pytest.mark.parametrize("key", [None, "input_ids"])
def test_a_row_is_that_of_transformers(flash_attention, key):
    documents = documents_of([5, 1, 7])
    data = TokenDocuments(write("a.bin", documents), 8, "uint16", EOS, key)
    ours = data.collator(flash_attention=flash_attention)(list(data))
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=flash_attention)([{"input_ids": d} for d in documents])
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(ConfigError, match="13 tokens, and pad_to is 12"):
        data.collator(12)(list(data))


@pytest.mark.slow
@pytest.mark.parametrize("is_short_first", [False, True])
def test_a_budget_fills_rows_of_one_shape_with_every_token(is_short_first):
    lengths = np.random.default_rng(0).lognormal(5, 1.2, 4000).astype(int) + 1
    data = TokenDocuments(write("a.bin", documents_of(lengths)), 512, "uint16", EOS)
    whole = (
        one_pass("length", max_tokens=2048, cost="packed") if is_short_first else with_budget(None, 2048, cost="packed")
    )
    sampler = CurriculumSampler(whole, len(data), lengths=data.lengths, scores={"length": data.lengths})
    rows = list(CurriculumLoader(data, sampler, collate_fn=data.collator(pad_to=2048), seed_batches=False))
    assert {row["input_ids"].shape for row in rows} == {(1, 2048)}
    assert sum((row["labels"] >= 0).sum() for row in rows) == lengths.sum() - len(data)
    assert lengths.sum() / len(rows) / 2048 >= 0.99


def test_a_cut_takes_a_window_of_several_documents_for_one_sample():
    data = TokenWindows(write("a.bin", documents_of([3] * 20)), 12, "uint16", key="input_ids", eos=EOS)
    cut = metric(low=4, high=4, clustering_type="single_cluster")
    sampler = CurriculumSampler(config({"cut": cut}), len(data), 1, lengths=data.lengths)
    batch = next(iter(CurriculumLoader(data, sampler, post_process=truncate("cut"))))
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0]]


def open_either(kind, names):
    return TokenWindows(names, 6, "uint16", overlap=1) if kind == "windows" else TokenDocuments(names, 6, "uint16", EOS)


each_kind = pytest.mark.parametrize("kind", ["windows", "documents"])


@each_kind
def test_a_split_holds_out_the_end_of_each_file(kind):
    names = [
        write(f"{seed}.bin", documents_of([9, 3] * 10 * (1 + seed) + [1] * (kind == "windows"), seed))
        for seed in range(3)
    ]
    train, held_out = open_either(kind, {"x": names[:2], "y": names[2]}).split(0.1)
    by_file = [listed(open_either(kind, name)) for name in names]
    assert listed(train) == [each for own in by_file for each in own[: len(own) * 9 // 10]]
    assert listed(held_out) == [each for own in by_file for each in own[len(own) * 9 // 10 :]]
    assert train.sources == {"x": len(train) // 2, "y": len(train) // 2}
    assert held_out.lengths.tolist() == [len(each) - (kind == "windows") for each in held_out]
    assert listed(pickle.loads(pickle.dumps(held_out))) == listed(held_out)
    assert listed(open_either(kind, names[0]).split(0.1)[1]) == listed(held_out)[: len(held_out) // 6]
    if kind == "documents":
        assert held_out.per_piece(range(120))[:3].tolist() == [18, 18, 19]
        assert held_out.per_piece(range(12))[:3].tolist() == [0, 0, 1]
    for share in (0, 1, "1%", 0.0001):
        with pytest.raises(ConfigError, match="share"):
            open_either(kind, names).split(share)


@each_kind
def test_analyze_makes_the_same_split_and_its_index_serves_no_other(kind, command):
    write("a.bin", documents_of([9, 3, 20] * 30))
    flags = ["--window", 6, "--overlap", 1] if kind == "windows" else ["--documents", 6, "--eos", EOS]
    command("analyze", "a.bin", *flags, "--dtype", "uint16", "--split", 0.5, "--metric", "voc", "--output", "scores")
    whole = config({"voc": metric("percentile") | paths(Path("scores"), "voc")})
    train, held_out = open_either(kind, "a.bin").split(0.5)
    assert len(CurriculumSampler(whole, len(train), 1, lengths=train.lengths)) == len(train)
    with pytest.raises(IndexFileError, match="another split"):
        CurriculumSampler(whole, len(held_out), 1, lengths=held_out.lengths)
    other = open_either("windows" if kind == "documents" else "documents", "a.bin")
    with pytest.raises(IndexFileError, match="pieces of documents"):
        CurriculumSampler(whole, len(other), 1, lengths=other.lengths)
    Path("config.json").write_text(json.dumps(whole))
    flags += ["--data", "a.bin", "--dtype", "uint16", "--split", 0.5, "--global-batch-size", 1]
    assert f"{len(train)} samples" in command("plan", "config.json", *flags)
    assert "a.bin, token" in command("batches", "config.json", "--steps", 1, *flags)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_piece_gets_the_score_of_its_document(num_workers):
    documents = documents_of(np.resize([9, 3, 20, 1], 200))
    data = TokenDocuments(write("a.bin", documents), 6, "uint16", EOS)
    uncut = TokenDocuments("a.bin", 99, "uint16", EOS)
    names = ["seqlen", "voc", "compression", "mtld"]
    analyze(data, names, "cut", num_workers=num_workers)
    analyze(uncut, names, "uncut")
    analyze(data, {"first": lambda pieces: [each[0] for each in pieces]}, "cut")

    def scores(folder, name):
        return open_scores(f"{folder}/{name}/{name}_sample_to_metric")[0].tolist()

    assert scores("cut", "seqlen") == data.lengths.tolist()
    assert scores("cut", "first") == [each[0] for each in data]
    for name in names[1:]:
        assert scores("cut", name) == data.per_piece(scores("uncut", name)).tolist()
    frequencies = np.bincount(np.concatenate(documents)) / sum(map(len, documents))
    assert scores("uncut", "voc") == pytest.approx([-np.log(frequencies[each]).sum() for each in documents])


def test_a_state_knows_its_documents_and_takes_a_further_shard():
    for seed in range(3):
        write(f"{seed}.bin", documents_of([9, 3] * 10, seed))

    def sampler_on(*numbers):
        data = open_either("documents", [f"{number}.bin" for number in numbers])
        return CurriculumSampler(None, len(data), 5, lengths=data.lengths)

    first = sampler_on(0, 1)
    seen = next(iter(first))
    with pytest.raises(CheckpointError, match="another order"):
        sampler_on(1, 0).load_state_dict(first.state_dict())
    grown = sampler_on(0, 1, 2)
    grown.load_state_dict(first.state_dict(), allow_changes={"grow"})
    assert sorted(seen + [sample for batch in grown for sample in batch]) == list(range(90))


def counted_reads(monkeypatch):
    calls = {"open": 0, "pread": 0}
    for name, real in {name: getattr(os, name) for name in calls}.items():

        def counting(*arguments, name=name, real=real, **named):
            calls[name] += 1
            return real(*arguments, **named)

        monkeypatch.setattr(os, name, counting)
    return calls


@pytest.mark.slow
def test_boundaries_are_found_once_and_again_when_a_file_changes(monkeypatch):
    write("a.bin", documents_of([4] * 100_000))
    first = TokenDocuments("a.bin", 8, "uint16", EOS, cache="cache")
    calls = counted_reads(monkeypatch)
    assert len(TokenDocuments("a.bin", 3, "uint16", EOS, cache="cache")) == 2 * len(first)
    assert calls["pread"] == 0 and len(pickle.dumps(first)) < 3000
    with Path("a.bin").open("r+b") as file:
        file.seek(100_000)
        file.write(np.uint16(EOS).tobytes())
    assert len(TokenDocuments("a.bin", 8, "uint16", EOS, cache="cache")) == len(first) + 1


def test_a_window_costs_one_read_and_a_file_one_open(monkeypatch):
    for number in range(200):
        write(f"{number}.bin", documents_of([64]))
    time.sleep(0.1)  # a file that has only just changed is compared once more
    data = TokenWindows("*.bin", 8, "uint16")
    calls = counted_reads(monkeypatch)
    assert len(torch.cat(list(CurriculumLoader(data, CurriculumSampler(None, len(data), 100))))) == 1600
    assert calls == {"open": 200, "pread": 1600}


def test_what_would_give_wrong_documents_is_refused():
    write("a.bin", documents_of([4, 4]))
    for eos, message in ((None, "no eos is given"), (3, "no file holds that token"), (70_000, "cannot hold")):
        with pytest.raises(ConfigError, match=message):
            TokenDocuments("a.bin", 8, "uint16", eos)
    with pytest.raises(ConfigError, match="3 scores, and there are 2 documents"):
        TokenDocuments("a.bin", 8, "uint16", EOS).per_piece([1, 2, 3])
    write_datatrove("b", documents_of([4, 4]))
    write("b.ds", documents_of([4, 5]))
    with pytest.raises(AnalysisError, match="does not belong to .*b.ds"):
        TokenDocuments("b.ds", 8)
