"""Accelerate's options. The rows run in processes of their own."""

import json
import pickle
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from curriculum_sampler import CheckpointError, ConfigError, CurriculumLoader, CurriculumSampler

import stored_runs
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
from ranks import skip_compiling_deepspeed
from support import flat, scores, take, with_delay

MATRIX = Matrix("Accelerate", "accelerate")
row = MATRIX.row
SIZE, BOTH = 90, (1, 2)
DATA = list(range(SIZE))


def sampler(settings=RAMP, *shape, **options):
    return sampler_of(settings, SIZE, 3, *shape, **options)


def right(count, accumulation=2, settings=RAMP, *placement, **options):
    return stream(settings, SIZE, count, 3, accumulation, *placement, **options)


def accelerator_with(loading=None, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    loading = DataLoaderConfiguration(**loading or {})
    return Accelerator(**{"cpu": True, "gradient_accumulation_steps": 2, "dataloader_config": loading, **options})


def start(loading=None, loader=None, **options):
    from curriculum_sampler.integrations.accelerate import prepare

    accelerator = accelerator_with(loading, **options)
    return accelerator, prepare(accelerator, loader or CurriculumLoader(DATA, sampler()))


def rows(loader):
    return [batch.tolist() for batch in loader]


def save(accelerator, folder):
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()


def resumed(folder, *arguments, **options):
    accelerator, loader = start(*arguments, **options)
    accelerator.load_state(folder)
    return accelerator, loader


def check_rest(loader, cut, first=None):
    """The rest of the epoch, and the next epoch."""
    length = len(loader)
    end = (cut // length + 1) * length
    run = right(end + length)
    assert rows(loader if first is None else first) == run[cut:end] != run[: end - cut]
    assert rows(loader) == run[end:]


def save_in_three_places(loading=None, workers=0):
    accelerator, loader = start(loading, CurriculumLoader(DATA, sampler(), num_workers=workers))
    run = rows(loader)
    for number, batch in enumerate(loader, 1):
        run.append(batch.tolist())
        if number in (3, len(loader)):
            save(accelerator, "inside" if number == 3 else "last")
    save(accelerator, "boundary")
    assert run == right(2 * len(loader))
    return len(loader)


def exact(restarted, loading=None, workers=0):
    if not restarted:
        save_in_three_places(loading, workers)
        return
    length = len(start()[1])
    for place, cut in (("inside", length + 3), ("last", 2 * length), ("boundary", 2 * length)):
        check_rest(resumed(place, loading)[1], cut)
    accelerator, loader = resumed("inside", loading)
    state = loader.state_dict()
    take(loader, 2)
    save(accelerator, "second")
    check_rest(resumed("second", loading)[1], length + 5)
    accelerator.load_state("inside")
    save(accelerator, "third")
    assert resumed("third", loading)[1].state_dict() == state


@row("`save_state` and `load_state`, with workers", ranks=BOTH, restarts=True)
def workers_do_not_move_the_saved_position(restarted):
    exact(restarted, workers=2)


@row("`use_seedable_sampler`", ranks=BOTH, restarts=True)
def a_seedable_sampler_changes_no_batch(restarted):
    exact(restarted, {"use_seedable_sampler": True})


@row("`use_stateful_dataloader`", ranks=BOTH, restarts=True)
def a_stateful_loader_changes_no_batch(restarted):
    exact(restarted, {"use_stateful_dataloader": True})


@row("`dispatch_batches`", ranks=BOTH, restarts=True)
def dispatching_changes_no_batch(restarted):
    """Each rank still reads its own samples."""
    exact(restarted, {"dispatch_batches": True})


@row("`even_batches=False`", ranks=(2,), restarts=True)
def even_batches_changes_no_batch(restarted):
    """Batches are always even."""
    exact(restarted, {"even_batches": False})


@row("`split_batches`", refused="split_batches")
def split_batches_is_refused():
    """It takes a batch to be that of all processes. The sampler's is that of one."""
    start({"split_batches": True})


@row("`accumulate`, in a loop like Accelerate's checkpointing example", ranks=BOTH, restarts=True)
def a_restarted_loop_ends_with_the_same_model(restarted):
    accelerator, loader = start()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01))
    first_epoch, overall, syncs = 0, 0, 0
    if restarted:
        accelerator.load_state("step_20")
        overall = 20
        first_epoch, resume_step = divmod(overall, len(loader))
    for epoch in range(first_epoch, 3):
        active = accelerator.skip_first_batches(loader, resume_step) if restarted and epoch == first_epoch else loader
        for ids in active:
            with accelerator.accumulate(model):
                accelerator.backward(model(ids[:, None] / SIZE).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            overall, syncs = overall + 1, syncs + accelerator.sync_gradients
            if overall == 20:
                save(accelerator, "step_20")
    assert syncs + 10 * restarted == overall // 2 == loader.sampler.curriculum_step
    weights = str([weight.tolist() for weight in model.parameters()])
    if restarted:
        assert Path(f"weights {rank()}").read_text() == weights
    Path(f"weights {rank()}").write_text(weights)


@row('the `"once"` order, shares of the run, and `total_steps`', ranks=BOTH)
def one_pass_and_total_steps_end_the_loader():
    """Accelerate has no count of steps, so shares need `total_steps` or `num_epochs`."""
    accelerator, loader = start(loader=CurriculumLoader(DATA, sampler(ONE_PASS)))
    assert rows(loader) == take(sampler(ONE_PASS, 2))
    accelerator, loader = start(loader=CurriculumLoader(DATA, sampler(ONE_PASS, total_steps=5)))
    ends = [(batch.tolist(), accelerator.gradient_state.end_of_dataloader) for batch in loader]
    assert ends == list(zip(take(sampler(ONE_PASS, 2, total_steps=5)), [False] * 9 + [True], strict=True))


@row("`sorted_pass`", ranks=BOTH)
def a_sorted_pass_comes_in_order():
    _, loader = start(loader=CurriculumLoader(DATA[:80], sampler_of(SORTED, 80, 4)))
    seen = rows(loader)
    assert seen == take(sampler_of(SORTED, 80, 4, 2))
    assert is_one_sorted_pass([sample for batch in seen for sample in batch], 80)


@row("an epoch's last step", ranks=BOTH)
def an_even_last_step_is_gathered_as_tensors_without_its_repeats():
    """`gather_for_metrics` drops the repeats of the last micro-batch."""
    accelerator, loader = start(
        loader=CurriculumLoader(DATA[:85], sampler_of(None, 85, 8)), gradient_accumulation_steps=1
    )
    gathered = [accelerator.gather_for_metrics(batch).tolist() for batch in loader]
    assert (sorted(flat(gathered)), len(gathered[-1])) == (DATA[:85], 5)


@row('`last_step: "short"`', ranks=BOTH)
def a_short_last_step_ends_the_accumulation_and_drops_nothing():
    """Ranks may then differ in rows, so gather objects, not tensors. Set [the key `loss`](tokens.md#the-loss)."""
    accelerator, loader = start(loader=CurriculumLoader(DATA[:85], sampler_of(SHORT, 85, 3)))
    seen, gathered = [], []
    for batch in loader:
        seen.append(batch.tolist())
        gathered += accelerator.gather_for_metrics(seen[-1], use_gather_object=True)
    assert (seen, sorted(gathered)) == (take(sampler_of(SHORT, 85, 3, 2)), DATA[:85])


def train_on_tokens(planned_steps=None, resume=None):
    from transformers import get_linear_schedule_with_warmup

    accelerator, loader = start(loader=CurriculumLoader(DATA, sampler_of(IN_TOKENS, SIZE, 4, 2)))
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    calls = (planned_steps or loader.sampler.total_steps) * accelerator.num_processes
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, get_linear_schedule_with_warmup(optimizer, 0, calls)
    )
    if resume:
        accelerator.load_state(resume)
    seen = []
    while loader.sampler.epoch < loader.sampler.num_epochs:
        for ids in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(ids[:, None].float()).mean())
                optimizer.step()
                scheduler.step()
            seen.append(ids.tolist())
            if len(seen) == 6 and not resume:
                save(accelerator, "saved")
    assert scheduler.get_last_lr() == [0]
    return seen


