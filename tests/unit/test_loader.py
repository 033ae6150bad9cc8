import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from curriculum_sampler import ConfigError, CurriculumError, CurriculumLoader
from curriculum_sampler.testing import assert_resumes

from support import flat, global_generators, make, metric, stages, take

DATA = list(range(60))
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
SPAWN = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}


@pytest.mark.slow
@pytest.mark.parametrize("options", [*WORKERS, SPAWN], ids=str)
def test_state_is_that_of_the_delivered_batch(options):
    run, before = take(make()), global_generators()
    loader, alone = CurriculumLoader(DATA, make(), **options), make()
    states = []
    for count in (5, 11, 1, 20):  # each take is a `break`
        assert take(loader, count) == take(alone, count)
        assert loader.state_dict() == alone.state_dict()
        states.append(loader.state_dict())
    for state in states:
        iterator = iter(loader)
        loader.load_state_dict(state)
        cut = state["consumed_samples"] // 4
        assert [next(iterator).tolist(), *take(loader)] == run[cut:] != run[: len(run) - cut]
        loader.load_state_dict(states[0])
    assert global_generators() == before


@pytest.mark.slow
@pytest.mark.parametrize("order", ["keyed", "deepspeed"])
def test_it_resumes_at_every_batch_under_workers(order):
    run = assert_resumes(lambda: CurriculumLoader(DATA, make("two falling", order=order), num_workers=2), 18)
    assert [batch.tolist() for batch in run] == take(make("two falling", order=order), 18)


@pytest.mark.slow
@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_prefetched_batches_are_dropped_when_the_sampler_moves(options):
    run, loader = take(make()), CurriculumLoader(DATA, make(), **options)
    start, one, two = loader.state_dict(), iter(loader), iter(loader)
    assert [next(each).tolist() for each in (one, two, one, one)] == run[:4]
    loader.sampler.skip(2)
    assert next(one).tolist() == run[8]
    loader.load_state_dict(start)
    assert [batch.tolist() for batch in one] == run[:16]


def test_a_schedule_set_later_reaches_prefetched_steps():
    loader = CurriculumLoader(DATA, make({"a": metric(schedule="custom")}, accumulation=1), num_workers=2)
    iterator = iter(loader)
    for threshold in (90, 20):
        loader.sampler.set_custom_curriculum_learning_schedule({"a": lambda step, value=threshold: value})
        next(iterator)
        assert loader.sampler.current_difficulties == {"a": threshold}


@pytest.mark.slow
def test_post_process_gets_the_state_of_its_own_batch():
    alone = make()
    loader = CurriculumLoader(DATA, make(), num_workers=2, post_process=lambda b, s: (b.tolist(), s, os.getpid()))
    assert list(loader) == [(batch, alone.state_dict(), os.getpid()) for batch in alone]


class Augmented:
    def __len__(self):
        return 60

    def __getitem__(self, sample):
        return torch.tensor([sample, random.random(), np.random.rand(), torch.rand(())])


def noisy_collate(samples):
    return torch.stack(samples) + torch.rand(())


@pytest.mark.slow
def test_seeded_batches_resume_with_their_augmentations():
    def loader(**options):
        return CurriculumLoader(Augmented(), make(), seed_batches=True, collate_fn=noisy_collate, **options)

    before, first = global_generators(), loader()
    start = take(first, 7)
    state, rest = first.state_dict(), take(first)
    for options in WORKERS:
        second = loader(**options)
        second.load_state_dict(state)
        assert take(second) == rest
    assert_resumes(loader, 18)
    assert len({batch[0][1] for batch in start + rest}) == 48
    assert global_generators() == before


