"""The engine's options. The rows run in processes of their own; test_deepspeed_engine.py has the losses as well."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch

from curriculum_sampler import CheckpointError, ConfigError, write_index

from matrix import (
    BUDGET,
    GROWING_IN_TOKENS,
    IN_TOKENS,
    MIXED,
    ONE_PASS,
    OVER_BUDGET,
    PACED,
    RAMP,
    SHORT,
    SLOWER,
    SORTED,
    WORLD,
    WRONG_LENGTH,
    Matrix,
    accepted,
    changed,
    check_repaired_pass,
    data_for,
    expect_warnings,
    is_one_sorted_pass,
    mean_ids,
    own_reward,
    paced,
    padded_rows,
    rank,
    repaired,
    sampler_of,
    stream,
    whole_steps,
)
from ranks import new_warnings, skip_compiling_deepspeed
from support import config, flat, metric, paths, scores, take, with_budget, with_sampling_keys

MATRIX = Matrix("DeepSpeed", "deepspeed")
SIZE, BOTH = 96, (1, 2)


def row(option, apart="engine", **options):
    return MATRIX.row(option, apart=apart, **options)


def start(size=SIZE, model=None, keywords=None, **settings):
    from curriculum_sampler.integrations.deepspeed import initialize

    skip_compiling_deepspeed()
    model = model or torch.nn.Linear(1, 1)
    usual = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    usual["optimizer"] = {"type": "Adam", "params": {"torch_adam": True}}
    given = {"training_data": range(size), **data_for(RAMP | settings, size), **(keywords or {})}
    engine, _, loader, _ = initialize(
        model=model, model_parameters=model.parameters(), config=RAMP | usual | settings, **given
    )
    return engine, loader


def train(engine, batches, count):
    seen = []
    for ids in islice(batches, count):
        engine.backward(engine(ids[:, None].float()).mean())
        engine.step()
        seen.append(ids.tolist())
    return seen


def right(count, micro=4, accumulation=2, *placement, **options):
    return stream(RAMP, SIZE, count, micro, accumulation, *placement, **options)


def exact(restarted, run, size=SIZE, **settings):
    engine, loader = start(size, **settings)
    if restarted:
        engine.load_checkpoint("saved")
    else:
        assert train(engine, loader, 6) == run[:6]
        engine.save_checkpoint("saved")
    assert train(engine, loader, 24) == run[6:30] != run[:24]
    assert engine.global_steps == loader.sampler.curriculum_step


@row("`save_checkpoint`, `load_checkpoint`, ZeRO", ranks=BOTH, restarts=True)
def a_restarted_engine_goes_on_with_the_stream(restarted):
    exact(restarted, right(30), zero_optimization={"stage": 1})


@row("`train_batch_size` in place of the accumulation", ranks=(2,), restarts=True)
def the_accumulation_follows_from_the_global_batch(restarted):
    exact(restarted, right(30, 4, 3), train_batch_size=24, gradient_accumulation_steps=None)


@row("a config file with `paths_from`")
def a_config_file_finds_its_index_from_its_own_folder():
    """Give the file to our `initialize` as `config=`. Where DeepSpeed reads the file itself, paths start at the
    working directory.
    """
    from curriculum_sampler.integrations.deepspeed import initialize

    skip_compiling_deepspeed()
    write_index(scores("a", SIZE), "moved", "a")
    on_files = {"a": metric(total_curriculum_step=30, difficulty_step=2) | paths(Path(), "a")}
    whole = with_sampling_keys(config(on_files, train_micro_batch_size_per_gpu=4), paths_from="config_file")
    Path("moved/config.json").write_text(json.dumps(whole))
    _, _, loader, _ = initialize(model=torch.nn.Linear(1, 1), config="moved/config.json", training_data=range(SIZE))
    assert [batch.tolist() for batch in islice(loader, 9)] == right(9, 4, 1)


@row("`dataloader_drop_last`", restarts=True)
def an_epochs_short_step_is_dropped(restarted):
    exact(restarted, stream(RAMP, 90, 30, 4, 2, drop_last=True), 90, dataloader_drop_last=True)


@row('the `"once"` order, shares of the run, and `total_steps`', ranks=BOTH, restarts=True)
def one_pass_goes_by_total_steps(restarted):
    """`initialize` and `attach` take `total_steps`."""
    exact(restarted, stream(ONE_PASS, SIZE, 99, 4, 2, total_steps=15), keywords={"total_steps": 15}, **ONE_PASS)
    assert [batch.tolist() for batch in start(**ONE_PASS)[1]] == take(sampler_of(ONE_PASS, SIZE, 4, 2))


@row("`sample_weights`", ranks=BOTH, restarts=True)
def weights_reach_the_sampler(restarted):
    """`initialize` takes [`sample_weights=`](weights.md)."""
    keywords = {"sample_weights": [sample % 3 for sample in range(SIZE)]}
    exact(restarted, stream(RAMP, SIZE, 30, 4, 2, **keywords), keywords=keywords)


@row("`sorted_pass`", ranks=BOTH, restarts=True)
def a_sorted_pass_comes_in_order(restarted):
    right = take(sampler_of(SORTED, 80, 4, 2))
    assert is_one_sorted_pass([sample for batch in right for sample in batch], 80)
    exact(restarted, right, 80, **SORTED)


@row('`last_step: "short"`', ranks=BOTH)
def a_short_last_step_is_a_step_of_the_engine():
    """Set [the key `loss`](tokens.md#the-loss)."""
    engine, loader = start(89, **SHORT)
    assert train(engine, loader, 99) == take(sampler_of(SHORT, 89, 4, 2))
    assert (engine.global_steps, loader.sampler.consumed_samples) == (loader.sampler.curriculum_step, 89)


@row("a scheduler's `total_num_steps`")
def shares_are_of_the_schedulers_steps():
    """Without `total_steps`, shares are of this count, or of `num_epochs` if those end sooner. It does not end the
    run.
    """
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": 10, "warmup_num_steps": 2}}
    engine, loader = start(scheduler=scheduler, **SLOWER)
    assert train(engine, loader, 20) == stream(SLOWER, SIZE, 20, 4, 2, total_steps=10)
    assert len(train(engine, loader, 4)) == 4


def decaying(steps):
    return {"type": "WarmupDecayLR", "params": {"total_num_steps": steps, "warmup_num_steps": 2}}


@row("`total_tokens`, marks in tokens, and `batch_schedule`", ranks=BOTH, restarts=True)
def a_warm_up_in_tokens_resumes(restarted):
    """`train_batch_size` must be at least the largest size."""
    run = stream(IN_TOKENS, SIZE, 999, 4, 2)
    exact(restarted, run, scheduler=decaying(len(run) // 2), zero_optimization={"stage": 1}, **IN_TOKENS)
    assert [batch.tolist() for batch in start(**IN_TOKENS)[1]] == run


GROWS = GROWING_IN_TOKENS | {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}
GROWS["optimizer"] = {"type": "SGD", "params": {"lr": 1}}


@row('`batch_schedule_grows: "accumulation"`', ranks=BOTH, restarts=True)
def the_accumulation_follows_the_warm_up(restarted):
    """Every rank needs the dataset. `engine.global_samples` counts the true samples, as under a budget."""
    steps = whole_steps(GROWING_IN_TOKENS, SIZE)
    engine, loader = start(**GROWS)
    if restarted:
        engine.load_checkpoint("saved")
    gradients = []
    for ids in loader:
        before = engine.module.weight.item()
        train(engine, [ids], 1)
        if engine.module.weight.item() != before:
            gradients.append(before - engine.module.weight.item())
            assert engine.global_samples == len(flat(steps[: engine.global_steps]))
            if engine.global_steps == 5:
                engine.save_checkpoint("saved")
    assert gradients == mean_ids(steps[5 * restarted :])
    with pytest.raises(ConfigError, match="set_train_batch_size is called too"):
        engine.set_train_batch_size(8)


@row("`batch_schedule`, with `lr_scaling_method`", ranks=BOTH)
def the_rate_follows_the_warm_up():
    """The rate is scaled against the largest size."""
    settings = with_sampling_keys(None, batch_schedule="0:4 1:8", lr_scaling_method="linear") | {"gradient_clipping": 0}
    engine, loader = start(optimizer={"type": "SGD", "params": {"lr": 0.01}}, **settings)
    for rate in (0.005, 0.01):
        bias = engine.module.bias.item()
        train(engine, [next(loader), next(loader)], 2)
        assert bias - engine.module.bias.item() == pytest.approx(rate, 1e-4)


@row("`total_tokens`, with a scheduler that disagrees", refused=WRONG_LENGTH)
def another_total_num_steps_is_refused():
    """At the first batch, since a load may change the steps that are left."""
    _, loader = start(scheduler=decaying(99), **IN_TOKENS)
    next(loader)


@row("`allow_changes`")
def a_changed_schedule_loads_only_when_allowed():
    """Give it to `initialize` or `attach`."""
    engine, loader = start()
    train(engine, loader, 6)
    engine.save_checkpoint("saved")
    with pytest.raises(CheckpointError, match="give initialize or attach allow_changes="):
        start(**SLOWER)[0].load_checkpoint("saved")
    engine, loader = start(keywords={"allow_changes": {"schedule"}, "total_steps": 20}, **SLOWER)
    engine.load_checkpoint("saved")
    assert train(engine, loader, 99) == changed(SIZE, 6, 20, 4, 2)


@row("`dynamic_batching`", ranks=BOTH, restarts=True)
def a_budget_resumes_with_the_same_batches(restarted):
    """It needs [the key `loss`](tokens.md#the-loss). `initialize` and `attach` take `lengths`."""
    run = stream(BUDGET, SIZE, 99, None, 2, total_steps=15)
    exact(restarted, run, keywords={"total_steps": 15}, zero_optimization={"stage": 1}, **BUDGET)


@row("`dynamic_batching`, with a collator that puts a batch over the budget", refused=OVER_BUDGET)
def a_collated_batch_over_the_budget_is_refused():
    """At that batch, with both sizes."""

    def sizes(extra):
        _, loader = start(keywords={"collate_fn": padded_rows(scores("lengths", SIZE), extra)}, **BUDGET)
        return [batch["input_ids"].numel() for batch in loader]

    with accepted():
        assert 150 < max(sizes(extra=0)) <= 200
    sizes(extra=64)


@row("`dynamic_batching` with DeepSpeed's keys, `metrics_path` and `lr_scaling_method`")
def deepspeeds_own_keys_scale_the_rate():
    """[Where we differ](tokens.md#coming-from-deepspeed)."""
    from deepspeed.runtime.data_pipeline.data_sampling.data_analyzer import DataAnalyzer

    lengths = scores("lengths", SIZE)
    metric = {"metric_names": ["seqlen"], "metric_types": ["single_value_per_sample"], "metric_dtypes": [torch.int64]}
    analyzer = DataAnalyzer(torch.tensor(lengths), metric_functions=[lambda rows: rows], save_path="scored", **metric)
    analyzer.run_map_reduce()
    keys = {"metrics_path": "scored", "min_batch_size": 1, "max_batch_size": 5, "sequence_picking_order": "dataloader"}
    for method, power in (({}, 0), ({"lr_scaling_method": "linear"}, 1), ({"lr_scaling_method": "sqrt"}, 0.5)):
        settings = with_budget(with_sampling_keys(None, loss="weighted"), 300, verbose=True, **keys, **method) | {
            "gradient_clipping": 0
        }
        optimizer = {"type": "SGD", "params": {"lr": 0.01}}
        engine, loader = start(keywords={"lengths": None, "scores": None}, optimizer=optimizer, **settings)
        batches, plain = iter(loader), sampler_of(settings, SIZE, 4, 2)
        for _ in range(4):
            bias = engine.module.bias.item()
            assert train(engine, batches, 2) == (step := take(plain, 2))
            assert bias - engine.module.bias.item() == pytest.approx(0.01 * (sum(map(len, step)) / 8) ** power, 1e-4)
            assert engine.get_lr() == [0.01]


SCALED = with_budget(with_sampling_keys(PACED, loss="weighted"), 300, lr_scaling_method="linear") | {
    "gradient_clipping": 0
}
SCALED["optimizer"] = {"type": "SGD", "params": {"lr": 0.01}}


@row("`dynamic_batching` and `loader.report`, beside a rank with `training_data=None`", ranks=(2,))
def a_rank_without_data_takes_the_same_steps():
    """All ranks take the same steps. Those with data report."""
    engine, loader = start(keywords={"training_data": None} if rank() else {}, **SCALED)
    for _ in range(4):
        bias = engine.module.bias.item()
        train(engine, [torch.zeros(1)] * 2 if rank() else [next(loader), next(loader)], 2)
        samples = torch.tensor(0 if rank() else loader.sampler.samples_in_step)
        torch.distributed.all_reduce(samples)
        assert bias - engine.module.bias.item() == pytest.approx(0.01 * samples.item() / 16, 1e-4)
        if loader is not None:
            loader.report({"a": 1.0})
    assert rank() or loader.sampler.current_difficulties["a"] > 20


@row("`dynamic_batching` and `loader.report` on three pipeline stages", ranks=(3,), since="0.18", apart="pipeline")
def a_middle_stage_takes_the_same_steps():
    """It needs `initialize`. A middle stage's report is left out."""
    import deepspeed

    class Layer(torch.nn.Linear):
        def forward(self, rows):
            return rows + self.bias + 0 * self.weight

    def loss(outputs, labels):
        sizes.append(len(labels))
        return outputs.mean()

    skip_compiling_deepspeed()
    deepspeed.init_distributed("gloo")
    layers, sizes = [Layer(1, 1) for _ in range(3)], []
    model = deepspeed.PipelineModule(layers, 3, loss_fn=loss, partition_method="uniform", dynamic_shape=True)
    data = [(torch.tensor([float(sample)]),) * 2 for sample in range(SIZE)]
    engine, loader = start(model=model, keywords={"training_data": data}, **SCALED)
    for _ in range(4):
        bias = layers[rank()].bias.item()
        engine.train_batch()
        samples = torch.tensor(sum(sizes[-2:]))
        torch.distributed.all_reduce(samples)
        assert bias - layers[rank()].bias.item() == pytest.approx(0.01 * samples.item() / 8, 1e-3)
        loader.report({"a": 1.0})
    assert rank() == 1 or loader.sampler.current_difficulties["a"] > 20


def pipeline(settings=BUDGET, **options):
    import deepspeed

    class Layer(torch.nn.Linear):
        def forward(self, rows):
            self.seen.append(rows[:, 0].tolist())
            return rows + 0 * super().forward(rows)

    skip_compiling_deepspeed()
    deepspeed.init_distributed("gloo")
    Layer.seen, layers = [], [Layer(1, 1), Layer(1, 1)]
    model = deepspeed.PipelineModule(layers, 2, loss_fn=torch.nn.MSELoss(), partition_method="uniform", **options)
    data = [(torch.tensor([float(sample)]),) * 2 for sample in range(SIZE)]
    return start(model=model, keywords={"training_data": data}, **settings)[0], Layer.seen


@row("`dynamic_batching` in a pipeline with `dynamic_shape=True`", ranks=(2,), since="0.18", apart="pipeline")
def a_dynamic_pipeline_gets_the_budgets_batches():
    engine, seen = pipeline(dynamic_shape=True)
    for _ in range(5):
        engine.train_batch()
    assert seen == stream(BUDGET, SIZE, 10, None, 2, 0, 1, num_epochs=1)


@row(
    "`dynamic_batching` in a pipeline without `dynamic_shape`",
    refused="dynamic_shape=True",
    ranks=(2,),
    apart="pipeline",
)
def a_budget_is_refused_in_a_pipeline_of_one_shape():
    """Its buffers have one shape."""
    pipeline()


@row("short steps in a pipeline without `dynamic_shape`", refused="short.*dynamic_shape", ranks=(2,), apart="pipeline")
def short_steps_are_refused_in_a_pipeline_of_one_shape():
    """Its buffers have one shape."""
    pipeline(SHORT)


@row(
    "`batch_schedule` in a pipeline without `dynamic_shape`",
    refused="batch_schedule.*dynamic_shape",
    ranks=(2,),
    apart="pipeline",
)
def a_warm_up_is_refused_in_a_pipeline_of_one_shape():
    """Its buffers have one shape."""
    pipeline(IN_TOKENS)


@row('`batch_schedule_grows: "accumulation"` in a pipeline without `dynamic_shape`', ranks=(2,), apart="pipeline")
def a_pipeline_of_one_shape_warms_up_by_accumulation():
    engine, seen = pipeline(GROWS)
    sampler = sampler_of(GROWING_IN_TOKENS, SIZE, 2, rank=0, world_size=1)
    for _ in range(10):
        seen.clear()
        engine.train_batch()
        step = take(sampler, 1)
        step += take(sampler, sampler.gradient_accumulation_steps - 1)
        assert seen == step
    assert (len(seen), engine.global_samples) == (8, sampler.consumed_samples)


@row("an epoch's last step in a pipeline without `dynamic_shape`", ranks=(2,), apart="pipeline")
def a_pipeline_of_one_shape_fills_its_last_step():
    """It is filled."""
    engine, seen = pipeline(with_sampling_keys(ONE_PASS, num_epochs=1) | {"train_micro_batch_size_per_gpu": 5})
    for _ in range(10):
        engine.train_batch()
    assert ({len(batch) for batch in seen}, set(flat(seen))) == ({5}, set(range(SIZE)))


@row("a `mixture`", ranks=BOTH, restarts=True)
def a_mixture_of_datasets_resumes(restarted):
    """`initialize` and `attach` take `sources`, or a dict of datasets as the training data."""
    datasets = {"training_data": {"x": range(64), "y": range(64, SIZE)}, "sources": None}
    exact(restarted, stream(MIXED, SIZE, 30, 4, 2), keywords=datasets, **MIXED)


@row("an `adaptive` metric, with `loader.report`", ranks=BOTH, restarts=True)
def reports_move_the_level_alike_after_a_restart(restarted):
    (engine, loader), seen = start(**PACED), []
    if restarted:
        engine.load_checkpoint("saved")
    while engine.global_steps < 15:
        seen += train(engine, [next(loader)], 1)
        loader.report({"a": own_reward(loader.sampler.curriculum_step)})
        if len(seen) == 6 and not restarted:
            engine.save_checkpoint("saved")
    assert seen == paced(SIZE, 30, 4, 2)[6 * restarted :]


@row("`set_train_batch_size`, `set_train_micro_batch_size`", ranks=BOTH)
def the_sampler_follows_a_resized_engine():
    """The engine does not save them: call them again before you load."""
    engine, loader = start()
    batches, plain = iter(loader), sampler_of(RAMP, SIZE, 4, 2)
    assert train(engine, batches, 4) == take(plain, 4)
    for resize, shape in (
        (lambda: engine.set_train_batch_size(16 * engine.dp_world_size), (4, 4)),
        (lambda: engine.set_train_micro_batch_size(2), (2, 4)),
    ):
        resize()
        expect_warnings()
        state, plain = plain.state_dict(), sampler_of(RAMP, SIZE, *shape)
        plain.load_state_dict(state)
        new_warnings()
        assert train(engine, batches, 8) == take(plain, 8)
        assert engine.global_steps == loader.sampler.curriculum_step
    engine.set_train_batch_size(6 * engine.dp_world_size)
    for _ in range(2):
        train(engine, batches, 3)
        assert (engine.global_steps, loader.sampler.ends_step) == (loader.sampler.curriculum_step, True)


@row("`set_train_batch_size` in the middle of a step", refused=r"set_train_batch_size\(16\) was called in the middle")
def a_resize_inside_a_step_is_refused():
    engine, loader = start()
    train(engine, loader, 3)
    engine.set_train_batch_size(16)


@row("`load_module_only`, and a checkpoint of other data")
def a_fine_tune_starts_its_own_stream():
    """A fine-tune needs `load_module_only=True`. Without it, the load is refused."""
    engine, loader = start(size=80)
    train(engine, loader, 6)
    engine.save_checkpoint("pretrained")
    engine, loader = start()
    with pytest.raises(CheckpointError, match="load_module_only=True.*strict=False to initialize"):
        engine.load_checkpoint("pretrained")
    engine.load_checkpoint("pretrained", load_module_only=True)
    assert train(engine, loader, 8) == right(8)


@row("`load_optimizer_states=False`, `load_lr_scheduler_states=False`")
def the_position_loads_without_the_optimizer():
    """The position is still loaded."""
    engine, loader = start()
    train(engine, loader, 6)
    engine.save_checkpoint("saved")
    engine, loader = start()
    engine.load_checkpoint("saved", load_optimizer_states=False, load_lr_scheduler_states=False)
    assert train(engine, loader, 8) == right(14)[6:]


@row("the `mpu` of Ulysses sequence parallelism", ranks=(2,), since="0.18", apart="ulysses")
def ulysses_ranks_gather_the_plain_stream():
    """Wrap the loader in `UlyssesSPDataLoaderAdapter`. Make the accumulation a multiple of the group's size."""
    import deepspeed
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter

    from sequences import token_rows

    skip_compiling_deepspeed()
    deepspeed.init_distributed("gloo")
    mpu.initialize_sequence_parallel(2)
    options = {"keywords": {"mpu": mpu, "collate_fn": token_rows}, "sequence_parallel_size": 2}
    _, loader = start(gradient_accumulation_steps=4, **options)
    gathered = UlyssesSPDataLoaderAdapter(loader, rank(), mpu.get_sequence_parallel_group(), 2, "cpu")
    assert [batch["input_ids"][:, 0].tolist() for batch in islice(gathered, 40)] == right(40, 4, 4, 0, 1)
    start(gradient_accumulation_steps=1, **options)
    expect_warnings("a curriculum step is 2 optimizer steps")


@row("`sequence_parallel_size` with `data_parallel_size`", ranks=(2,), apart="mesh")
def the_ranks_of_a_replica_get_the_same_batches():
    """The ranks of a replica get the same batches."""
    _, loader = start(data_parallel_size=1, sequence_parallel_size=2)
    assert take(loader, 12) == right(12, 4, 2, 0, 1)


@row('`record`, `skip`, `exclude` and `"grow"`', ranks=BOTH)
def a_repaired_run_goes_on_with_its_pass():
    """[Repair a run](repair.md). `initialize` takes `record=`."""

    def new(settings, size):
        keywords = {"scores": {"a": scores("a", SIZE)[:size]}, "record": "steps.jsonl", "allow_changes": {"grow"}}
        return start(size, keywords=keywords, **settings)

    engine, loader = new(ONE_PASS, 80)
    seen = train(engine, loader, 8)
    engine.save_checkpoint("saved")
    engine, loader = new(repaired(ONE_PASS), SIZE)
    engine.load_checkpoint("saved")
    seen += train(engine, loader, None)
    torch.distributed.barrier()
    check_repaired_pass(seen, SIZE, 8 * WORLD)


test_row = MATRIX.test(__file__)
