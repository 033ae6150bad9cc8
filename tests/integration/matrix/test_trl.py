"""The options of TRL's trainers. The rows run in processes of their own. Sample n begins with "wn"."""

import ast
import itertools
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from curriculum_sampler import CheckpointError, ConfigError, batches
from curriculum_sampler.integrations.transformers.trl_trainers import ASYNCHRONOUS, KINDS

from matrix import (
    ONE_PASS,
    PACED,
    RAMP,
    SORTED,
    WORLD,
    Matrix,
    accepted,
    assert_close,
    first_gradient,
    is_one_sorted_pass,
    paced,
    rank,
    recorded,
    sampler_of,
    stream,
)
from ranks import new_warnings
from support import (
    adaptive,
    filled,
    flat,
    reward_at,
    scores,
    take,
    with_budget,
    with_delay,
    with_mixture,
    with_results,
    with_sampling_keys,
    with_short_steps,
)

MATRIX = Matrix("TRL", "trl")
row = MATRIX.row
SIZE, BOTH = 24, (1, 2)
LEVELS, BY_COLUMN, BY_NUMBER = scores("a", SIZE).tolist(), {"a": "level"}, {"a": scores("a", SIZE)}
folders = (f"run {number}" for number in itertools.count())


def text_of(sample):
    return " ".join([f"w{sample}"] * (1 + sample % 5))


def build(kind, columns, curriculum=RAMP, stock=False, keywords=None, **options):
    import torch
    import trl
    from accelerate import PartialState
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from curriculum_sampler.integrations import trl as ours

    from sequences import tiny_llama

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(SIZE)} | {"<end>": SIZE}, unk_token="<end>"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)  # GOLD takes no other kind
    words.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), as_bytes])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    torch.manual_seed(0)
    with PartialState(cpu=True).main_process_first():
        if not Path(model := "model").exists():
            tiny_llama(SIZE + 1).save_pretrained(model)
            tokenizer.save_pretrained(model)
    usual = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "use_cpu": True, "bf16": False, "save_steps": 3}
    usual |= {"logging_steps": 1, "disable_tqdm": True, "report_to": [], "gradient_checkpointing": False}
    rows = Dataset.from_list([{"level": LEVELS[n], "number": n, **columns(n)} for n in range(SIZE)])
    given = {
        "model": model,
        "processing_class": tokenizer,
        "train_dataset": rows,
        "eval_dataset": rows.select(range(4)),
    }
    given |= {} if stock else {"curriculum_config": curriculum, "curriculum_scores": curriculum and BY_COLUMN}
    arguments = getattr(trl, f"{kind}Config")(next(folders), **usual | options)
    cls = getattr(trl, f"{kind}Trainer") if stock else getattr(ours, f"Curriculum{kind}Trainer")
    return cls(args=arguments, **given | (keywords or {}))


def sft(*arguments, **options):
    return build("SFT", lambda n: {"text": text_of(n)}, *arguments, **options)


def dpo(*arguments, **options):
    return build("DPO", lambda n: {"prompt": text_of(n), "chosen": " w0", "rejected": " w1"}, *arguments, **options)


