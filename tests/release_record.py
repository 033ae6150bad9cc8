"""What a release promises: its names, signatures, flags and pickles.

To record a release, run this file with that release first on the path, in a new folder under fixtures.
"""

import argparse
import importlib
import inspect
import json
import pickle
import re
from pathlib import Path
from unittest import mock

import torch

import curriculum_sampler
from curriculum_sampler import CurriculumLoader, CurriculumSampler, cli, sorted_pass, truncate
from curriculum_sampler.integrations.deepspeed_sampler import DeepSpeedDataSampler

from support import ROOT, TWO, config, make, metric, paths, scores, take, with_results, with_sampling_keys

ADAPTERS = {
    "accelerate": ["prepare"],
    "dcp": ["load"],
    "deepspeed": ["initialize", "attach", "DeepSpeedDataSampler"],
    "lightning": ["CurriculumCallback"],
    "transformers": ["CurriculumTrainer", "CurriculumTrainerMixin"],
    "trl": [
        "CurriculumGroupsMixin",
        *(f"Curriculum{name}Trainer" for name in ("SFT", "DPO", "Reward", "GRPO", "RLOO", "Distillation")),
    ],
}
# Members that serve the adapters, and may change.
FOR_ADAPTERS = (
    "bind",
    "spans_of",
    "document_of",
    "following",
    "note_delivery",
    "iteration",
    "across_epochs",
    "whole_run",
)
# Pickles open their index by its whole path. This stands for the folder of the format-1 fixtures.
FOLDER_MARK = b"FORMAT-1"
TOKENS = torch.arange(60)[:, None].repeat(1, 120)


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in listed]


def words_of_the_manual():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    return {word for page in pages if page.stem != "architecture" for word in re.findall(r"\w+", page.read_text())}


def members(cls):
    """What our own classes give this one, as far as the manual names it: the parameters of a method, or None."""
    own = {name for base in cls.__mro__ if base.__module__.startswith("curriculum_sampler") for name in vars(base)}
    named = words_of_the_manual() - set(FOR_ADAPTERS)
    shown = own & (named | {"__init__", "__iter__", "__next__", "__len__"})
    return {name: parameters(value) if inspect.isfunction(value := getattr(cls, name)) else None for name in shown}


def resolve(dotted):
    module, _, name = dotted.rpartition(".")
    return getattr(importlib.import_module(module), name)


def public_names():
    names = ["curriculum_sampler.testing.assert_resumes"]
    names += [f"curriculum_sampler.{name}" for name in curriculum_sampler.__all__]
    names += [f"curriculum_sampler.integrations.{module}.{name}" for module in ADAPTERS for name in ADAPTERS[module]]
    values = {name: resolve(name) for name in names}
    return {name: members(value) if inspect.isclass(value) else parameters(value) for name, value in values.items()}


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=InterruptedError) as parse:
        try:
            cli.main([])
        except InterruptedError:
            (top, _) = parse.call_args.args
    commands = {"": top, **top._subparsers._group_actions[0].choices}
    return {
        name: {
            " ".join(action.option_strings) or action.dest: {
                "nargs": action.nargs,
                "required": action.required,
                "default": repr(action.default),
                "choices": list(action.choices or ()),
            }
            for action in parser._actions
        }
        for name, parser in commands.items()
    }


def falling_ramp(step):
    return 100 - step % 7 * 10


def to_pickle(folder):
    on_files = {name: each | paths(folder / "index", name) for name, each in TWO.items()}
    for order in ("keyed", "deepspeed"):
        yield f"sampler, {order}", make("two falling", rank=1, world_size=2, order=order)
        yield f"files, {order}", CurriculumSampler(config(on_files, order=order, epochs=1), 1500, 16, 2)
        yield f"loader, {order}", CurriculumLoader(TOKENS[:, 0].tolist(), make(order=order), seed_batches=True)
        custom = make({"a": metric(schedule="custom")}, order=order)
        custom.set_custom_curriculum_learning_schedule({"a": importlib.import_module("release_record").falling_ramp})
        yield f"custom, {order}", custom
        section = config(order=order)["data_efficiency"]
        stand_in = DeepSpeedDataSampler(section, 60, 4, 0, 1, None, 2, 0, scores={"a": scores("a")})
        stand_in.get_next_global_batch()
        yield f"stand-in, {order}", stand_in
    yield "plain", CurriculumSampler(None, 61, 4, 2, seed=7, num_epochs=2, drop_last=True, strict=False)
    yield "truncating", CurriculumLoader(list(TOKENS.numpy()), make(epochs=1), post_process=truncate("a"))
    yield "sorted", CurriculumSampler(sorted_pass("a"), 60, 4, 2, scores={"a": scores("a")})
    yield "results", CurriculumSampler(with_results(), 60, 4, 2, num_epochs=2)
    in_tokens = with_sampling_keys(None, total_tokens="4K", batch_schedule="0:4 1K:8")
    yield "tokens", CurriculumSampler(in_tokens, 60, 4, 2, lengths=scores("lengths"))


def summary(source):
    """Each batch to the end of the run. Of rows of tokens, the first and the count."""
    return [[[row[0], len(row)] if isinstance(row, list) else row for row in batch] for batch in take(source)]


if __name__ == "__main__":
    format_1 = Path(__file__).absolute().parent / "fixtures" / "format-1"
    rest = {}
    for title, source in to_pickle(format_1):
        take(source, 5)
        # Protocol 0 has no length before a text, so a path in it can be replaced.
        data = pickle.dumps(source, 0 if title.startswith("files") else pickle.DEFAULT_PROTOCOL)
        Path(f"{title.replace(', ', '-')}.pickle").write_bytes(data.replace(bytes(format_1), FOLDER_MARK))
        rest[title.replace(", ", "-")] = summary(source)
    for file, content in (("names", public_names()), ("flags", flags()), ("batches", rest)):
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(content[key], sort_keys=True)}" for key in sorted(content))
        Path(f"{file}.json").write_text(f"{{\n{lines}\n}}\n")
