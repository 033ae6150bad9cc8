"""How many batches match an uninterrupted run after a restart, in each framework with and without us.

One process trains for 4 epochs of 10 shuffled batches and saves on the way. A new process resumes from each save,
after the same `torch.manual_seed`, and its batches are compared place by place.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from common import print_versions, quiet, row
from torch.utils.data import DataLoader

from curriculum_sampler import CurriculumLoader, CurriculumSampler

DATA, BATCH, LENGTH, EPOCHS = list(range(40)), 4, 10, 4
# By name, the batches done at the save.
SAVES = {"inside": 13, "last": 20, "boundary": 20}


def our_loader() -> CurriculumLoader:
    return CurriculumLoader(DATA, CurriculumSampler(None, len(DATA), BATCH))


def loop(loader, save, done: int, first=None) -> list:
    """A plain training loop that runs until all batches are done."""
    seen, source = [], loader if first is None else first
    while done + len(seen) < EPOCHS * LENGTH:
        for batch in source:
            seen.append(batch.tolist())
            for name in ("inside", "last"):
                if not done and len(seen) == SAVES[name]:
                    save(name)
        if not done and len(seen) == SAVES["boundary"]:
            save("boundary")
        source = loader
    return seen


def with_accelerate(ours: bool, resume: str | None, setting: str | None = None) -> list:
    from accelerate import Accelerator, DataLoaderConfiguration

    from curriculum_sampler.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**{setting: True} if setting else {}))
    loader = prepare(accelerator, our_loader()) if ours else accelerator.prepare(DataLoader(DATA, BATCH, shuffle=True))
    done, first = SAVES.get(resume, 0), None
    if resume:
        accelerator.load_state(resume)
        loader.set_epoch(done // LENGTH)
        if setting != "use_stateful_dataloader":
            first = accelerator.skip_first_batches(loader, done % LENGTH)
            loader.set_epoch(done // LENGTH + 1)
    return loop(loader, accelerator.save_state, done, first)


def with_torchdata(ours: bool, resume: str | None) -> list:
    from torchdata.stateful_dataloader import StatefulDataLoader

    order = {"batch_sampler": our_loader().sampler} if ours else {"batch_size": BATCH, "shuffle": True}
    loader = StatefulDataLoader(DATA, **order)
    if resume:
        loader.load_state_dict(torch.load(resume))
    return loop(loader, lambda name: torch.save(loader.state_dict(), name), SAVES.get(resume, 0))


def with_transformers(ours: bool, resume: str | None) -> list:
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    from curriculum_sampler.integrations.transformers import CurriculumTrainer

    seen = []

    class Model(torch.nn.Linear):
        def forward(self, ids):
            seen.append(ids.tolist())
            return {"loss": self.weight.sum()}

    AcceleratorState._reset_state(reset_partial_state=True)
    options = {"per_device_train_batch_size": BATCH, "num_train_epochs": EPOCHS, "use_cpu": True, "disable_tqdm": True}
    when = (
        {"save_strategy": "no"} if resume else {"save_steps": 1}
    )  # the Trainer has one kind of save at an epoch's end
    arguments = TrainingArguments("run", report_to=[], **when, **options)
    trainer = (CurriculumTrainer if ours else Trainer)(Model(1, 1), arguments, train_dataset=[{"ids": n} for n in DATA])
    trainer.train(resume_from_checkpoint=resume and f"run/checkpoint-{SAVES[resume]}")
    return seen


def with_lightning(ours: bool, resume: str | None) -> list:
    import lightning

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, ids, number):
            seen.append(ids.tolist())
            return self.layer.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_train_batch_end(self, *_):
            self.save("inside", "last")

        def on_train_epoch_end(self):
            self.save("boundary")

        def save(self, *names):
            for name in names:
                if not resume and self.global_step == SAVES[name]:
                    self.trainer.save_checkpoint(f"{name}.ckpt")

    off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    loader = our_loader() if ours else DataLoader(DATA, BATCH, shuffle=True)
    lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, **off).fit(
        Model(), loader, ckpt_path=resume and f"{resume}.ckpt"
    )
    return seen


SET_UPS = {
    "Accelerate": with_accelerate,
    "Accelerate, `use_seedable_sampler`": partial(with_accelerate, setting="use_seedable_sampler"),
    "Accelerate, `use_stateful_dataloader`": partial(with_accelerate, setting="use_stateful_dataloader"),
    "torchdata": with_torchdata,
    "Transformers": with_transformers,
    "Lightning": with_lightning,
}


def phase(folder: Path, resuming: bool) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    for number, (title, train) in enumerate(SET_UPS.items()):
        cells = []
        for ours in (False, True):
            work = folder / f"{number} {ours}"
            work.mkdir(exist_ok=True)
            os.chdir(work)
            matches = []
            for resume in SAVES if resuming else [None]:
                torch.manual_seed(0)
                with quiet():
                    seen = train(ours, resume)
                if resume:
                    rest = json.loads(Path("whole.json").read_text())[SAVES[resume] :]
                    matches.append(sum(one == other for one, other in zip(seen, rest, strict=False)))
                else:
                    Path("whole.json").write_text(json.dumps(seen))
            cells.append(", ".join(map(str, matches)))
        if resuming:
            row(title, *cells)


def main() -> None:
    print_versions("torch", "accelerate", "torchdata", "transformers", "lightning")
    print("Matching batches after a save inside an epoch (of 27), on its last batch (of 20), and after it (of 20).\n")
    row("framework", "alone", "with us")
    row(*["---"] * 3)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("run", "resume"):
            subprocess.run([sys.executable, __file__, folder, name], check=True)


if __name__ == "__main__":
    phase(Path(sys.argv[1]), sys.argv[2] == "resume") if sys.argv[1:] else main()
