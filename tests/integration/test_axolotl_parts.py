"""The parts of the Axolotl plugin that need no Axolotl. tests/with_axolotl has the rest."""

import re

import pytest
import yaml
from datasets import Dataset

from curriculum_sampler import ConfigError, CurriculumSampler
from curriculum_sampler.integrations.axolotl.block import read_block
from curriculum_sampler.integrations.axolotl.options import (
    REFUSED,
    Packing,
    check_attention_keeps_samples_apart,
    check_options,
)
from curriculum_sampler.integrations.axolotl.tags import (
    DATASET,
    RAW_ROW,
    BlindToTags,
    KeepingRawRow,
    Tags,
    source_names,
    tagged,
)

from support import ROOT, adaptive, config, flat, metric

PAGE = (ROOT / "docs" / "axolotl.md").read_text()
BUDGET = {"config": {"data_sampling": {"dynamic_batching": {"enabled": True, "max_tokens": 64, "cost": "packed"}}}}


def settings_of(**block):
    return read_block({"curriculum": block}).settings()


def order_of(block, **scores):
    size = len(*scores.values())
    return flat(CurriculumSampler(settings_of(**block), size, 1, scores=scores))


def test_the_manual_and_the_example_have_valid_blocks():
    blocks = [yaml.safe_load(cell) for cell in re.findall(r"^\| `(\{.*?\})` \|", PAGE, re.MULTILINE)]
    orders = [settings_of(**block).sampling.order_kind.name for block in blocks]
    assert orders == ["sorted", "once", "once", "sorted", "sorted", "keyed"]
    two_lines = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
    example = (ROOT / "examples" / "axolotl.yml").read_text()
    assert two_lines in example
    check_options(yaml.safe_load(example), settings_of(by="dataset"))


def test_the_keywords_reach_the_order():
    assert order_of({"by": "dataset"}, dataset=[2, 0, 1]) == [1, 2, 0]
    assert order_of({"by": "level", "sorted": True, "easy": "high"}, level=[2, 0, 1]) == [0, 2, 1]
    ramped = order_of({"by": "length", "start": 0.1, "ramp": "100%"}, length=range(100))
    assert max(ramped[:10]) < 20
    assert sorted(ramped) == list(range(100))


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (None, "key curriculum is missing.*by: dataset"),
        ("dataset", "key curriculum is 'dataset'"),
        ({}, "curriculum.*one of by and config"),
        ({"by": "length", "strat": 0.1}, "curriculum.*strat.*'start'"),
        ({"by": "length", "start": 50}, "curriculum.start.*50.*at most 1"),
        ({"by": "length", "ramp": "soon"}, "curriculum.ramp.*soon"),
        ({"by": "length", "easy": "short"}, "curriculum.easy.*short.*low"),
        ({"by": "dataset", "ramp": "10%"}, "ramp is of a ramp.*sorted: false"),
        ({"by": "dataset", "num_epochs": 3}, "curriculum.num_epochs is 3"),
        ({"by": "length", "labels": ["a"]}, "Leave labels out"),
        ({"config": {}, "seed": 1}, "seed goes with by"),
        ({"config": {"data_sampling": {"total_step": 5}}}, "curriculum.config.*total_step"),
        ({"config": {"data_sampling": {"sample_results": {"enabled": True}}}}, "sample_results"),
        ({"config": config({"a": adaptive()})}, "curriculum.signal"),
        ({"config": config({"a": metric() | {"index_to_sample_path": "x", "index_to_metric_path": "y"}})}, "a column"),
    ],
)
def test_a_mistake_names_its_key(block, message):
    with pytest.raises(ConfigError, match=message):
        read_block({"curriculum": block})


@pytest.mark.parametrize("key", [*REFUSED, "context_parallel_size", "sequence_parallel_degree"])
def test_a_refused_option_is_named_and_in_the_manual(key):
    check_options({key: None}, settings_of(by="length"))
    with pytest.raises(ConfigError, match=f"{key} is 2"):
        check_options({key: 2}, settings_of(by="length"))
    assert f"`{key}`" in PAGE


