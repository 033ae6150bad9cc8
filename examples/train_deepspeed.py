"""Train on Python's own manual under DeepSpeed, short lines first. Run it again, and it goes on with the same batches.

torchrun --nproc-per-node 2 examples/train_deepspeed.py WORK_FOLDER [STEPS]
"""

import sys
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import deepspeed
import torch

from curriculum_sampler import write_index
from curriculum_sampler.integrations.deepspeed import initialize  # in place of: from deepspeed import initialize

STEPS_PER_SAVE = 5
WIDTH = 80  # bytes; a line is padded to it with zeros

work = Path(sys.argv[1])
steps = int(sys.argv[2]) if len(sys.argv) > 2 else STEPS_PER_SAVE
if not torch.cuda.is_available():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a C++ build on CPUs

lines = [line.strip().encode()[:WIDTH] for topic in topics.values() for line in topic.splitlines()]
lines = [line for line in lines if len(line) > 1]
rows = torch.tensor([list(line.ljust(WIDTH, b"\0")) for line in lines])
dataset = torch.utils.data.TensorDataset(torch.arange(len(rows)), rows)
index = write_index([len(line) for line in lines], work, "length")

length = {
    "index_to_sample_path": str(index / "length_index_to_sample"),
    "difficulty_type": "percentile",
    "clustering_type": "schedule_based",
    "min_difficulty": 10,
    "max_difficulty": 100,
    "schedule_type": "fixed_linear",
    "schedule_config": {"total_curriculum_step": 10, "difficulty_step": 10},
}
learning = {"enabled": True, "curriculum_metrics": {"length": length}}
config = {
    "train_batch_size": 16,
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "Adam", "params": {"lr": 0.05, "torch_adam": True}},
    "data_efficiency": {"enabled": True, "data_sampling": {"enabled": True, "curriculum_learning": learning}},
}

torch.manual_seed(0)
model = torch.nn.Embedding(256, 256)  # from each byte to the odds of the next
engine, _, loader, _ = initialize(
    model=model, model_parameters=model.parameters(), training_data=dataset, config=config
)
sampler = loader.data_sampler
checkpoints = work / "checkpoints"
if (checkpoints / "latest").exists():
    engine.load_checkpoint(checkpoints)

for ids, tokens in islice(loader, steps * engine.gradient_accumulation_steps()):
    tokens = tokens.to(engine.device)
    logits = engine(tokens[:, :-1])
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=0)
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {sampler.curriculum_step} {sampler.current_difficulties} ids {ids.tolist()} loss {loss:.3f}")
    if sampler.ends_step and sampler.curriculum_step % STEPS_PER_SAVE == 0:
        engine.save_checkpoint(checkpoints)

torch.distributed.destroy_process_group()
