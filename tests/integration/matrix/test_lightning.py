"""Lightning's options. The rows run in processes of their own."""

import copy
import itertools
import os
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from curriculum_sampler import CheckpointError, ConfigError, CurriculumLoader, CurriculumSampler

import faulty_runs
import stored_runs
from matrix import (
    BUDGET,
    ENDS_APART,
    GROWING,
    GROWING_IN_TOKENS,
    IN_TOKENS,
    MIXED,
    ONE_PASS,
    OVER_BUDGET,
    PACED,
    PACED_IN_TOKENS,
    RAMP,
    SHORT,
    SLOWER,
    SORTED,
    TIGHT,
    WARM_UP,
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
from ranks import new_warnings
from support import config, flat, metric, scores, with_mixture

MATRIX = Matrix("Lightning", "lightning")
row = MATRIX.row
SIZE, BOTH = 32, (1, 2)
DATA = torch.arange(SIZE)
folders = (f"run {number}" for number in itertools.count())


def ours(settings=RAMP, micro=4, *shape, **options):
    return CurriculumLoader(DATA, sampler_of(settings, SIZE, micro, *shape, **options))


def right(count, accumulation=1, micro=4, settings=RAMP, *placement):
    return stream(settings, SIZE, count, micro, accumulation, *placement)


class Unsized:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.zeros(self.count))


def build(loader=ours, hooks=None, callbacks=(), save=True, **options):
    import lightning.pytorch as pl

    run = SimpleNamespace(seen=[], course=[], folder=next(folders))

    class Model(pl.LightningModule):
        batch_size, lr = 4, 0.01

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def train_dataloader(self):
            return loader(self) if "module" in loader.__code__.co_varnames[:1] else loader()

        def val_dataloader(self):
            return DataLoader(DATA[:4], 4)

        def learn(self, batch):
            ids = batch[0] if isinstance(batch, list | tuple) else batch
            if isinstance(ids, dict):
                ids = ids["input_ids"][:, 0]
            run.seen += [] if ids is None else [ids.tolist()]
            run.course.append((self.current_epoch, self.global_step, self.trainer.optimizers[0].param_groups[0]["lr"]))
            return self.layer(torch.ones(1)).square().sum()

        def training_step(self, batch):
            return self.learn(batch)

        def validation_step(self, batch):
            run.course += [] if self.trainer.sanity_checking else ["validated"]

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.lr)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def keep(name, **when):
        return pl.callbacks.ModelCheckpoint(run.folder, name, save_top_k=-1, auto_insert_metric_name=False, **when)

    at_ends = keep("epoch {epoch}", every_n_epochs=1, save_on_train_epoch_end=True)
    callbacks = [*callbacks, *[keep("step {step}", every_n_train_steps=1), at_ends] * save]
    usual = {"accelerator": "cpu", "devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto", "max_epochs": 3}
    usual |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual["enable_checkpointing"] = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
    run.trainer, run.model = pl.Trainer(callbacks=callbacks, **usual | options), type("Model", (Model,), hooks or {})()
    return run


def fit(*arguments, resume=None, **options):
    run = build(*arguments, **options)
    run.trainer.fit(run.model, ckpt_path=resume and f"{resume}.ckpt")
    return run


def exact(count, cuts, wrap=lambda loader: loader, accumulation=1, **options):
    """`count` batches of the stream, the same rest from each checkpoint, and the course of Lightning's own loader."""
    first = fit(lambda: wrap(ours()), **options)
    assert first.seen == right(count, accumulation), first.seen
    for name, cut in cuts.items():
        again = fit(lambda: wrap(ours()), resume=f"{first.folder}/{name}", save=False, **options)
        # Before 2.5, Lightning does not count the batch at whose end it saved, so that epoch gets one more.
        extra = name.startswith("step") and version("lightning") < "2.5" and len(again.seen) > count - cut
        assert again.seen == right(count + extra, accumulation)[cut:] != first.seen[:-cut], name
    plain, stock = (
        fit(load, save=False, **options) for load in (lambda: wrap(ours(None)), lambda: wrap(DataLoader(DATA, 4)))
    )
    assert plain.course == stock.course
    assert plain.seen == right(count, accumulation, settings=None)


def per_rank(count):
    return count // WORLD


@row('`max_epochs`, `strategy="ddp"`, `ckpt_path`', ranks=BOTH)
def a_fit_and_its_resume_train_on_the_stream():
    exact(per_rank(24), {"step 3": 3, "epoch 0": per_rank(8)})


