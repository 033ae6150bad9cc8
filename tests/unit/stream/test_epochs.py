"""How many epochs a run has, and which of them a loop gets."""

import pickle
from itertools import islice

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from curriculum_sampler import ConfigError, CurriculumLoader, CurriculumSampler, one_pass

from features import FEATURES, build
from support import adaptive, config, flat, make, scores, take, with_results, with_sampling_keys

TAKES_FEEDBACK = ("adaptive", "set-weights", "groups", "budget-feedback", "results")
FORESEEABLE = [
    name for name, (_, options) in FEATURES.items() if not name.startswith(TAKES_FEEDBACK) and "before" not in options
]


def one_epoch(**options):
    return CurriculumSampler(one_pass("a"), 40, 4, scores={"a": scores("a", 40)}, **options)


def test_an_epoch_past_the_given_ones_is_an_error(warned):
    sampler = one_epoch()
    assert len(list(sampler)) == 10
    for source in (sampler, CurriculumLoader(range(40), sampler)):
        with pytest.raises(ConfigError, match=r"num_epochs is 1, .*one_pass.*until_done"):
            list(source)
    longer = one_epoch(num_epochs=3)
    assert [len(list(longer)) for _ in range(3)] == [10, 10, 10]
    assert warned() == []


def test_only_the_first_iteration_after_a_load_may_be_empty(warned):
    finished, resumed = one_epoch(), one_epoch()
    list(finished)
    resumed.load_state_dict(finished.state_dict())
    assert list(resumed) == list(pickle.loads(pickle.dumps(finished))) == warned() == []
    with pytest.raises(ConfigError, match="num_epochs is 1"):
        list(resumed)


@pytest.mark.parametrize("length", [{"total_steps": 15}, {"total_tokens": 60}])
def test_past_a_total_an_iteration_is_empty(length, warned):
    sampler = CurriculumSampler(with_sampling_keys(None, **length), 40, 4, lengths=[1] * 40)
    assert [len(list(sampler)) for _ in range(4)] == [10, 5, 0, 0]
    assert warned() == []


@pytest.mark.slow
@pytest.mark.parametrize("settings", [None, {"data_sampling": {"batch_schedule": [{"from_step": 1, "batch_size": 4}]}}])
def test_no_cap_applies_unless_one_is_given(settings):
    sampler = CurriculumSampler(settings, 4, 4)
    assert [sorted(flat(sampler)) for _ in range(1100)] == [[0, 1, 2, 3]] * 1100
    assert (sampler.epoch, sampler.num_epochs, sampler.total_steps) == (1100, 1100, None)
    assert len(list(islice(sampler.until_done(), 50))) == 50


@pytest.mark.slow
@pytest.mark.parametrize("name", FORESEEABLE)
def test_until_done_gives_the_rest_of_the_run(name):
    sampler = build(*FEATURES[name])
    start = take(sampler, 5)
    assert start + list(islice(sampler.until_done(), 150)) == take(build(*FEATURES[name]), 155)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loaders_until_done_ends_with_the_run(workers):
    loader = CurriculumLoader(range(60), make(), num_workers=workers)
    assert [batch.tolist() for batch in loader.until_done()] == take(make())
    assert list(loader.until_done()) == []


def test_ends_step_marks_each_steps_last_batch():
    sampler = make(accumulation=3)
    assert not sampler.ends_step
    assert [sampler.ends_step for _ in islice(sampler, 7)] == [False, False, True, False, False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", FORESEEABLE)
def test_set_epoch_on_a_fresh_sampler_gives_that_epoch(name):
    whole, late = build(*FEATURES[name]), build(*FEATURES[name])
    first, second = list(whole), list(whole)
    late.set_epoch(1)
    assert list(late) == second != first
    assert late.state_dict() == whole.state_dict()


def test_a_loop_that_leaves_epochs_out_gets_those_that_it_names():
    whole, loader = make(epochs=7), CurriculumLoader(range(60), make(epochs=7))
    epochs = [list(whole) for _ in range(7)]
    for epoch in (3, 4, 6):
        loader.set_epoch(epoch)
        assert loader.sampler.epoch == epoch
        assert [batch.tolist() for batch in loader] == epochs[epoch]


def test_a_loop_that_breaks_its_epochs_off_loses_nothing():
    sampler, seen = make(), []
    for epoch in range(6):
        sampler.set_epoch(epoch)
        seen += islice(sampler, 8)
    assert seen == take(make())


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_loaded_state_wins_over_set_epoch(loads_first):
    first, resumed = make(), make()
    take(first, 5)
    calls = [lambda: resumed.set_epoch(2), lambda: resumed.load_state_dict(first.state_dict())]
    for call in reversed(calls) if loads_first else calls:
        call()
    assert list(resumed) == list(first)


@pytest.mark.parametrize("settings", [config({"a": adaptive()}), with_results(config())])
def test_feedback_makes_a_later_epoch_unknowable(settings):
    def new():
        return CurriculumSampler(settings, 60, 4, scores={"a": scores("a")})

    sampler = new()
    sampler.set_epoch(2)
    with pytest.raises(ConfigError, match=r"set_epoch\(2\).*feedback.*load the sampler's state"):
        list(sampler)

    first, resumed = (StatefulDataLoader(range(60), batch_sampler=new()) for _ in range(2))
    list(first)
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())  # which reaches the sampler only at the first iteration
    resumed.batch_sampler.set_epoch(1)
    assert next(iter(resumed)).tolist() == next(batches).tolist()