@pytest.mark.parametrize(
    ("options", "block", "message"),
    [
        ({"sample_packing": True}, BUDGET, "a budget of its own"),
        ({}, BUDGET, "Axolotl pads these batches"),
        ({"sample_packing": True, "auto_find_batch_size": True}, {"by": "length"}, "auto_find_batch_size"),
    ],
)
def test_a_budget_that_would_not_hold_is_refused(options, block, message):
    with pytest.raises(ConfigError, match=message):
        check_options(options, settings_of(**block))


def test_attention_across_samples_is_refused():
    check_attention_keeps_samples_apart({"attn_implementation": "sdpa", "attn_decontaminates_packing": True})
    with pytest.raises(ConfigError, match="attn_implementation is 'other'"):
        check_attention_keeps_samples_apart({"attn_implementation": "other"})


def test_packing_has_the_tokens_of_axolotls_batch():
    options = {"sample_packing": True, "micro_batch_size": 4, "sequence_len": 100}
    assert Packing.of(options) == Packing(rows=4, tokens_per_row=100, samples_per_row=None)
    assert Packing.of(options | {"attn_supports_packing": True}) == Packing(1, 400, None)
    assert Packing.of(options | {"sample_packing": False}) is None


def test_a_dataset_goes_by_the_name_that_the_mixture_uses():
    listed = [{"path": "data/a.jsonl"}, {"path": "org/set", "name": "math"}, {"path": "org/set"}, {"path": "b.json"}]
    settings = settings_of(config={"data_sampling": {"mixture": {"weights": {"a": 1, "math": 1, "2": 1}}}})
    assert source_names(listed, settings) == ["a", "math", "2", "b.json"]


class Halving:
    """Gives a row for each pair of letters, so none for an empty text."""

    supports_batched = True

    def tokenize_prompt(self, prompts):
        pairs = [text[start : start + 2] for text in prompts["text"] for start in range(0, len(text), 2)]
        return {"input_ids": [list(pair.encode()) for pair in pairs]}


def test_scores_follow_rows_that_are_cut_dropped_and_shuffled():
    raw = Dataset.from_dict({"text": ["aaa", "", "cc"], "level": ["hard", "hard", "easy"], RAW_ROW: [0, 1, 2]})
    tags = Tags(settings_of(by="level"), ["only"], labels=["easy", "hard"])
    tokenized = raw.map(KeepingRawRow(Halving()).tokenize_prompt, batched=True, remove_columns=raw.column_names)
    prepared = tagged(tokenized, tags.read(raw, 0), "halving").select([2, 0, 1])
    data = tags.sampler_data(prepared)
    assert list(data["scores"]["level"]) == [0, 1, 1]
    assert list(data["lengths"]) == [2, 2, 1]
    assert list(BlindToTags(prepared)) == [{"input_ids": ids} for ids in ([99, 99], [97, 97], [97])]


def test_rows_of_unknown_origin_get_no_scores():
    raw = Dataset.from_dict({"level": [1, 2]})
    three_rows = Dataset.from_dict({"input_ids": [[1]] * 3})
    with pytest.raises(ConfigError, match="a strategy makes 3 rows of 2"):
        tagged(three_rows, Tags(settings_of(by="level"), ["only"]).read(raw, 0), "a strategy")
    by_dataset = Tags(settings_of(by="dataset"), ["first", "second"]).read(raw, 1)
    assert list(tagged(three_rows, by_dataset, "a strategy")[DATASET]) == [1, 1, 1]


@pytest.mark.parametrize(
    ("values", "labels", "message"),
    [
        ([1.0, None], None, r"datasets\[0\] \(only\).*Give every row a number"),
        (["easy", "hard"], None, "curriculum.labels"),
        (["easy", "Hard"], ["easy", "hard"], "row 1 .* is 'Hard'"),
    ],
)
def test_a_bad_score_names_its_dataset(values, labels, message):
    with pytest.raises(ConfigError, match=message):
        Tags(settings_of(by="level"), ["only"], labels).read(Dataset.from_dict({"level": values}), 0)
