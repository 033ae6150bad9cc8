"""Where a config's marks fall in one run. A mark is a step, or a share of the run such as "40%"."""

from typing import NamedTuple

from curriculum_sampler.support.limits import MAX_STEPS


class Timeline(NamedTuple):
    run_steps: int = MAX_STEPS  # an endless run, until its length is known
    shift: int = 0  # the steps by which a change of batch size has moved the shares