@row("`max_steps` or `max_epochs` beyond the sampler's `num_epochs`")
def lightnings_limit_wins_over_num_epochs():
    """Lightning's limit counts."""
    loader = ours(num_epochs=1)
    assert fit(lambda: loader, max_epochs=-1, max_steps=20).seen == right(20)
    assert (loader.sampler.num_epochs, fit(lambda: ours(num_epochs=1)).seen) == (1, right(24))
    exact(20, {"step 3": 3, "epoch 1": 16}, max_epochs=None, max_steps=20)


@row("no `max_epochs` and no `max_steps`")
def a_fit_with_no_limit_ends_with_the_sampler():
    """The run ends with the sampler's `num_epochs`, if you gave those. So does one of `max_epochs=1000`,
    Lightning's default.
    """
    assert [fit(lambda: ours(num_epochs=2), max_epochs=limit).seen for limit in (None, -1)] == [right(16)] * 2


@row('the `"once"` order, and shares of the run', ranks=BOTH)
def shares_are_of_lightnings_steps():
    """Shares are of Lightning's count of steps. A sampler that is made outside `train_dataloader()` cannot know
    that count yet, so give it a `num_epochs` too.
    """
    endless = copy.deepcopy(ONE_PASS)
    del endless["data_efficiency"]["data_sampling"]["num_epochs"]
    given = ours(ONE_PASS)
    for loader, options in (
        (lambda: given, {"accumulate_grad_batches": 2}),
        (lambda: ours(endless), {"max_epochs": -1, "max_steps": 13}),
        (lambda: ours(endless), {"limit_train_batches": 0.5, "max_epochs": 5}),
    ):
        run = fit(loader, **options)
        shape = 4, options.get("accumulate_grad_batches", 1)
        assert run.seen == stream(ONE_PASS, SIZE, 99, *shape, total_steps=run.trainer.global_step)
    assert fit(loader, resume=f"{run.folder}/epoch 1", **options).seen == run.seen[per_rank(8) :]
    with pytest.raises(ConfigError, match="a share of the run, but the run has no length"):
        fit(loader, max_epochs=-1)


@row("`sorted_pass`, also under a budget", ranks=BOTH)
def a_sorted_pass_comes_in_order():
    assert is_one_sorted_pass(flat(fit(lambda: ours(SORTED), max_epochs=1).seen), SIZE)
    first = fit(lambda: ours(TIGHT, None))
    assert first.seen == stream(TIGHT, SIZE, 999, None, num_epochs=3)
    assert fit(lambda: ours(TIGHT, None), resume=f"{first.folder}/step 3").seen == first.seen[3:]


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)

    def __len__(self):
        return len(self.loader)


@row("shares of the run, with the loader inside a wrapper of yours")
def a_hidden_sampler_has_the_length_of_its_own_config():
    """Lightning cannot see it, so shares are of the sampler's own `num_epochs`, and saving its state is up to you."""
    settings = config({"a": metric(total_curriculum_step="40%")}, epochs=3)

    def resumed(state):
        loader = ours(settings)
        loader.load_state_dict(state)
        return Wrapper(loader)

    def epochs(loader, count):
        return [batch.tolist() for _ in range(count) for batch in loader]

    plain = ours(settings)
    first, state, rest = epochs(plain, 1), plain.state_dict(), epochs(plain, 2)
    assert fit(lambda: Wrapper(ours(settings))).seen == first + rest
    assert fit(lambda: resumed(state), max_epochs=2).seen == rest


@row("shares of `max_epochs`, when the batch changes")
def shares_of_epochs_stay_at_their_place_in_the_data():
    """They stay at their place in the data. With `max_steps` they are steps."""
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    later = with_mixture(weights={"x": 1, "y": 0}, stages=[{"from_step": "76%", "weights": {"y": 1}}])

    def first_batch_of_y(run):
        return next(number for number, batch in enumerate(run.seen) if min(batch) >= 22)

    first = fit(lambda: ours(later), max_epochs=4, accumulate_grad_batches=4)
    again = fit(lambda: ours(later), max_epochs=4, resume=f"{first.folder}/epoch 1")
    expect_warnings("The global batch size changed from 16 to 4")
    scheduled = fit(lambda: ours(later), max_epochs=4, callbacks=[GradientAccumulationScheduler({0: 4, 1: 1})])
    assert (16 + first_batch_of_y(again), first_batch_of_y(scheduled)) == (23, 23)


