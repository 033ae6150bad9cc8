import copy
import json
import re

import pytest

from curriculum_sampler import ConfigError, CurriculumSampler, batches, one_pass, write_index

from support import ROOT, config, flat, lines, make, metric, scores, take

SCORES = {"a": scores("a")}


def build(settings, *arguments, **keywords):
    return CurriculumSampler(settings, 60, *arguments, scores=SCORES, **keywords)


SHIPPED = sorted((ROOT / "configs").glob("*.json"))


def test_configs_are_shipped():
    assert len(SHIPPED) >= 5


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_configs_run_from_easy_to_hard(path, made, warned):
    size = 20_000 if path.stem == "quality_anneal" else 1000  # it is for a run that is shorter than its data
    write_index(scores("quality", size), "index", "quality")
    sampler = CurriculumSampler(path, size)
    first, batches = sampler.current_difficulties, take(sampler)
    assert len(batches) == sampler.total_steps * sampler.gradient_accumulation_steps
    assert all(sampler.current_difficulties[name] != first[name] for name in first)
    assert warned(short=True) == []


def test_whole_config_section_and_file_agree(tmp_path):
    whole = config(optimizer={"type": "Adam"}, zero_optimization={"stage": "auto"})
    whole["data_efficiency"]["data_routing"] = {"anything": ["goes"]}
    untouched = copy.deepcopy(whole)
    (tmp_path / "c.json").write_text(json.dumps(whole))
    for form in (whole, whole["data_efficiency"], tmp_path / "c.json", str(tmp_path / "c.json")):
        assert take(build(form, 4, 2)) == take(make())
    assert whole == untouched


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    text = "// a comment\n" + json.dumps(config(), indent=1).replace('"seed": 1234', "seed: 1234 # why not\n")
    (tmp_path / "c.json").write_bytes(
        text.replace(",\n", "\n").replace("\n,", "").replace("\n", newline).encode(encoding)
    )
    assert take(build(tmp_path / "c.json", 4, 2)) == take(make())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"seed": 1, "seed": 2}', "duplicate key 'seed'"),
        (b"", "no settings"),
        (b"[1]", "no settings"),
        (b'{"a": [', "not valid"),
        (b'{"a": 1 /* open', "not valid"),
        (b"[" * 9000, "not valid"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        ('{"a": 1}'.encode("utf-16-le"), "UTF-16"),
        (b" " * (2**20 + 1), "limit"),
        (b'{\n"train_batch_size": GBSIZE,\n}', "train_batch_size is 'GBSIZE,'.*placeholder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "c.json").write_bytes(text)
    with pytest.raises(ConfigError, match=f"c.json.*{message}"):
        build(tmp_path / "c.json", 4)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("data_efficiency", "data_eficiency"),
        ("data_sampling", "data_samplng"),
        ("num_epochs", "num_epoch"),
        ("curriculum_metrics", "curriculum_metric"),
        ("min_difficulty", "min_dificulty"),
        ("difficulty_step", "difficulty_steps"),
        ("fixed_linear", "fixed_liner"),
        ("schedule_based", "Schedule-Based"),
        ("deepspeed", "DeepSpeed"),
    ],
)
def test_misspellings_get_the_right_spelling(right, wrong):
    text = json.dumps(config(order="deepspeed")).replace(f'"{right}"', f'"{wrong}"')
    with pytest.raises(ConfigError, match=f"{wrong}.*Did you mean '{right}'"):
        build(json.loads(text), 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (config({"a": metric(low=101)}), "min_difficulty 101 is above"),
        (config({"a": metric(difficulty_step=0)}), "difficulty_step is 0"),
        (config({"a": metric(total_curriculum_step=0)}), "total_curriculum_step is 0"),
        (config({"a": metric(schedule="fixed_root", root_degree=None)}), "needs root_degree"),
        (config({"a": metric(low="20")}), "min_difficulty is '20'"),
        (config({"a": metric(high=float("nan"))}), "max_difficulty is nan"),
        (config({"a": metric(schedule="fixed_discrete", difficulty=[1, 2], max_step=[1, 2])}), "one max_step fewer"),
        (config({"a": metric(schedule="fixed_discrete", difficulty=[1, 2, 3], max_step=[2, 1])}), "rising order"),
        (config({"a": metric(), "b": metric()}), "'b' has no index_to_sample_path"),
        (config({"aa": metric()}), "scores names 'a'.*Did you mean 'aa'"),
        (config({"a": metric(low=0, difficulty_step=1, total_curriculum_step=999)}), "'a'.*threshold 0.*lowest score"),
        (config({"a": metric("quantile", 0.1, 50)}), "max_difficulty is 50.*from 0 to 1. For 50%, write 0.5"),
        (config({"a": metric("quantile", -0.1, 1)}), "min_difficulty is -0.1.*from 0 to 1.$"),
        (config({"a": metric("quantile", 0.1, 1)}), "difficulty_step is 10.*write 0.1"),
        (config({"a": metric(total_curriculum_step=0.4)}), 'total_curriculum_step is 0.4.*such as "40%"'),
        (config({"a": metric(total_curriculum_step="-4%")}), "total_curriculum_step is '-4%'"),
        (config({"a": lines([1, 9], [20, 50, 90])}), "difficulty has 3 entries and step has 2"),
        (config({"a": lines([9, 9], [20, 50])}), r"step is \[9, 9\].*rising order"),
        (config({"a": lines(["80%", 3, "9%"], [20, 50, 90])}), "step is .*rising order"),
        (config({"a": metric(window=0)}), "a.window is 0. Give a number above 0"),
        (config({"a": metric(window=5, clustering_type="single_cluster")}), "window is 5, but single_cluster"),
        (config({"a": metric(easy="hi")}), "easy is 'hi'. Did you mean 'high'"),
        (config({"a": metric(low=200, high=300, easy="high")}), "highest score is 100.*Lower max_difficulty"),
        ({"data_sampling": {"total_steps": "40%"}}, "total_steps is '40%'"),
        (config(seed=-1), "seed is -1"),
        (config(epochs=True), "num_epochs is True"),
        ({"data_sampling": {"dynamic_batching": {"enabled": True}}}, "dynamic_batching: max_tokens is missing"),
        ({"data_sampling": {"curriculum_learning": {"enabled": True}}}, "curriculum_metrics has 0"),
        ({"curriculum_learning": {"enabled": True}}, "top level"),
        (7, "config is 7"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        build(settings, 4)


def batch_keys(*values):
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return config(**{name: value for name, value in zip(names, values, strict=True) if value is not None})


@pytest.mark.parametrize(
    ("keys", "arguments", "expected"),
    [
        ((24, 4, None), (), (4, 3)),
        ((24, None, 3), (), (4, 3)),
        ((None, 4, 3), (), (4, 3)),
        ((24, None, None), (), (12, 1)),
        ((None, 4, None), (), (4, 1)),
        (("auto", 4, 3), (), (4, 3)),
        ((24, "auto", "auto"), (4,), (4, 3)),
        (("auto", "auto", "auto"), (4, 3), (4, 3)),
    ],
)
def test_the_missing_batch_key_is_derived(keys, arguments, expected):
    sampler = build(batch_keys(*keys), *arguments, rank=1, world_size=2)
    assert (sampler.micro_batch_size, sampler.gradient_accumulation_steps) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ((24, 4, 2), "disagree"),
        ((20, 4, None), "disagree"),
        ((1, None, None), "disagree"),
        ((None, None, 2), "no batch size"),
        (("auto", 4, "auto"), '"auto" stands for gradient_accumulation_steps'),
        ((24, "auto", None), '"auto" stands for train_micro_batch_size_per_gpu'),
        ((2**30, None, None), "global batch"),
    ],
)
def test_bad_batch_keys(keys, message):
    with pytest.raises(ConfigError, match=message):
        build(batch_keys(*keys), rank=0, world_size=2)


