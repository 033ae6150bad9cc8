"""The loss of docs/tokens.md on two real ranks, against one big batch."""

import torch

from curriculum_sampler import CurriculumSampler

from ranks import launch
from support import flat, scores, take, with_budget

LENGTHS = scores("lengths", 40)


def model_and_tokens():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1).double(), [torch.randn(length, 3).double() for length in LENGTHS]


def first_steps_gradient(is_weighted):
    model, tokens = model_and_tokens()
    shared = torch.nn.parallel.DistributedDataParallel(model)
    sampler = CurriculumSampler(with_budget(), 40, gradient_accumulation_steps=2, lengths=LENGTHS)
    for batch in take(sampler, 2):
        losses = shared(torch.cat([tokens[sample] for sample in batch])).square()
        (losses.sum() * sampler.world_size / sampler.tokens_in_step if is_weighted else losses.mean() / 2).backward()
    return model.weight.grad.tolist()


def gradients():
    torch.distributed.init_process_group("gloo")
    return first_steps_gradient(True), first_steps_gradient(False)


def test_two_ranks_have_the_gradient_of_one_big_batch(tmp_path):
    model, tokens = model_and_tokens()
    step = flat(take(CurriculumSampler(with_budget(), 40, gradient_accumulation_steps=4, lengths=LENGTHS), 4))
    model(torch.cat([tokens[sample] for sample in step])).square().mean().backward()
    for weighted, mean_of_means in launch(gradients, 2, tmp_path):
        assert torch.allclose(torch.tensor(weighted, dtype=torch.float64), model.weight.grad, rtol=1e-12)
        assert not torch.allclose(torch.tensor(mean_of_means, dtype=torch.float64), model.weight.grad, rtol=1e-3)