@row('`last_step: "short"`', ranks=BOTH)
def a_short_last_step_trains_on_each_row_once():
    """Set [the key `loss`](tokens.md#the-loss)."""
    first = fit(lambda: ours(SHORT, 5), max_epochs=2)
    assert first.seen == stream(SHORT, SIZE, 99, 5, num_epochs=2)
    assert len(flat(first.seen)) == 2 * per_rank(SIZE)
    assert (
        fit(lambda: ours(SHORT, 5), max_epochs=2, resume=f"{first.folder}/epoch 0").seen
        == first.seen[len(first.seen) // 2 :]
    )


def with_state(state, run, name):
    """One of the run's checkpoints, with this state of the sampler in place of its own."""
    path = f"{run.folder}/{name}"
    checkpoint = torch.load(f"{path}.ckpt", weights_only=False)
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [state]
    torch.save(checkpoint, f"{path}.ckpt")
    new_warnings()
    return path


@row("a budget's checkpoint of format 2", is_listed=False)
def an_old_budget_loses_and_repeats_nothing():
    def loader():
        return CurriculumLoader(range(faulty_runs.SIZE), faulty_runs.build("one-pass"))

    record = faulty_runs.stored("one-pass")
    checkpoint = with_state(record["state"], fit(loader, max_epochs=1, max_steps=3), "step 3")
    seen = fit(loader, max_epochs=1, resume=checkpoint, save=False).seen
    assert sorted(flat(record["before"] + seen)[:600]) == list(range(600))


@row("`total_steps`")
def total_steps_ends_the_fit():
    """Training stops there. If Lightning counts on another number, you get a warning."""
    for limit in (-1, 3):
        run = fit(lambda: ours(ONE_PASS, total_steps=11), max_epochs=limit)
        assert (run.seen, run.course[-1]) == (stream(ONE_PASS, SIZE, 99, 4, total_steps=11), "validated")
    expect_warnings("total_steps is 11, and Lightning counts on 24")


def one_cycle(steps=None):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        total_steps = steps or self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return {"configure_optimizers": configure_optimizers}


def warming_up(settings, steps=None, **options):
    return fit(lambda: ours(settings, 4, 2), one_cycle(steps), accumulate_grad_batches=2, **options)


@row("`total_tokens`, marks in tokens, and `batch_schedule`", ranks=BOTH)
def tokens_set_lightnings_length_and_rate():
    """Give the sampler the accumulation too. `total_tokens` sets `max_steps` for the fit, and so
    `estimated_stepping_batches`.
    """
    first = warming_up(IN_TOKENS, max_epochs=None)
    assert first.seen == right(999, 2, settings=IN_TOKENS)
    assert first.trainer.lr_scheduler_configs[0].scheduler.total_steps == len(first.seen) // 2
    assert first.trainer.max_steps == -1
    again = warming_up(IN_TOKENS, max_epochs=None, resume=f"{first.folder}/epoch 0")
    done = len(first.seen) - len(again.seen)
    assert done == SIZE // 4 // WORLD
    assert again.seen == first.seen[done:]


@row("`total_tokens`, with feedback that changes the size of a step", is_listed=False)
def a_run_that_misses_its_estimate_says_so():
    def training_step(self, batch):
        self.trainer.train_dataloader.report({"a": 1})
        return self.learn(batch)

    lengths = scores("a", SIZE)
    hooks = {"training_step": training_step}
    run = fit(lambda: ours(PACED_IN_TOKENS, lengths=lengths), hooks, max_epochs=None, save=False)
    assert lengths[flat(run.seen[:-1])].sum() < 3000 <= lengths[flat(run.seen)].sum()
    expect_warnings(ENDS_APART)


@row("`total_tokens`, with a limit or a scheduler that disagrees", refused=WRONG_LENGTH)
def another_length_is_refused():
    """Leave `max_steps` and `max_epochs` out."""
    with pytest.raises(ConfigError, match=WRONG_LENGTH):
        warming_up(IN_TOKENS, max_epochs=None, max_steps=99)
    warming_up(IN_TOKENS, steps=99, max_epochs=None)


@row("`batch_schedule`, with `max_epochs`", ranks=BOTH)
def epochs_of_a_warm_up_are_whole():
    """The run goes through the data that many times. Lightning's own epochs are all as long, though early passes
    take more steps.
    """
    first = warming_up(WARM_UP)
    assert first.seen == stream(WARM_UP, SIZE, 999, 4, 2, num_epochs=3)
    assert first.trainer.lr_scheduler_configs[0].scheduler.total_steps == len(first.seen) // 2
    again = warming_up(WARM_UP, resume=f"{first.folder}/epoch 0")
    assert again.seen == first.seen[-len(again.seen) :] != first.seen


def growing(settings=GROWING, **options):
    """The gradient of each step, and the run."""
    import lightning.pytorch as pl

    gradients = []

    class Noting(pl.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            gradients.append(module.layer.weight.grad.item())

    def training_step(self, ids):
        return self.layer(ids[:, None].float()).mean()

    hooks = one_cycle(None) | {"training_step": training_step}
    return gradients, fit(lambda: ours(settings, 2), hooks, [Noting()], **options)


@row('`batch_schedule_grows: "accumulation"`', ranks=BOTH)
def the_accumulation_follows_the_warm_up():
    """The schedule replaces `accumulate_grad_batches`, and an epoch lasts to the end of a step. It needs one
    training loader, and a strategy other than DeepSpeed's.
    """
    for settings, length in ((GROWING, {"num_epochs": 3}), (GROWING_IN_TOKENS, {})):
        steps = whole_steps(settings, SIZE, **length)
        options = {"max_epochs": length.get("num_epochs"), "accumulate_grad_batches": 2}
        gradients, first = growing(settings, **options)
        assert gradients == mean_ids(steps)
        assert first.trainer.lr_scheduler_configs[0].scheduler.total_steps == len(steps)
        assert first.trainer.accumulate_grad_batches == 2
        assert first.course.count("validated") == first.trainer.current_epoch
        for name in [*(f"step {step}" for step in range(1, 7)), "epoch 0"]:
            rest, _ = growing(settings, resume=f"{first.folder}/{name}", save=False, **options)
            done = len(steps) - len(rest)
            assert name in ("epoch 0", f"step {done}")
            assert rest == mean_ids(steps[done:])


@row(
    '`batch_schedule_grows: "accumulation"`, with `limit_train_batches` and no `max_steps`',
    refused="accumulation.*Give max_steps",
)
def limited_epochs_do_not_count_the_steps_of_a_warm_up():
    with accepted():
        gradients, _ = growing(limit_train_batches=3, max_steps=9, max_epochs=-1)
    assert gradients == mean_ids(whole_steps(GROWING, SIZE, total_steps=9))
    growing(limit_train_batches=3)


@row("our loader for validation, tests or predictions", ranks=BOTH)
def each_evaluation_gets_the_same_epoch():
    """Each evaluation gets the sampler's first epoch."""
    validated = []
    hooks = {
        "val_dataloader": lambda _: ours(None),
        "validation_step": lambda _, batch: validated.append(batch.tolist()),
        "predict_step": lambda _, batch: batch.tolist(),
    }
    run = fit(hooks=hooks, save=False)
    epoch = right(SIZE // 4 // WORLD, settings=None)
    assert validated == epoch[:2] + 3 * epoch
    assert run.seen == right(3 * len(epoch))
    assert run.trainer.predict(run.model, ours(None)) == epoch


@row("one sampler for training and validation", refused="validation loader has the training loader's sampler")
def validation_must_not_move_training():
    loader = ours()
    fit(lambda: loader, {"val_dataloader": lambda _: loader})


@row("`allow_changes`")
def a_changed_schedule_loads_only_when_allowed():
    """Give it to the sampler. A second, longer `fit` moves shares without it."""
    path = f"{fit().folder}/epoch 0"
    with pytest.raises(CheckpointError, match="make the sampler with allow_changes="):
        fit(lambda: ours(SLOWER), resume=path)
    run = fit(lambda: ours(SLOWER, allow_changes={"schedule"}), resume=path)
    assert run.seen == changed(SIZE, 8, 24, 4)
    run.trainer.fit_loop.max_epochs, run.model.train_dataloader = 4, lambda: ours(SLOWER)
    run.trainer.fit_loop._combined_loader = None
    run.trainer.fit(run.model)
    assert run.trainer.train_dataloader.sampler.curriculum_step == 32


@row("`dynamic_batching`", ranks=BOTH)
def a_budget_resumes_with_the_same_batches():
    """It needs [the key `loss`](tokens.md#the-loss)."""
    options = {"accumulate_grad_batches": 2, "max_epochs": 2}
    first, right = fit(lambda: ours(BUDGET, None), **options), stream(BUDGET, SIZE, 99, None, 2, num_epochs=2)
    assert first.seen == right
    assert fit(lambda: ours(BUDGET, None), resume=f"{first.folder}/epoch 0", **options).seen == right[len(right) // 2 :]
    again = fit(lambda: ours(BUDGET, None), resume=f"{first.folder}/step 1", **options)
    assert again.seen[:6] == right[2:8] != right[:6]


@row("`dynamic_batching`, with a collator that puts a batch over the budget", refused=OVER_BUDGET)
def a_collated_batch_over_the_budget_is_refused():
    """At that batch, with both sizes."""

    def loader(extra):
        collate = padded_rows(scores("lengths", SIZE), extra)
        return CurriculumLoader(DATA, sampler_of(BUDGET, SIZE), collate_fn=collate)

    with accepted():
        assert fit(lambda: loader(extra=0), max_epochs=1, save=False).seen == stream(BUDGET, SIZE, 99, num_epochs=1)
    fit(lambda: loader(extra=64), max_epochs=1, save=False)


@row("a `mixture`", ranks=BOTH)
def a_mixture_resumes_with_the_same_batches():
    first = fit(lambda: ours(MIXED))
    assert first.seen == right(per_rank(24), settings=MIXED)
    assert fit(lambda: ours(MIXED), resume=f"{first.folder}/epoch 0").seen == first.seen[per_rank(8) :]


@row("a mixture whose `max_epochs` end the run")
def sources_that_run_dry_end_the_fit():
    """Training stops there."""
    capped = with_mixture(RAMP, sources={name: {"max_epochs": 1.5} for name in "xy"})
    run = fit(lambda: ours(capped))
    assert (run.seen, run.trainer.global_step) == (right(99, settings=capped), 12)
    assert all("max_epochs" in each for each in new_warnings())


@row("an `adaptive` metric, with `report` in a step or a hook", ranks=BOTH)
def a_report_is_about_the_batch_in_training():
    """A hook may run after a checkpoint is saved, which gets a warning."""

    def report(self, *_):
        self.loader.report({"a": own_reward(self.trainer.fit_loop.epoch_loop.batch_progress.total.ready)})

    def new(hook, wrap, **options):
        def loader(module):
            module.loader = ours(PACED)
            return wrap(module.loader)

        return fit(loader, {hook: report}, **options)

    for hook, wrap in (
        ("on_before_backward", lambda loader: loader),
        ("on_before_backward", beside(Unsized(11), "min_size")),
        ("on_train_batch_end", beside(Unsized(11), "min_size")),
    ):
        first = new(hook, wrap)
        assert first.seen == paced(SIZE, per_rank(24), 4, 1)
        for name, cut in (("step 3", 3), ("epoch 0", per_rank(8))) if hook == "on_before_backward" else ():
            rest = new(hook, wrap, resume=f"{first.folder}/{name}", save=False).seen
            assert rest[:8] == first.seen[cut:][:8]
    expect_warnings("Give feedback in training_step")


@row("`accumulate_grad_batches`", ranks=BOTH)
def the_sampler_follows_lightnings_accumulation():
    """It replaces the sampler's accumulation."""
    exact(per_rank(32), {"step 3": 12, "epoch 0": per_rank(8)}, accumulation=4, accumulate_grad_batches=4, max_epochs=4)
    loader = ours(RAMP, 4, 2)
    run = fit(lambda: loader, accumulate_grad_batches=4, max_epochs=4)
    assert run.trainer.global_step == loader.sampler.curriculum_step == per_rank(8)
    expect_warnings("2 in the sampler and 4 in Lightning")


@row("a checkpoint of the first release with accumulation", is_listed=False)
def an_old_step_ends_at_its_own_size():
    checkpoint = with_state(stored_runs.stored("plain")["states"]["4"], fit(accumulate_grad_batches=2), "epoch 0")
    seen = fit(
        lambda: CurriculumLoader(range(200), stored_runs.build(None, {})), accumulate_grad_batches=2, resume=checkpoint
    ).seen
    assert seen[:40] == stored_runs.stored("plain")["batches"][4:44]
    expect_warnings("3 in the sampler and 2 in Lightning")


@row("`GradientAccumulationScheduler`")
def the_sampler_follows_a_scheduled_accumulation():
    """An epoch keeps its first length."""
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    loader, first, second = ours(), ours().sampler, ours(RAMP, 4, 4).sampler
    run = fit(lambda: loader, callbacks=[GradientAccumulationScheduler({1: 4})])
    start = list(first)
    second.load_state_dict(first.state_dict())
    assert run.seen == [*start, *second, *second]
    assert run.trainer.global_step == loader.sampler.curriculum_step == 12
    expect_warnings("global batch size changed")


@row("manual optimization")
def manual_optimization_keeps_the_samplers_accumulation():
    """The sampler keeps its own accumulation."""

    def step(self, batch):
        self.manual_backward(self.learn(batch))

    assert fit(lambda: ours(RAMP, 4, 2), {"automatic_optimization": False, "training_step": step}).seen == right(24, 2)


@row("`training_step(dataloader_iter)`")
def a_step_that_takes_the_iterator_resumes():
    def step(self, dataloader_iter):
        return self.learn(next(dataloader_iter)[0]) + self.learn(next(dataloader_iter)[0])

    first = fit(hooks={"training_step": step})
    assert first.seen == right(24)
    assert fit(hooks={"training_step": step}, resume=f"{first.folder}/epoch 0").seen == right(24)[8:]


@row("`limit_train_batches`", ranks=BOTH)
def a_limited_epoch_loses_no_batch():
    limit = 3 if WORLD > 1 else 5
    exact(4 * limit, {f"step {limit + 2}": limit + 2, "epoch 1": 2 * limit}, limit_train_batches=limit, max_epochs=4)
    exact(per_rank(18), {"epoch 0": per_rank(6)}, limit_train_batches=0.75)


@row("`limit_train_batches` that ends inside an accumulation")
def an_epoch_that_ends_inside_a_step_loses_no_batch():
    """Lightning's short steps put it ahead of the curriculum's count."""
    exact(15, {"epoch 0": 5}, accumulation=2, limit_train_batches=5, accumulate_grad_batches=2)


@row("`val_check_interval`, `check_val_every_n_epoch`, `fast_dev_run`")
def validation_does_not_move_the_stream():
    exact(24, {"step 4": 4, "epoch 0": 8}, val_check_interval=3)
    exact(24, {"epoch 1": 16}, val_check_interval=10, check_val_every_n_epoch=None)
    assert fit(fast_dev_run=3, save=False).seen == right(3)


@row("`reload_dataloaders_every_n_epochs`", ranks=BOTH)
def a_reloaded_loader_goes_on_from_the_last():
    """A new loader goes on from the last, also on samples that were edited in place."""
    exact(per_rank(24), {"step 3": 3, "epoch 0": per_rank(8)}, reload_dataloaders_every_n_epochs=1)
    exact(12, {"epoch 0": 3}, reload_dataloaders_every_n_epochs=2, limit_train_batches=3, max_epochs=4)
    loader = ours()
    assert fit(lambda: loader, reload_dataloaders_every_n_epochs=1).seen == right(per_rank(24))


@row("a reload that brings other data or another seed")
def a_reload_with_another_seed_is_a_new_stream():
    """That is a new stream. A curriculum starts at step 1 with a warning, or keeps its step under `strict=False`."""

    def by_epoch(settings, **options):
        return fit(
            lambda module: ours(settings, seed=module.current_epoch, **options), reload_dataloaders_every_n_epochs=1
        )

    assert by_epoch(None).seen[8:16] == stream(None, SIZE, 8, 4, seed=1)
    expect_warnings()
    assert by_epoch(RAMP, strict=False).trainer.train_dataloader.sampler.curriculum_step == 24
    assert by_epoch(RAMP).seen[16:] == stream(RAMP, SIZE, 8, 4, seed=2)
    expect_warnings("starts at step 1", "starts at step 1")


@row("a second `fit`")
def a_second_fit_goes_on():
    """It goes on, as the Trainer's own counts do."""
    run = fit(max_epochs=1)
    run.trainer.fit_loop.max_epochs = 3
    run.trainer.fit(run.model)
    assert run.seen == right(24)


@row("`lr_find`, `LearningRateFinder`")
def a_search_for_the_rate_uses_up_no_batches():
    """Training starts where the trial did."""
    from lightning.pytorch.callbacks import LearningRateFinder
    from lightning.pytorch.tuner import Tuner

    for load in (ours, lambda loader=ours(): loader):  # noqa: B008
        run = build(load, max_epochs=2)
        Tuner(run.trainer).lr_find(run.model, num_training=10, early_stop_threshold=None, update_attr=False)
        run.trainer.fit(run.model)
        assert run.seen == right(10) + right(16)
    finder = LearningRateFinder(num_training_steps=10, early_stop_threshold=None, update_attr=False)
    loader = ours()
    assert fit(lambda: loader, callbacks=[finder], max_epochs=2).seen == right(10) + right(16)


@row("`scale_batch_size`, `BatchSizeFinder`")
def a_search_for_the_size_uses_up_no_batches():
    """Training starts where the trial did."""
    from lightning.pytorch.callbacks import BatchSizeFinder
    from lightning.pytorch.tuner import Tuner

    for callbacks in ([], [BatchSizeFinder(max_trials=2)]):
        hooks = {"on_train_start": lambda self: run.seen.clear()}  # noqa: B023
        run = build(lambda module: ours(RAMP, module.batch_size), hooks, callbacks, max_epochs=2)
        if not callbacks:
            Tuner(run.trainer).scale_batch_size(run.model, max_trials=2)
        run.trainer.fit(run.model)
        assert run.model.batch_size > 2
        assert run.seen == right(2 * SIZE // run.model.batch_size, micro=run.model.batch_size)


@row("`overfit_batches`", refused="overfit_batches")
def overfitting_is_refused():
    """It asks for the same batches in every epoch."""
    fit(overfit_batches=2)


@row("`estimated_stepping_batches`")
def estimating_the_steps_uses_up_no_batches():
    def configure(self):
        optimizer = torch.optim.SGD(self.parameters())
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    options = {"hooks": {"configure_optimizers": configure}, "accumulate_grad_batches": 2}
    exact(24, {"step 3": 6, "epoch 0": 8}, accumulation=2, **options)


@row("a `DataLoader` or `StatefulDataLoader` around our sampler", ranks=BOTH)
def a_dataloader_resumes_at_the_last_batch_trained_on():
    """A `CurriculumLoader` with its options takes its place."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    for kind, workers, options in (
        (DataLoader, 1, {}),
        (StatefulDataLoader, 0, {}),
        (DataLoader, 0, {"batch_size": None}),
    ):

        def wrap(loader, kind=kind, workers=workers, options=options):
            if not isinstance(loader, CurriculumLoader):
                return loader
            return kind(
                DATA, num_workers=workers, **{"sampler" if options else "batch_sampler": loader.sampler}, **options
            )

        exact(per_rank(16), {"step 3": 3, "epoch 0": per_rank(8)}, wrap, max_epochs=2)


@row("a `DataLoader` around our sampler, with an `__iter__` of its own", refused="a Mine, iterates")
def a_loader_that_iterates_in_its_own_way_is_refused():
    class Mine(DataLoader):
        def __iter__(self):
            return super().__iter__()

    fit(lambda: Mine(DATA, batch_sampler=ours().sampler))


@row(
    "a `StatefulDataLoader` around our sampler, with a dataset that has a state",
    refused="StatefulDataLoader has a state",
)
def a_dataset_with_a_state_is_refused():
    from torchdata.stateful_dataloader import StatefulDataLoader

    dataset = type("Stateful", (list,), {"state_dict": dict})(DATA)
    fit(lambda: StatefulDataLoader(dataset, batch_sampler=ours().sampler))


def beside(partner, mode):
    from lightning.pytorch.utilities import CombinedLoader

    return lambda loader: CombinedLoader([loader, partner], mode)


@row("`CombinedLoader`: `min_size`")
def a_shorter_partner_loses_no_batch():
    """Also beside a loader with no length."""
    exact(15, {"epoch 0": 5, "step 7": 7}, beside(DataLoader(range(5)), "min_size"))
    exact(15, {"epoch 0": 5, "epoch 1": 10}, beside(Unsized(5), "min_size"))
    exact(24, {"epoch 0": 8, "step 3": 3}, beside(Unsized(11), "min_size"))
    first = fit(lambda: beside(Unsized(5), "min_size")(ours()))
    rest = fit(lambda: beside(Unsized(5), "min_size")(ours()), resume=f"{first.folder}/step 7").seen
    assert rest == right(7 + len(rest))[7:] != []


@row("`CombinedLoader`: `max_size`, `max_size_cycle`")
def a_longer_partner_repeats_no_batch():
    exact(24, {"epoch 0": 8, "step 3": 3, "step 9": 8}, beside(DataLoader(range(11)), "max_size"))
    exact(33, {"epoch 0": 11, "step 9": 9}, beside(DataLoader(range(11)), "max_size_cycle"))
    exact(33, {"epoch 0": 11}, beside(Unsized(11), "max_size_cycle"))
    exact(24, {"epoch 0": 8}, beside(Unsized(5), "max_size_cycle"))


@row("`OnExceptionCheckpoint`")
def the_batch_that_failed_comes_again():
    """The batch that failed comes again."""
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    for hook in ("transfer_batch_to_device", "on_train_batch_start", "on_before_backward"):
        calls = itertools.count(1)
        run = build(
            hooks={hook: lambda self, first, *_, calls=calls: [1 / (next(calls) != 4), first][1]},
            num_sanity_val_steps=0,
        )
        run.trainer.callbacks.append(OnExceptionCheckpoint(run.folder, "failed"))
        if hook == "on_train_batch_start":
            run.model.on_train_batch_start = lambda *_, calls=calls: 1 / (next(calls) != 4)
        with pytest.raises(ZeroDivisionError):
            run.trainer.fit(run.model)
        assert fit(resume=f"{run.folder}/failed").seen == right(24)[3:], hook


@row("a save, a `skip` or a look at `trainer.train_dataloader` in a hook", since="2.5")
def a_hook_that_saves_or_looks_takes_no_batch():
    from lightning.pytorch.callbacks import LambdaCallback

    def save(trainer, *_):
        trainer.save_checkpoint(f"mine {trainer.global_step}.ckpt")

    def look(trainer, *_):
        assert len(list(trainer.train_dataloader)) == 8

    assert fit(callbacks=[LambdaCallback(on_train_batch_end=save, on_train_batch_start=look)]).seen == right(24)
    assert fit(resume="mine 3").seen == right(24)[3:]
    skip = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.train_dataloader.sampler.skip(2))
    assert fit(callbacks=[skip], max_epochs=2).seen == right(8) + right(18)[10:]


@row("`on_train_batch_start` that returns -1")
def a_batch_that_a_hook_turns_down_counts_as_done():
    """That batch counts as done."""
    run = fit(hooks={"on_train_batch_start": lambda self, batch, number: -1 if number == 5 else None})
    assert run.seen == [batch for place, batch in enumerate(right(18)) if place % 6 != 5]


@row("a checkpoint of another run, or with no sampler state")
def a_foreign_checkpoint_is_never_taken_silently():
    """Both are refused. With `strict=False`, the run goes on at the checkpoint's step."""
    with pytest.raises(CheckpointError, match="seed is 1234.*make the sampler with strict=False"):
        fit(lambda: ours(seed=5), resume=f"{fit().folder}/epoch 0")
    stock = f"{fit(lambda: DataLoader(DATA, 4)).folder}/epoch 0"
    with pytest.raises(CheckpointError, match="no sampler state.*make the sampler with strict=False"):
        fit(resume=stock)
    assert fit(lambda: ours(strict=False), resume=stock).seen == right(24)[8:]


@row("`seed_everything`", ranks=BOTH)
def lightnings_seed_decides_a_fresh_runs_order():
    """The seed of rank 0 decides the order, unless you or a checkpoint name one."""
    from lightning import seed_everything

    def seeded(seed, named=None, **options):
        seed_everything(seed + rank())
        try:
            return fit(lambda: ours(None, seed=named), **options)
        finally:
            del os.environ["PL_GLOBAL_SEED"]

    first = seeded(5)
    count = len(first.seen)
    assert first.seen == stream(None, SIZE, count, 4, seed=5) != seeded(6).seen
    assert seeded(6, named=5).seen == first.seen
    rest = first.seen[count // 3 :]
    assert seeded(6, resume=f"{first.folder}/epoch 0").seen == rest
    assert fit(lambda: ours(None), resume=f"{first.folder}/epoch 0").seen == rest


@row("`use_distributed_sampler=False`", ranks=(2,))
def a_given_placement_stands_without_lightnings_sharding():
    """A `rank` and `world_size` that you pass then stand."""
    assert fit(use_distributed_sampler=False).seen == right(12)
    assert fit(lambda: ours(RAMP, 4, 1, 0, 1), use_distributed_sampler=False).seen == right(24, 1, 4, RAMP, 0, 1)


@row("a sampler whose `rank` or `world_size` is not the strategy's", refused="rank 0 of 1.*of 2", ranks=(2,))
def another_placement_is_refused():
    """Leave them out."""
    fit(lambda: ours(RAMP, 4, 1, 0, 1))


@row("`Fabric.setup_dataloaders`, where it would shard again", refused="use_distributed_sampler=False", ranks=(2,))
def a_second_sharding_by_fabric_is_refused():
    """Iterate a `CurriculumLoader` as it is."""
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    list(fabric.setup_dataloaders(DataLoader(DATA, sampler=ours().sampler, batch_size=None)))


@row("`ModelParallelStrategy`", ranks=(2,))
def the_ranks_of_a_replica_get_the_same_batches():
    """The ranks of a replica get the same batches."""
    from lightning.pytorch.strategies import ModelParallelStrategy

    for tensor, placement in ((2, (0, 1)), (1, (rank(), 2))):
        strategy = ModelParallelStrategy(2 // tensor, tensor, process_group_backend="gloo")
        seen = fit(hooks={"configure_model": lambda self: None}, strategy=strategy, save=False).seen
        assert seen == right(12 * tensor, 1, 4, RAMP, *placement)


@row('`record`, `skip`, `exclude` and `"grow"`', ranks=BOTH, since="2.5")
def a_repaired_run_ends_with_its_pass():
    """[Repair a run](repair.md). A run in epochs ends with the sampler's."""

    def new(settings, size):
        own = CurriculumSampler(
            settings, size, 2, scores={"a": scores("a", 100)[:size]}, record="steps.jsonl", allow_changes={"grow"}
        )
        return CurriculumLoader(range(size), own)

    options = {"max_epochs": 1, "accumulate_grad_batches": 2}
    first = fit(lambda: new(ONE_PASS, 60), **options)
    second = fit(lambda: new(repaired(ONE_PASS), 100), resume=f"{first.folder}/step 4", **options)
    check_repaired_pass(first.seen[:8] + second.seen, 100, 4 * WORLD)


@row("`exclude` in `training_step`")
def a_pass_that_gets_shorter_ends_the_run():
    def training_step(self, batch):
        self.trainer.train_dataloader.exclude(order[-12:])
        return self.learn(batch)

    order = flat(right(SIZE // 4, settings=None))
    assert flat(fit(lambda: ours(None), {"training_step": training_step}, max_epochs=1).seen) == order[:-12]


test_row = MATRIX.test(__file__)
