"""A checkpoint of each framework, as each release wrote it.

To record them, run this file with that release first on the path, and with its key in `FOLDERS` as the argument.

Each function trains for two epochs and gives the ids that reached the model. It either saves into `folder` after step
`SAVED_STEP`, or resumes from there.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from curriculum_sampler import CurriculumLoader, CurriculumSampler, one_pass

from ranks import launch, skip_compiling_deepspeed
from support import TESTS, batches, config, metric, scores

FOLDERS = {
    "0.2.0": TESTS / "fixtures" / "f543ad9" / "frameworks",
    "0.3.0": TESTS / "fixtures" / "released-0.3.0" / "frameworks",
}
SIZE = 48
MICRO_BATCH = 4
ACCUMULATION = 2
SAVED_STEP = 4
SAVED_BATCHES = SAVED_STEP * ACCUMULATION
SCORES = {"a": scores("a", SIZE)}
ONE_PASS = one_pass("a", start=0.3, ramp="40%", num_epochs=2)
KEYED = config({"a": metric(low=40, total_curriculum_step=9)}, epochs=2)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen = []

    def forward(self, ids):
        self.seen.append(ids.tolist())
        return {"loss": self.layer(ids[:, None] / SIZE).square().mean()}


def new_sampler(settings=ONE_PASS):
    return CurriculumSampler(settings, SIZE, MICRO_BATCH, ACCUMULATION, scores=SCORES)


def new_loader(settings=ONE_PASS):
    return CurriculumLoader(range(SIZE), new_sampler(settings))


def run_through(loader, save):
    seen = []
    for batch in batches(loader):
        seen.append(batch)
        if save and len(seen) == SAVED_BATCHES:
            save()
    return seen


def accelerate(folder, resumes):
    from accelerate import Accelerator

    from curriculum_sampler.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    loader = prepare(accelerator, new_loader())
    if resumes:
        accelerator.load_state(folder)
    return run_through(loader, None if resumes else lambda: accelerator.save_state(folder))


def distributed_checkpoint(folder, resumes):
    import torch.distributed.checkpoint

    from curriculum_sampler.integrations import dcp

    loaders = {"keyed": new_loader(KEYED), "once": new_loader()}
    if resumes:
        dcp.load(dict(loaders), folder)
    seen = []
    for keyed, once in zip(*map(batches, loaders.values()), strict=True):
        seen.append(keyed + once)
        if not resumes and len(seen) == SAVED_BATCHES:
            torch.distributed.checkpoint.save(loaders, checkpoint_id=folder)
    return seen


def torchdata(folder, resumes):
    from torchdata.stateful_dataloader import StatefulDataLoader

    sampler = new_sampler()
    loader = StatefulDataLoader(range(SIZE), batch_sampler=sampler, num_workers=2)
    file = Path(folder, "loader.pt")
    if resumes:
        loader.load_state_dict(torch.load(file))
    file.parent.mkdir(exist_ok=True)
    seen = []
    while sampler.epoch < 2:
        for batch in loader:
            seen.append(batch.tolist())
            if not resumes and len(seen) == SAVED_BATCHES:
                torch.save(loader.state_dict(), file)
    return seen


def transformers(folder, resumes):
    from transformers import TrainingArguments

    from curriculum_sampler.integrations.transformers import CurriculumTrainer

    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=2,
        save_steps=SAVED_STEP,
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"ids": sample} for sample in range(SIZE)]
    trainer = CurriculumTrainer(
        Model(), arguments, train_dataset=rows, curriculum_config=ONE_PASS, curriculum_scores=SCORES
    )
    trainer.train(folder if resumes else None)
    if not resumes:
        unneeded = shutil.ignore_patterns("training_args.bin", "rng_state*")
        shutil.copytree(f"output/checkpoint-{SAVED_STEP}", folder, ignore=unneeded)
    return trainer.model.seen


def lightning(folder, resumes):
    import lightning.pytorch as pl

    file = Path(folder, "saved.ckpt")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch)

        def on_train_batch_end(self, *_):
            if not resumes and len(self.model.seen) == SAVED_BATCHES:
                self.trainer.save_checkpoint(file)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, accumulate_grad_batches=ACCUMULATION, **quiet)
    module = Module()
    trainer.fit(module, new_loader(), ckpt_path=file if resumes else None)
    return module.model.seen


def deepspeed(folder, resumes):
    from curriculum_sampler.integrations.deepspeed import initialize

    skip_compiling_deepspeed()
    sizes = {"train_micro_batch_size_per_gpu": MICRO_BATCH, "gradient_accumulation_steps": ACCUMULATION}
    whole = KEYED | sizes | {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
    model = Model()
    engine, _, loader, _ = initialize(
        model=model, model_parameters=model.parameters(), config=whole, training_data=range(SIZE), scores=SCORES
    )
    if resumes:
        engine.load_checkpoint(folder)
    for ids in loader:
        engine.backward(engine(ids)["loss"])
        engine.step()
        if not resumes and len(model.seen) == SAVED_BATCHES:
            engine.save_checkpoint(folder)
            Path(folder, "zero_to_fp32.py").unlink(missing_ok=True)
    return model.seen


FRAMEWORKS = [accelerate, distributed_checkpoint, torchdata, transformers, lightning, deepspeed]


def run_in(work, framework, resumes):
    """In a new process. The checkpoint is `work`/saved."""
    (seen,) = launch(framework, 1, work, "saved", resumes, launcher=framework is deepspeed, preloaded=True)
    return seen


if __name__ == "__main__":
    folder = FOLDERS[sys.argv[1]]
    runs = {}
    for framework in FRAMEWORKS:
        with tempfile.TemporaryDirectory() as work:
            runs[framework.__name__] = run_in(work, framework, resumes=False)
            shutil.copytree(Path(work, "saved"), folder / framework.__name__)
    (folder / "batches.json").write_text(json.dumps(runs, separators=(",", ":")) + os.linesep)
