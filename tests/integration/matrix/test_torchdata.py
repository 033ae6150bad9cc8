"""The options of torchdata's StatefulDataLoader. The rows run in a process of their own."""

import pickle

import torch

from curriculum_sampler import CurriculumLoader
from curriculum_sampler.testing import assert_resumes

from matrix import BUDGET, MIXED, PACED, RAMP, Matrix, paced, sampler_of, stream
from support import reward_at, with_delay, with_results

MATRIX = Matrix("torchdata", "torchdata")
row = MATRIX.row
SIZE = 24


def make(place="batch_sampler", **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    sampler = sampler_of(RAMP, SIZE, 4, 2, num_epochs=2)
    return StatefulDataLoader(torch.arange(SIZE), **{place: sampler}, **options), sampler


def exact(**options):
    run = assert_resumes(lambda: make(**options)[0], 9)
    assert [batch.tolist() for batch in run] == stream(RAMP, SIZE, 9, 4, 2)


@row("`num_workers`, `persistent_workers`")
def workers_do_not_move_the_saved_position():
    exact(num_workers=2, persistent_workers=True)


@row("`snapshot_every_n_steps`")
def a_state_between_snapshots_resumes():
    exact(num_workers=1, snapshot_every_n_steps=4)


@row("`sampler=` with `batch_size=None`")
def whole_batches_as_indices_resume():
    exact(place="sampler", batch_size=None, num_workers=1)


@row("`sampler=` with a `batch_size`", refused="batch_sampler=")
def batching_twice_is_refused():
    """Use `batch_sampler=`."""
    exact(place="sampler", batch_size=2)


@row("`in_order=False`", refused="in_order")
def delivery_out_of_order_is_refused():
    """The order would depend on the workers' speed."""
    exact(num_workers=2, in_order=False)


@row("`dynamic_batching`")
def a_budget_resumes_with_the_same_batches():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def new():
        return StatefulDataLoader(range(40), batch_sampler=sampler_of(BUDGET, 40, None, 2), num_workers=1)

    assert [batch.tolist() for batch in assert_resumes(new, 7)] == stream(BUDGET, 40, 7, None, 2, num_epochs=1)


@row("a `mixture`")
def a_mixture_resumes_with_the_same_batches():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def new():
        return StatefulDataLoader(range(40), batch_sampler=sampler_of(MIXED, 40, 2, 2), num_workers=1)

    assert [batch.tolist() for batch in assert_resumes(new, 9)] == stream(MIXED, 40, 9, 2, 2)


def with_feedback(delay, workers=2, state=None, is_ours=False, **options):
    """The batches to the end of the second epoch, and the state after each."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    sampler, run, states = sampler_of(with_delay(PACED, delay), 40, 4, 2, num_epochs=2), [], []
    loader = StatefulDataLoader(range(40), batch_sampler=sampler, num_workers=workers, **options)
    loader = CurriculumLoader(range(40), sampler) if is_ours else loader
    if state is not None:
        loader.load_state_dict(pickle.loads(state))
    while sampler.epoch < 2:
        for batch in loader:
            run.append(batch.tolist())
            sampler.report({"a": reward_at(sum(run[-1]))})
            states.append(pickle.dumps(loader.state_dict()))
    return run, states


@row("feedback, with a `feedback_delay` that covers the workers' look-ahead")
def a_state_holds_the_reports_that_came_late():
    """Its state holds the reports that came since it read the batch."""
    (run, states), (alone, _) = with_feedback(3), with_feedback(3, 0)
    assert run == alone != paced(40, 20, 4, 2, settings=with_delay(PACED, 3))
    for done, state in enumerate(states[:-1], 1):
        assert with_feedback(3, state=state)[0] == with_feedback(3, state=state, is_ours=True)[0] == run[done:]


@row("`sample_results`, with a `feedback_delay` that covers the workers' look-ahead")
def a_state_holds_the_results_that_came_late():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def learn(workers, state=None):
        sampler = sampler_of(with_delay(with_results(RAMP), 3), 40, 4, 2, num_epochs=3)
        loader = StatefulDataLoader(range(40), batch_sampler=sampler, num_workers=workers)
        if state is not None:
            loader.load_state_dict(pickle.loads(state))
        run = []
        states = []
        while sampler.epoch < 3:
            for batch in loader:
                run.append(batch.tolist())
                sampler.report_samples(batch, batch % 3 / 2)
                states.append(pickle.dumps(loader.state_dict()))
        return run, states

    run, states = learn(2)
    assert run == learn(0)[0] != stream(with_delay(with_results(RAMP), 3), 40, 30, 4, 2)
    for done in (3, 10, 16):
        assert learn(2, states[done - 1])[0] == run[done:]


@row(
    "feedback, with a `feedback_delay` that the workers read past",
    refused="StatefulDataLoader.*4 batches.*feedback_delay to 3",
)
def a_delay_below_the_lookahead_is_refused():
    with_feedback(2)


@row("feedback, with `snapshot_every_n_steps`", refused="snapshot_every_n_steps")
def feedback_between_snapshots_is_refused():
    with_feedback(9, snapshot_every_n_steps=2)


@row("a save on an epoch's last batch, in a loop by `sampler.epoch`", restarts=True)
def a_save_at_an_epochs_end_loses_no_epoch(restarted):
    for workers in (0, 2):
        (loader, sampler), seen = make(num_workers=workers), []
        if restarted:
            loader.load_state_dict(torch.load(f"{workers}.pt"))
        while sampler.epoch < sampler.num_epochs:
            for batch in loader:
                seen.append(batch.tolist())
                if len(seen) == len(loader) and not restarted:
                    torch.save(loader.state_dict(), f"{workers}.pt")
        assert seen == stream(RAMP, SIZE, 12, 4, 2)[6 * restarted :]


test_row = MATRIX.test(__file__)
