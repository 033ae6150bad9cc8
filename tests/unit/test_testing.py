import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from curriculum_sampler import ConfigError, CurriculumLoader
from curriculum_sampler.checkpoint.envelope import encode
from curriculum_sampler.testing import assert_resumes

from support import make, python, take

DATA = list(range(60))


@dataclass
class Batch:
    ids: torch.Tensor
    extras: dict


def collate(ids):
    extras = {"nan": [float("nan")], "gaps": np.array([np.nan, 1]), "texts": list(map(str, ids)), "none": None}
    return Batch(torch.tensor(ids).bfloat16(), extras | {"noise": random.random()})


def test_it_returns_the_run_of_a_sampler():
    assert assert_resumes(make, 20) == take(make(), 20)


@pytest.mark.slow
def test_a_random_collator_passes_only_with_seeded_batches():
    assert len(assert_resumes(lambda: CurriculumLoader(DATA, make(), collate_fn=collate), 18)) == 18
    with pytest.raises(AssertionError, match=r"after 0 batches, batch 1.*\['extras'\]\['noise'\].*global generators"):
        assert_resumes(lambda: CurriculumLoader(DATA, make(), collate_fn=collate, seed_batches=False), 18)


def test_a_collator_with_a_state_of_its_own_is_caught():
    def make_loader():
        counter = iter(range(99))
        return CurriculumLoader(DATA, make(), collate_fn=lambda ids: (ids, next(counter) // 3))

    with pytest.raises(AssertionError, match=r"after 1 batches, batch 4 .*the batch\[1\] is 0, not 1"):
        assert_resumes(make_loader, 6)


class Prefetching(DataLoader):
    def state_dict(self):
        return encode(self.batch_sampler.cursor.position)

    def load_state_dict(self, state):
        self.batch_sampler.load_state_dict(state)


@pytest.mark.slow
def test_a_loader_that_saves_what_its_workers_read_is_caught():
    with pytest.raises(AssertionError, match="after 1 batches, batch 2 differs"):
        assert_resumes(lambda: Prefetching(DATA, batch_sampler=make(), num_workers=1), 4)


def test_a_check_that_would_show_nothing_fails():
    one = make()
    for make_loader, count, message in (
        (lambda: CurriculumLoader([0] * 60, make()), 5, "shows nothing"),
        (lambda: one, 5, "same loader twice"),
        (make, 49, "ends after 48"),
    ):
        with pytest.raises(AssertionError, match=message):
            assert_resumes(make_loader, count)
    with pytest.raises(ConfigError, match="batches is 1"):
        assert_resumes(make, 1)


@pytest.mark.slow
def test_it_needs_no_torch_and_survives_optimisation():
    code = """import sys, support, curriculum_sampler.testing as t
try:
    t.assert_resumes(support.make, 99)
except AssertionError:
    print("torch" in sys.modules)"""
    assert python("-O", "-c", code).stdout == "False\n"