def groups(*arguments, kind="GRPO", keywords=None, **options):
    """Its reward is `reward_at` the sum of all ranks' prompts, and 99 in evaluation."""

    def reward(number, **_):
        import torch

        if not trainer.model.training:
            return [99.0] * len(number)
        trainer.generated.append(number)
        return [reward_at(int(trainer.accelerator.gather(torch.tensor(number)).sum()) // 2)] * len(number)

    options = {"num_generations": 2, "max_completion_length": 2, **options}
    keywords = {"reward_funcs": reward, **(keywords or {})}
    trainer = build(kind, lambda n: {"prompt": text_of(n)}, *arguments, keywords=keywords, **options)
    trainer.generated = []
    return trainer


def train(trainer, resume=None):
    """The ids of each micro-batch that the loader gave."""
    seen, step = [], trainer.training_step

    def noted(model, inputs, *rest):
        if isinstance(inputs, list):
            seen.append([each["number"] for each in inputs])
        elif "number" in inputs:
            seen.append(list(map(int, inputs["number"])))
        elif "prompts" in inputs:
            seen.append(inputs["prompts"][:, -1].tolist())
        elif "position_ids" in inputs:
            seen.append(inputs["input_ids"][inputs["position_ids"] == 0].tolist())
        else:
            seen.append(inputs["input_ids"][:, 0].tolist())
        return step(model, inputs, *rest)

    trainer.training_step = noted
    trainer.train(resume)
    del trainer.training_step
    trainer.accelerator.wait_for_everyone()
    return seen


def saved(trainer, step):
    return f"{trainer.args.output_dir}/checkpoint-{step}"


def in_groups(count, prompts, repeats, settings=RAMP, reports=False, generations=2, **options):
    """From the plain sampler's batches of prompts: this rank's rows, in each repeat."""
    sampler, run = sampler_of(filled(settings), SIZE, prompts, 1, 0, 1, **{"drop_last": True, **options}), []
    while len(run) < count:
        (ids,) = take(sampler, 1)
        if reports:
            sampler.report({"a": reward_at(sum(ids))})
        rows = [sample for sample in ids for _ in range(generations)]
        size = len(rows) // WORLD
        run += [rows[rank() * size : (rank() + 1) * size]] * repeats
    return run[:count]


def course(trainer):
    return [(entry["step"], entry.get("learning_rate"), entry["epoch"]) for entry in trainer.state.log_history]


@row("`SFTTrainer`", ranks=BOTH)
def sft_trains_on_the_stream_and_resumes():
    seen = train(first := sft())
    assert seen == stream(RAMP, SIZE, 12 // WORLD, 4, 1)
    assert train(sft(keywords={"curriculum_scores": BY_NUMBER}), saved(first, 3)) == seen[3:] != seen[:-3]
    train(plain := sft(None)), train(stock := sft(stock=True))
    assert course(plain) == course(stock)
    with pytest.raises(ConfigError, match="'levle', which is no column.*'level'"):
        train(sft(keywords={"curriculum_scores": {"a": "levle"}}))


def follows_its_rows(trainer):
    numbers, seen = list(trainer.train_dataset["number"]), train(trainer)
    run = stream(RAMP, len(numbers), len(seen), 4, 1, scores={"a": [LEVELS[n] for n in numbers]})
    assert numbers != list(range(SIZE))
    assert [batch[:4] for batch in seen] == [[numbers[place] for place in batch] for batch in run]


@row("`shuffle_dataset` under SFT, or rows that `max_length` drops, with columns")
def a_column_follows_rows_that_are_moved():
    follows_its_rows(sft(shuffle_dataset=True))
    follows_its_rows(dpo(max_length=5))


@row(
    "rows that SFT shuffles or drops, with scores, lengths or sources by row number",
    refused="filtered 24 rows to 20.*COLUMN",
)
def row_numbers_are_refused_once_rows_are_moved():
    """Index files go by row number too."""
    for keywords, named in (
        ({"curriculum_scores": BY_NUMBER}, "scores of 'a'.*curriculum_scores=.'a': .COLUMN"),
        ({"curriculum_scores": None}, "scores of 'a'"),
        ({"curriculum_lengths": LEVELS}, "curriculum_lengths=.input_ids"),
        ({"curriculum_sources": {"x": SIZE}}, "curriculum_sources=.COLUMN"),
    ):
        with pytest.raises(ConfigError, match=f"shuffle_dataset=True.*{named}"):
            train(sft(shuffle_dataset=True, keywords=keywords))
    train(dpo(max_length=5, keywords={"curriculum_scores": BY_NUMBER}))


@row("`packing`, with scores or sources", refused="packing=True.*dynamic_batching")
def packing_is_refused_with_scores():
    """Use a token budget with `padding_free`."""
    assert train(sft(None, packing=True, max_length=8))
    train(sft(packing=True, max_length=8))


@row("`dynamic_batching`, with `padding_free`", ranks=BOTH)
def padding_free_rows_follow_the_budget():
    """Lengths are those of `input_ids`, unless you give others."""
    settings, lengths = with_budget(ONE_PASS, 16, cost="packed"), [2 + n % 5 for n in range(SIZE)]
    seen = train(sft(settings, padding_free=True, max_length=None))
    assert seen == stream(settings, SIZE, 99, lengths=lengths, num_epochs=2)


def cells(trainer, checkpoint=None):
    """The size of `input_ids` in each training pass of the model."""
    sizes = []

    def note(module, given):
        if module.training:
            sizes.append(given[0].numel())

    trainer.model.model.embed_tokens.register_forward_pre_hook(note)
    trainer.train(checkpoint)
    return sizes


@row("`dynamic_batching`, with `pad_to_multiple_of`")
def padding_counts_against_the_budget():
    """It is taken from the collator. TRL's default depends on the device, so to resume on another one, name it in
    the config.
    """
    options = {"pad_to_multiple_of": 4, "num_train_epochs": 1}
    sizes = cells(first := sft(with_budget(None, 30), **options))
    assert sum(sizes) >= sum(4 if n % 5 < 3 else 8 for n in range(SIZE))
    assert 24 <= max(sizes) <= 30
    moved = sft(with_budget(None, 30, pad_to_multiple_of=4), **options | {"pad_to_multiple_of": 2})
    assert train(moved, saved(first, 3)) == train(sft(with_budget(None, 30), **options))[3:]
    flat_rows = sft(with_budget(None, 30, cost="packed"), padding_free=True, max_length=None, **options)
    assert max(cells(flat_rows)) == 28


@row('the cost `"packed"` without `padding_free`', refused="max_tokens is 16.*padding-free")
def padded_rows_are_over_a_packed_budget():
    """At the first batch that is over the budget."""
    train(sft(with_budget(None, 16, cost="packed")))


@row("lengths that leave out what TRL adds, such as EOS", refused="input_ids of .* max_tokens is 12.*own rows")
def lengths_without_the_end_token_are_over_the_budget():
    """The first batch over the budget is an error. Give no lengths, and those of the trainer's rows are used."""
    train(sft(with_budget(None, 12), keywords={"curriculum_lengths": [1 + n % 5 for n in range(SIZE)]}))


@row("`DPOTrainer`, also with `precompute_ref_log_probs`", ranks=BOTH)
def dpo_trains_on_the_stream_and_resumes():
    seen = train(first := dpo())
    assert seen == [batch * 2 for batch in stream(RAMP, SIZE, 12 // WORLD, 4, 1)]
    assert train(dpo(), saved(first, 3)) == seen[3:] != seen[:-3]
    assert WORLD > 1 or train(dpo(precompute_ref_log_probs=True)) == seen


def first_step(trainer):
    return first_gradient(trainer, train)


@row('`DPOTrainer` under a budget, or with `last_step: "short"`', ranks=BOTH)
def uneven_micro_batches_of_pairs_give_the_gradient_of_one_batch():
    """Each pair has the same weight in its step."""
    import torch

    options = {"max_steps": 1, "max_grad_norm": 0}
    _, right = first_step(dpo(None, per_device_train_batch_size=SIZE // WORLD, **options))
    lengths = {"curriculum_lengths": [280] + [14] * (SIZE - 1)}
    for trainer in (
        dpo(with_budget(None, 14 * (SIZE - 1)), keywords=lengths, gradient_accumulation_steps=2 // WORLD, **options),
        dpo(
            with_short_steps(),
            per_device_train_batch_size=6,
            gradient_accumulation_steps=5 if WORLD == 1 else 7,
            **options,
        ),
    ):
        seen, gradient = first_step(trainer)
        sizes = trainer.accelerator.gather(torch.tensor(list(map(len, seen))))
        assert (sizes.sum(), len(sizes.unique())) == (2 * SIZE, 2)
        assert_close(gradient, right)


@row("`DPOTrainer` under a budget, without `curriculum_lengths`")
def a_pair_costs_both_of_its_rows():
    """A pair's length is twice that of its longer row, prompt included."""
    for options in ({}, {"pad_to_multiple_of": 4}, {"max_length": 6}):
        trainer = dpo(with_budget(None, 42), num_train_epochs=1, **options)
        assert 30 < max(cells(trainer)) <= 42


@row("`DPOTrainer` under a budget, with the loss `aot`, `aot_unpaired` or `sft`", refused="'aot' is no mean over pairs")
def a_loss_over_the_batch_is_refused():
    """They are no mean over pairs."""
    train(dpo(with_short_steps(), loss_type=["sigmoid", "aot"]))


def gradient_of_all_rows(trainer):
    """In one batch on each rank, since the ranks' means over tokens do not average to the mean of all."""
    import torch

    trainer.model.train()
    batch = trainer.data_collator(list(trainer.train_dataset))
    trainer.compute_loss(trainer.model, batch).backward()
    return torch.cat([each.grad.flatten() for each in trainer.model.parameters()])


def assert_one_whole_batch(build_with, right=None):
    options = {"max_steps": 1, "max_grad_norm": 0}
    if right is None:
        _, right = first_step(build_with(None, per_device_train_batch_size=SIZE // WORLD, **options))
    uneven = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 7}
    _, gradient = first_step(build_with(with_short_steps(), **uneven, **options))
    assert_close(gradient, right)


@row("`RewardTrainer`, also under a budget or with short steps", ranks=BOTH)
def a_reward_model_gets_the_gradient_of_one_batch():
    """Each pair has the same weight in its step."""

    def reward(*arguments, **options):
        def columns(number):
            return {"chosen": text_of(number), "rejected": "w0 w1"}

        return build("Reward", columns, *arguments, **options)

    assert train(reward()) == [batch + [0] * len(batch) for batch in stream(RAMP, SIZE, 12 // WORLD, 4, 1)]
    assert_one_whole_batch(reward)
    assert 30 < max(cells(reward(with_budget(None, 42), num_train_epochs=1))) <= 42


@row("`GRPOTrainer` and `RLOOTrainer`: `num_generations`, `num_iterations`", ranks=BOTH)
def each_prompt_is_generated_for_once_per_cycle():
    for kind in ("GRPO", "RLOO"):
        options = {"kind": kind, "num_iterations": 2, "per_device_train_batch_size": 4 // WORLD, "max_steps": 30}
        seen = train(first := groups(**options))
        assert seen == in_groups(30, 2, 2)
        assert (first.generated, first.callback_handler.train_dataloader.sampler.curriculum_step) == (seen[::2], 15)
        assert train(second := groups(**options), saved(first, 27)) == seen[27:] != seen[:3]
        assert second.generated == seen[27:29]


@row("a group that spans ranks", ranks=(2,))
def ranks_each_get_their_slice_of_a_group():
    assert train(groups(per_device_train_batch_size=3, max_steps=5)) == in_groups(5, 3, 1)


@row("`steps_per_generation`, `generation_batch_size`, `gradient_accumulation_steps`")
def generations_stay_in_phase_with_any_accumulation():
    """As in TRL, an epoch drops its last few prompts."""
    for prompts, repeats, accumulation in ((5, 5, 2), (3, 3, 5), (2, 2, 2)):
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": accumulation, "save_steps": 1}
        options |= {"generation_batch_size": 2 * prompts, "num_iterations": repeats // prompts}
        seen = train(first := groups(**options))
        assert (seen, first.generated) == (
            in_groups(2 * (SIZE // prompts) * repeats, prompts, repeats),
            seen[::repeats],
        )
        rest = train(second := groups(**options), saved(first, first.state.global_step - 3))
        assert rest == seen[-len(rest) :] != seen[: len(rest)]
        assert second.generated == first.generated[-len(second.generated) :]
        if accumulation == 5:
            train(plain := groups(None, **options)), train(stock := groups(stock=True, **options))
            assert course(plain) == course(stock)


@row('the `"once"` order, and shares of the run')
def one_pass_drops_no_prompt():
    """No prompt is dropped, unless `dataloader_drop_last` is set."""
    seen = train(groups(ONE_PASS, per_device_train_batch_size=10, num_iterations=2, num_train_epochs=1))
    assert seen == in_groups(10, 5, 2, ONE_PASS, drop_last=False)
    assert set(flat(seen)) == set(range(SIZE))


@row("`sorted_pass`")
def a_sorted_pass_comes_in_order():
    seen = train(groups(SORTED, per_device_train_batch_size=2 * SIZE // 4, num_train_epochs=1))
    assert is_one_sorted_pass(flat(seen)[::2], SIZE)


@row("an `adaptive` metric", ranks=BOTH)
def only_training_rewards_move_the_level():
    """Each generation's mean training reward is reported. Evaluation does not count."""
    for kind, accumulation, repeats in (("GRPO", 1, 2), ("RLOO", 2, 1)):
        options = {"kind": kind, "per_device_train_batch_size": 4 // WORLD, "max_steps": 16 // accumulation}
        options |= {"num_iterations": repeats, "steps_per_generation": 1, "gradient_accumulation_steps": accumulation}
        options |= {"eval_strategy": "steps", "eval_steps": 2, "dataloader_num_workers": accumulation - 1}
        seen = train(first := groups(PACED, **options))
        assert seen == in_groups(16, 2, repeats, PACED, reports=True) != in_groups(16, 2, repeats, PACED)
        second = groups(PACED, **options)
        assert train(second, saved(first, 3)) == seen[3 * accumulation :]
        states = [each.callback_handler.train_dataloader.state_dict() for each in (first, second)]
        assert states[0] == states[1]


def levels_of(trainer):
    return trainer.callback_handler.train_dataloader.sampler.current_difficulties


def two_sources(**keywords):
    """Source "odd" is always solved, and "even" never."""

    def solved(number, **_):
        return [float(each % 2) for each in number]

    own = {name: {"curriculum_metrics": {"a": adaptive(target=0.3)}} for name in ("even", "odd")}
    keywords |= {"reward_funcs": solved, "curriculum_scores": {"even/a": "level", "odd/a": "level"}}
    keywords["curriculum_sources"] = ["even", "odd"] * (SIZE // 2)
    options = {"per_device_train_batch_size": 6 // WORLD, "num_iterations": 2, "max_steps": 16}
    return groups(with_mixture(None, sources=own), keywords=keywords, **options)


@row("an `adaptive` metric for each source", ranks=BOTH)
def each_source_hears_its_own_rewards():
    """Each gets the mean reward of its own source's rows. Its scores may be a column of the whole dataset."""
    seen = train(first := two_sources())
    assert levels_of(first) == {"even/a": 20, "odd/a": 100}
    assert max(LEVELS[sample] for sample in flat(seen) if sample % 2 == 0) <= 20
    assert max(LEVELS[sample] for sample in flat(seen) if sample % 2 == 1) > 50
    assert train(two_sources(), saved(first, 3)) == seen[3:] != seen[:-3]


@row("an `adaptive` metric, with `curriculum_reward`")
def only_the_named_reward_moves_the_level():
    """The name of the one reward function that counts, so that a reward for format alone raises no level."""

    def well_formed(number, **_):
        return [1.0] * len(number)

    def correct(number, **_):
        return [0.0] * len(number)

    for name, level in ((None, 100), ("correct", 20)):
        keywords = {"reward_funcs": [well_formed, correct], "curriculum_reward": name}
        train(trainer := groups(PACED, keywords=keywords, max_steps=8))
        assert levels_of(trainer) == {"a": level}
    with pytest.raises(ConfigError, match="'corect', which is no reward function.*'correct'"):
        groups(PACED, keywords=keywords | {"curriculum_reward": "corect"})


def by_prompt(prompt, row):
    """A third of the prompts are failed, a third solved, and a third mixed."""
    return [0.0, 1.0, float(row % 2)][prompt % 3]


@row("`sample_results`", ranks=BOTH)
def each_prompts_training_rewards_decide_when_it_comes_again():
    """[Each prompt's training rewards](results.md#under-trl) are reported. Evaluation does not count."""
    settings = with_results(RAMP)
    plain = sampler_of(settings, SIZE, 2 * WORLD, 1, 0, 1, drop_last=True)
    right = []
    for _ in range(20):
        (prompts,) = take(plain, 1)
        rows = [prompt for prompt in prompts for _ in range(2)]
        right.append(rows[4 * rank() : 4 * rank() + 4])
        plain.report_samples(rows, [by_prompt(prompt, place) for place, prompt in enumerate(rows)])

    def new(kind):
        def reward(number, **_):
            return [by_prompt(prompt, place) if trainer.model.training else 1.0 for place, prompt in enumerate(number)]

        options = {"max_steps": 20, "eval_strategy": "steps", "eval_steps": 7, "per_device_eval_batch_size": 2}
        trainer = groups(settings, kind=kind, keywords={"reward_funcs": reward}, **options)
        return trainer

    for kind in ("GRPO", "RLOO"):
        first = new(kind)
        assert train(first) == right != in_groups(20, 2 * WORLD, 1, settings)
    assert train(new("RLOO"), saved(first, 9)) == right[9:]
    logged = [entry for entry in first.state.log_history if "loss" in entry][-1]
    assert {name: logged[f"samples/{name}"] for name in plain.samples_by_result} == plain.samples_by_result
    assert logged["samples/equal_groups"] == sum(prompt % 3 < 2 for prompt in prompts) / len(prompts)


@row("`sample_results`, with `curriculum_reward`")
def only_the_named_reward_sorts_the_prompts():
    """Only that reward sorts the prompts."""

    def well_formed(number, **_):
        return [0.4 * (row % 2) for row in range(len(number))]

    def correct(number, **_):
        return [0.0] * len(number)

    for name, failed in (("correct", 16), (None, 0)):
        keywords = {"reward_funcs": [well_formed, correct], "curriculum_reward": name}
        train(trainer := groups(with_results(weights={"failed": 0}), keywords=keywords, max_steps=10))
        assert trainer.callback_handler.train_dataloader.samples_by_result["failed"] == failed


@row("an `adaptive` metric, with `use_transformers_continuous_batching` and evaluation")
def evaluation_is_not_taken_for_training():
    options = {"use_transformers_continuous_batching": True, "eval_strategy": "steps", "eval_steps": 2}
    options["transformers_continuous_batching_config"] = {"num_blocks": 16, "max_batch_tokens": 64}
    trainer = groups(PACED, keywords={"reward_funcs": lambda number, **_: [0.0] * len(number)}, max_steps=4, **options)
    trainer.train()
    assert trainer.callback_handler.train_dataloader.sampler.curriculum_step == 4
    assert levels_of(trainer) == {"a": 20}


@row("an `adaptive` metric under GRPO, with `curriculum_signal`", since="1.20")
def a_signal_replaces_the_reward():
    """That is reported in place of the reward."""
    seen = train(groups(PACED, keywords={"curriculum_signal": reward_at}, max_steps=9))
    assert [batch[::2] for batch in seen] == paced(SIZE, 9, 2, 1)


@row(
    "an `adaptive` metric, with more generations in an optimizer step than `feedback_delay`",
    refused="feedback_delay to 3",
)
def feedback_that_would_come_too_late_is_refused():
    """The Trainer fetches them all before the first has a reward."""
    options = {"gradient_accumulation_steps": 3, "steps_per_generation": 1, "max_steps": 3}
    assert train(groups(with_delay(PACED, 3), **options)) == in_groups(9, 2, 1, with_delay(PACED, 3), reports=True)
    train(groups(PACED, **options))


@row("a second `train()`, and a checkpoint inside a cycle of other sizes")
def a_resume_inside_a_cycle_generates_again():
    """The second `train()` goes on, and that checkpoint is refused."""
    seen = train(first := groups(num_iterations=2, max_steps=7))
    first.generated.clear()
    assert (train(first, saved(first, 3)), first.generated) == (seen[3:], [seen[3], seen[4], seen[6]])
    with pytest.raises(CheckpointError, match="inside a step of 2 prompts, given 2 times"):
        train(groups(num_iterations=3, max_steps=7), saved(first, 3))
    new_warnings()


@row("`shuffle_dataset=False` under GRPO")
def an_unshuffled_dataset_changes_nothing():
    """It has no effect."""
    assert train(groups(shuffle_dataset=False, max_steps=3)) == in_groups(3, 2, 1)


@row("`dynamic_batching` or `split_batches` under GRPO", refused="dynamic_batching")
def other_sizes_than_a_generations_are_refused():
    """Groups need batches of `generation_batch_size`."""
    with pytest.raises(ConfigError, match="split_batches"):
        train(groups(accelerator_config={"split_batches": True}))
    train(groups(with_budget(RAMP), keywords={"curriculum_lengths": LEVELS}))


@row("`CurriculumTrainerMixin` on `GRPOTrainer`", refused="CurriculumGroupsMixin")
def the_plain_mixin_is_refused_on_grpo():
    """It would give each prompt once."""
    import trl

    from curriculum_sampler.integrations.transformers import CurriculumTrainerMixin

    trl.MixedTrainer, trl.MixedConfig = type("Mine", (CurriculumTrainerMixin, trl.GRPOTrainer), {}), trl.GRPOConfig
    train(groups(kind="Mixed", stock=True))


@cache
def trainers_in_trl():
    """The module of each, read from the source, since some cannot be imported without a server's packages."""
    root = Path(find_spec("trl").origin).parent
    modules = {}
    # The experimental ones come first, since some are other names for a stable one.
    for path in sorted(root.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.ClassDef) or node.name == "_BaseTrainer":
                continue
            if any(name.endswith("Trainer") for name in [node.name, *map(ast.unparse, node.bases)]):
                modules[node.name] = ".".join(path.relative_to(root.parent).with_suffix("").parts)
    return modules


def trl_class(name):
    return getattr(import_module(trainers_in_trl()[name]), name)


def mixed_class(name, in_groups=False):
    from curriculum_sampler.integrations.transformers import CurriculumTrainerMixin
    from curriculum_sampler.integrations.trl import CurriculumGroupsMixin

    mixin = CurriculumGroupsMixin if in_groups else CurriculumTrainerMixin
    return type("Mine", (mixin, trl_class(name)), {})


def mixed_into(kind, columns, options=None, in_groups=False, **keywords):
    import trl

    trl.MixedTrainer = mixed_class(f"{kind}Trainer", in_groups)
    trl.MixedConfig = getattr(import_module(trainers_in_trl()[f"{kind}Trainer"]), f"{kind}Config")
    keywords = {"curriculum_config": RAMP, "curriculum_scores": BY_COLUMN, **keywords}
    if keywords["curriculum_config"] is None:
        del keywords["curriculum_scores"]
    return build("Mixed", columns, stock=True, keywords=keywords, **options or {})


@row("the mixin on `KTOTrainer`, with scores by row number", refused="KTOTrainer always shuffles.*COLUMN")
def kto_takes_scores_from_a_column_only():
    """KTO always shuffles its rows. Name a column. Only the loss `apo_zero_unpaired` takes a curriculum: the
    others need TRL's own order.
    """

    def columns(number):
        return {"prompt": text_of(number), "completion": " w0", "label": bool(number % 2)}

    options = {"train_sampling_strategy": "random", "loss_type": "apo_zero_unpaired"}
    trainer = mixed_into("KTO", columns, options, curriculum_scores=BY_COLUMN)
    ids = next(iter(trainer.get_train_dataloader().sampler))
    assert max(LEVELS[trainer.train_dataset[place]["number"]] for place in ids) <= 22
    mixed_into("KTO", columns, options, curriculum_scores=BY_NUMBER).get_train_dataloader()


@row("the mixin on `KTOTrainer`, with a column and short steps", ranks=BOTH)
def kto_gets_the_gradient_of_one_batch():
    """Each row has the same weight in its step."""

    def kto(curriculum, **options):
        def columns(number):
            return {"prompt": text_of(number), "completion": " w0", "label": bool(number % 2)}

        options |= {"train_sampling_strategy": "random", "loss_type": "apo_zero_unpaired"}
        return mixed_into("KTO", columns, options, curriculum_config=curriculum, curriculum_scores=BY_COLUMN)

    assert_one_whole_batch(kto)


def embedded_in_training(trainer):
    """A list that fills with the first tokens of the rows that the model is trained on, per optimizer step."""
    import torch

    steps = {}

    def note(module, given):
        if module.training and torch.is_grad_enabled():
            first_tokens = [next(token for token in row if token != SIZE) for row in given[0].tolist()]
            steps.setdefault(trainer.state.global_step, []).extend(first_tokens)

    trainer.model.get_input_embeddings().register_forward_pre_hook(note)
    return steps


def trained_on(trainer, checkpoint=None):
    """The samples of each optimizer step. TRL shuffles them among its micro-batches."""
    steps = embedded_in_training(trainer)
    trainer.train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    return [sorted(rows) for rows in steps.values()]


def check_trains_on_whole_steps(new, generations=1):
    """`new` makes a trainer, given its options."""
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 5}
    first = new(**options)
    seen = trained_on(first)
    right = in_groups(5, 4 * WORLD // generations, 1, generations=generations)
    assert seen == [sorted(rows) for rows in right]
    assert trained_on(new(**options), saved(first, 3)) == seen[3:] != seen[:2]


def prompt_of(number):
    return {"prompt": text_of(number)}


def distillation(curriculum=RAMP, stock=False, keywords=None, **options):
    keywords = {"teacher_model": "model", **(keywords or {})}
    return build("Distillation", prompt_of, curriculum, stock, keywords, max_completion_length=2, **options)


@row("`DistillationTrainer`", ranks=BOTH, since="1.20")
def distillation_trains_on_every_prompt_of_a_step():
    """A curriculum step is an optimizer step. Batches have one size."""
    check_trains_on_whole_steps(distillation)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 1}
    plain = distillation(None, **options)
    stock = distillation(stock=True, **options)
    seen = plain.accelerator.gather_for_metrics(flat(trained_on(plain)), use_gather_object=True)
    assert sorted(seen) == list(range(SIZE))
    stock.train()
    assert course(plain) == course(stock)


@row("`DistillationTrainer`, with an `adaptive` metric", since="1.20")
def a_signal_moves_the_level_of_a_trainer_without_rewards():
    """It has no reward, so give `curriculum_signal`."""
    trainer = distillation(PACED, keywords={"curriculum_signal": reward_at}, max_steps=6)
    assert trained_on(trainer) == [sorted(batch) for batch in paced(SIZE, 6, 4, 1)]
    with pytest.raises(ConfigError, match="no reward function"):
        distillation(PACED, keywords={"curriculum_reward": "correct"})


@row(
    "the wrong one of the two mixins", refused="SFTTrainer takes each batch once.*CurriculumTrainerMixin", since="1.20"
)
def the_wrong_mixin_is_refused():
    with pytest.raises(ConfigError, match="DistillationTrainer needs each prompt several times.*GroupsMixin"):
        mixed_into("Distillation", prompt_of, teacher_model="model").train()
    mixed_into("SFT", lambda number: {"text": text_of(number)}, in_groups=True).train()


@row("a trainer that needs a later TRL", refused=r"trl is at 1\.\d+.*needs 1\.20\.0 or later", before="1.10")
def a_trainer_that_is_too_old_is_refused_with_both_versions():
    """`DistillationTrainer` and `SDFTTrainer` need 1.20.0."""
    from curriculum_sampler.integrations.trl import CurriculumDistillationTrainer

    CurriculumDistillationTrainer("model")


def conversation_of(number):
    return {"messages": [{"role": "user", "content": text_of(number)}, {"role": "assistant", "content": "w0 w1"}]}


@row("experimental, with `CurriculumGroupsMixin`: `GMPOTrainer`, `SDFTTrainer`, `SDPOTrainer`", since="1.20")
def experimental_trainers_on_generations_get_every_group():
    """Each cycle of generating and training is one curriculum step."""

    def reward(number, **_):
        return [0.0] * len(number)

    def columns(number):
        return {"prompt": text_of(number), "privileged_context": "w0"}

    for kind, keywords in (("GMPO", {"reward_funcs": reward}), ("SDFT", {}), ("SDPO", {"reward_funcs": reward})):

        def new(kind=kind, keywords=keywords, **options):
            options |= {"num_generations": 2, "max_completion_length": 2}
            if kind == "SDFT":
                options["distillation_topk"] = 5
            return mixed_into(kind, columns, options, in_groups=True, **keywords)

        check_trains_on_whole_steps(new, generations=2)


@row("an `adaptive` metric under `SDPOTrainer`")
def sdpos_rewards_move_the_level():
    """Each generation's mean reward is reported."""

    def reward(number, **_):
        return [reward_at(sum(number) // 2)] * len(number)

    options = {"num_generations": 2, "max_completion_length": 2, "max_steps": 8}
    trainer = mixed_into("SDPO", prompt_of, options, in_groups=True, curriculum_config=PACED, reward_funcs=reward)
    right = in_groups(8, 2, 1, PACED, reports=True)
    assert trained_on(trainer) == [sorted(rows) for rows in right]
    assert right != in_groups(8, 2, 1, PACED)


@row("experimental, with `CurriculumGroupsMixin`: `GOLDTrainer`, `IWOPDTrainer`, `ServerDistillationTrainer`")
def experimental_trainers_on_steps_get_every_prompt():
    """A curriculum step is an optimizer step. The last needs a vLLM server and has not been run; it inherits all
    that handles batches.
    """
    for kind in ("GOLD", "IWOPD"):

        def new(kind=kind, **options):
            options |= {"max_completion_length": 2}
            return mixed_into(kind, conversation_of, options, in_groups=True, teacher_model="model")

        check_trains_on_whole_steps(new)
    # It needs a vLLM server. All that takes or splits its batches is DistillationTrainer's.
    own_methods = vars(trl_class("ServerDistillationTrainer")).keys()
    assert "compute_loss" in own_methods
    assert own_methods.isdisjoint({"get_train_dataloader", "get_batch_samples", "_prepare_inputs", "training_step"})


def pairs_with_token_term(kind, curriculum=RAMP, keywords=None, **options):
    def columns(number):
        return {"prompt": text_of(number), "chosen": " w0" * (1 + number % 3), "rejected": " w1"}

    return mixed_into(kind, columns, options, curriculum_config=curriculum, **keywords or {})


@row("experimental: `CPOTrainer`, `ORPOTrainer`, also under a budget or with short steps", ranks=BOTH)
def a_mean_over_pairs_plus_one_over_tokens_gets_the_gradient_of_one_batch():
    """In a step, each pair counts alike in the preference term, and each token in the likelihood term."""
    for kind in ("CPO", "ORPO"):
        new = partial(pairs_with_token_term, kind)
        assert train(new(max_steps=3)) == stream(RAMP, SIZE, 3, 4, 1)
        assert_one_whole_batch(new, gradient_of_all_rows(new()))
        assert 30 < max(cells(new(with_budget(None, 42), num_train_epochs=1))) <= 42


@row(
    "`CPOTrainer` or `ORPOTrainer`, with rows that `max_length` drops and scores by row number",
    refused="filtered 24 rows.*COLUMN",
    since="1.20",
)
def rows_that_a_constructor_drops_are_noticed():
    """Name a column."""
    pairs_with_token_term("CPO", keywords={"curriculum_scores": BY_NUMBER}, max_length=4).train()


def gkd(curriculum=RAMP, keywords=None, **options):
    keywords = {"curriculum_config": curriculum, **(keywords or {})}
    return mixed_into("GKD", conversation_of, {"max_new_tokens": 2, **options}, teacher_model=teacher(), **keywords)


def teacher():
    import torch

    from sequences import tiny_llama

    torch.manual_seed(1)
    return tiny_llama(SIZE + 1)


def online_dpo(curriculum=RAMP, keywords=None, **options):
    def reward(completions, **_):
        return [1.0] * len(completions)

    keywords = {"curriculum_config": curriculum, "reward_funcs": reward, **(keywords or {})}
    return mixed_into("OnlineDPO", prompt_of, {"max_new_tokens": 2, **options}, **keywords)


def with_fixed_completions(*arguments, **options):
    """Two runs of this OnlineDPOTrainer have the same pairs, in whichever micro-batches."""
    trainer = online_dpo(*arguments, **options)
    generate = trainer._generate

    def fixed(*given):
        prompts, prompt_mask, completions, _, *images = generate(*given)
        completions = completions.new_zeros(len(completions), 2)
        completions[len(completions) // 2 :] = 1
        return prompts, prompt_mask, completions, prompt_mask.new_ones(completions.shape), *images

    trainer._generate = fixed
    return trainer


def assert_gets_the_stream(trainer):
    assert [set(rows) for rows in trained_on(trainer)] == [set(batch) for batch in stream(RAMP, SIZE, 3, 4, 1)]


GUESSED_LENGTHS = {"curriculum_lengths": [4 + number % 5 for number in range(SIZE)]}


@row("experimental: `GKDTrainer`, also with short steps", ranks=BOTH)
def gkd_gets_the_stream():
    assert_gets_the_stream(gkd(max_steps=3))
    assert_one_whole_batch(partial(gkd, lmbda=0))


@row("`GKDTrainer` under a budget, if it generates", refused="GKDTrainer generates the rows")
def a_budget_is_refused_for_rows_that_are_yet_to_be_generated():
    """The lengths are not known. It is exact with `lmbda=0`."""
    settings = with_budget(None, 42)
    with accepted():
        assert 20 < max(cells(gkd(settings, GUESSED_LENGTHS, lmbda=0, num_train_epochs=1))) <= 42
    gkd(settings, GUESSED_LENGTHS).train()


@row("experimental: `OnlineDPOTrainer`, also with short steps", ranks=BOTH, before="1.21")
def online_dpo_gets_the_stream():
    """TRL 1.21 has removed it. With short steps, its gradient is the mean over the step. With full ones, TRL sums
    over the accumulation. A budget is refused.
    """
    assert_gets_the_stream(online_dpo(max_steps=3))
    assert_one_whole_batch(with_fixed_completions)
    with pytest.raises(ConfigError, match="OnlineDPOTrainer generates the rows"):
        online_dpo(with_budget(None, 42), GUESSED_LENGTHS).train()


@row(
    "`AsyncGRPOTrainer`, `HarnessAsyncGRPOTrainer`, `AsyncDistillationTrainer`",
    refused="AsyncDistillationTrainer",
    since="1.20",
)
def asynchronous_trainers_are_refused_when_they_are_made():
    """They train on rollouts as a worker ends them, and drop stale ones."""
    # The harness cannot be imported without OpenEnv. It is in the same list, and made from the first.
    with pytest.raises(ConfigError, match="AsyncGRPOTrainer trains on rollouts in the order"):
        mixed_class("AsyncGRPOTrainer")()
    mixed_class("AsyncDistillationTrainer")()


@row("a trainer that a later TRL brings", refused="NewTrainer is no trainer of TRL that this release knows")
def an_unknown_trainer_is_refused():
    from curriculum_sampler.integrations.transformers import CurriculumTrainerMixin

    new = type("NewTrainer", (trl_class("SFTTrainer"),), {"__module__": "trl.experimental.new"})
    type("Mine", (CurriculumTrainerMixin, new), {})()


def test_every_trainer_that_trl_ships_is_classed_and_in_the_docs():
    assert {*trainers_in_trl(), "OnlineDPOTrainer"} == {*KINDS, *ASYNCHRONOUS}
    options = " ".join(each.option for each in MATRIX.rows)
    assert [name for name in trainers_in_trl() if f"`{name}`" not in options] == []


@row("`curriculum_record` and `exclude`, where TRL drops or shuffles rows", ranks=BOTH)
def ids_are_the_row_numbers_of_the_given_dataset():
    """Ids are the row numbers of the dataset that you gave."""

    def columns(number):  # the longest prompts leave no room for their completions
        return {"prompt": text_of(number), "completion": " w0"}

    keywords = {"curriculum_record": "steps.jsonl"}
    options = {"shuffle_dataset": True, "max_length": 5, "num_train_epochs": 1, "per_device_train_batch_size": 2}
    options["loss_type"] = "nll"  # the default of TRL 1.9 gives no logits
    trainer = build("SFT", columns, with_sampling_keys(ONE_PASS, exclude=[1, 2, 4]), keywords=keywords, **options)
    trainer.exclude([3, 5])
    seen = train(trainer)
    trainer.accelerator.wait_for_everyone()
    assert [step[2 * rank() :][:2] for step in recorded()] == seen
    assert sorted(flat(recorded())) == [
        number for number in range(SIZE) if number % 5 < 4 and number not in (1, 2, 3, 5)
    ]
    for step, logged in zip(batches("steps.jsonl"), trainer.state.log_history, strict=False):
        assert min(step["losses"]) - 1e-3 < logged["loss"] < max(step["losses"]) + 1e-3


@row("`curriculum_sample_weights`, where TRL shuffles rows")
def a_column_of_weights_follows_its_rows():
    """Name a column."""

    def columns(number):
        return {"prompt": text_of(number), "completion": " w0", "weight": number % 3}

    options = {"shuffle_dataset": True, "num_train_epochs": 1, "keywords": {"curriculum_sample_weights": "weight"}}
    draws = sum(number % 3 for number in range(SIZE))
    trainer = build("SFT", columns, with_sampling_keys(ONE_PASS, samples_per_epoch=draws), **options)
    assert sorted(flat(train(trainer))) == [number for number in range(SIZE) for _ in range(number % 3)]


@row("`curriculum_record` with `packing`", refused="packing=True joins the rows, so ids cannot")
def packed_rows_have_no_row_numbers():
    sft(
        None, keywords={"curriculum_record": "steps.jsonl"}, packing=True, packing_strategy="wrapped", max_length=8
    ).train()


test_row = MATRIX.test(__file__)
