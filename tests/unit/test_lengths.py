from collections import UserDict, namedtuple

import pytest
import torch

from curriculum_sampler import ConfigError, reshape, truncate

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
    shorten, label = hook("seqlen"), torch.tensor([5, 6])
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
