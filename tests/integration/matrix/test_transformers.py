"""The Trainer's options. The rows run in processes of their own."""

import copy
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from curriculum_sampler import CheckpointError, ConfigError, batches, truncate

import faulty_runs
from faulty_runs import stored
from matrix import (
    BUDGET,
    ENDS_APART,
    GROWING,
    GROWING_IN_TOKENS,
    IN_TOKENS,
    MIXED,
    ONE_PASS,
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
    assert_close,
    changed,
    check_repaired_pass,
    expect_warnings,
    first_gradient,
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
    with_total_steps,
)
from ranks import new_warnings, skip_compiling_deepspeed
from support import (
    adaptive,
    config,
    flat,
    metric,
    scores,
    take,
    with_budget,
    with_mixture,
    with_sampling_keys,
    with_short_steps,
)

MATRIX = Matrix("Transformers", "transformers")
row = MATRIX.row
SIZE, BOTH = 60, (1, 2)
UNSEEDED = copy.deepcopy(RAMP)
del UNSEEDED["data_efficiency"]["seed"]
folders = (f"run {number}" for number in itertools.count())


class Model(torch.nn.Module):
    def __init__(self, most=99):
        super().__init__()
        self.layer, self.seen, self.most = torch.nn.Linear(1, 1), [], most

    def forward(self, ids, labels=None):
        self.seen += [ids.tolist()] * self.training
        if len(ids) > self.most and len(self.seen) == 3 and self.training:
            self.seen.clear()
            raise RuntimeError("CUDA out of memory.")
        return {"loss": self.layer(ids[:, None].to(self.layer.weight.dtype) / SIZE).square().mean()}


def build(curriculum=RAMP, stock=False, size=SIZE, keywords=None, kind=None, **options):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    from curriculum_sampler.integrations.transformers import CurriculumTrainer

    usual = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2, "use_cpu": True}
    usual |= {"logging_steps": 1, "save_steps": 3, "eval_strategy": "epoch", "disable_tqdm": True, "report_to": []}
    rows = [{"ids": sample, "labels": 0} for sample in range(size)]
    given = {"model": Model(), "train_dataset": rows, "eval_dataset": rows[:4]}
    if not stock:
        given |= {"curriculum_config": curriculum, "curriculum_scores": curriculum and {"a": scores("a", size)}}
    if "deepspeed" in options:  # a process has one plugin at a time
        AcceleratorState._reset_state()
    arguments = TrainingArguments(next(folders), **usual | options)
    kind = kind or (Trainer if stock else CurriculumTrainer)
    return kind(args=arguments, **given | (keywords or {}))


def train(trainer, resume=None):
    trainer.train(resume)
    trainer.accelerator.wait_for_everyone()
    return trainer.model.seen


def saved(trainer, step):
    return f"{trainer.args.output_dir}/checkpoint-{step}"


def course(trainer):
    """The learning rate of each step, and the steps with a validation."""
    return [(entry["step"], entry.get("learning_rate"), "eval_loss" in entry) for entry in trainer.state.log_history]


def right(count, micro=4, accumulation=2, settings=RAMP, **options):
    return stream(settings, SIZE, count, micro, accumulation, **options)


def exact(micro=4, accumulation=2, resume_at=3, sampler=None, **options):
    def new(*arguments, **keywords):
        return build(*arguments, **keywords, **copy.deepcopy(options))

    seen = train(first := new())
    assert seen == right(first.state.max_steps * accumulation, micro, accumulation, **sampler or {})
    rest = seen[resume_at * accumulation :]
    assert train(new(), saved(first, resume_at)) == rest != seen[: len(rest)]
    plain, stock = new(None), new(stock=True)
    assert train(plain) == right(len(plain.model.seen), micro, accumulation, None, seed=42, **sampler or {})
    train(stock)
    restarts = new(None), new(stock=True)
    for trainer, earlier in zip(restarts, (plain, stock), strict=True):
        train(trainer, saved(earlier, resume_at))
    assert (course(plain), course(restarts[0])) == (course(stock), course(restarts[1]))


def callback(**hooks):
    from transformers import TrainerCallback

    methods = {
        name: lambda _, args, state, control, hook=hook, **__: hook(state, control) for name, hook in hooks.items()
    }
    return type("Hooks", (TrainerCallback,), methods)()


@row("`per_device_train_batch_size`, `gradient_accumulation_steps`", ranks=BOTH)
def the_sampler_follows_the_trainers_batch_sizes():
    exact(3, 3, per_device_train_batch_size=3, gradient_accumulation_steps=3)


@row("`max_steps`, a fractional `num_train_epochs`")
def the_run_is_as_long_as_the_trainers_own():
    exact(max_steps=19, resume_at=9)
    exact(num_train_epochs=1.3)


@row('one epoch in the `"once"` order', ranks=BOTH)
def one_pass_trains_on_every_row():
    """It trains on every row, and on a few twice to fill the last step."""
    seen = train(first := build(ONE_PASS, num_train_epochs=1))
    assert seen == take(sampler_of(ONE_PASS, SIZE, 4, 2))
    assert set(first.accelerator.gather(torch.tensor(flat(seen))).tolist()) == set(range(SIZE))
    assert train(build(ONE_PASS, num_train_epochs=1), saved(first, 3)) == seen[6:] != seen[:-6]


@row("`sorted_pass`, also under a budget", ranks=BOTH)
def a_sorted_pass_comes_in_order():
    assert is_one_sorted_pass(flat(train(build(SORTED, size=48, num_train_epochs=1))), 48)
    keywords = {"curriculum_lengths": scores("lengths", SIZE)}
    seen = train(first := build(TIGHT, keywords=keywords))
    assert seen == stream(TIGHT, SIZE, 999, None, 2, num_epochs=2)
    assert train(build(TIGHT, keywords=keywords), saved(first, 3)) == seen[6:] != seen[:-6]


@row("an epoch's last step", ranks=BOTH)
def an_even_last_step_repeats_less_than_a_row_for_each_micro_batch():
    seen = train(first := build(None, size=57, num_train_epochs=1))
    rows = first.accelerator.gather_for_metrics(flat(seen), use_gather_object=True)
    assert (len(rows), set(rows)) == ({1: 58, 2: 60}[WORLD], set(range(57)))
    assert train(build(None, size=57, num_train_epochs=1), saved(first, 3)) == seen[6:] != seen[:-6]


@row('`last_step: "short"`', ranks=BOTH)
def a_short_last_step_trains_on_each_row_once():
    """No row comes twice."""
    seen = train(first := build(SHORT, size=57, num_train_epochs=1))
    assert seen == take(sampler_of(SHORT, 57, 4, 2))
    assert sorted(first.accelerator.gather_for_metrics(flat(seen), use_gather_object=True)) == list(range(57))
    assert train(build(SHORT, size=57, num_train_epochs=1), saved(first, 3)) == seen[6:] != seen[:-6]