@row("`total_tokens`, marks in tokens, and `batch_schedule`", ranks=BOTH)
def a_warm_up_in_tokens_ends_with_its_rate():
    """Give the sampler the accumulation too. Plan the scheduler with `sampler.total_steps`."""
    seen = train_on_tokens()
    assert seen == stream(IN_TOKENS, SIZE, 999, 4, 2)
    assert train_on_tokens(resume="saved") == seen[6:] != seen[:-6]


@row("`total_tokens`, with a scheduler that disagrees", refused=WRONG_LENGTH, ranks=BOTH)
def a_scheduler_of_another_length_is_refused():
    """That is checked for Transformers' and DeepSpeed's schedulers, and for `OneCycleLR`."""
    train_on_tokens(planned_steps=99)


def train_while_growing(accelerator, loader, resume=None):
    """The gradient of each step."""
    model = torch.nn.Linear(1, 1, bias=False)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))
    if resume:
        accelerator.load_state(resume)
    (weight,), gradients = model.parameters(), []
    for ids in loader.until_done():
        before = weight.item()
        with accelerator.accumulate(model):
            accelerator.backward(model(ids[:, None].float()).mean())
            optimizer.step()
            optimizer.zero_grad()
        gradients += [before - weight.item()] * (weight.item() != before)
        if len(gradients) == 5 and accelerator.sync_gradients and not resume:
            save(accelerator, "saved")
    return gradients


