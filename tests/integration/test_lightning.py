"""Real Lightning, with no set-up beyond passing the loader. The `on_ranks` functions run in processes of their own."""

import importlib
import json
from functools import partial
from pathlib import Path

import pytest
import torch

from curriculum_sampler import CheckpointError, CurriculumLoader, CurriculumSampler

import ranks
from ranks import new_warnings
from support import config, python, scores, take

launch = partial(ranks.launch, preloaded=True)
SIZE = 48
DATA = list(range(SIZE))


def sampler(rank=None, world=None):
    return CurriculumSampler(config(), SIZE, 4, 1, rank, world, {"a": scores("a", SIZE)})


def fit(package, world, resume=None, plain=False, fail_at=None, validate=True, **options):
    pl = importlib.import_module(package)
    seen = []

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, ids, number):
            if self.global_step == fail_at:
                raise ZeroDivisionError
            seen.append(ids.tolist())
            return self.layer(ids[:, None] / SIZE).square().mean()

        def validation_step(self, ids, number):
            self.log("ids", ids.float().mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def keep(name, **when):
        return pl.callbacks.ModelCheckpoint(".", name, save_top_k=-1, auto_insert_metric_name=False, **when)

    callbacks = [keep("step {step}", every_n_train_steps=1), keep("epoch {epoch}", every_n_epochs=1)]
    callbacks.append(keep("validated {epoch}", every_n_epochs=1, save_on_train_epoch_end=False, monitor="ids"))
    if plain:
        callbacks = [keep("plain {step}", every_n_train_steps=2)]
    elif resume or fail_at:
        callbacks = [pl.callbacks.OnExceptionCheckpoint(".", "failed")] if fail_at else []
    loader = torch.utils.data.DataLoader(DATA, 4) if plain else CurriculumLoader(DATA, sampler(), num_workers=world - 1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": bool(callbacks)}
    strategy = "ddp" if world > 1 else "auto"
    trainer = pl.Trainer(
        accelerator="cpu", devices=world, strategy=strategy, max_epochs=3, callbacks=callbacks, **quiet, **options
    )
    model = Model()
    trainer.fit(
        model,
        loader,
        torch.utils.data.DataLoader(DATA, 24) if validate else None,
        ckpt_path=resume and f"{resume}.ckpt",
    )
    return [seen, [weight.tolist() for weight in model.parameters()]]


def on_ranks_run(package, world):
    fit(package, world, plain=True)
    if world == 1:
        with pytest.raises(ZeroDivisionError):
            fit(package, world, fail_at=5)
    return fit(package, world)


def on_ranks_resume(package, world, names):
    results = [fit(package, world, name) for name in names]
    for name, result in zip(names[:2], results, strict=False):
        assert (
            fit(package, world, name, validate=False, max_steps=999)
            == fit(package, world, name, validate=False)
            == result
        )
    assert new_warnings() == []
    with pytest.raises(CheckpointError, match="no sampler state"):
        fit(package, world, "plain 2")
    return results, new_warnings()


@pytest.mark.parametrize(
    ("package", "world"), [("lightning.pytorch", 1), ("lightning.pytorch", 2), ("pytorch_lightning", 1)]
)
def test_a_restart_is_exact_from_every_kind_of_checkpoint(tmp_path, package, world):
    length = 12 // world
    cuts = {f"step {step}": step for step in (3, length, length + 2, 2 * length)}
    cuts |= {"epoch 0": length, "epoch 1": 2 * length, "validated 0": length} | ({"failed": 5} if world == 1 else {})
    whole = launch(on_ranks_run, world, tmp_path, package, world, launcher=world > 1)
    resumed = launch(on_ranks_resume, world, tmp_path, package, world, list(cuts), launcher=world > 1)
    for rank, ((seen, weights), (results, warnings)) in enumerate(zip(whole, resumed, strict=True)):
        assert seen == take(sampler(rank, world))
        for (name, cut), result in zip(cuts.items(), results, strict=True):
            assert result == [seen[cut:], weights], name
            assert result[0][:3] != seen[:3]
        assert warnings == []


def test_a_loader_made_before_lightning_starts_its_processes(tmp_path):
    python(__file__, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == take(sampler(rank, 2))


if __name__ == "__main__":
    batches, _ = fit("lightning.pytorch", 2)
    Path(f"{torch.distributed.get_rank()}.json").write_text(json.dumps(batches))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