@row("shares of the run")
def shares_are_of_the_trainers_steps():
    """ "40%" refers to the Trainer's count of steps, not to the config's `num_epochs`. It stays at its step if a
    resume changes the batch size.
    """
    for options in ({"max_steps": 19}, {"num_train_epochs": 2.3}):
        seen = train(first := build(ONE_PASS, **options))
        assert seen == right(99, settings=ONE_PASS, total_steps=first.state.max_steps) != right(38, settings=ONE_PASS)
    with pytest.raises(CheckpointError, match="run of 19 steps in the checkpoint and 16.*curriculum_allow_changes="):
        train(build(ONE_PASS), saved(first, 3))


@row("`total_steps` in the config")
def total_steps_ends_training():
    """Training stops there. If the Trainer counts on another number, you get a warning."""
    settings = with_total_steps(ONE_PASS, 11)
    seen = train(first := build(settings))
    assert (seen, first.state.global_step) == (right(99, settings=settings), 11)
    assert [train(build(settings), saved(first, step)) for step in (9, 11)] == [seen[18:], []]
    expect_warnings("total_steps is 11, and the Trainer counts on 16")


def counting_tokens(settings=IN_TOKENS, **options):
    return build(settings, keywords={"curriculum_lengths": scores("lengths", SIZE)}, eval_strategy="no", **options)


def rates(trainer):
    return [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]


