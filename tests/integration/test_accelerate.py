"""Real Accelerate. The `on_ranks` functions run in processes of their own."""

import pytest
import torch

from curriculum_sampler import ConfigError, CurriculumLoader, CurriculumSampler

from ranks import launch, new_warnings, skip_compiling_deepspeed
from support import config, flat, scores, take

SIZE = 90
DATA = list(range(SIZE))
SETTINGS = ["default", "use_seedable_sampler", "use_stateful_dataloader", "dispatch_batches"]


def sampler(accumulation=2):
    return CurriculumSampler(config(epochs=4), SIZE, 3, accumulation, scores={"a": scores("a", SIZE)})


def start(setting="default", loader=None, workers=0, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    from curriculum_sampler.integrations.accelerate import prepare

    loading = DataLoaderConfiguration(**({} if setting == "default" else {setting: True}))
    accelerator = Accelerator(cpu=True, dataloader_config=loading, **{"gradient_accumulation_steps": 2, **options})
    return accelerator, prepare(accelerator, loader or CurriculumLoader(DATA, sampler(), num_workers=workers))


def rows(loader):
    return [batch.tolist() for batch in loader]


def save(accelerator, folder):
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()


def train_like_the_example(resume):
    """Shaped like Accelerate's checkpointing example: step checkpoints, and `skip_first_batches` after a load."""
    accelerator, loader = start()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01))
    first_epoch, overall, syncs = 0, 0, 0
    if resume:
        accelerator.load_state("step_20")
        overall = 20
        first_epoch, resume_step = divmod(overall, len(loader))
    for epoch in range(first_epoch, 3):
        active = accelerator.skip_first_batches(loader, resume_step) if resume and epoch == first_epoch else loader
        for ids in active:
            with accelerator.accumulate(model):
                accelerator.backward(model(ids[:, None] / SIZE).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            overall, syncs = overall + 1, syncs + accelerator.sync_gradients
            if overall == 20:
                save(accelerator, "step_20")
    assert syncs == (overall - 20 * resume) // 2
    return [weight.tolist() for weight in model.parameters()]


def on_ranks_run_and_save():
    for setting in SETTINGS:
        accelerator, loader = start(setting, workers=2 * (setting == "default"))
        run = []
        for epoch in range(4):
            for number, batch in enumerate(loader, 1):
                run.append(batch.tolist())
                if epoch == 1 and number in (3, len(loader)):
                    save(accelerator, f"{setting} {'inside' if number == 3 else 'last'}")
            if epoch == 1:
                save(accelerator, f"{setting} boundary")
        assert run == take(sampler())
    return train_like_the_example(resume=False)


def on_ranks_resume():
    from accelerate import Accelerator, skip_first_batches

    length = len(start()[1])
    run = take(sampler())

    def resumed(folder, setting="default"):
        accelerator, loader = start(setting)
        accelerator.load_state(folder)
        return accelerator, loader

    def check(loader, cut, first=None):
        """The rest of the epoch, and the next epoch."""
        end = (cut // length + 1) * length
        assert rows(loader if first is None else first) == run[cut:end] != run[: end - cut]
        assert rows(loader) == run[end : end + length]

    for setting in SETTINGS:
        for place, cut in (("inside", length + 3), ("last", 2 * length), ("boundary", 2 * length)):
            check(resumed(f"{setting} {place}", setting)[1], cut)
        accelerator, loader = resumed(f"{setting} inside", setting)
        state = loader.state_dict()
        take(loader, 2)
        save(accelerator, "second")
        check(resumed("second", setting)[1], length + 5)
        accelerator.load_state(f"{setting} inside")
        save(accelerator, "third")
        assert resumed("third", setting)[1].state_dict() == state
    assert new_warnings() == []

    for counts in ([3], [1, 2], [3, 2], [1]):
        loader = skipping = resumed("default inside")[1]
        for count in counts:
            skipping = skip_first_batches(skipping, count)
        assert len(skipping) == length - sum(counts)
        check(loader, length + sum(counts), skipping)
    accelerator, loader = resumed("default last")
    assert rows(accelerator.skip_first_batches(loader, length)) == []
    check(loader, 2 * length, accelerator.skip_first_batches(loader, 0))
    is_first = accelerator.is_main_process
    assert ["goes back to batch 1" in warning for warning in new_warnings()] == [True] * is_first

    save(Accelerator(cpu=True), "before")
    assert rows(resumed("before")[1]) == run[:length]
    assert ["no sampler state" in warning for warning in new_warnings()] == [True] * is_first

    accelerator, loader = start(loader=CurriculumLoader(DATA, CurriculumSampler(None, SIZE, 4)))
    assert sorted(flat(accelerator.gather_for_metrics(batch).tolist() for batch in loader)) == loader.dataset
    with pytest.raises(ConfigError, match="split_batches"):
        start("split_batches")
    with pytest.raises(ConfigError, match="rank 0 of 5"):
        start(loader=CurriculumLoader(DATA, CurriculumSampler(None, SIZE, 4, rank=0, world_size=5)))
    for setting in ("default", "dispatch_batches") if accelerator.num_processes > 1 else ():
        with pytest.raises(ConfigError, match="shard this sampler a second time"):
            list(start(setting)[0].prepare(torch.utils.data.DataLoader(DATA, batch_sampler=sampler())))
    return train_like_the_example(resume=True)


@pytest.mark.parametrize("world", [1, 2])
def test_every_cell_and_the_final_weights(tmp_path, world):
    weights = launch(on_ranks_run_and_save, world, tmp_path, launcher=world > 1)
    assert launch(on_ranks_resume, world, tmp_path, launcher=world > 1) == weights


def on_ranks_deepspeed_plugin():
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState

    from curriculum_sampler.integrations.accelerate import prepare

    skip_compiling_deepspeed()
    PartialState(cpu=True)  # else, with no GPU, Accelerate counts one process
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=1, gradient_accumulation_steps=2))
    loader = prepare(accelerator, CurriculumLoader(DATA, sampler()))
    model = torch.nn.Linear(1, 1)
    model, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for ids in take(loader, 4):
        accelerator.backward(model(torch.tensor(ids)[:, None] / SIZE).mean())
    save(accelerator, "saved")
    rest = take(loader)
    accelerator.load_state("saved")
    assert take(loader) == rest == take(sampler())[4:]
    return type(model).__name__, model.train_micro_batch_size_per_gpu()


def test_the_deepspeed_plugin(tmp_path):
    assert launch(on_ranks_deepspeed_plugin, 2, tmp_path) == [["DeepSpeedEngine", 3]] * 2
