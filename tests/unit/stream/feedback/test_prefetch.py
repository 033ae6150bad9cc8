"""A plain DataLoader's workers read ahead. The sampler answers for the batch that training has got."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader

from curriculum_sampler import ConfigError

from support import make, take


def rows(batches):
    return [batch.tolist() for batch in batches]


def figures(sampler):
    return sampler.curriculum_step, sampler.epoch, sampler.consumed_samples, sampler.current_difficulties


@pytest.mark.slow
@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.parametrize("kind", ["plain", "value", "mixture, once"])
def test_the_state_is_that_of_the_batch_in_training(kind, is_persistent):
    sampler, alone = make(kind, epochs=2), make(kind, epochs=2)
    loader = DataLoader(range(60), batch_sampler=sampler, num_workers=2, persistent_workers=is_persistent)
    for _ in range(2):
        for batch in loader:
            assert [batch.tolist()] == take(alone, 1)
            assert (sampler.state_dict(), figures(sampler)) == (alone.state_dict(), figures(alone))
    assert sampler.state_dict() == alone.state_dict()


def test_a_loop_that_is_broken_off_loses_no_batch():
    sampler = make()
    loader = DataLoader(range(60), batch_sampler=sampler, num_workers=2)
    run = take(make())
    assert rows(islice(loader, 3)) + rows(islice(loader, 11)) == run[:14]
    sampler.skip(2)
    assert rows(islice(loader, 2)) == run[18:20]


class Wrapper:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        yield from self.sampler


@pytest.mark.parametrize("hides", ["wrapper", "in_order"])
def test_where_that_batch_is_hidden_a_save_inside_the_epoch_is_refused(hides):
    sampler, alone = make(), make()
    given = {"batch_sampler": Wrapper(sampler)} if hides == "wrapper" else {"batch_sampler": sampler, "in_order": False}
    batches = iter(DataLoader(range(60), num_workers=2, **given))
    for _ in range(len(sampler) - 1):
        next(batches)
        with pytest.raises(ConfigError, match="does not show which batch.*CurriculumLoader"):
            sampler.state_dict()
    list(batches)
    list(alone)
    assert sampler.state_dict() == alone.state_dict()
