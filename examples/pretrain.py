"""Pretrain a small model on token files, and go on after a crash on any number of ranks. docs/pretraining.md runs it.

pretrain.json has two sources, a batch warm-up, and in the last fifth an anneal on the best windows.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from torch import distributed

from curriculum_sampler import CurriculumLoader, CurriculumSampler, TokenWindows

VOCABULARY = 256
SAVE_EVERY = 20


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, 32)
        self.memory = torch.nn.GRU(32, 64, batch_first=True)
        self.head = torch.nn.Linear(64, VOCABULARY)

    def forward(self, windows):
        states, _ = self.memory(self.embedding(windows[:, :-1]))
        return torch.nn.functional.cross_entropy(self.head(states).transpose(1, 2), windows[:, 1:])


def save(parts, checkpoint):
    """By rename, so that a crash leaves the last checkpoint whole."""
    partial = checkpoint.with_suffix(".partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(checkpoint)


def train(checkpoint, crash_at):
    data = TokenWindows({"prose": "shards/prose/*.bin", "code": "shards/code/*.bin"}, 64, "uint16", overlap=1)
    config = Path(__file__).with_suffix(".json")
    sampler = CurriculumSampler(config, len(data), sources=data.sources, lengths=data.lengths)
    loader = CurriculumLoader(data, sampler)

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Model().double())  # so that sums in another order agree
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=sampler.total_steps)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    for windows in loader.until_done():
        loss = model(windows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        step = sampler.curriculum_step
        mean_loss = loss.detach() / sampler.world_size
        distributed.all_reduce(mean_loss)
        if sampler.rank == 0:
            figures = f"batch {sampler.samples_in_step}, {sampler.consumed_tokens} tokens, loss {mean_loss:.6f}"
            print(f"step {step}: {figures}", flush=True)
            if step % SAVE_EVERY == 0:
                save(parts, checkpoint)
        if step == crash_at:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--crash-at", type=int, metavar="STEP")
    arguments = parser.parse_args()
    distributed.init_process_group("gloo")
    train(arguments.checkpoint, arguments.crash_at)
    distributed.destroy_process_group()