def growing():
    return CurriculumLoader(DATA, sampler_of(GROWING_IN_TOKENS, SIZE, 2))


@row('`batch_schedule_grows: "accumulation"`', ranks=BOTH)
def the_accumulation_follows_the_warm_up():
    """The loader sets the accelerator's accumulation at each step, so train inside `accelerator.accumulate`."""
    steps = whole_steps(GROWING_IN_TOKENS, SIZE)
    accelerator, loader = start(loader=growing())
    assert train_while_growing(accelerator, loader) == mean_ids(steps)
    assert accelerator.gradient_accumulation_steps == 2
    assert train_while_growing(*start(loader=growing()), resume="saved") == mean_ids(steps[5:])


@row("`allow_changes`")
def a_changed_schedule_loads_only_when_allowed():
    """Give it to the sampler."""
    accelerator, loader = start()
    take(loader, 6)
    save(accelerator, "saved")
    with pytest.raises(CheckpointError, match="make the sampler with allow_changes="):
        resumed("saved", loader=CurriculumLoader(DATA, sampler(SLOWER)))
    loader = CurriculumLoader(DATA, sampler(SLOWER, total_steps=20, allow_changes={"schedule"}))
    seen = take(resumed("saved", loader=loader)[1])
    assert seen == changed(SIZE, 6, 20, 3, 2)


@row("`dynamic_batching`", ranks=BOTH)
def a_budget_resumes_and_skips_to_the_same_batches():
    """An epoch's last step is full, so `accumulate` never ends one early. It needs [the key
    `loss`](tokens.md#the-loss).
    """

    def new():
        return CurriculumLoader(DATA, sampler_of(BUDGET, SIZE), num_workers=1)

    accelerator, loader = start(loader=new())
    run = take(sampler_of(BUDGET, SIZE, None, 2))
    assert (take(loader, 3), len(loader)) == (run[:3], len(run))
    save(accelerator, "saved")
    accelerator, loader = resumed("saved", loader=new())
    assert rows(accelerator.skip_first_batches(loader, 3)) == run[3:] != run[:-3]
    assert sorted(accelerator.gather_for_metrics(flat(run), use_gather_object=True)) == DATA


