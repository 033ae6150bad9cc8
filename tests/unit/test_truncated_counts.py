"""Token counts and the budget go by what `truncate` leaves, checked on the tensors that a loader gives."""

import copy
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from curriculum_sampler import ConfigError, CurriculumLoader, CurriculumSampler, plan, reshape, truncate

from support import config, flat, metric, scores, stages, take, with_budget, with_sampling_keys

SIZE = 600
CUT = metric(low=16, high=128, total_curriculum_step=28, difficulty_step=16, clustering_type="single_cluster")
RAMP = config({"a": CUT})
EQUAL, UNEQUAL = np.full(SIZE, 128), scores("lengths", SIZE) + 28


def padded(rows):
    return pad_sequence(rows, batch_first=True)


def sampler_of(settings=RAMP, lengths=EQUAL, accumulation=1):
    return CurriculumSampler(settings, SIZE, 8, accumulation, lengths=lengths)


def loader_of(sampler, hook, lengths=EQUAL):
    """Each row repeats its id, counted from 1."""
    rows = [torch.full((length,), sample + 1) for sample, length in enumerate(lengths)]
    return CurriculumLoader(rows, sampler, collate_fn=padded, post_process=hook)


@pytest.mark.parametrize(("hook", "lengths"), [(truncate, EQUAL), (truncate, UNEQUAL), (reshape, EQUAL)])
@pytest.mark.parametrize("order", ["keyed", "once"])
@pytest.mark.parametrize("has_budget", [False, True])
def test_the_counts_are_those_of_the_tensors(hook, lengths, order, has_budget, warned):
    settings = config({"a": CUT}, order=order)
    sampler = sampler_of(with_budget(settings, 1024) if has_budget else settings, lengths, 2)
    batches, consumed = iter(loader_of(sampler, hook("a"), lengths)), 0
    for _ in range(22):
        step = [next(batches), next(batches)]
        consumed += (tokens := sum(int(batch.count_nonzero()) for batch in step))
        assert (sampler.tokens_in_step, sampler.consumed_tokens) == (tokens, consumed)
        assert max(batch.numel() for batch in step) <= 1024
    assert warned() == []


def test_a_batch_of_8_has_128_tokens_and_a_budget_holds_64():
    fixed, budgeted = sampler_of(), sampler_of(with_budget(RAMP, 1024))
    assert (next(iter(loader_of(fixed, truncate("a")))).shape, fixed.tokens_in_step) == ((8, 16), 128)
    shapes = [tuple(batch.shape) for batch in islice(loader_of(budgeted, truncate("a")), 30)]
    widths = [min(128, 16 + 4 * step // 16 * 16) for step in range(1, 31)]
    assert shapes == [(1024 // width, width) for width in widths]


def test_a_pass_is_measured_at_the_longest_limit():
    short = config({"a": CUT | {"max_difficulty": 16}}, order="once")
    loader = loader_of(sampler_of(with_budget(short, 1024)), truncate("a"))
    assert 10 <= len(loader) <= 13  # uncut, it would be 75
    assert sorted(flat(batch[:, 0].tolist() for batch in loader)) == list(range(1, SIZE + 1))


def test_the_configs_key_says_the_same_without_a_loader():
    by_hook, declared = with_budget(RAMP, 1024), with_sampling_keys(with_budget(RAMP, 1024), truncated_by="a")
    run = list(islice(loader_of(sampler_of(by_hook, UNEQUAL), truncate("a"), UNEQUAL), 30))
    assert take(sampler_of(declared, UNEQUAL), 30) == [(batch[:, 0] - 1).tolist() for batch in run]
    tokens = np.mean([int(batch.count_nonzero()) for batch in run])
    assert plan(declared, 30, lengths=UNEQUAL)["tokens_per_step"] == pytest.approx(tokens)
    assert plan(declared, 30, lengths=UNEQUAL, exact=False)["tokens_per_step"] == pytest.approx(tokens, rel=0.05)


def test_samples_that_fit_only_once_they_are_cut():
    settings = with_budget(config({"a": CUT | {"max_difficulty": 64}}), 64)
    with pytest.raises(ConfigError, match="128 tokens, over max_tokens 64.*truncated_by"):
        sampler_of(settings)
    assert len(take(sampler_of(with_sampling_keys(settings, truncated_by="a")), 1)[0]) == 4
    with pytest.raises(ConfigError, match="truncated_by is 'aa', which is no metric. Did you mean 'a'"):
        sampler_of(with_sampling_keys(settings, truncated_by="aa"))


def test_a_hook_that_is_set_or_taken_away_later():
    loader = loader_of(sampler_of(with_budget(config({"a": CUT | {"max_difficulty": 32}}), 1024)), None)
    for hook, shape in ((None, (8, 128)), (truncate("a"), (64, 16)), (None, (8, 128))):
        loader.post_process = hook
        assert next(iter(loader)).shape == shape


def test_a_checkpoint_with_a_cut_does_not_overfill_a_loader_without_one():
    first, second = (loader_of(sampler_of(with_budget(RAMP, 1024)), hook) for hook in (truncate("a"), None))
    next(iter(first))
    assert len(take(copy.deepcopy(first.sampler), 1)[0]) == 64
    second.load_state_dict(first.state_dict())
    assert next(iter(second)).shape == (8, 128)


def test_a_resume_without_the_configs_key_counts_whole_samples_again():
    first = sampler_of(with_sampling_keys(with_budget(RAMP, 1024), truncated_by="a"))
    second = sampler_of(with_budget(RAMP, 1024))
    assert len(take(first, 1)[0]) == 64
    second.load_state_dict(first.state_dict())
    assert len(take(second, 1)[0]) == 8


def test_a_hidden_truncation_is_refused_before_its_first_batch():
    def hook(batch, state):
        return truncate("a")(batch, state)

    sampler = sampler_of(lengths=UNEQUAL)
    with pytest.raises(ConfigError, match='Set data_sampling.truncated_by to "a"'):
        take(loader_of(sampler, hook, UNEQUAL), 1)
    assert sampler.consumed_tokens == 0
    assert len(take(loader_of(sampler_of(lengths=None), hook, UNEQUAL), 5)) == 5


def test_reshaped_rows_of_several_lengths_get_one_warning(warned):
    for lengths in (UNEQUAL, None):
        take(loader_of(sampler_of(lengths=lengths), reshape("a"), UNEQUAL), 5)
    (warning,) = warned()
    assert "rows of one length" in warning


@pytest.mark.parametrize("lowest", [-1, 0])
def test_a_cut_to_nothing_is_refused_at_the_start(lowest):
    cut = stages([lowest, 64], [3], clustering_type="single_cluster")
    with pytest.raises(ConfigError, match=f"'a' gives a length of {lowest}.*min_difficulty"):
        sampler_of(with_sampling_keys(config({"a": cut}), truncated_by="a"))


@pytest.mark.parametrize("has_budget", [False, True])
def test_a_cut_past_every_length_cuts_nothing(has_budget):
    cut = stages([16, 2**63], [1], clustering_type="single_cluster") | {"max_difficulty": 2**63}
    settings = with_sampling_keys(config({"a": cut}), truncated_by="a")
    sampler = sampler_of(with_budget(settings, 1024) if has_budget else settings, UNEQUAL)
    first, second = take(sampler, 2)
    assert sampler.consumed_tokens == 16 * len(first) + UNEQUAL[second].sum()
