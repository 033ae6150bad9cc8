from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumLoader, CurriculumSampler, TokenWindows, reshape, truncate

from support import config, flat, metric

TOKENS = torch.arange(14).reshape(2, 7)
STATE = {"current_difficulties": {"seqlen": 3}}
Pair = namedtuple("Pair", "tokens label")


@pytest.mark.parametrize(
    ("hook", "tokens", "labels"),
    [
        (truncate, [[0, 1, 2], [7, 8, 9]], [5, 6]),
        (reshape, [[0, 1, 2], [3, 4, 5], [7, 8, 9], [10, 11, 12]], [5, 5, 6, 6]),
    ],
)
def test_length_curricula(hook, tokens, labels):
    shorten = hook("seqlen")
    label = torch.tensor([5, 6])
    assert shorten(TOKENS, STATE).view(-1, 3).tolist() == shorten(TOKENS.numpy(), STATE).tolist() == tokens
    for batch in ((TOKENS, label), [TOKENS, label], Pair(TOKENS, label)):
        result = shorten(batch, STATE)
        assert (type(result), [part.tolist() for part in result]) == (type(batch), [tokens, labels])
    for kind in (dict, UserDict):
        batch = kind(input_ids=TOKENS, labels=TOKENS, features=torch.ones(2, 9), names=["5", "6"], note="x")
        result = shorten(batch, STATE)
        assert result["input_ids"].tolist() == result["labels"].tolist() == tokens
        assert (result["features"].shape, result["names"]) == ((len(labels), 9), [str(each) for each in labels])
        assert (type(result), batch["input_ids"].shape) == (kind, (2, 7))
    assert shorten(TOKENS, {"current_difficulties": {"seqlen": 99}}) is TOKENS
    with pytest.raises(ConfigError, match="Did you mean 'seqlen'"):
        hook("seq_len")(TOKENS, STATE)


EIGHT = {"current_difficulties": {"seqlen": 8}}
SAMPLES = [list(range(100 * row + 1, 100 * row + size + 1)) for row, size in enumerate([32, 20, 12, 5])]


def padded(samples, side, prefix=""):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in samples], True, padding_side=side)
    entries = {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100), "attention_mask": (tokens > 0) * 1}
    return {prefix + key: value for key, value in entries.items()}


def real(batch, prefix=""):
    tokens, mask, labels = (batch[prefix + key] for key in ("input_ids", "attention_mask", "labels"))
    assert (tokens > 0).tolist() == (mask > 0).tolist() == (labels > 0).tolist()
    return [[token for token in row if token] for row in tokens.tolist()]


@pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy])
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 12), st.sampled_from(["left", "right"]))
def test_the_same_tokens_are_kept_whichever_side_the_padding_is(convert, sizes, length, side):
    samples = [list(range(1, size + 1)) for size in sizes]
    state = {"current_difficulties": {"seqlen": length}}
    batch = {key: convert(value) for key, value in padded(samples, side).items()}
    assert real(truncate("seqlen")(batch, state)) == [sample[:length] for sample in samples]
    parts = max(1, max(sizes) // length)
    pieces = real(reshape("seqlen")(batch, state))
    joined = [flat(pieces[first : first + parts]) for first in range(0, len(pieces), parts)]
    assert joined == [sample[: parts * length] for sample in samples]


def test_each_entry_follows_its_own_mask():
    batch = padded(SAMPLES, "left") | padded(SAMPLES[::-1], "left", "rejected_")
    batch |= {"inner": padded(SAMPLES, "right"), "position_ids": torch.arange(32)[None]}
    short = truncate("seqlen")(batch, EIGHT)
    assert [len(row) for row in real(short)] == [8, 8, 8, 5]
    assert real(short) == real(short["inner"]) == real(short, "rejected_")[::-1] == [each[:8] for each in SAMPLES]
    assert short["position_ids"][:, 0].tolist() == [0, 12, 20, 24]


def pairwise(mask, form):
    sees = torch.ones(mask.shape[1], mask.shape[1]).tril().bool() & mask.bool()[:, None, None]
    additive = torch.zeros(sees.shape).masked_fill(~sees, -1e9)
    return {"bool": sees, "added": additive, "3-D": sees[:, 0], "heads": sees.repeat(1, 3, 1, 1)}.get(
        form, mask[:, None, None]
    )


@pytest.mark.parametrize("hook", [truncate, reshape])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", ["bool", "added", "3-D", "heads", "keys only"])
def test_a_mask_from_token_to_token_is_cut_on_both_axes(hook, side, form):
    batch = padded(SAMPLES, side)
    right = hook("seqlen")(batch, EIGHT)
    short = hook("seqlen")(batch | {"attention_mask": pairwise(batch["attention_mask"], form)}, EIGHT)
    assert torch.equal(short["attention_mask"], pairwise(right["attention_mask"], form))
    assert torch.equal(short["input_ids"], right["input_ids"])


def test_an_unnamed_mask_is_cut_and_square_embeddings_are_no_mask():
    _, mask, embeddings = reshape("seqlen")((torch.ones(2, 16), torch.ones(1, 1, 16, 16), torch.ones(2, 16, 16)), EIGHT)
    assert (mask.shape, embeddings.shape) == ((4, 1, 8, 8), (4, 8, 16))


def flattened(samples, **options):
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening(**options)([{"input_ids": sample} for sample in samples])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
        {"return_flash_attn_kwargs": True, "return_tensors": "np"},
        {"return_position_ids": False, "return_seq_idx": True},
        {"position_ids_start": 2},
    ],
    ids=str,
)
def test_a_padding_free_batch_is_that_of_the_shorter_samples(options):
    samples = [[7], *SAMPLES, [9]]
    short = truncate("seqlen")(flattened(samples, **options), EIGHT)
    right = [sample[:8] for sample in samples]
    assert repr(short) == repr(flattened(right, **options))


def test_what_cannot_be_cut_right_is_refused_by_name():
    batch = flattened(SAMPLES, return_flash_attn_kwargs=True)
    with pytest.raises(ConfigError, match="cu_seq_lens_q.*Use truncate"):
        reshape("seqlen")(batch, EIGHT)
    with pytest.raises(ConfigError, match="cu_seqlens"):
        truncate("seqlen")(padded(SAMPLES, "right") | {"cu_seqlens": torch.tensor([0, 64, 128])}, EIGHT)
    with pytest.raises(ConfigError, match="position_ids has the shape"):
        truncate("seqlen")(padded(SAMPLES, "right") | {"position_ids": torch.ones(3, 4, 32)}, EIGHT)


@pytest.mark.parametrize(
    ("hook", "cut", "rows"), [(reshape, 4, 4), (reshape, 5, 3), (truncate, 4, 1), (reshape, 16, 1)]
)
def test_each_row_of_a_window_keeps_its_overlap(hook, cut, rows, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(17))
    data = TokenWindows(tmp_path / "tokens.npy", 16, overlap=1)
    whole = config({"cut": metric(low=cut, high=cut, difficulty_step=1, clustering_type="single_cluster")})
    sampler = CurriculumSampler(whole, 1, 1, lengths=data.lengths)
    batch = next(iter(CurriculumLoader(data, sampler, post_process=hook("cut"))))
    assert batch.tolist() == [list(range(row * cut, (row + 1) * cut + 1)) for row in range(rows)]
    assert sampler.tokens_in_step == batch[:, 1:].numel()