@row("`dynamic_batching`, with a collator that puts a batch over the budget", refused=OVER_BUDGET)
def a_collated_batch_over_the_budget_is_refused():
    """At that batch, with both sizes."""

    def sizes(extra):
        collate = padded_rows(scores("lengths", SIZE), extra)
        _, loader = start(loader=CurriculumLoader(DATA, sampler_of(BUDGET, SIZE), collate_fn=collate))
        return [batch["input_ids"].numel() for batch in loader]

    with accepted():
        assert 150 < max(sizes(extra=0)) <= 200
    sizes(extra=64)


@row("a `mixture`, and a dict of datasets", ranks=BOTH)
def a_mixture_of_datasets_resumes():
    def new():
        return CurriculumLoader({"y": DATA[60:], "x": DATA[:60]}, sampler(MIXED), num_workers=1)

    accelerator, loader = start(loader=new())
    run = right(len(loader), settings=MIXED)
    assert take(loader, 5) == run[:5]
    save(accelerator, "saved")
    assert rows(resumed("saved", loader=new())[1]) == run[5:] != run[:-5]


@row("an `adaptive` metric, with `loader.report`", ranks=BOTH)
def reports_move_the_level_alike_after_a_resume():
    def train(accelerator, loader):
        seen = []
        for batch in loader:
            seen.append(batch.tolist())
            loader.report({"a": own_reward(loader.sampler.curriculum_step)})
            if len(seen) == 7:
                save(accelerator, "saved")
        return seen

    seen = train(*start(loader=CurriculumLoader(DATA, sampler(PACED), num_workers=2)))
    assert seen == paced(SIZE, len(seen), 3, 2)
    assert train(*resumed("saved", loader=CurriculumLoader(DATA, sampler(PACED)))) == seen[7:]


@row("an `adaptive` metric, with `accelerator.prepare` of a `DataLoader`")
def a_prepared_dataloader_takes_feedback_only_with_enough_delay():
    """If `feedback_delay` covers its look-ahead, else it is refused. With workers, pass `step=`."""

    def train(delay, workers=0):
        own, seen = sampler(with_delay(PACED, delay), 1), []
        loader = DataLoader(DATA, batch_sampler=own, num_workers=workers)
        for step, batch in enumerate(accelerator_with().prepare(loader), 1):
            seen.append(batch.tolist())
            own.report({"a": own_reward(step)})
        return seen

    assert train(2) == paced(SIZE, 30, 3, 1)
    for arguments, named in (((1,), "of Accelerate.*feedback_delay to 2"), ((9, 1), "Pass step=")):
        with pytest.raises(ConfigError, match=named):
            train(*arguments)


@row("`skip_first_batches`", ranks=BOTH)
def skipping_lands_on_the_numbered_batch():
    """It lands on batch `n` of the epoch, wherever the loader is. Nested calls add up."""
    from accelerate import skip_first_batches

    length = save_in_three_places()
    for counts in ([3], [1, 2], [3, 2], [1]):
        loader = skipping = resumed("inside")[1]
        for count in counts:
            skipping = skip_first_batches(skipping, count)
        assert len(skipping) == length - sum(counts)
        check_rest(loader, length + sum(counts), skipping)
    accelerator, loader = resumed("last")
    assert rows(accelerator.skip_first_batches(loader, length)) == []
    check_rest(loader, 2 * length, accelerator.skip_first_batches(loader, 0))


@row("`gradient_accumulation_steps`, also set later")
def the_sampler_follows_accelerates_accumulation():
    """It replaces the sampler's accumulation. If it is 1, the sampler keeps its own, since your loop may
    accumulate by hand. A plain shuffle's epoch may end inside an accumulation.
    """
    assert rows(start(loader=CurriculumLoader(DATA, sampler(RAMP, 5)), gradient_accumulation_steps=3)[1]) == right(
        30, 3
    )
    expect_warnings("5 in the sampler and 3 in Accelerate")
    assert rows(start(loader=CurriculumLoader(DATA, sampler(RAMP, 5)), gradient_accumulation_steps=1)[1]) == right(
        30, 5
    )
    accelerator, loader = start(gradient_accumulation_steps=1)
    accelerator.gradient_accumulation_steps = 3
    assert rows(loader) == right(30, 3)
    accelerator.gradient_accumulation_steps = 1
    assert (len(rows(loader)), loader.sampler.curriculum_step) == (30, 40)


