"""A plugin that writes down what reaches the model: each micro-batch's rows, split into their samples."""

import json
import os
import sys
from pathlib import Path

import torch
from axolotl.integrations.base import BasePlugin
from transformers import TrainerCallback


def write(name, record):
    with Path(f"{name}-{os.environ.get('RANK', '0')}.jsonl").open("a") as file:
        file.write(json.dumps(record) + "\n")


class Rates(TrainerCallback):
    def on_step_begin(self, args, state, control, optimizer, **_):
        write(f"{args.output_dir}/rates", optimizer.param_groups[0]["lr"])


class Recorder(BasePlugin):
    def register(self, cfg):
        if not torch.cuda.is_available():  # on several ranks, Axolotl asks this of a build for GPUs that has none
            torch.cuda.can_device_access_peer = lambda *_: True

    def load_datasets(self, cfg, preprocess=False):
        cfg.device_map = None  # on several ranks, Axolotl asks for a GPU by its number

    def pre_model_load(self, cfg):
        Path(cfg.output_dir).mkdir(exist_ok=True)
        Path(cfg.output_dir, "model-was-loaded").touch()

    def add_callbacks_pre_trainer(self, cfg, model):
        return [Rates()]

    def post_model_load(self, cfg, model):
        def note(module, _, inputs, outputs):
            if module.training:
                record = {"rows": inputs["input_ids"].tolist(), "leak": leak(module, inputs, outputs)}
                write(f"{cfg.output_dir}/batches", record)

        model.register_forward_hook(note, with_kwargs=True)


@torch.no_grad()
def leak(model, inputs, outputs):
    """How far the logits of a row's second sample are from those that it gets alone. None if there is none."""
    if "position_ids" not in inputs:
        return None
    starts = torch.nonzero(inputs["position_ids"][0] == 0)[:, 0].tolist()
    if len(starts) < 3:
        return None
    second = slice(starts[1], starts[2])
    alone = model.forward(input_ids=inputs["input_ids"][:1, second], use_cache=False).logits
    return (alone - outputs.logits[:1, second]).abs().max().item()


class Breaker(BasePlugin):
    """After it, a module that our plugin needs cannot be imported."""

    def __init__(self):
        super().__init__()
        sys.modules["axolotl.common.datasets"] = None
