"""Train under DeepSpeed with a curriculum. Run it again, and it goes on from its checkpoint with the same batches.

torchrun --nproc-per-node 2 examples/train_deepspeed.py WORK_FOLDER
"""

import sys
from itertools import islice
from pathlib import Path

import deepspeed
import torch

from curriculum_sampler import write_index
from curriculum_sampler.integrations.deepspeed import initialize  # in place of: from deepspeed import initialize

STEPS_PER_LAUNCH = 5

work = Path(sys.argv[1])
if not torch.cuda.is_available():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a C++ build on CPUs

torch.manual_seed(0)
inputs = torch.randn(1000, 8)
dataset = torch.utils.data.TensorDataset(torch.arange(1000), inputs, inputs.sum(dim=1, keepdim=True))
index = write_index(inputs.norm(dim=1), work, "norm")

norm = {
    "index_to_sample_path": str(index / "norm_index_to_sample"),
    "difficulty_type": "percentile",
    "clustering_type": "schedule_based",
    "min_difficulty": 10,
    "max_difficulty": 100,
    "schedule_type": "fixed_linear",
    "schedule_config": {"total_curriculum_step": 10, "difficulty_step": 10},
}
learning = {"enabled": True, "curriculum_metrics": {"norm": norm}}
config = {
    "train_batch_size": 16,
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "Adam", "params": {"lr": 0.05, "torch_adam": True}},
    "data_efficiency": {"enabled": True, "data_sampling": {"enabled": True, "curriculum_learning": learning}},
}

model = torch.nn.Linear(8, 1)
engine, _, loader, _ = initialize(
    model=model, model_parameters=model.parameters(), training_data=dataset, config=config
)
if (work / "checkpoints").exists():
    engine.load_checkpoint(work / "checkpoints")

for ids, features, targets in islice(loader, STEPS_PER_LAUNCH * engine.gradient_accumulation_steps()):
    loss = torch.nn.functional.mse_loss(engine(features.to(engine.device)), targets.to(engine.device))
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        sampler = loader.data_sampler
        print(f"step {sampler.curriculum_step} {sampler.current_difficulties} ids {ids.tolist()} loss {loss:.3f}")

engine.save_checkpoint(work / "checkpoints")
torch.distributed.destroy_process_group()
