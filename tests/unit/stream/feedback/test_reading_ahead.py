"""Under feedback, workers do not read far beyond its delay."""

import multiprocessing

import pytest
import torch

from curriculum_sampler import CurriculumLoader, CurriculumSampler

from support import adaptive, config, reward_at, scores, with_results


def run(source):
    batches = []
    for batch in source.until_done():
        batches.append(list(map(int, batch)))
        source.report({"a": reward_at(len(batches))})
    return batches


@pytest.mark.slow
def test_a_large_prefetch_factor_is_capped():
    def sampler():
        return CurriculumSampler(config({"a": adaptive()}), 4000, 2, scores={"a": scores("a", 4000)}, total_steps=300)

    reads = multiprocessing.Value("i", 0)

    def counting(ids):
        with reads.get_lock():
            reads.value += 1
        return ids

    loader = CurriculumLoader(range(4000), sampler(), num_workers=1, prefetch_factor=256, collate_fn=counting)
    assert run(loader) == run(sampler())
    assert reads.value < 4 * 300


def test_results_may_be_tensors_with_gaps():
    samplers = [CurriculumSampler(with_results(), 8, 4) for _ in range(2)]
    given = [None, torch.tensor(1.0, requires_grad=True), torch.tensor([0.0]), 1]
    for sampler, values in zip(samplers, (given, [None, 1, 0, 1]), strict=True):
        sampler.report_samples(next(iter(sampler)), values)
    assert samplers[0].state_dict() == samplers[1].state_dict()
