"""`loss_scale`: an average of scaled means is the mean over the whole step."""

import numpy as np
import pytest

from curriculum_sampler import ConfigError, CurriculumLoader, CurriculumSampler, truncate

from support import config, metric, scores, take, with_budget, with_sampling_keys, with_short_steps

SIZE = 100
LENGTHS = scores("lengths", SIZE)
LOSSES = scores("losses", SIZE) / 10  # each sample's mean over its tokens
RUNS = {
    "padded": with_budget(None, 200),
    "packed": with_budget(config(), 200, cost="packed"),
    "short": with_short_steps(),
    "fixed": None,
    "warm-up": with_sampling_keys(None, batch_schedule="0:6 2K:18"),
}


def ranks_of(settings, loss, accumulation=3):
    settings = with_sampling_keys(settings, **({"loss": loss} if loss else {}))
    data = {"lengths": LENGTHS, "scores": {"a": scores("a", SIZE)}, "num_epochs": 2}
    return [CurriculumSampler(settings, SIZE, 3, accumulation, rank, 2, **data) for rank in range(2)]


@pytest.mark.parametrize("loss", ["rows", "tokens"])
@pytest.mark.parametrize("name", RUNS)
def test_scaled_means_average_to_the_mean_of_one_whole_batch(name, loss):
    weights = LENGTHS if loss == "tokens" else np.ones(SIZE)
    ranks = ranks_of(RUNS[name], loss)
    scaled, ids, steps = [], [], 0
    for batches in zip(*(sampler.until_done() for sampler in ranks), strict=True):
        for sampler, batch in zip(ranks, batches, strict=True):
            scaled.append(np.average(LOSSES[batch], weights=weights[batch]) * sampler.loss_scale)
            ids += batch
        if ranks[0].ends_step:
            assert np.mean(scaled) == pytest.approx(np.average(LOSSES[ids], weights=weights[ids]))
            scaled, ids, steps = [], [], steps + 1
    assert steps == ranks[0].curriculum_step > 5


def test_tokens_count_after_the_cut():
    settings = config({"a": metric(low=30, high=30, clustering_type="single_cluster")})
    sampler = CurriculumSampler(with_sampling_keys(settings, loss="tokens"), SIZE, 2, 2, lengths=LENGTHS)
    rows = np.arange(SIZE)[:, None].repeat(100, 1)
    seen = [(batch[:, 0], sampler.loss_scale) for batch in CurriculumLoader(rows, sampler, post_process=truncate("a"))]
    tokens = np.array([np.minimum(LENGTHS[ids.tolist()], 30).sum() for ids, _ in seen]).reshape(-1, 2)
    assert [scale for _, scale in seen] == pytest.approx((tokens / tokens.mean(axis=1, keepdims=True)).ravel())


@pytest.mark.parametrize(("name", "loss"), [("padded", "weighted"), ("fixed", None), ("fixed", "rows")])
def test_it_is_one_where_there_is_nothing_to_weight(name, loss):
    sampler, _ = ranks_of(RUNS[name], loss)
    assert {sampler.loss_scale for _ in sampler} == {1}


def test_it_is_never_guessed():
    sampler, _ = ranks_of(RUNS["padded"], None)
    take(sampler, 1)
    with pytest.raises(ConfigError, match='no data_sampling.loss.*6 micro-batches.*"rows" or "tokens"'):
        _ = sampler.loss_scale
    with pytest.raises(ConfigError, match='loss is "tokens", but the samples have no lengths'):
        CurriculumSampler(with_sampling_keys(None, loss="tokens"), SIZE, 4)
    with pytest.raises(ConfigError, match="only the prompts have lengths"):
        CurriculumSampler(with_sampling_keys(None, loss="tokens"), SIZE, 4, lengths=LENGTHS, num_generations=2)