@row("a checkpoint of the first release with accumulation", is_listed=False)
def an_old_step_ends_at_its_own_size():
    record = stored_runs.stored("keyed-three-metrics")  # of 3 micro-batches a step
    accelerator, loader = start(
        loader=CurriculumLoader(range(200), stored_runs.build(*stored_runs.RUNS["keyed-three-metrics"]))
    )
    save(accelerator, "old")
    Path("old/curriculum_sampler_0.json").write_text(json.dumps(record["states"]["4"]))
    accelerator.load_state("old")
    assert take(loader, 8)[:2] == record["batches"][4:6]
    assert (loader.sampler.curriculum_step, loader.sampler.gradient_accumulation_steps) == (2 + 3, 2)
    expect_warnings("3 in the sampler and 2 in Accelerate")


@row("`data_seed`", ranks=BOTH)
def data_seed_decides_the_order_unless_one_is_named():
    """It decides the order, unless you or a checkpoint name a seed."""

    def plain(seed=None):
        return CurriculumLoader(DATA, sampler(None, seed=seed))

    accelerator, loader = start({"data_seed": 5}, plain())
    assert take(loader, 4) == right(4, 1, None, seed=5)
    save(accelerator, "saved")
    assert take(resumed("saved", {"data_seed": 6}, plain())[1], 4) == right(8, 1, None, seed=5)[4:]
    assert take(start({"data_seed": 5}, plain(7))[1], 4) == right(4, 1, None, seed=7)


@row("a scheduler sized by `len(loader)`", ranks=BOTH)
def a_schedule_never_ends_too_soon():
    """`len` is per process, before `prepare` too, so multiply the steps by `num_processes`. A schedule that would
    end too soon for that reason is an error.
    """
    from curriculum_sampler.integrations.accelerate import prepare

    def linear(optimizer, steps):
        return torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)

    def by_function(optimizer, steps):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps))

    def rates(loader, is_sized_before, times=1, epochs=1, schedule=linear):
        accelerator = accelerator_with(gradient_accumulation_steps=1)
        steps = len(loader) if is_sized_before else None
        loader = accelerator.prepare(loader) if isinstance(loader, DataLoader) else prepare(accelerator, loader)
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
        optimizer, scheduler = accelerator.prepare(
            optimizer, schedule(optimizer, (steps or len(loader)) * times * epochs)
        )
        for _ in range(epochs):
            for _ in loader:
                yield scheduler.get_last_lr()[0]
                optimizer.step()
                scheduler.step()

    def ours(**options):
        return CurriculumLoader(DATA, sampler(**options))

    for options in ({}, {"epochs": 2}, {"schedule": by_function}):
        stock = list(rates(DataLoader(DATA, 3), True, **options))
        assert list(rates(ours(), False, WORLD, **options)) == list(rates(ours(), True, WORLD, **options)) == stock
        if WORLD == 1:
            continue
        seen = []
        with pytest.raises(ConfigError, match="2 times per optimizer step.*multiply"):
            seen.extend(rates(ours(), True, **options))
        assert seen.count(0) <= 1 if options else seen == []
    if WORLD > 1:
        with pytest.raises(ConfigError, match="is planned for 15 steps"):
            next(rates(ours(num_epochs=1), False))


@row("`accelerator.prepare` of a `CurriculumLoader`", refused="does not know a CurriculumLoader.*accelerate.prepare")
def accelerates_own_prepare_would_leave_the_loader_out():
    """It would leave the loader out of `save_state`."""
    accelerator, loader = start()
    model = torch.nn.Linear(1, 1)
    with accepted():
        assert accelerator.prepare(loader) is loader
    accelerator.prepare(model, torch.optim.SGD(model.parameters()), CurriculumLoader(DATA, sampler()))