def test_the_inner_flag_decides(warned):
    settings = config()
    settings["data_efficiency"]["enabled"] = False
    assert take(build(settings, 4, 2)) == take(make())
    assert "inner flag" in warned()[0]
    settings["data_efficiency"]["data_sampling"]["curriculum_learning"]["enabled"] = False
    assert sorted(flat(build(settings, 4))) == list(range(60))


def test_doubtful_percentiles_warn_on_rank_0_only(warned):
    doubtful = {"a": metric("percentile", high=50), "b": metric("percentile", clustering_type="single_cluster")}
    make(doubtful, rank=1, world_size=2)
    assert warned() == []
    make(doubtful)
    assert ["not 100" in warned()[0], "filters nothing" in warned()[1]] == [True, True]


SECTION = config()["data_efficiency"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"deepspeed": config()}, "deepspeed.data_efficiency is not read"),
        (
            {"train_batch_size": 4, "trainer": {"plugins": [{"config": SECTION}]}},
            "trainer.plugins.0.config.data_sampling",
        ),
        ({"data_efficiency": {"data_routing": SECTION}}, "data_efficiency.data_routing.data_sampling"),
        ({"data_efficiency": {}, "curriculum_metrics": {"a": metric()}}, "curriculum_metrics is not read"),
        ({"learning_rate": 0.1, "deepspeed": "ds.json"}, "none of its keys (['learning_rate', 'deepspeed'])"),
        ({"a": metric()}, "none of its keys (['a'])"),
        (config() | {"mixture": {"weights": {"x": 1}}}, "mixture is not read at the top level"),
        (config() | {"dynamic_batching": {"max_tokens": 9}}, "dynamic_batching is not read at the top level"),
        (config() | {"sample_results": {"enabled": True}}, "sample_results is not read at the top level"),
        (
            {"data_sampling": {"curriculum_learning": {"curriculum_metrics": {"a": metric()}}}},
            'there is curriculum_metrics but no "enabled"',
        ),
        ({"data_sampling": {"dynamic_batching": {"max_tokens": 9}}}, 'there is max_tokens but no "enabled"'),
        ({"data_sampling": {"sample_results": {"solved_at": 2}}}, 'there is solved_at but no "enabled"'),
        ({"data_sampling": {"dynamic_batching": {"enabeld": True, "max_tokens": 9}}}, "Did you mean 'enabled'?"),
        ({"data_sampling": {"curriculum_learning": {"enabeld": True}}}, "Did you mean 'enabled'?"),
        ({"enabeld": True, "data_sampling": {}}, "Did you mean 'enabled'?"),
        ({"enabled": False, "data_sampling": {"mixture": {}}}, "false in data_efficiency, but mixture is on"),
        (
            {"data_sampling": {"enabled": False, "sample_results": {"enabled": True}}},
            "false in data_sampling, but sample_results is on",
        ),
        (
            {
                "data_sampling": {
                    "curriculum_learning": {"enabled": False},
                    "mixture": {"sources": {"x": {"curriculum_metrics": {"a": metric()}}}},
                }
            },
            "curriculum_learning is off, but the sources have the metrics",
        ),
    ],
)
def test_a_config_that_would_not_do_what_it_says_is_refused(settings, named):
    with pytest.raises(ConfigError, match=re.escape(named)):
        build(settings, 4, 1)
    with pytest.raises(ConfigError, match=re.escape(named)):
        next(batches(settings, 1, num_samples=60, global_batch_size=4))


