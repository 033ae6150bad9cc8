"""What the cursor may count on, from every batcher."""

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler
from curriculum_sampler.batching.batcher import Batcher

from support import (
    MIXTURE,
    ROOT,
    config,
    scores,
    through_json,
    with_budget,
    with_mixture,
    with_sampling_keys,
    with_short_steps,
)

SIZE = 150
LENGTHS = scores("lengths", SIZE)
# A config, and the sampler's keywords.
BATCHERS = {
    "fixed": (config(), {}),
    "fixed, mixed": (with_mixture(config(), **MIXTURE), {"sources": {"x": 100, "y": 50}}),
    "short": (with_short_steps(config(order="once")), {}),
    "groups": (config(), {"num_generations": 2}),
    "budget": (with_budget(cost="packed", max_tokens=300), {}),
    "budget, steered": (with_budget(config(), 300), {}),
    "scheduled": (with_sampling_keys(config(), batch_schedule="0:4 2K:8 6K:16"), {}),
    "scheduled, short": (with_sampling_keys(config(order="once"), batch_schedule="0:8 4K:16", last_step="short"), {}),
    "scheduled, budget": (with_sampling_keys(with_budget(config(), 300), batch_schedule="0:1 3K:2"), {}),
}
STEPS = 25


def cursor_of(name, rank=0, world_size=1):
    settings, options = BATCHERS[name]
    options = {"scores": {"a": scores("a", SIZE)}, "lengths": LENGTHS, "num_epochs": 9, **options}
    has_groups = "num_generations" in options
    micro, accumulation = (8 // world_size, 2) if has_groups else (4, 4 // world_size)
    return CurriculumSampler(settings, SIZE, micro, accumulation, rank, world_size, **options).cursor


def walk(cursor, position, batches):
    """Each micro-batch, and the position after it."""
    for _ in range(batches):
        ids, position = cursor.peek(position)
        yield ids, position


def steps_of(cursor):
    position = cursor.position
    for _ in range(STEPS):
        batches, position = cursor.peek_step(position)
        yield batches, position


def samples_of(name, batches):
    """Those that count as consumed: a step of groups has each prompt in several rows and batches."""
    return batches[0][::2] if name == "groups" else [sample for batch in batches for sample in batch]


def test_the_cases_reach_every_batcher():
    sources = (ROOT / "curriculum_sampler" / "stream" / "batchers").rglob("*.py")
    defined = sum(path.read_text().count("    def hand_out(") for path in sources) - 1  # less the protocol
    assert len({type(cursor_of(name).position.batcher) for name in BATCHERS}) == defined


@pytest.mark.parametrize("name", BATCHERS)
def test_a_batcher_has_every_member_of_the_protocol(name):
    batcher = cursor_of(name).position.batcher
    assert [member for member in vars(Batcher) if not member.startswith("_") and not hasattr(batcher, member)] == []


@pytest.mark.parametrize("name", BATCHERS)
def test_the_counts_are_those_of_the_batches(name):
    consumed = []
    for batches, position in steps_of(cursor_of(name)):
        samples = samples_of(name, batches)
        consumed += samples
        counts = position.batcher.counts
        assert all(batches)
        assert (counts.samples_in_step, counts.tokens_in_step) == (len(samples), LENGTHS[samples].sum())
        assert (counts.consumed_samples, counts.consumed_tokens) == (len(consumed), LENGTHS[consumed].sum())
        assert counts.steps_into_run == position.step
        if not name.startswith("scheduled"):  # whose epochs differ in length
            assert position.batcher.epoch == position.step // counts.steps_per_epoch
            assert counts.steps_left_in_epoch == counts.steps_per_epoch - position.step % counts.steps_per_epoch


@pytest.mark.parametrize("name", BATCHERS)
def test_the_counts_follow_each_micro_batch(name):
    cursor = cursor_of(name)
    accumulation = cursor.shape.accumulation
    epoch_starts = {0: 0}
    for done, (_, position) in enumerate(walk(cursor, cursor.position, STEPS * accumulation), 1):
        counts = position.batcher.counts
        epoch_start = epoch_starts.setdefault(position.batcher.epoch, done)
        assert counts.batches_left_in_step == -done % accumulation
        assert bool(position.batcher.in_step) == bool(counts.batches_left_in_step)
        assert counts.batches_done_in_epoch == done - epoch_start


@pytest.mark.parametrize("name", BATCHERS)
def test_two_ranks_split_the_step_of_one(name):
    alone, first, second = (steps_of(cursor_of(name, *place)) for place in ((0, 1), (0, 2), (1, 2)))
    for (whole, position), (own, own_position), (other, _) in zip(alone, first, second, strict=True):
        in_turn = [batch for pair in zip(own, other, strict=True) for batch in pair]
        assert np.concatenate(in_turn).tolist() == np.concatenate(whole).tolist()
        assert own_position.batcher.encode() == position.batcher.encode()


@pytest.mark.parametrize("name", BATCHERS)
def test_a_decoded_batcher_goes_on_with_the_same_batches(name):
    cursor = cursor_of(name)
    fresh = cursor.position.batcher
    whole = list(walk(cursor, cursor.position, 50))
    for cut in (1, 2, 7, 39, 40):
        _, position = whole[cut - 1]
        saved = through_json(position.batcher.encode())
        batcher = fresh.decode(saved, position.source, cursor.curriculum.messenger, strict=True)
        assert batcher.counts == position.batcher.counts
        resumed = walk(cursor, position._replace(batcher=batcher), 50 - cut)
        assert [ids for ids, _ in resumed] == [ids for ids, _ in whole[cut:]]


@pytest.mark.parametrize("name", BATCHERS)
def test_a_skip_ends_where_the_batches_do(name):
    cursor = cursor_of(name)
    *_, (_, drawn) = steps_of(cursor)
    assert cursor.skipped(cursor.position, STEPS * cursor.shape.accumulation).encode() == drawn.encode()
