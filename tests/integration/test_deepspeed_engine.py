"""The real engine over gloo. A launch is slow, so each checks many things; the `on_ranks` functions run inside it."""

import copy
import json
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from curriculum_sampler import CheckpointError, ConfigError, CurriculumSampler, write_index
from curriculum_sampler.checkpoint.files import read_state

import ranks
from ranks import new_warnings, skip_compiling_deepspeed
from support import TWO, config, flat, metric, paths, scores, take

launch = partial(ranks.launch, preloaded=True)
SIZE = 400
DATA = torch.utils.data.TensorDataset(torch.arange(SIZE))
CASES = {
    "zero 0": {},
    "zero 1, workers": {"stage": 1, "workers": 2},
    "zero 2, deepspeed order": {"stage": 2, "order": "deepspeed"},
    "zero 3": {"stage": 3},
    "curriculum off": {"enabled": False},
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def forward(self, ids):
        inputs = ids[:, None].float() / SIZE
        return (self.layers(inputs) - inputs.square()).square().mean()


def ds_config(stage=0, enabled=True, metrics=TWO, **settings):
    whole = config(
        {name: paths("index", name) | each for name, each in metrics.items()},
        cache="clusters",
        epochs=7,
        train_batch_size=16,
        train_micro_batch_size_per_gpu=4,
        optimizer={"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
        zero_optimization={"stage": stage},
        **settings,
    )
    whole["data_efficiency"]["data_sampling"]["curriculum_learning"]["enabled"] = enabled
    return whole


def start(settings, data=DATA, stock=False, model=None, **extra):
    import deepspeed

    from curriculum_sampler.integrations.deepspeed import initialize

    skip_compiling_deepspeed()
    model = model or Model()
    engine, _, loader, _ = (deepspeed.initialize if stock else initialize)(
        model=model, model_parameters=model.parameters(), training_data=data, config=settings, **extra
    )
    return engine, loader


def train(engine, batches, count):
    log = []
    for (ids,) in islice(batches, count):
        loss = engine(ids)
        engine.backward(loss)
        engine.step()
        log.append([ids.tolist(), loss.item()])
    return log


def ids_of(log):
    return [ids for ids, _ in log]


def reference(settings, rank=0, world_size=1, count=None):
    return take(CurriculumSampler(settings, SIZE, rank=rank, world_size=world_size), count)


def write_indexes(folder):
    for name in TWO:
        write_index(scores(name, SIZE), folder / "index", name)
    return folder


def on_ranks_run_and_save():
    logs = {}
    for name, case in CASES.items():
        engine, loader = start(ds_config(**case))
        batches = iter(loader)
        train(engine, batches, 16)
        engine.save_checkpoint(name, client_state={"mine": 7})
        logs[name] = train(engine, batches, 20)
        engine.save_checkpoint(name, tag="later", save_latest=False)
        logs[name] += train(engine, batches, 100)
    stock, batches = start(ds_config(), stock=True) if dist.get_world_size() == 1 else (None, None)
    if stock:
        batches = iter(batches)
        train(stock, batches, 24)
        stock.save_checkpoint("stock")
        logs["stock"] = train(stock, batches, 120)
    return logs, new_warnings()


def on_ranks_resume(names):
    logs = {}
    for name in names:
        engine, loader = start(ds_config(**CASES.get(name, {})))
        batches = iter(loader)
        np.random.seed(99)
        for _ in range(1 if name == "zero 3" else 2):  # DeepSpeed loads ZeRO 3 only into a fresh engine
            _, client_state = engine.load_checkpoint(name)
        assert np.random.rand() == np.random.RandomState(99).rand()
        assert name == "stock" or client_state["mine"] == 7
        logs[name] = train(engine, batches, 120)
    return logs, new_warnings()


@pytest.fixture(scope="module")
def saved_runs(tmp_path_factory):
    folders = {world: write_indexes(tmp_path_factory.mktemp("run")) for world in (1, 2)}
    return {world: (folder, launch(on_ranks_run_and_save, world, folder)) for world, folder in folders.items()}


@pytest.mark.parametrize("world", [1, 2])
def test_a_restart_gives_the_same_batches_and_losses(saved_runs, world, monkeypatch):
    import deepspeed

    folder, runs = saved_runs[world]
    monkeypatch.chdir(folder)
    resumed = launch(on_ranks_resume, world, folder, list(CASES))
    for rank, ((logs, warnings), (again, later_warnings)) in enumerate(zip(runs, resumed, strict=True)):
        assert warnings == later_warnings == []
        for name, case in CASES.items():
            stream = reference(ds_config(**case), rank, world, 136)
            # On several gloo ranks, 0.19.6's ZeRO 3 gives other losses on every run, with any loader.
            if not (name == "zero 3" and world > 1 and deepspeed.__version__ == "0.19.6"):
                assert again[name] == logs[name], name
            assert ids_of(again[name]) == ids_of(logs[name]) == stream[16:] != stream[:120]
            assert read_state(folder / name)[1]["consumed_samples"] == 16 * 4 * world


def test_from_two_ranks_to_one(saved_runs):
    folder, runs = saved_runs[2]
    ((logs, _),) = launch(on_ranks_resume, 1, folder, ["zero 0"])
    by_rank = [ids_of(run["zero 0"]) for run, _ in runs]
    assert ids_of(logs["zero 0"]) == flat(zip(*by_rank, strict=True))[:120]


def test_a_checkpoint_of_the_stock_engine(saved_runs, monkeypatch):
    folder, ((logs, _),) = saved_runs[1]
    monkeypatch.chdir(folder)
    state = read_state(folder / "stock")[1]
    ((again, warnings),) = launch(on_ranks_resume, 1, folder, ["stock"])
    if "sampler_rng_state" in state:
        assert (again["stock"], warnings) == (logs["stock"], [])
    else:
        sampler = CurriculumSampler(ds_config(), SIZE, recover=True)
        sampler.load_state_dict(state)
        assert take(sampler, 120) == ids_of(logs["stock"])
        assert ["legacy" in warning for warning in warnings] == [True]


class Mpu:
    """Tensor-parallel neighbours, with as few methods as DeepSpeed accepts."""

    def __init__(self, tensor_size):
        rank, world = dist.get_rank(), dist.get_world_size()
        data = [dist.new_group(range(first, world, tensor_size)) for first in range(tensor_size)][rank % tensor_size]
        firsts = range(0, world, tensor_size)
        model = [dist.new_group(range(first, first + tensor_size)) for first in firsts][rank // tensor_size]
        for kind, group in (("data", data), ("model", model)):
            setattr(self, f"get_{kind}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{kind}_parallel_rank", group.rank)
            setattr(self, f"get_{kind}_parallel_world_size", group.size)


def on_ranks_check_features():
    import deepspeed

    from curriculum_sampler.integrations.deepspeed import attach

    stock_methods = dict(vars(deepspeed.DeepSpeedEngine))
    settings = ds_config(workers=2, dataloader_drop_last=True)
    settings["data_efficiency"]["data_sampling"]["pin_memory"] = True
    untouched = copy.deepcopy(settings)
    engine, loader = start(settings, collate_fn=lambda samples: [int(ids) for (ids,) in samples])
    rank, alone = dist.get_rank(), CurriculumSampler(settings, SIZE)
    assert settings == untouched
    engine.set_data_post_process_func(lambda batch, state: (batch, state["current_difficulties"]))
    batches = iter(loader)
    run = list(islice(batches, 9))
    for route in ("eval", "train"):
        held_out = flat(
            engine.deepspeed_io(torch.utils.data.Subset(DATA, range(50)), route=route, num_local_io_workers=0)
        )
        everyone = [None, None]
        dist.all_gather_object(everyone, held_out)
        assert len(set(flat(everyone))) == 48  # drop_last
    run += iter(loader)
    assert run == [(ids, alone.current_difficulties) for _ in range(7) for ids in alone]
    assert len(run) == len(loader)

    engine, loader = start(ds_config())
    train(engine, loader, 3)
    engine.save_checkpoint("middle")
    assert ["accumulation" in warning for warning in new_warnings()] == [True] * (rank == 0)

    for enabled in (True, False):
        engine, nothing = start(ds_config(enabled=enabled), data=None, stock=True)
        engine.global_steps = 3
        engine.save_checkpoint("stateless")
        loader = attach(engine, DATA)
        engine.load_checkpoint("stateless", load_module_only=True)
        engine.load_checkpoint("no such folder")
        assert (nothing, new_warnings()) == (None, [])
        if enabled:
            with pytest.raises(CheckpointError, match="no sampler state.*pass strict=False to initialize"):
                engine.load_checkpoint("stateless")
            loader = attach(engine, DATA, strict=False)
        engine.load_checkpoint("stateless")
        assert ["starts over" in warning for warning in new_warnings()] == [True] * (rank == 0 and not enabled)
        done = 3 * engine.gradient_accumulation_steps() if enabled else 0
        assert next(loader)[0].tolist() == reference(ds_config(enabled=enabled), rank, 2, done + 1)[done]

    engine, loader = start(ds_config(), data=None if rank else DATA)
    engine.save_checkpoint("half")
    engine.load_checkpoint("half")
    assert (loader is None) == (rank == 1)

    with pytest.raises(ConfigError, match="disagree on seed"):
        start(ds_config(seed=rank))
    with pytest.raises(ConfigError, match="disagree on indexes"):
        start(ds_config(), scores={"a": scores(rank, SIZE)})
    with pytest.raises(Exception, match="covers 400 samples"):
        start(ds_config(), data=torch.utils.data.Subset(DATA, range(SIZE - rank)))

    dummy = {"index_to_sample_path": "dummy", "index_to_metric_path": "dummy", "clustering_type": "single_cluster"}
    settings = ds_config(metrics={"m": metric(schedule="custom", **dummy)})
    settings["data_efficiency"]["data_routing"] = {"enabled": False}
    Path(f"{rank}.json").write_text(json.dumps(settings), "utf-8-sig")
    engine, loader = start(f"{rank}.json", mpu=Mpu(1))
    engine.set_custom_curriculum_learning_schedule({"m": lambda step: 2 * step})
    engine.set_data_post_process_func(lambda batch, state: state["current_difficulties"]["m"])
    assert list(islice(loader, 6)) == [2, 2, 4, 4, 6, 6]

    engine, _ = start(ds_config(), data=None)
    assert [ids.tolist() for (ids,) in islice(engine.deepspeed_io(DATA), 9)] == reference(ds_config(), rank, 2, 9)
    assert len(start(ds_config() | {"data_efficiency": {}})[1]) == SIZE // 8
    assert dict(vars(deepspeed.DeepSpeedEngine)) == stock_methods
    return "checked"


def test_features_on_two_ranks(tmp_path):
    assert launch(on_ranks_check_features, 2, write_indexes(tmp_path)) == ["checked"] * 2


def on_ranks_route_tokens():
    from deepspeed.runtime.data_pipeline.data_routing.helper import convert_to_random_ltd

    schedule = {"min_value": 8, "max_value": 16, "schedule_type": "fixed_linear"}
    schedule["schedule_config"] = {"require_steps": 4, "seq_per_step": 2}
    routing = {"enabled": True, "total_layer_num": 2, "random_ltd_layer_num": 1, "random_ltd_layer_id": [1]}
    routing |= {"model_mask_name": None, "model_type": "decoder", "hidden_state_order": "batch_seq_dim"}
    settings = ds_config()
    settings["data_efficiency"]["data_routing"] = {
        "enabled": True,
        "random_ltd": routing | {"random_ltd_schedule": schedule},
    }
    engine, loader = start(settings)
    convert_to_random_ltd(engine, torch.nn.Tanh)
    engine.random_ltd_scheduler.update_seq(2)
    engine.save_checkpoint("routed")
    engine.random_ltd_scheduler.update_seq(4)
    engine.load_checkpoint("routed")
    return engine.random_ltd_scheduler.get_current_seq(), next(loader)[0].tolist()


def on_ranks_take_over_from_workers():
    engine, loader = start(ds_config(workers=2), stock=True)
    train(engine, loader, 8)
    engine.save_checkpoint("ahead")
    start(ds_config(workers=2))[0].load_checkpoint("ahead")
    return new_warnings()


def test_a_stock_checkpoint_that_was_ahead_of_training_warns(tmp_path):
    (warnings,) = launch(on_ranks_take_over_from_workers, 1, write_indexes(tmp_path))
    assert "read 16 samples ahead" in warnings[-1]


def test_data_routing_is_left_working(tmp_path, monkeypatch):
    monkeypatch.chdir(write_indexes(tmp_path))
    assert launch(on_ranks_route_tokens, 1, tmp_path) == [[12, reference(ds_config(), count=1)[0]]]


def on_ranks_tensor_parallel():
    skip_compiling_deepspeed()
    dist.init_process_group("gloo")
    engine, loader = start(ds_config(), mpu=Mpu(2))
    first = train(engine, loader, 6)
    engine.save_checkpoint("saved")
    rest = train(engine, loader, 20)
    engine.load_checkpoint("saved")
    assert train(engine, loader, 20) == rest
    return ids_of(first + rest)


def test_tensor_parallel_2_by_data_parallel_2(tmp_path, monkeypatch):
    monkeypatch.chdir(write_indexes(tmp_path))
    expected = [reference(ds_config(), rank // 2, 2, 26) for rank in range(4)]
    assert launch(on_ranks_tensor_parallel, 4, tmp_path) == expected


def on_ranks_pipeline():
    import deepspeed

    skip_compiling_deepspeed()
    deepspeed.init_distributed("gloo")
    inputs = torch.arange(SIZE)[:, None] / SIZE
    data, seen = torch.utils.data.TensorDataset(inputs, inputs.square()), []

    def pipeline():
        model = deepspeed.PipelineModule(list(Model().layers), num_stages=2, loss_fn=torch.nn.MSELoss())
        return start(ds_config(), data, model=model)

    def note(batch, state):
        seen.append((batch[0][:, 0] * SIZE).round().int().tolist())
        return batch

    engine, _ = pipeline()
    engine.eval_batch(iter([(inputs[:4], inputs[:4])] * 4))  # clears training_dataloader
    engine.set_data_post_process_func(note)
    for _ in range(3):
        engine.train_batch()
    engine.save_checkpoint("saved")
    losses = [engine.train_batch().item() for _ in range(5)]
    engine, loader = pipeline()
    engine.set_dataiterator(iter(loader))
    engine.load_checkpoint("saved")
    assert [engine.train_batch().item() for _ in range(5)] == losses
    return seen


def test_a_two_stage_pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(write_indexes(tmp_path))
    assert launch(on_ranks_pipeline, 2, tmp_path) == [reference(ds_config(), count=32)] * 2
