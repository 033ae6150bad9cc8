"""A small bandit sets a mixture's weights from each source's loss. It takes a few seconds.

Each source is a task of its own. "easy" is learnt at once, "hard" slowly, and "noise" never. The bandit pays for a
fall in loss and not for a high one, so it leaves "noise" alone, and "easy" once that is learnt.
"""

import torch

from curriculum_sampler import CurriculumLoader, CurriculumSampler

torch.manual_seed(0)
NAMES, WIDTH = ["easy", "hard", "noise"], 64


def make_source(number, features):
    inputs = torch.randn(4000, WIDTH) * (torch.arange(WIDTH) < features) / max(1, features) ** 0.5
    targets = inputs @ torch.randn(WIDTH) + torch.randn(4000) * (features == 0)
    return torch.utils.data.TensorDataset(torch.full((4000,), number), inputs, targets)


datasets = {name: make_source(number, (2, WIDTH, 0)[number]) for number, name in enumerate(NAMES)}
sampler = CurriculumSampler(None, micro_batch_size=96, sources=datasets, total_steps=300)
loader = CurriculumLoader(datasets, sampler, num_workers=2)

weights = torch.zeros(len(NAMES), WIDTH, requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=0.3)
# The bandit's state. To resume, save it with the model and the loader.
progress = torch.zeros(len(NAMES))


def losses_of(sources, inputs, targets):
    return ((weights[sources] * inputs).sum(1) - targets).square()


for _ in range(sampler.num_epochs):
    for sources, inputs, targets in loader:
        before = losses_of(sources, inputs, targets)
        before.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            fall = before - losses_of(sources, inputs, targets)
        by_source = torch.zeros(len(NAMES)).index_add(0, sources, fall) / sources.bincount(minlength=3).clamp(min=1)
        progress = 0.8 * progress + 0.2 * by_source.clamp(min=0)
        shares = 0.05 + 0.85 * progress / progress.sum()  # each keeps a floor, so that it is still tried
        loader.set_weights(dict(zip(NAMES, shares, strict=True)))
        if sampler.curriculum_step in (5, 25, 100, 300):
            mix = ", ".join(f"{name} {share:.0%}" for name, share in sampler.current_weights.items())
            print(f"step {sampler.curriculum_step}: {mix}")
print(sampler.consumed_by_source)