def test_outer_flags_may_be_left_out(warned):
    learning = {"enabled": True, "curriculum_metrics": {"a": metric()}}
    assert take(build({"data_sampling": {"curriculum_learning": learning}}, 4, 2), 20) == take(
        build(config(), 4, 2), 20
    )
    assert warned() == []


@pytest.mark.parametrize(
    "settings",
    [
        None,
        {},
        {"seed": 3},
        {"train_batch_size": 4, "fp16": {}, "curriculum_learning": {"enabled": False}},
        config(old=config()),
    ],
)
def test_a_config_that_means_what_it_gets_does_not(settings, warned):
    build(settings, 4)
    assert warned() == []


def test_the_short_form_is_a_config_that_can_be_saved(tmp_path):
    short = one_pass("a", easy="high", start=0.25, ramp="30%", num_epochs=2, seed=5)
    by_hand = metric("quantile", 0.25, 1, total_curriculum_step="30%", difficulty_step=0.01, easy="high")
    (tmp_path / "c.json").write_text(json.dumps(short))
    assert take(build(short, 4)) == take(build(tmp_path / "c.json", 4))
    assert take(build(short, 4)) == take(build(config({"a": by_hand}, order="once", epochs=2, seed=5), 4))
    for names, options, named in (((), {}, "name of each metric"), (("a",), {"start": 10}, "write 0.1")):
        with pytest.raises(ConfigError, match=f"one_pass.*{named}"):
            one_pass(*names, **options)


def test_points_beyond_the_bounds_get_a_warning(warned):
    assert build(config({"a": lines([1, 9], [90, 20]) | {"max_difficulty": 50}}), 4).current_difficulties == {"a": 50}
    assert "points at [90]" in warned()[0]


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"high": 1e308}, "at most 9.2e"),
        ({"high": float("inf")}, "finite"),
        ({"difficulty_step": 1e-300}, "1e-12 or more"),
        ({"difficulty_step": 0}, "above 0"),
    ],
)
def test_the_advice_fits_the_number(keys, advice):
    with pytest.raises(ConfigError, match=advice):
        build(config({"a": metric(**keys)}), 4)
