"""Random sequences of batches, reports, skips, saves and loads, against a sampler that only ever takes batches."""

import pickle
import random
from itertools import islice

import pytest

from curriculum_sampler import CheckpointError, CurriculumLoader

from features import FEATURES, SIZE, build, give_feedback
from support import STRESS, batches, take, through_json

SEQUENCES = 150 if STRESS else 3


def replayed(name, history):
    sampler = build(*FEATURES[name])
    for kind, number in history:
        take(sampler, number) if kind == "take" else give_feedback(sampler, number)
    return sampler


def run_sequence(name, draw):
    history, saves, plain = [], [], build(*FEATURES[name])
    workers = int(draw.random() < 0.15)

    def opened(sampler):
        loader = CurriculumLoader(range(SIZE), sampler, num_workers=workers)
        return loader, batches(loader)

    loader, stream = opened(build(*FEATURES[name]))
    for _ in range(30):
        action = draw.choice(["take", "take", "report", "report", "skip", "save", "restart", "copy", "back", "refused"])
        count, state = draw.randint(1, 7), through_json(loader.state_dict())
        if action == "take":
            assert list(islice(stream, count)) == take(plain, count)
            history.append(("take", count))
        elif action == "report" and plain.curriculum_step:
            history.append(("report", number := draw.randrange(99)))
            for sampler in (loader.sampler, plain):
                give_feedback(sampler, number)
        elif action == "skip":
            loader.sampler.skip(count)
            take(plain, 2 * count)
            history.append(("take", 2 * count))
        elif action == "save":
            saves.append((state, history.copy()))
        elif action == "restart":
            loader, stream = opened(build(*FEATURES[name]))
            loader.load_state_dict(state)
        elif action == "copy":
            loader, stream = opened(pickle.loads(pickle.dumps(loader.sampler)))
        elif action == "back" and saves:
            state, history = (saved := draw.choice(saves))[0], saved[1].copy()
            loader.load_state_dict(state)
            plain, stream = replayed(name, history), batches(loader)
        elif action == "refused":
            with pytest.raises(CheckpointError):
                loader.load_state_dict(state | {"curriculum_step": state["curriculum_step"] + 1})
        assert loader.state_dict() == plain.state_dict(), action


@pytest.mark.parametrize("name", FEATURES)
def test_random_sequences(name):
    for seed in range(SEQUENCES):
        run_sequence(name, random.Random(f"{name} {seed}"))