@row("`gather_for_metrics`", ranks=BOTH)
def gathering_drops_the_samples_that_filled_an_epoch():
    """It drops what a plain shuffle filled into its last micro-batch."""
    accelerator, loader = start(loader=CurriculumLoader(DATA, sampler_of(None, SIZE, 4)), gradient_accumulation_steps=5)
    assert take(pickle.loads(pickle.dumps(loader)), 3) == stream(None, SIZE, 3, 4)
    assert sorted(flat(accelerator.gather_for_metrics(batch).tolist() for batch in loader)) == DATA


@row("a checkpoint of another run, of a `StatefulDataLoader`, or with no sampler state")
def a_foreign_checkpoint_is_never_taken_silently():
    """That of a `StatefulDataLoader` goes on, and the others are refused. Accelerate saves no step, so under
    `strict=False` place the loader with `set_epoch` and `skip_first_batches`.
    """
    save(start()[0], "ours")
    with pytest.raises(CheckpointError, match="make the sampler with strict=False"):
        resumed("ours", None, CurriculumLoader(DATA, sampler(seed=5)))
    accelerator = accelerator_with({"use_stateful_dataloader": True})
    batches = iter(accelerator.prepare(DataLoader(DATA, batch_sampler=sampler(RAMP, 2))))
    assert [next(batches).tolist() for _ in range(3)] == right(3)
    save(accelerator, "stateful")
    check_rest(resumed("stateful")[1], 3)
    save(accelerator_with(), "before")
    with pytest.raises(CheckpointError, match="no sampler state.*make the sampler with strict=False"):
        resumed("before")
    accelerator, loader = resumed("before", None, CurriculumLoader(DATA, sampler(strict=False)))
    loader.set_epoch(1)
    length = len(loader)
    assert rows(accelerator.skip_first_batches(loader, 4)) == right(2 * length)[length + 4 :]


@row("a sampler whose `rank` or `world_size` is not Accelerate's", refused="rank 0 of 5")
def another_placement_is_refused():
    """Leave them out."""
    start(loader=CurriculumLoader(DATA, sampler(RAMP, 2, 0, 5)))


@row("`accelerator.prepare` of a `DataLoader`, where that shards", refused="shard this sampler a second", ranks=(2,))
def a_second_sharding_is_refused():
    with pytest.raises(Exception, match="shard this sampler a second"):
        list(accelerator_with({"dispatch_batches": True}).prepare(DataLoader(DATA, batch_sampler=sampler())))
    list(accelerator_with({"even_batches": False}).prepare(DataLoader(DATA, batch_sampler=sampler())))


@row("`accelerator.prepare` of a `DataLoader`, where that shards nothing", ranks=BOTH)
def a_wrapper_that_shards_nothing_is_accepted():
    """With workers, the sampler cannot tell which batch is in training, so its own `state_dict` is refused inside
    an epoch.
    """
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    accelerator, run = accelerator_with(), right(16, 2, RAMP, 1, 2)
    wrappers = [lambda loader: prepare_data_loader(loader, num_processes=1, process_index=0), skip_first_batches]
    for wrap in wrappers + [accelerator.prepare] * (accelerator.num_processes == 1):
        assert rows(wrap(DataLoader(DATA, batch_sampler=sampler(RAMP, 2, 1, 2)))) == run


def with_deepspeed(zero_stage=1, **options):
    from accelerate import DeepSpeedPlugin, PartialState
    from accelerate.state import AcceleratorState
    from deepspeed import init_distributed

    skip_compiling_deepspeed()
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState(cpu=True)  # else, with no GPU, Accelerate counts one process
    init_distributed("gloo")
    plugin = DeepSpeedPlugin(zero_stage=zero_stage, gradient_accumulation_steps=2)
    return start(cpu=False, deepspeed_plugin=plugin, **options)