class Fragile:
    def __init__(self, flag, bad_batch, die):
        self.flag, self.bad_batch, self.die = flag, bad_batch, die

    def __len__(self):
        return 60

    def __getitem__(self, sample):
        return sample

    def __getitems__(self, ids):
        if ids == self.bad_batch and self.flag.exists():
            if self.die:
                while not self.flag.read_text():  # a dead worker's earlier batches can no longer be fetched
                    time.sleep(0.01)
                os._exit(1)
            raise OSError("unreadable sample")
        return ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "die"), [(each, False) for each in WORKERS] + [(WORKERS[1], True), (WORKERS[2], True)]
)
def test_a_failing_worker_loses_no_batch(tmp_path, options, die):
    run, flag, delivered = take(make()), tmp_path / "broken", []
    flag.touch()
    loader, alone = CurriculumLoader(Fragile(flag, run[6], die), make(), **options), make()
    with pytest.raises((OSError, RuntimeError), match="unreadable|exited unexpectedly"):
        for batch in loader:
            delivered.append(batch.tolist())
            if len(delivered) == 6:
                flag.write_text("now")
    assert delivered == take(alone, 6)
    assert loader.state_dict() == alone.state_dict()
    flag.unlink()
    assert delivered + take(loader) == run


def test_an_error_of_a_later_step_waits_its_turn():
    loader = CurriculumLoader(DATA, make({"a": stages([50, 0], [2])}), num_workers=2)
    iterator = iter(loader)
    assert len([next(iterator) for _ in range(4)]) == 4
    with pytest.raises(ConfigError, match="empty at step 3"):
        next(iterator)


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"shuffle": True}, {"in_order": False}, {"drop_last": True}])
def test_keywords_that_would_change_the_order_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        CurriculumLoader(DATA, make(), **options)


def test_the_dataset_must_be_the_samplers():
    with pytest.raises(ConfigError, match="59 samples.*60"):
        CurriculumLoader(DATA[1:], make())


def stops_at(ids):
    def callback(batch, state=None):
        return next(iter(())) if list(batch) == ids else batch

    return callback


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["post_process", "collate_fn", "dataset"])
def test_a_stop_iteration_in_a_callback_does_not_end_the_epoch(name, workers):
    run, delivered = take(make()), []
    callback = stops_at(run[3])

    class Stopping(list):
        __getitems__ = staticmethod(callback)

    dataset, options = (Stopping(DATA), {}) if name == "dataset" else (DATA, {name: callback})
    loader = CurriculumLoader(dataset, make(), num_workers=workers, **options)
    with pytest.raises(CurriculumError, match=f"{name}.* raised StopIteration"):
        delivered.extend(map(list, loader))
    assert delivered == run[:3]
    assert take(loader.sampler) == run[3:]


def test_a_stop_iteration_in_a_workers_start():
    with pytest.raises(CurriculumError, match="worker_init_fn raised StopIteration"):
        list(CurriculumLoader(DATA, make(), num_workers=1, worker_init_fn=lambda _: next(iter(()))))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_batching_the_batches_is_refused(kind):
    for options in ({}, {"batch_size": 4}):
        with pytest.raises(ConfigError, match="batch_sampler="):
            list(kind(DATA, sampler=make(), **options))
    whole_batches = kind(torch.arange(60), sampler=make(), batch_size=None)
    assert [batch.tolist() for batch in whole_batches] == list(make())


def test_batching_its_single_ids_is_sound():
    one_by_one = (sample for _ in range(1) for batch in make() for sample in batch)
    assert flat(BatchSampler(one_by_one, 5, False)) == flat(make())


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "seed_batches": True}], ids=str)
def test_a_default_device_other_than_the_cpu(options):
    """As under `torch.set_default_device("cuda")`, which no CPU generator can draw for."""
    with torch.device("meta"):
        assert take(CurriculumLoader(DATA, make(), collate_fn=list, **options), 3) == take(make(), 3)


class Jittered:
    shift = 0

    def __len__(self):
        return 60

    def __getitem__(self, sample):
        return sample + self.shift + torch.rand(()).item() / 2


def shift_dataset(_):
    torch.utils.data.get_worker_info().dataset.shift = 100


@pytest.mark.slow
def test_augmentations_resume_by_default_and_a_worker_sees_its_own_dataset():
    def loader(workers):
        return CurriculumLoader(Jittered(), make(), num_workers=workers, worker_init_fn=shift_dataset)

    first, resumed = loader(2), loader(1)
    start = take(first, 5)
    resumed.load_state_dict(first.state_dict())
    assert take(resumed, 15) == take(first, 15) != take(loader(2), 15)
    assert [[int(value) - 100 for value in batch] for batch in start] == take(make(), 5)
