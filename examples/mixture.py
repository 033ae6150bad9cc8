"""Pretrain on three sources, and anneal onto the best of them for the last 20% of the run. It takes a few seconds."""

import torch

from curriculum_sampler import CurriculumLoader, CurriculumSampler

torch.manual_seed(0)
truth = torch.randn(8)


def make_source(size):
    """Rows of (inputs, target), and their quality: the better a row, the less noise is in its target."""
    inputs, quality = torch.randn(size, 8), torch.rand(size)
    return torch.utils.data.TensorDataset(inputs, inputs @ truth + 4 * (1 - quality) * torch.randn(size)), quality


made = {"web": make_source(6000), "code": make_source(3000), "math": make_source(1000)}
datasets = {name: rows for name, (rows, _) in made.items()}

best_last = {
    "difficulty_type": "quantile",
    "easy": "high",
    "min_difficulty": 0.2,
    "max_difficulty": 1,
    "schedule_type": "fixed_discrete",
    "schedule_config": {"difficulty": [1, 0.2], "max_step": ["80%"]},
}
mixture = {
    "weights": {"web": 6, "code": 3, "math": 1},
    "stages": [{"from_step": "80%", "ramp_steps": 10, "weights": {"web": 2, "code": 4, "math": 4}}],
}
learning = {"enabled": True, "curriculum_metrics": {"quality": best_last}}
sampling = {"enabled": True, "total_steps": 500, "mixture": mixture, "curriculum_learning": learning}

scores = {"quality": torch.cat([quality for _, quality in made.values()])}
sampler = CurriculumSampler(
    {"enabled": True, "data_sampling": sampling}, micro_batch_size=32, scores=scores, sources=datasets
)
loader = CurriculumLoader(datasets, sampler)

weights = torch.zeros(8, requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=0.05)
for _ in range(sampler.num_epochs):
    for inputs, targets in loader:
        (inputs @ weights - targets).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if sampler.curriculum_step % 100 == 0:
            mix = ", ".join(f"{name} {share:.0%}" for name, share in sampler.current_weights.items())
            best, error = sampler.current_difficulties["quality"], (weights - truth).norm()
            print(f"step {sampler.curriculum_step}: {mix}; the best {best:.0%} of each; error {error:.2f}")
print(sampler.consumed_by_source)
