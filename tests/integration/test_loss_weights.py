"""Under a budget and the key `loss`, each framework takes the steps of one whole batch. Two gloo ranks accumulate."""

import numpy as np
import pytest
import torch

from curriculum_sampler import ConfigError, CurriculumLoader, CurriculumSampler

from ranks import launch, new_warnings, skip_compiling_deepspeed
from support import flat, scores, take, with_budget, with_sampling_keys

SIZE = 60
ACCUMULATION = 2
STEPS = 3
LENGTHS = scores("lengths", SIZE)
UNITS = {"rows": np.ones(SIZE), "tokens": LENGTHS}


def settings_for(loss):
    return with_sampling_keys(with_budget(None, 300), total_steps=STEPS, **({"loss": loss} if loss else {}))


def loader_for(loss):
    return CurriculumLoader(range(SIZE), CurriculumSampler(settings_for(loss), SIZE, lengths=LENGTHS))


class Tally(torch.nn.Module):
    """Each sample has a parameter, whose gradient is that sample's weight in the loss."""

    def __init__(self, loss):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(SIZE))
        self.units = torch.tensor(UNITS.get(loss, UNITS["rows"]), dtype=torch.float32)

    def forward(self, ids):
        return -(self.weights[ids] * self.units[ids]).sum() / self.units[ids].sum()


def with_accelerate(loss):
    from accelerate import Accelerator

    from curriculum_sampler.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    loader = prepare(accelerator, loader_for(loss))
    tally = Tally(loss)
    model, optimizer = accelerator.prepare(tally, torch.optim.SGD(tally.parameters(), 1))
    for ids in loader.until_done():
        with accelerator.accumulate(model):
            accelerator.backward(model(ids))
            optimizer.step()
            optimizer.zero_grad()
    return tally


def with_lightning(loss):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.tally = Tally(loss)

        def training_step(self, ids):
            return self.tally(ids)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    sizes = {"devices": 2, "max_steps": STEPS, "accumulate_grad_batches": ACCUMULATION}
    module = Module()
    pl.Trainer(accelerator="cpu", strategy="ddp", **sizes, **quiet).fit(module, loader_for(loss))
    return module.tally


def start_engine(loss, model, data=range(SIZE), **keys):
    from curriculum_sampler.integrations.deepspeed import initialize

    sizes = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": ACCUMULATION, "gradient_clipping": 0}
    optimizer = torch.optim.SGD(model.parameters(), 1)
    config = settings_for(loss) | sizes | keys
    engine, _, loader, _ = initialize(
        model=model, optimizer=optimizer, config=config, training_data=data, lengths=LENGTHS
    )
    return engine, loader


def with_deepspeed(loss):
    skip_compiling_deepspeed()
    tally = Tally(loss)
    engine, loader = start_engine(loss, tally)
    for ids in loader:
        engine.backward(engine(ids))
        engine.step()
    return tally


def with_a_pipeline(loss):
    import deepspeed

    skip_compiling_deepspeed()
    deepspeed.init_distributed("gloo")
    tally = Tally(loss)
    has_loss_function = loss == "rows"
    model = deepspeed.PipelineModule(
        [lambda ids: ids.long(), tally],
        num_stages=1,
        loss_fn=(lambda output, _: output) if has_loss_function else None,
        dynamic_shape=True,
    )
    engine, _ = start_engine(loss, model, [(float(sample), 0) for sample in range(SIZE)])
    for _ in range(STEPS):
        engine.train_batch()
    return tally


def on_ranks(name):
    train = globals()[name]
    weights = {loss: train(loss).weights.tolist() for loss in ("rows", "tokens", "weighted")}
    with pytest.raises(ConfigError, match=r"no data_sampling\.loss.*4 micro-batches"):
        train(None)
    assert new_warnings() == []
    return weights


def summed_weights(groups, units):
    """Each sample's weight in the mean over its group, added up."""
    total = np.zeros(SIZE)
    for ids in groups:
        np.add.at(total, ids, units[ids] / units[ids].sum())
    return total


@pytest.mark.parametrize("train", [with_accelerate, with_lightning, with_deepspeed, with_a_pipeline])
def test_the_gradient_is_that_of_one_whole_batch(train, tmp_path):
    per_step = 2 * ACCUMULATION
    batches = take(CurriculumSampler(settings_for(None), SIZE, None, per_step, lengths=LENGTHS))
    steps = [flat(batches[first : first + per_step]) for first in range(0, len(batches), per_step)]
    unweighted = summed_weights(batches, UNITS["rows"]) / per_step
    for weights in launch(on_ranks, 2, tmp_path, train.__name__, preloaded=True):
        for loss, units in UNITS.items():
            assert weights[loss] == pytest.approx(summed_weights(steps, units), abs=1e-6)
        assert weights["weighted"] == pytest.approx(unweighted, abs=1e-6)
        assert weights["rows"] != pytest.approx(unweighted, abs=1e-3)


def on_ranks_hide_the_batch():
    skip_compiling_deepspeed()
    engine, loader = start_engine("rows", Tally("rows"))
    first, _ = next(loader), next(loader)
    with pytest.raises(ConfigError, match='took 2 batches before its first loss.*"weighted"'):
        engine.backward(engine(first))
    with pytest.raises(ConfigError, match=r"did not go through engine\.backward"):
        engine.step()
    return True


def test_a_loss_that_cannot_be_matched_with_its_batch_is_refused(tmp_path):
    assert launch(on_ranks_hide_the_batch, 1, tmp_path, preloaded=True) == [True]