@row("`parallelism_config`: `tp_size`", ranks=(2,), since="1.12", apart="parallel")
def tensor_parallel_ranks_get_the_same_batches():
    """The ranks of a replica get the same batches."""
    from accelerate import ParallelismConfig

    accelerator, loader = with_deepspeed(parallelism_config=ParallelismConfig(tp_size=2))
    assert rows(loader) == right(30, 2, RAMP, 0, 1)
    with pytest.raises(Exception, match="shard this sampler a second"):
        list(accelerator.prepare(DataLoader(DATA, batch_sampler=sampler())))


@row("`deepspeed_plugin`", ranks=(2,), apart="parallel")
def the_plugins_accumulation_and_checkpoint_count():
    accelerator, loader = with_deepspeed(gradient_accumulation_steps=1)
    model = torch.nn.Linear(1, 1)
    model, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for ids in take(loader, 4):
        accelerator.backward(model(torch.tensor(ids)[:, None] / SIZE).mean())
    save(accelerator, "saved")
    rest = take(loader, 30)
    accelerator.load_state("saved")
    assert take(loader, 30) == rest == right(34)[4:]
    assert (type(model).__name__, model.train_micro_batch_size_per_gpu()) == ("DeepSpeedEngine", 3)


@row('`deepspeed_plugin`, with `batch_schedule_grows: "accumulation"`', ranks=(2,), apart="parallel")
def the_plugins_engine_follows_the_warm_up():
    """Below ZeRO stage 2, DeepSpeed 0.16.9 does not divide a loss inside `accelerator.accumulate`, with any sampler."""
    accelerator, loader = with_deepspeed(zero_stage=2, loader=growing())
    accelerator.state.deepspeed_plugin.deepspeed_config |= {
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
    }
    assert train_while_growing(accelerator, loader) == mean_ids(whole_steps(GROWING_IN_TOKENS, SIZE))


@row("`parallelism_config`: `sp_size` under DeepSpeed", ranks=(2,), since="1.12", apart="parallel")
def sequence_parallel_ranks_gather_the_plain_stream():
    """Each rank reads its own batch: train on `accelerator.deepspeed_ulysses_dl_adapter(loader, model)`. Make the
    accumulation a multiple of `sp_size`, or a curriculum step spans several optimizer steps, with a warning.
    """
    from accelerate.utils import DeepSpeedSequenceParallelConfig, ParallelismConfig

    from sequences import tiny_llama, token_rows

    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    parallelism = ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)
    accelerator, loader = with_deepspeed(
        loader=CurriculumLoader(DATA, sampler(), collate_fn=token_rows), parallelism_config=parallelism
    )
    model = tiny_llama(SIZE)
    model, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    gathered = [batch["input_ids"][:, 0].tolist() for batch in accelerator.deepspeed_ulysses_dl_adapter(loader, model)]
    assert gathered == right(30, 2, RAMP, 0, 1)
    expect_warnings()
    with pytest.raises(ConfigError, match="deepspeed_ulysses_dl_adapter"):
        iter(loader)


@row('`record`, `skip`, `exclude` and `"grow"`', ranks=BOTH)
def a_repaired_run_goes_on_with_its_pass():
    """[Repair a run](repair.md)."""

    def new(settings, size):
        own = CurriculumSampler(
            settings, size, 3, scores={"a": scores("a", SIZE)[:size]}, record="steps.jsonl", allow_changes={"grow"}
        )
        return start(loader=CurriculumLoader(DATA[:size], own))

    accelerator, loader = new(ONE_PASS, 70)
    seen = rows(islice(loader, 8))
    accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    accelerator, loader = new(repaired(ONE_PASS), SIZE)
    accelerator.load_state("saved")
    seen += rows(loader)
    accelerator.wait_for_everyone()
    check_repaired_pass(seen, SIZE, 6 * WORLD)


test_row = MATRIX.test(__file__)