@row("`total_tokens`, marks in tokens, and `batch_schedule`", ranks=BOTH)
def tokens_set_the_trainers_length_and_rate():
    """They need `curriculum_lengths`, or a column `input_ids`. `total_tokens` sets `max_steps`, and so the
    learning rate's length.
    """
    seen = train(first := counting_tokens())
    steps = len(seen) // 2
    assert seen == right(999, settings=IN_TOKENS)
    assert (len(seen[0]), len(seen[-1])) == (2 // WORLD, 4 // WORLD)
    assert rates(first) == pytest.approx([5e-5 * (1 - step / steps) for step in range(steps)])
    assert first.args.max_steps == -1
    assert train(counting_tokens(), saved(first, 3)) == seen[6:] != seen[:-6]
    assert train(counting_tokens(max_steps=steps)) == seen


@row("`total_tokens`, resumed with another batch size", since="5")
def the_steps_that_are_left_are_counted_anew():
    """The steps that are left are counted anew. Transformers 4.57 itself goes back to the checkpoint's batch size."""
    settings = with_sampling_keys(IN_TOKENS, batch_schedule=None)
    before = train(first := counting_tokens(settings))[:12]
    rest = train(second := counting_tokens(settings, per_device_train_batch_size=2), saved(first, 6))
    expect_warnings("global batch size changed from 8 to 4")
    lengths = scores("lengths", SIZE)
    assert lengths[flat(before + rest[:-2])].sum() < 6000 <= lengths[flat(before + rest)].sum()
    assert second.state.global_step == second.state.max_steps


@row("`total_tokens`, with feedback that changes the size of a step", is_listed=False)
def a_run_that_misses_its_estimate_says_so():
    lengths = scores("a", SIZE)
    for reward, warnings in ((1, [ENDS_APART]), (0, [])):
        keywords = {"curriculum_lengths": lengths, "curriculum_signal": lambda _, reward=reward: reward}
        seen = train(trainer := build(PACED_IN_TOKENS, keywords=keywords, eval_strategy="no", save_strategy="no"))
        assert lengths[flat(seen[:-2])].sum() < 3000
        assert (trainer.state.global_step < 0.9 * trainer.state.max_steps) == bool(warnings)
        expect_warnings(*warnings)


@row("`total_tokens`, with a `max_steps` that disagrees", refused=WRONG_LENGTH)
def another_max_steps_is_refused():
    """Leave it out."""
    train(counting_tokens(max_steps=99))


@row("`batch_schedule`, with `num_train_epochs`", ranks=BOTH)
def epochs_of_a_warm_up_are_whole():
    """The run goes through the data that many times. The Trainer's `epoch` in the logs moves evenly, though early
    passes take more steps.
    """
    seen = train(first := counting_tokens(WARM_UP))
    assert seen == right(999, settings=WARM_UP, num_epochs=2)
    assert first.state.max_steps == len(seen) // 2
    assert train(counting_tokens(WARM_UP), saved(first, 9)) == seen[18:] != seen[:-18]


class Tally(torch.nn.Module):
    """Each token's loss is its sample's parameter. So the gradient is that sample's weight in the step."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(SIZE))

    def forward(self, input_ids, labels=None):
        return self.weights[input_ids]


class TallyWithKeywords(Tally):
    def forward(self, input_ids, labels=None, **_):
        return super().forward(input_ids)


def with_labels(rows):
    ids = [row["input_ids"][0] for row in rows]
    lengths = scores("lengths", SIZE)
    input_ids = padded_rows(lengths)(ids)["input_ids"]
    is_padding = torch.arange(input_ids.shape[1]) >= torch.tensor(lengths[ids])[:, None]
    return {"input_ids": input_ids, "labels": input_ids.masked_fill(is_padding, -100)}


@row("a loss of your own, as `compute_loss_func` or with `loss_is_scaled_for_ga`", ranks=BOTH)
def both_recipes_give_the_gradient_of_one_whole_batch():
    """There is [a recipe for each](frameworks.md#transformers)."""
    from curriculum_sampler.integrations.transformers import CurriculumTrainer

    def summed(outputs, labels):
        return outputs[labels != -100].sum()

    def loss_function(outputs, labels, num_items_in_batch):
        return summed(outputs, labels) / num_items_in_batch

    class Scaling(CurriculumTrainer):
        loss_is_scaled_for_ga = True

        def compute_loss(self, model, inputs, *_, **__):
            sampler = self.curriculum_sampler
            return summed(model(**inputs), inputs["labels"]) * sampler.world_size / sampler.tokens_in_step

    settings, lengths = with_budget(RAMP, 300), scores("lengths", SIZE)
    step = flat(stream(settings, SIZE, 4 * WORLD, None, 4 * WORLD, 0, 1))
    right = torch.zeros(SIZE).index_add(
        0, torch.tensor(step), torch.tensor(lengths[step] / lengths[step].sum()).float()
    )
    rows = [{"input_ids": [sample] * lengths[sample]} for sample in range(SIZE)]
    for model, kind in itertools.product((Tally, TallyWithKeywords), (CurriculumTrainer, Scaling)):
        keywords = {
            "model": model(),
            "train_dataset": rows,
            "data_collator": with_labels,
            "curriculum_lengths": lengths,
        }
        keywords |= {} if kind is Scaling else {"compute_loss_func": loss_function}
        options = {"gradient_accumulation_steps": 4, "max_steps": 1, "max_grad_norm": 0, "eval_strategy": "no"}
        _, gradient = first_gradient(
            build(settings, keywords=keywords, kind=kind, **options), lambda each: each.train()
        )
        assert_close(gradient, right)


@row("rows that are stored padded, with an `attention_mask`")
def stored_padding_takes_room_and_is_no_token():
    """Tokens are counted by the mask. A budget goes by the stored width."""
    from datasets import Dataset

    from sequences import tiny_llama

    row = {"input_ids": [1] * 8 + [0] * 24, "attention_mask": [1] * 8 + [0] * 24, "labels": [1] * 8 + [-100] * 24}
    counting = with_sampling_keys(None, total_tokens=832)
    for rows in (Dataset.from_list([row] * 64), [row] * 64):
        for settings, steps in ((counting, 13), (with_budget(counting, 64), 26)):
            keywords = {"model": tiny_llama(2), "train_dataset": rows, "curriculum_lengths": "input_ids"}
            trainer = build(settings, keywords=keywords | {"curriculum_scores": None}, eval_strategy="no")
            assert trainer.train().global_step == steps


@row("an encoder-decoder model under a budget")
def both_sides_of_a_batch_count():
    """A batch costs its padded inputs and its padded `labels`."""
    from datasets import Dataset
    from transformers import T5Config, T5ForConditionalGeneration

    def padded(rows):
        sides = {"input_ids": 0, "labels": -100}
        pad = torch.nn.utils.rnn.pad_sequence
        return {key: pad([torch.tensor(row[key]) for row in rows], True, value) for key, value in sides.items()}

    def note(_, __, inputs):
        costs.append(inputs["input_ids"].numel() + inputs["labels"].numel())

    sizes = {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    model, costs = T5ForConditionalGeneration(T5Config(vocab_size=2, decoder_start_token_id=0, **sizes)), []
    model.register_forward_pre_hook(note, with_kwargs=True)
    rows = Dataset.from_list([{"input_ids": [1] * (1 + n % 7), "labels": [1] * (10 + 2 * n)} for n in range(SIZE)])
    keywords = {"model": model, "train_dataset": rows, "data_collator": padded, "curriculum_scores": None}
    build(with_budget(None, 512), keywords=keywords, eval_strategy="no", save_strategy="no").train()
    assert 400 < max(costs) <= 512
    keywords["curriculum_lengths"] = [1 + n % 7 for n in range(SIZE)]
    with pytest.raises(ConfigError, match="and labels of .* Give a pair of lengths"):
        build(with_budget(None, 512), keywords=keywords, eval_strategy="no").train()


@row("`total_tokens`, with a `warmup_stable_decay` of another length", refused=WRONG_LENGTH)
def the_phases_of_a_schedule_must_add_up():
    """Leave `num_stable_steps` out."""
    phases = {"num_stable_steps": 90, "num_decay_steps": 5}
    counting_tokens(lr_scheduler_type="warmup_stable_decay", warmup_steps=4, lr_scheduler_kwargs=phases).train()


@row('`optim="lomo"`, with `lr_scaling_method`', since="5")
def lomo_updates_at_the_scaled_rate():
    sizes = [{"from_step": 1, "batch_size": 2}, {"from_step": 2, "batch_size": 4}]
    settings = with_sampling_keys(RAMP, batch_schedule=sizes, lr_scaling_method="linear")
    options = {"optim": "lomo", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {"gradient_accumulation_steps": 1, "max_steps": 2, "eval_strategy": "no", "save_strategy": "no"}
    trainer = build(settings, keywords={"model": MeanId()}, **options)
    biases = [trainer.model.layer.bias.item()]
    trainer.add_callback(callback(on_step_end=lambda *_: biases.append(trainer.model.layer.bias.item())))
    trainer.train()
    assert [before - after for before, after in itertools.pairwise(biases)] == pytest.approx([0.5, 1])


@row("a trainer with its own `get_train_dataloader` or `_get_train_sampler`", refused="Own.*_get_train_sampler")
def batches_of_a_subclass_are_not_replaced_in_silence():
    """The curriculum would replace its batches."""
    from transformers import Trainer

    from curriculum_sampler.integrations.transformers import CurriculumTrainerMixin

    class Own(Trainer):
        def _get_train_sampler(self, *_):
            return range(SIZE)

    build(kind=type("Mine", (CurriculumTrainerMixin, Own), {})).train()


@row("sentence-transformers: a `batch_sampler`, or a `DatasetDict`", refused="DatasetDict", since="5")
def sentence_transformers_own_batches_are_refused():
    """One dataset with the default batch sampler trains."""
    from datasets import Dataset, DatasetDict
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer import losses, modules
    from tokenizers import Tokenizer, models

    from curriculum_sampler.integrations.transformers import CurriculumTrainerMixin

    def train_on(dataset, **options):
        words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(8)}, unk_token="w0"))
        model = SentenceTransformer(modules=[modules.StaticEmbedding(words, embedding_dim=4)], device="cpu")
        arguments = SentenceTransformerTrainingArguments(next(folders), num_train_epochs=1, report_to=[], **options)
        kind = type("Mine", (CurriculumTrainerMixin, SentenceTransformerTrainer), {})
        return kind(model, arguments, dataset, loss=losses.MultipleNegativesRankingLoss(model)).train()

    pairs = Dataset.from_dict({side: [f"w{n}" for n in range(8)] for side in ("anchor", "positive")})
    with accepted():
        assert train_on(pairs, per_device_train_batch_size=4).global_step == 2
    with pytest.raises(ConfigError, match="batch_sampler is 'no_duplicates'"):
        train_on(pairs, batch_sampler="no_duplicates")
    train_on(DatasetDict(first=pairs, second=pairs))


class MeanId(Model):
    main_input_name = "ids"

    def forward(self, ids, labels=None):
        return {"loss": self.layer(ids[:, None].float()).mean()}


def growing(settings, resume=None):
    """The gradient of each step, and the trainer."""
    keywords = {"model": MeanId(), "curriculum_lengths": scores("lengths", SIZE)}
    options = {"per_device_train_batch_size": 2, "max_grad_norm": 0, "include_num_input_tokens_seen": True}
    trainer, gradients = build(settings, keywords=keywords, eval_strategy="no", **options), []
    trainer.add_callback(
        callback(on_pre_optimizer_step=lambda *_: gradients.append(trainer.model.layer.weight.grad.item()))
    )
    trainer.train(resume)
    trainer.accelerator.wait_for_everyone()
    return gradients, trainer


@row('`batch_schedule_grows: "accumulation"`', ranks=BOTH)
def the_accumulation_follows_the_warm_up():
    """The schedule replaces `gradient_accumulation_steps`. Each log has `consumed_samples` and `consumed_tokens`,
    as in any run.
    """
    for settings, length in ((GROWING, {"num_epochs": 2}), (GROWING_IN_TOKENS, {})):
        steps = whole_steps(settings, SIZE, **length)
        gradients, first = growing(settings)
        assert gradients == mean_ids(steps)
        assert rates(first) == pytest.approx([5e-5 * (1 - step / len(steps)) for step in range(len(steps))])
        assert first.args.gradient_accumulation_steps == 2
        *logs, summary = first.state.log_history
        assert [log["consumed_samples"] for log in logs] == list(itertools.accumulate(map(len, steps)))
        assert logs[-1]["consumed_tokens"] == scores("lengths", SIZE)[flat(steps)].sum()
        assert first.state.num_input_tokens_seen == len(flat(steps))
        speed = len(flat(steps)) / summary["train_runtime"]
        assert summary["train_samples_per_second"] == pytest.approx(speed, abs=0.001)
        assert growing(settings, saved(first, 6))[0] == mean_ids(steps[6:])


@row("`curriculum_allow_changes`")
def a_changed_schedule_loads_when_allowed():
    """You also need it if a resume changes the number of steps and the config has marks such as "40%", since those
    then move.
    """
    train(first := build())
    seen = train(second := build(SLOWER, keywords={"curriculum_allow_changes": {"schedule"}}), saved(first, 3))
    assert seen == changed(SIZE, 6, 16, 4, 2)
    assert train(build(SLOWER), saved(second, 6)) == seen[6:]


@row("`dynamic_batching`, with `curriculum_lengths`", ranks=BOTH)
def a_budget_takes_lengths_from_an_array_or_a_column():
    """An array, or the name of a column of lengths or of tokens. `per_device_train_batch_size` is not used, so the
    Trainer's figures in samples, such as `train_samples_per_second`, mean nothing.
    """
    lengths = scores("lengths", SIZE)
    rows = [{"ids": sample, "labels": 0, "size": length} for sample, length in enumerate(lengths)]
    seen = train(first := build(BUDGET, keywords={"curriculum_lengths": lengths}))
    assert seen == stream(BUDGET, SIZE, 99, None, 2, num_epochs=2)
    by_column = build(BUDGET, keywords={"curriculum_lengths": "size", "train_dataset": rows})
    assert train(by_column, saved(first, 3)) == seen[6:] != seen[:-6]
    for column, named in ((None, "pass curriculum_lengths="), ("sise", "'sise', which is no column.*'size'")):
        with pytest.raises(ConfigError, match=named):
            train(build(BUDGET, keywords={"curriculum_lengths": column, "train_dataset": rows}))


def check_the_rate_is_scaled(settings=None, **options):
    from transformers import TrainerCallback

    biases = []

    class Bias(Model):
        def forward(self, ids, labels=None):
            return {"loss": 0 * super().forward(ids)["loss"] + self.layer.bias.sum()}

    class Noting(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            biases.append(model.layer.bias.item())

    options |= {"optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {"max_steps": 4, "eval_strategy": "no"}
    keywords = {"curriculum_lengths": scores("lengths", SIZE), "model": Bias(), "callbacks": [Noting()]}
    trainer = build(settings or with_budget(None, 300, lr_scaling_method="linear"), keywords=keywords, **options)
    own_samples = torch.tensor([len(batch) for batch in train(trainer)])
    samples = trainer.accelerator.gather(own_samples).view(WORLD, 4, 2).sum(dim=(0, 2))
    assert len(samples[:3].unique()) > 1
    moves = [before - after for before, after in itertools.pairwise(biases)]
    assert moves == pytest.approx((0.01 * samples[:3] / (8 * WORLD)).tolist(), 1e-3)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.01


@row("`dynamic_batching`, with `lr_scaling_method`", ranks=BOTH)
def the_rate_follows_the_samples_of_each_step():
    """The rate is multiplied during each update. The log has the rate before that."""
    check_the_rate_is_scaled()
    warm_up = f"0:{4 * WORLD} 1:{8 * WORLD}"
    check_the_rate_is_scaled(with_sampling_keys(None, batch_schedule=warm_up, lr_scaling_method="linear"))


def check_one_whole_batch(make_model, rows, collate, loss_of=lambda model, batch: model(**batch)["loss"], **keywords):
    """Under a budget and in a short step, each of which holds all the rows, against plain torch."""
    torch.manual_seed(0)
    model = make_model()
    loss_of(model, collate(rows)).backward()
    right = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
    lengths = [100] + [10] * (len(rows) - 1)
    for settings, sizes in (
        (with_budget(None, 10 * (len(rows) - 1)), {"gradient_accumulation_steps": 2 // WORLD}),
        (with_short_steps(), {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 4}),
    ):
        torch.manual_seed(0)
        given = {"model": make_model(), "train_dataset": rows, "data_collator": collate, "curriculum_lengths": lengths}
        options = {"max_steps": 1, "max_grad_norm": 0, "eval_strategy": "no", "save_strategy": "no"}
        trainer = build(settings, keywords=given, remove_unused_columns=False, **keywords, **sizes, **options)
        _, gradient = first_gradient(trainer, lambda trainer: trainer.train())
        assert trainer.callback_handler.train_dataloader.sampler.samples_in_step == len(rows)
        assert_close(gradient, right)


def ids_alone(rows):
    return {"ids": torch.tensor(rows)}


@row("a loss that is a mean over rows, in micro-batches of several sizes", ranks=BOTH)
def a_mean_over_rows_gets_the_gradient_of_one_batch():
    """Each row counts alike in its step."""
    check_one_whole_batch(Model, list(range(13)), ids_alone)


@row("a mean over rows from a subclass's `compute_loss`, in micro-batches of several sizes", ranks=BOTH)
def a_loss_of_a_subclass_gets_the_gradient_of_one_batch():
    from curriculum_sampler.integrations.transformers import CurriculumTrainer

    def root_of_each_row(model, batch):
        return model(**batch)["losses"].sqrt().mean()

    class PerRow(Model):
        def forward(self, ids):
            return {"losses": self.layer(ids[:, None] / SIZE).square()}

    class Mine(CurriculumTrainer):
        def compute_loss(self, model, inputs, **_):
            return root_of_each_row(model, inputs)

    check_one_whole_batch(PerRow, list(range(13)), ids_alone, root_of_each_row, kind=Mine)


@row(
    "a mean over labels in micro-batches of several sizes, whether or not the model uses `num_items_in_batch`",
    ranks=BOTH,
)
def a_mean_over_labels_gets_the_gradient_of_one_batch():
    """Each label counts alike. BERT's heads, for one, accept that argument and ignore it."""
    from transformers import (
        BertConfig,
        BertForSequenceClassification,
        BertForTokenClassification,
        default_data_collator,
    )

    class Counting(Model):
        def forward(self, input_ids, labels, num_items_in_batch=None, **_):
            losses = self.layer(input_ids[labels != -100][:, None] / SIZE).square()
            return {"loss": losses.sum() / (len(losses) if num_items_in_batch is None else num_items_in_batch)}

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = {"vocab_size": 20, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, **sizes}
    by_row = [{"input_ids": [n, 1, 2, 3], "labels": n % 2} for n in range(13)]
    # The first row, which goes alone under the budget, has no label that counts.
    by_token = [{"input_ids": [n, 1, 2, 3], "labels": [n % 2] * (n % 5) + [-100] * (4 - n % 5)} for n in range(13)]
    check_one_whole_batch(lambda: BertForSequenceClassification(BertConfig(**bert)), by_row, default_data_collator)
    check_one_whole_batch(lambda: BertForTokenClassification(BertConfig(**bert)), by_token, default_data_collator)
    check_one_whole_batch(Counting, by_token, default_data_collator)


@row('the cost `"packed"`, with `DataCollatorWithFlattening`', ranks=BOTH)
def packed_rows_reach_the_model_within_the_budget():
    """[An example](tokens.md#with-the-trainer)."""
    from datasets import Dataset
    from transformers import DataCollatorWithFlattening

    from sequences import tiny_llama

    settings, lengths = with_budget(ONE_PASS, 200, cost="packed"), scores("lengths", SIZE)
    backwards = Dataset.from_dict({"input_ids": [[sample] * lengths[sample] for sample in range(SIZE)[::-1]]})
    rows = backwards.select(range(SIZE)[::-1])
    keywords = {"train_dataset": rows, "curriculum_lengths": "input_ids", "data_collator": DataCollatorWithFlattening()}
    trainer, seen = build(settings, keywords={"model": tiny_llama(SIZE), **keywords}, eval_strategy="no"), []
    trainer.model.model.embed_tokens.register_forward_pre_hook(lambda _, given: seen.extend(given[0].tolist()))
    train(trainer)
    run = stream(settings, SIZE, 99, None, 2, num_epochs=2)
    assert seen == [[sample for sample in batch for _ in range(lengths[sample])] for batch in run]
    assert 150 < max(map(len, seen)) <= 200


@row("a budget with `truncate` as `curriculum_post_process`")
def a_budget_holds_more_samples_once_they_are_cut():
    """The budget goes by the lengths after the cut."""
    from sequences import tiny_llama

    cut = metric(low=2, high=8, total_curriculum_step=6, difficulty_step=2, clustering_type="single_cluster")
    rows = [{"input_ids": [sample] * 8, "labels": [sample] * 8} for sample in range(SIZE)]
    keywords = {"train_dataset": rows, "curriculum_lengths": "input_ids", "curriculum_post_process": truncate("a")}
    options = {"gradient_accumulation_steps": 1, "max_steps": 6, "eval_strategy": "no"}
    trainer = build(with_budget(config({"a": cut}), 24), keywords={"model": tiny_llama(SIZE), **keywords}, **options)
    shapes = []
    trainer.model.model.embed_tokens.register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0].shape)))
    train(trainer)
    assert shapes == [(12, 2), (6, 4), (6, 4), (4, 6), (4, 6), (3, 8)]


def plant(state, checkpoint):
    file = Path(checkpoint, "trainer_state.json")
    content = json.loads(file.read_text())
    content["stateful_callbacks"]["CurriculumState"]["sampler"] = state
    file.write_text(json.dumps(content))


@row("a budget's checkpoint of format 2", is_listed=False)
def an_old_budget_loses_and_repeats_nothing():
    record, options = stored("one-pass"), {"size": 600, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    keywords = {"curriculum_lengths": faulty_runs.LENGTHS}
    train(first := build(faulty_runs.ONE_PASS, keywords=keywords, **options))
    plant(record["state"], saved(first, 3))
    assert first.state.max_steps > record["len"]
    seen = train(moved := build(faulty_runs.ONE_PASS, keywords=keywords, **options), saved(first, 3))
    assert sorted(flat(record["before"] + seen)[:600]) == list(range(600))
    assert train(build(faulty_runs.ONE_PASS, keywords=keywords, **options), saved(moved, 6)) == seen[3:]


@row("the same, where the collator's padding put it over the budget", is_listed=False)
def an_old_budget_is_packed_for_the_collator():
    import torch

    def collate(rows):
        ids = [each["ids"] for each in rows]
        width = -(-max(faulty_runs.LENGTHS[sample] for sample in ids) // 64) * 64
        return {"ids": torch.tensor(ids), "labels": torch.zeros(len(ids)), "input_ids": torch.zeros(len(ids), width)}

    def padded():
        keywords = {"curriculum_lengths": faulty_runs.LENGTHS, "data_collator": collate}
        options = {"size": 600, "gradient_accumulation_steps": 1, "num_train_epochs": 1, "eval_strategy": "no"}
        trainer = build(faulty_runs.ONE_PASS, keywords=keywords, **options)
        trainer.model.register_forward_pre_hook(without_input_ids, with_kwargs=True, prepend=True)
        return trainer

    def without_input_ids(_, given, named):
        return given, {key: value for key, value in named.items() if key != "input_ids"}

    collate.pad_to_multiple_of, record = 64, stored("one-pass")
    first = padded()
    assert train(first)[3:] != record["batches"]
    plant(record["state"], saved(first, 3))
    assert sorted(flat(record["before"] + train(padded(), saved(first, 3)))[:600]) == list(range(600))
    expect_warnings("and is now 1 of 384. No sample is lost")


@row("`dynamic_batching` with `auto_find_batch_size`", refused="auto_find_batch_size")
def a_search_for_the_batch_size_is_refused_under_a_budget():
    """There is no batch size to lower."""
    train(build(BUDGET, auto_find_batch_size=True, keywords={"curriculum_lengths": scores("lengths", SIZE)}))


@row("a `mixture`, with `curriculum_sources`", ranks=BOTH)
def a_mixture_takes_sources_from_sizes_or_a_column():
    """Sizes, labels, or the name of a column of labels. The logs gain `weight/NAME`."""
    from datasets import Dataset

    columns = {"ids": range(SIZE), "labels": [0] * SIZE, "from": ["x"] * 40 + ["y"] * 20}
    seen = train(first := build(MIXED, keywords={"curriculum_sources": {"x": 40, "y": 20}}))
    assert seen == right(len(seen), settings=MIXED)
    assert [entry["weight/x"] for entry in first.state.log_history if "loss" in entry][::6][:2] == [1 / 3, 0.75]
    for rows in (Dataset.from_dict(columns), Dataset.from_dict(columns).class_encode_column("from")):
        by_column = build(MIXED, keywords={"curriculum_sources": "from", "train_dataset": rows})
        assert train(by_column, saved(first, 3)) == seen[6:] != seen[:-6]


@row("`set_weights`, on the trainer or on a loader that it has made", ranks=BOTH)
def weights_reach_the_loader_that_is_trained_on():
    """A call before `train` counts as made at the step where training starts."""

    def only_x_after_step_4(state, control):
        if state.global_step == 4:
            target().set_weights({"x": 1})

    def target():
        return trainer.get_train_dataloader() if on_a_loader else trainer

    for on_a_loader in (False, True):  # noqa: B007
        trainer = build(MIXED, keywords={"curriculum_sources": {"x": 40, "y": 20}}, max_steps=8)
        target().set_weights({"y": 1})
        trainer.add_callback(callback(on_step_end=only_x_after_step_4))
        seen = train(trainer)
        assert min(flat(seen[2:10])) >= 40 > max(flat(seen[10:]))


@row("a mixture whose `max_epochs` end the run")
def sources_that_run_dry_end_training():
    """Training stops there."""
    capped = with_mixture(RAMP, sources={name: {"max_epochs": 1.5} for name in "xy"})
    trainer = build(capped, keywords={"curriculum_sources": {"x": 40, "y": 20}})
    assert (train(trainer), trainer.state.global_step) == (right(99, settings=capped), 11)
    assert all("max_epochs" in each for each in new_warnings())


@row("an `adaptive` metric, with a function as `curriculum_signal`", ranks=BOTH)
def a_signal_moves_the_level_alike_after_a_resume():
    seen = train(first := build(PACED, keywords={"curriculum_signal": own_reward}, dataloader_num_workers=2))
    assert seen == paced(SIZE, len(seen), 4, 2)
    assert train(build(PACED, keywords={"curriculum_signal": {"a": own_reward}}), saved(first, 3)) == seen[6:]
    for settings, signal, named in ((RAMP, "loss", "adaptive metrics are"), (PACED, "reward", "'reward'.*a function")):
        with pytest.raises(ConfigError, match=named):
            train(build(settings, keywords={"curriculum_signal": signal}))
    train(build(None, keywords={"curriculum_signal": "loss"}, max_steps=2))
    train(build(PACED, max_steps=53, save_strategy="no"))
    expect_warnings("Pass curriculum_signal to the trainer")


@row('an `adaptive` metric, with `"loss"` as `curriculum_signal`', ranks=BOTH)
def the_logged_loss_moves_the_level():
    """It is the loss that the Trainer would log for that step."""
    settings = config({"a": adaptive(target=9, gain=-0.5, difficulty_step=1)})
    seen = train(first := build(settings, keywords={"curriculum_signal": "loss"}))
    logs = [entry for entry in first.state.log_history if "loss" in entry]
    levels = list(itertools.accumulate((0.5 * (9 - entry["loss"]) for entry in logs), initial=20))
    assert [entry["difficulty/a"] for entry in logs] == [20, *map(int, levels[:-2])] != [20] * len(logs)
    assert train(build(settings, keywords={"curriculum_signal": "loss"}), saved(first, 3)) == seen[6:]


@row("`dataloader_drop_last`", ranks=BOTH)
def drop_last_keeps_the_trainers_course():
    """A curriculum drops an epoch's last step if it is not full. A plain shuffle has as many steps as the
    Trainer's own loader, and fills the last from its next pass.
    """
    exact(dataloader_drop_last=True, sampler={"drop_last": True})


@row("`dataloader_num_workers`, `_persistent_workers`, `_prefetch_factor`")
def workers_do_not_move_the_saved_position():
    exact(dataloader_num_workers=2, dataloader_persistent_workers=True, dataloader_prefetch_factor=4)


@row("`dataloader_in_order=False`", since="5.22")
def workers_deliver_in_order_all_the_same():
    """Batches come in order all the same."""
    assert train(build(dataloader_in_order=False, dataloader_num_workers=2)) == right(32)


@row("`seed`, `data_seed`", ranks=BOTH)
def the_first_ranks_seed_decides_unless_one_is_named():
    """The seed of rank 0 decides the order, unless the config or a checkpoint has one. Without a checkpoint, the
    command `batches` needs it as `--seed`.
    """
    assert train(build(UNSEEDED, seed=5 + rank())) == right(len(train(build(seed=5))), seed=5)
    assert train(build(None, seed=5 + rank())) == right(32 // WORLD, settings=None, seed=5)
    seen = train(first := build(UNSEEDED, seed=5, data_seed=6))
    assert seen == right(len(seen), seed=6) != train(build(seed=5)) == right(len(seen), seed=1234)
    assert train(build(UNSEEDED, seed=7), saved(first, 3)) == seen[6:]


@row("a checkpoint of the first release", is_listed=False)
def an_old_run_keeps_its_seed():
    seen = train(first := build())
    sampler, path = sampler_of(UNSEEDED, SIZE, 4, 2), Path(saved(first, 3), "trainer_state.json")
    take(sampler, 6)
    state = json.loads(path.read_text())
    state["stateful_callbacks"]["CurriculumState"] = {"args": {}, "attributes": {}, "sampler": sampler.state_dict()}
    path.write_text(json.dumps(state))
    assert train(second := build(UNSEEDED), saved(first, 3)) == seen[6:]
    assert train(build(UNSEEDED), saved(second, 6)) == seen[12:]


@row("a second `train()`")
def a_second_train_starts_over():
    """It starts at step 1."""
    trainer = build()
    train(trainer)
    assert train(trainer) == right(32) * 2
    assert train(trainer, saved(trainer, 12))[64:] == right(32)[24:]


@row("`hyperparameter_search`")
def each_trial_has_its_own_stream():
    """Tested with Optuna."""
    models = []
    trainer = build(keywords={"model": None, "model_init": lambda: models.append(Model()) or models[-1]})

    def space(trial):
        return {"seed": trial.suggest_int("seed", 1, 9), "gradient_accumulation_steps": 1 + trial.number}

    trainer.hyperparameter_search(space, n_trials=2, backend="optuna")
    assert [model.seen for model in models[1:]] == [right(30, accumulation=1), right(32)]


@row("`auto_find_batch_size`")
def a_lowered_batch_size_starts_over_and_resumes():
    def new():
        return build(auto_find_batch_size=True, keywords={"model": Model(most=3)})

    seen = train(first := new())
    assert seen == right(40, 3)
    assert train(new(), saved(first, 3)) == seen[6:]


@row("`enable_jit_checkpoint`", since="5.0")
def a_checkpoint_on_a_signal_has_the_last_step_trained_on():
    """It saves the last step that was trained on."""
    for hook, steps in (("on_step_begin", 3), ("on_pre_optimizer_step", 3), ("on_step_end", 4)):
        first = build(enable_jit_checkpoint=True, save_strategy="no")
        (jit,) = (each for each in first.callback_handler.callbacks if hasattr(each, "jit_manager"))

        def ask(state, control, jit=jit, steps=steps):
            jit.jit_manager.is_checkpoint_requested = state.global_step == steps

        first.callback_handler.callbacks.insert(0, callback(**{hook: ask}))
        train(first)
        assert train(build(), saved(first, steps)) == right(32)[2 * steps :]


@row("`save_strategy`, `save_only_model`, `restore_callback_states_from_checkpoint`", ranks=BOTH)
def every_kind_of_checkpoint_resumes():
    exact(save_strategy="epoch", resume_at=8 // WORLD)
    exact(restore_callback_states_from_checkpoint=True)
    seen = train(first := build(save_only_model=True))
    assert train(build(), saved(first, 3)) == seen[6:]


@row("`save_state()`")
def save_state_writes_the_position():
    train(trainer := build(save_strategy="no"))
    trainer.save_state()
    state = json.loads(Path(trainer.args.output_dir, "trainer_state.json").read_text())
    assert state["stateful_callbacks"]["CurriculumState"]["sampler"]["curriculum_step"] == 16


@row("`ignore_data_skip`")
def the_stream_goes_on_despite_ignore_data_skip():
    """It has no effect: the data goes on from the checkpoint, with nothing to skip."""
    seen = train(first := build())
    assert train(build(ignore_data_skip=True), saved(first, 3)) == seen[6:]


@row("a callback that ends an epoch early")
def an_epoch_that_ends_early_loses_no_batch():
    """The next epoch goes on from there. A step that was cut short comes again."""

    def stop(state, control):
        control.should_epoch_stop = state.global_step == 3

    assert train(build(keywords={"callbacks": [callback(on_step_end=stop)]})) == right(22)
    stops = iter([False, False, True])
    inside = callback(on_substep_end=lambda state, control: setattr(control, "should_epoch_stop", next(stops, False)))
    assert train(build(keywords={"callbacks": [inside]})) == right(5) + right(20)[4:]


@row("`eval_on_start`, `eval_steps`, counting tokens")
def evaluation_and_counting_use_up_no_batches():
    import transformers

    counting = {"include_tokens_per_second": True} if transformers.__version__ < "5" else {}
    exact(eval_on_start=False, eval_strategy="steps", eval_steps=2, **counting)
    assert train(build(eval_on_start=True, include_num_input_tokens_seen=True)) == right(32)


@row("`split_batches`", ranks=(2,))
def split_batches_keeps_the_global_batch():
    exact(
        4, 1, per_device_train_batch_size=8, gradient_accumulation_steps=1, accelerator_config={"split_batches": True}
    )


@row("`split_batches`, with a batch that the ranks can't share", refused="split_batches", ranks=(2,))
def a_batch_that_cannot_be_split_is_refused():
    train(build(per_device_train_batch_size=3, accelerator_config={"split_batches": True}))


@row("`dispatch_batches`, `even_batches`, `use_seedable_sampler`", ranks=(2,))
def accelerates_loader_options_change_no_batch():
    options = {"dispatch_batches": True, "even_batches": False, "use_seedable_sampler": False}
    assert train(build(accelerator_config=options)) == right(16)


@row("`gradient_accumulation_kwargs`")
def the_accumulation_in_accelerates_options_counts():
    options = {"gradient_accumulation_kwargs": {"num_steps": 3}}
    assert train(build(gradient_accumulation_steps=1, accelerator_config=options)) == right(30, accumulation=3)


@row("`non_blocking`")
def non_blocking_reaches_the_transfer():
    class Batch(dict):
        def to(self, device, non_blocking=False):
            return str(device), non_blocking

    for flag in (False, True):
        options = {"accelerator_config": {"non_blocking": flag}, "keywords": {"data_collator": lambda rows: Batch()}}
        found = [next(iter(build(stock=stock, **options).get_train_dataloader())) for stock in (False, True)]
        assert found[0][1] == found[1][1] == flag


@row("a `datasets.Dataset` that was shuffled since the save")
def reordered_rows_are_refused():
    """The checkpoint is refused. Columns that the model does not get may change."""
    from datasets import Dataset

    rows = Dataset.from_dict({"ids": range(SIZE), "labels": [0] * SIZE})
    seen = train(first := build(None, keywords={"train_dataset": rows, "curriculum_scores": None}))
    again = build(None, keywords={"train_dataset": rows.add_column("unused", [1] * SIZE), "curriculum_scores": None})
    assert train(again, saved(first, 3)) == seen[6:]
    with pytest.raises(CheckpointError, match="rows of the dataset are in another order"):
        train(build(None, keywords={"train_dataset": rows.shuffle(0), "curriculum_scores": None}), saved(first, 3))


@row("a checkpoint of another run, or with no sampler state")
def a_foreign_checkpoint_is_never_taken_silently():
    """Both are refused. With `curriculum_strict=False`, the run goes on at the checkpoint's step."""
    train(first := build())
    with pytest.raises(CheckpointError, match="60 in the checkpoint.*pass curriculum_strict=False"):
        train(build(size=64), saved(first, 3))
    train(loose := build(size=64, keywords={"curriculum_strict": False}), saved(first, 3))
    assert loose.callback_handler.train_dataloader.sampler.curriculum_step == 16
    train(stock := build(stock=True))
    with pytest.raises(CheckpointError, match="no sampler state.*pass curriculum_strict=False"):
        train(build(SORTED), saved(stock, 3))
    assert train(build(SORTED, keywords={"curriculum_strict": False}), saved(stock, 3)) == train(build(SORTED))[6:]
    for keywords, remedy in (
        ({"curriculum_scores": None}, "pass curriculum_scores="),
        (
            {"curriculum_config": config({"a": metric(schedule="custom")})},
            "Pass curriculum_schedules={'a': function} to",
        ),
    ):
        with pytest.raises(ConfigError, match=remedy):
            train(build(keywords=keywords))


@row("`train_sampling_strategy`, `group_by_length`", refused="group_by_length")
def another_order_is_refused():
    """They ask for another order."""
    import transformers

    is_new = hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    train(build(**{"train_sampling_strategy": "group_by_length"} if is_new else {"group_by_length": True}))


@row("`curriculum_scores` with no config", refused="curriculum_scores is given with no curriculum_config")
def scores_without_a_config_are_refused():
    """It would be a plain shuffle."""
    build(None, keywords={"curriculum_scores": {"a": scores("a")}})


@row("an `IterableDataset`", refused="map-style")
def a_dataset_without_ids_is_refused():
    """It has no ids."""
    train(build(max_steps=3, keywords={"train_dataset": torch.utils.data.ChainDataset([])}))


def with_deepspeed(**options):
    from accelerate import DistributedType, PartialState
    from deepspeed import init_distributed

    skip_compiling_deepspeed()
    # With no GPU, Accelerate counts one process under DeepSpeed. This is the state that it has with them.
    PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED
    init_distributed("gloo")
    sizes = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    deepspeed = sizes | {"zero_optimization": {"stage": 1}}
    options["accelerator_config"] = {"use_configured_state": True}
    return {"deepspeed": deepspeed, "use_cpu": False, "optim": "adamw_torch", "eval_strategy": "no", **options}


@row("`deepspeed`", ranks=(2,), apart="deepspeed", since="5.0")
def training_under_deepspeed_resumes():
    exact(**with_deepspeed())


@row("`deepspeed`, with `lr_scaling_method` and ZeRO", ranks=(2,), apart="deepspeed", since="5.0")
def the_rate_is_scaled_under_deepspeed():
    options = with_deepspeed()
    options["deepspeed"] |= {"zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    check_the_rate_is_scaled(**options)


@row("`parallelism_config`: `sp_size` under DeepSpeed", ranks=(2,), apart="ulysses", since="5.22", restarts=True)
def sequence_parallel_ranks_train_on_the_plain_stream(restarted):
    """With any accumulation. Each rank reads all of its group's batches."""
    from accelerate.utils import DeepSpeedSequenceParallelConfig, ParallelismConfig

    from sequences import tiny_llama, token_rows

    def new():
        handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
        parallelism = ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)
        options = with_deepspeed(
            parallelism_config=parallelism, gradient_accumulation_steps=3, remove_unused_columns=False
        )
        return build(
            size=72,
            keywords={"model": tiny_llama(72), "data_collator": lambda rows: token_rows([row["ids"] for row in rows])},
            **options,
        )

    seen = train(trainer := new(), saved(trainer, 3) if restarted else None)
    assert seen == stream(RAMP, 72, 36, 4, 3, 0, 1)[9 * restarted :]


@row('`curriculum_record`, `skip`, `exclude` and `"grow"`', ranks=BOTH)
def a_repaired_run_ends_with_its_pass():
    """[Repair a run](repair.md). A run in epochs ends with the sampler's."""

    def new(settings, size):
        keywords = {"curriculum_scores": {"a": scores("a", 100)[:size]}, "curriculum_record": "steps.jsonl"}
        keywords["curriculum_allow_changes"] = {"grow"}
        return build(
            settings, size=size, keywords=keywords, num_train_epochs=1, save_steps=4, per_device_train_batch_size=2
        )

    seen = train(first := new(ONE_PASS, 60))[:8]
    seen += train(second := new(repaired(ONE_PASS), 100), saved(first, 4))
    check_repaired_pass(seen, 100, 4 * WORLD)
    assert second.state.global_step == second.state.max_steps
    rest = train(new(repaired(ONE_PASS), 100), saved(second, 8))
    assert rest == seen[16:] != seen[: len(rest)]


@row("`curriculum_sample_weights`, `samples_per_epoch`", ranks=BOTH)
def each_epoch_repeats_the_rows_by_their_weights():
    """[Balance and repeat](weights.md)."""
    weights = np.resize([0, 1, 3], SIZE)
    rows = [{"ids": sample, "labels": 0, "weight": weight} for sample, weight in enumerate(weights.tolist())]

    def new(settings, **more):
        keywords = {"train_dataset": rows, "curriculum_sample_weights": "weight", **more}
        return build(with_sampling_keys(settings, samples_per_epoch=80), keywords=keywords)

    for settings, more in ((ONE_PASS, {}), (BUDGET, {"curriculum_lengths": scores("lengths", SIZE)})):
        seen = train(first := new(settings, **more))
        counts = first.accelerator.reduce(torch.bincount(torch.tensor(flat(seen)), minlength=SIZE), "sum")
        assert counts.tolist() == (2 * weights).tolist()
        assert first.state.global_step == first.state.max_steps
        assert train(new(settings, **more), saved(first, 3)) == seen[6:] != seen[: len(seen) - 6]


@row('`"batches": "one_source"`', ranks=BOTH)
def each_step_is_of_one_source():
    """`trainer.curriculum_sampler.current_source` names the step's source."""
    keywords = {"curriculum_sources": {"x": 20, "y": 40}}
    trainer, named = build(with_mixture(RAMP, batches="one_source"), keywords=keywords), []
    trainer.add_callback(callback(on_step_end=lambda *_: named.append(trainer.curriculum_sampler.current_source)))
    steps = np.reshape(train(trainer), (len(named), -1))
    assert [set(np.where(ids < 20, "x", "y")) for ids in steps] == [{name} for name in named]
    assert set(named) == {"x", "y"}


@row("`trainer.exclude`, `trainer.step_ids`")
def exclusions_count_before_and_during_training():
    order = flat(right(15, accumulation=1, settings=None, seed=42))
    trainer, steps = build(None, num_train_epochs=1), []
    trainer.exclude(order[:4])
    trainer.get_train_dataloader().sampler.exclude(order[4:8])
    trainer.add_callback(
        callback(on_step_end=lambda *_: steps.append(trainer.step_ids) or trainer.exclude(order[-20:]))
    )
    assert flat(train(trainer)) == flat(steps) == order[8:-20]


@row("a `skip` on the trainer's sampler before `train`", refused='"skip": ')
def a_skip_that_would_be_lost_is_refused():
    """Use the key `skip`."""
    train(first := build())
    trainer = build()
    trainer.get_train_dataloader().sampler.skip(2)
    trainer.train(saved(first, 3))


@row("`curriculum_record`, with a model that returns logits", ranks=BOTH)
def each_rows_loss_is_that_of_the_row_alone():
    """It gets [each row's loss](repair.md#losses)."""
    from datasets import Dataset
    from transformers import DataCollatorWithFlattening

    from sequences import tiny_llama

    texts = [[(7 * sample + 3 * n) % 50 for n in range(2 + sample % 6)] for sample in range(24)]

    def padded(rows):
        tokens = [torch.tensor(each["input_ids"]) for each in rows]
        labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}

    def new(collator, record, rate):
        torch.manual_seed(0)
        keywords = {"model": tiny_llama(50), "train_dataset": Dataset.from_dict({"input_ids": texts})}
        keywords |= {"data_collator": collator, "curriculum_record": record, "curriculum_sources": {"x": 8, "y": 16}}
        torch.nn.init.normal_(keywords["model"].lm_head.weight)
        options = {"learning_rate": rate, "eval_strategy": "no", "per_device_train_batch_size": 2, "max_steps": 3}
        train(trainer := build(None, keywords=keywords, **options))
        return trainer

    for name, collator in {"padded": padded, "packed": DataCollatorWithFlattening()}.items():
        trainer = new(collator, f"{name}.jsonl", rate=0)
        alone = [trainer.model(**padded([{"input_ids": text}])).loss.item() for text in texts]
        for step, logged in zip(batches(f"{name}.jsonl"), trainer.state.log_history[:3], strict=True):
            assert step["losses"] == pytest.approx([alone[sample] for sample in step["indices"]], rel=1e-4)
            of_y = [sample for sample in step["indices"] if sample >= 8]
            labels = [len(texts[sample]) - 1 for sample in of_y]
            assert logged["loss/y"] == pytest.approx(
                np.average([alone[sample] for sample in of_y], weights=labels), rel=1e-4
            )
        assert logged["consumed_samples/y"] == 8 * WORLD
        recording, plain = (new(collator, record, rate=0.1).model for record in ("other.jsonl", None))
        assert all(map(torch.equal, recording.parameters(), plain.parameters()))


test_row = MATRIX.test(__file__)
