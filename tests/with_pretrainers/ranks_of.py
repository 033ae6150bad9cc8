"""One rank of a run under torchrun. It writes the rows that it was given to a file.

python ranks_of.py FRAMEWORK NAME LAST_STEP [CHECKPOINT]
"""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

LENGTH = 16
EOS = 63


def olmo_core(name, last_step, checkpoint):
    from olmo_core.nn.transformer import TransformerConfig
    from olmo_core.optim import AdamWConfig
    from olmo_core.train import Duration, TrainerConfig
    from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModuleConfig
    from with_olmo_core import OlmoLoader

    from curriculum_sampler import TokenWindows

    model = TransformerConfig.llama_like(d_model=16, vocab_size=64, n_layers=1, n_heads=2).build()
    module = TransformerTrainModuleConfig(
        rank_microbatch_size=2 * LENGTH,
        max_sequence_length=LENGTH,
        optim=AdamWConfig(),
        dp_config=TransformerDataParallelConfig(name="ddp"),
    ).build(model)
    loader = OlmoLoader("config.json", TokenWindows("tokens.bin", LENGTH, "uint32"), 8, "work", module.dp_process_group)
    rows = []
    model.embeddings.register_forward_pre_hook(lambda _, given: rows.extend(given[0].tolist()))
    keys = {"save_folder": name, "max_duration": Duration.steps(last_step), "load_path": checkpoint}
    TrainerConfig(**keys, load_trainer_state=True, async_bookkeeping=False).build(module, loader).fit()
    return [row for row in rows if any(row)]  # its dry run has zeros


def torchtitan(name, last_step, checkpoint):
    """Its trainer needs a GPU. This builds, saves and loads the loader as that does."""
    from with_torchtitan import TitanLoader

    config = TitanLoader.Config(dataset_path="tokens.bin", curriculum="config.json", eos=EOS)
    placement = {"dp_rank": distributed.get_rank(), "dp_world_size": distributed.get_world_size()}
    loader = config.build(**placement, tokenizer=None, seq_len=LENGTH, local_batch_size=2, snapshot_every_n_steps=None)
    if checkpoint:
        dcp.load({"dataloader": loader}, checkpoint_id=checkpoint)
    batches = (last_step - loader.loader.sampler.curriculum_step) * 4 // distributed.get_world_size()
    rows = []
    for inputs, labels in islice(loader, batches):
        assert torch.equal(labels[:, :-1] == -100, inputs["positions"][:, 1:] == 0)
        assert torch.equal(labels == -100, inputs["input"] == EOS)
        rows += inputs["input"].tolist()
    dcp.save({"dataloader": loader}, checkpoint_id=f"{name}/step{last_step}")
    return rows


def torchtitans_own(name, last_step, checkpoint):
    from torchtitan.components.dataloader import ParallelAwareDataloader

    loader = ParallelAwareDataloader(range(99), distributed.get_rank(), distributed.get_world_size())
    if checkpoint:
        dcp.load({"dataloader": loader}, checkpoint_id=checkpoint)
    dcp.save({"dataloader": loader}, checkpoint_id=f"{name}/step{last_step}")
    return []


if __name__ == "__main__":
    framework, name, last_step, *checkpoint = sys.argv[1:]
    distributed.init_process_group("gloo")
    rows = globals()[framework](name, int(last_step), next(iter(checkpoint), None))
    Path(f"{name}-{distributed.get_rank()}.json").write_text(json.dumps(rows))
    distributed.destroy_process_group()
