"""Get the exact data order back for a DeepSpeed checkpoint, by replaying its run from the seed."""

import argparse
import json

from curriculum_sampler.cli.common import add_size_flags, sizes
from curriculum_sampler.report.recovery import recover
from curriculum_sampler.report.table import cell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint folder or a saved sampler state")
    parser.add_argument("--config", required=True, help="the config that the run used")
    parser.add_argument("--output", required=True, metavar="FILE", help="gets the state as JSON, for load_state_dict")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    add_size_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    state = recover(
        arguments.checkpoint, arguments.config, arguments.output, overwrite=arguments.overwrite, **sizes(arguments)
    )
    step = state["curriculum_step"]
    if arguments.json:
        print(json.dumps({"output": arguments.output, "step": step, "difficulties": state["current_difficulties"]}))
    else:
        output = cell(arguments.output)
        print(f"The replay agrees with the checkpoint at step {step}. Wrote {output} for load_state_dict.")
    return 0
