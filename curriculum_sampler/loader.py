"""A loader whose state is that of the last batch delivered, however far its workers have read ahead."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

from curriculum_sampler.errors import ConfigError, needing, show, stop_iteration_error

with needing("torch", "CurriculumLoader"):
    import torch
    from torch.utils.data import DataLoader, default_collate

from curriculum_sampler.index.scored_windows import WindowsIdentity
from curriculum_sampler.lengths import noting_cuts, truncation_of
from curriculum_sampler.plans.truncation import Truncation
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.stream.iteration import SamplerIterator
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.callers import refuse_accelerators_prepare
from curriculum_sampler.support.dataset import Joined, dataset_size
from curriculum_sampler.support.seeding import SeededBatches, as_is, init_worker, seed_for
from curriculum_sampler.windows.samples import TokenSamples

PostProcess: TypeAlias = Callable[[Any, dict[str, Any]], Any]

_BATCHES_PER_WORKER = 2  # that it may read ahead under feedback

# DataLoader keywords that would change the batches, with the value that does no harm.
_DECIDED_BY_SAMPLER = {
    "batch_size": None,
    "shuffle": False,
    "batch_sampler": None,
    "drop_last": False,
    "in_order": True,
}


class CurriculumLoader:
    """Batches of `dataset` in the order of `sampler`. Takes DataLoader's keywords.

    It wraps a DataLoader instead of being one, since frameworks rebuild DataLoaders and shard them again.

    Args:
        dataset: A map-style one. For a mixture, also a dict with each source's own.
        post_process: `(batch, state) -> batch`, run in this process with the sampler state of that very batch.
        seed_batches: Seed `random`, NumPy and torch for each batch while it is read and collated, so that random
            augmentations resume exactly.
    """

    was_measured = False  # whether anyone has asked for its length, which tells an adapter how a schedule was sized

    def __init__(
        self,
        dataset: Any,
        sampler: CurriculumSampler,
        *,
        post_process: PostProcess | None = None,
        seed_batches: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(sampler, CurriculumSampler):
            raise ConfigError(f"sampler is {show(sampler)}.", "Give a CurriculumSampler.")
        dataset = _joined(dataset, sampler)
        size = dataset_size(dataset)
        if size != sampler.num_samples:
            raise ConfigError(
                f"The dataset has {size} samples, but the sampler is for {sampler.num_samples}.", "Pass len(dataset)."
            )
        for key, harmless in _DECIDED_BY_SAMPLER.items():
            value = options.pop(key, None)
            if value not in (None, harmless):
                raise ConfigError(f"{key} is {show(value)}, but the sampler decides the batches.", "Leave it out here.")
        sampler.following.follow_dataset(dataset)
        sampling = sampler.cursor.curriculum.settings.sampling
        self.dataset = dataset
        self.sampler = sampler
        self.post_process = post_process
        self._seed_batches = seed_batches
        self._options = {"num_workers": sampling.num_workers, "pin_memory": sampling.pin_memory, **options}
        self._prefetcher: _Prefetcher | None = _Prefetcher(self)  # made now, so that a bad keyword fails now

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`accelerator.prepare` only asks what an object is, and passes over one that it does not know."""
        refuse_accelerators_prepare()
        return type(self)

    @property
    def post_process(self) -> PostProcess | None:
        hook: PostProcess | None = vars(self)["post_process"]  # the name under which pickles hold it
        return hook

    @post_process.setter
    def post_process(self, hook: PostProcess | None) -> None:
        had_hook = vars(self).get("post_process") is not None
        vars(self)["post_process"] = hook
        if hook is not None or had_hook:
            self._tell_sampler_of_cuts()

    def _tell_sampler_of_cuts(self) -> None:
        """Tell the sampler what `post_process` cuts.

        Under a user's own function, it keeps what its config or state says.
        """
        truncation = truncation_of(self.post_process)
        lengths = self.sampler.cursor.curriculum.data.lengths
        if truncation is None and self.post_process is not None:
            return
        if truncation is not None and truncation.is_reshaped and not (lengths and lengths.are_all_equal):
            truncation = None
        self.sampler.following.follow_truncation(truncation)

    def __len__(self) -> int:
        self.was_measured = True
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.sampler.following.follow_dataset(self.dataset)  # a copy has lost it
        self._tell_sampler_of_cuts()  # a checkpoint may have come with others
        return _LoaderIterator(self)

    def until_done(self) -> Iterator[Any]:
        """Iterate over the rest of the run, across epochs. A run that was given no length has no end."""
        return self.sampler.across_epochs(self)

    def set_epoch(self, epoch: int) -> None:
        """The sampler's `set_epoch`."""
        self.sampler.set_epoch(epoch)

    def report(self, values: Mapping[str, Any], step: int | None = None, group: Any = None) -> None:
        """The sampler's `report`."""
        self.sampler.report(values, step, group)

    def set_weights(self, weights: Mapping[Any, Any], step: int | None = None, group: Any = None) -> None:
        """The sampler's `set_weights`."""
        self.sampler.set_weights(weights, step, group)

    def report_samples(self, ids: Any, values: Any, step: int | None = None, group: Any = None) -> None:
        """The sampler's `report_samples`."""
        self.sampler.report_samples(ids, values, step, group)

    def exclude(self, ids: Any, step: int | None = None, group: Any = None) -> None:
        """The sampler's `exclude`."""
        self.sampler.exclude(ids, step, group)

    @property
    def samples_by_result(self) -> dict[str, int]:
        """The sampler's `samples_by_result`."""
        return self.sampler.samples_by_result

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered, whatever the workers have read ahead."""
        return self.sampler.state_dict()

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        strict: bool | None = None,
        *,
        recover: bool | None = None,
        allow_changes: Collection[str] | None = None,
    ) -> None:
        """The sampler's `load_state_dict`. Batches that the workers had read ahead are dropped."""
        self.sampler.load_state_dict(state_dict, strict, recover=recover, allow_changes=allow_changes)

    def next_request(self, position: Position) -> tuple[list[Any], Position]:
        """Give adapters what one batch asks of `readable`, and the position after it."""
        return position.advanced()

    @property
    def readable(self) -> Any:
        """Give adapters the dataset as the workers read it."""
        return self.dataset

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prefetcher": None}


def _joined(datasets: Any, sampler: CurriculumSampler) -> Any:
    """Join a dict of datasets. A dict with a key per sample is a dataset itself, and stays as it is."""
    layout = sampler.cursor.curriculum.data.layout
    if not isinstance(datasets, Mapping) or (len(datasets) == sampler.num_samples and 0 in datasets):
        return datasets
    if layout is None:
        if len(datasets) == sampler.num_samples:
            return datasets
        raise ConfigError(
            f"The dataset is a dict of {show(list(datasets))}, but the sampler has {sampler.num_samples} samples and "
            "no sources.",
            "For a mixture, give the sampler this dict as sources=.",
        )
    parts = {layout.number_of(name, "The dict of datasets"): each for name, each in datasets.items()}
    for number, name in enumerate(layout.names):
        size = dataset_size(parts.setdefault(number, ()))
        if size != layout.listed[name]:
            raise ConfigError(
                f"The dict of datasets has {size:,} samples of source {name!r}, and the sampler "
                f"{layout.listed[name]:,}.",
                "Give the sampler this dict as sources=.",
            )
    return Joined([parts[number] for number in range(len(parts))], layout.locate)


def _windows_of(loader: CurriculumLoader) -> WindowsIdentity | None:
    """Give the token windows that its samples are. A dataset of the user's may wrap them."""
    if isinstance(loader.dataset, TokenSamples):
        return loader.dataset.identity
    lengths = loader.sampler.cursor.curriculum.data.lengths
    return None if lengths is None else lengths.windows


def _check_cuts_are_counted(curriculum: Curriculum, cuts: set[Truncation]) -> None:
    for cut in cuts - {curriculum.rules.truncation}:
        if curriculum.if_it_cuts(cut) is None:
            continue
        cause = (
            f"post_process cuts samples by {cut.metric!r}, but the sampler's token counts and budget go by their whole "
            "lengths."
        )
        if not cut.is_reshaped:
            raise ConfigError(
                cause, f'Set data_sampling.truncated_by to "{cut.metric}", or give truncate itself as post_process.'
            )
        # It drops only each row's rest, and no key can name it.
        remedy = "Give reshape itself as post_process, on rows of one length, or count the batch's tokens yourself."
        curriculum.messenger.warn_once_in_run(f"{cause} {remedy}")


class _Requests:
    """The DataLoader's sampler, which cannot be replaced once it is set. Its iterator can."""

    def __init__(self) -> None:
        self.current: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.current


class _Prefetcher:
    """The inner DataLoader. It serves one iterator at a time, as persistent workers require."""

    def __init__(self, loader: CurriculumLoader) -> None:
        options = dict(loader._options)
        self.requests = _Requests()
        self.serving: object = None
        # Without a generator of its own, a DataLoader draws from torch's global one, and changes dropout.
        self.own_generator = None
        if options.get("generator") is None:
            self.own_generator = options["generator"] = torch.Generator()
        self.loader: DataLoader[Any]
        if loader._seed_batches:
            batches: Any = SeededBatches(loader.readable, options.pop("collate_fn", None) or default_collate)
            options["worker_init_fn"] = partial(init_worker, options.get("worker_init_fn"))
            self.loader = DataLoader(batches, batch_size=None, sampler=self.requests, collate_fn=as_is, **options)
        else:
            self.loader = DataLoader(loader.readable, batch_sampler=self.requests, **options)


class _LoaderIterator:
    def __init__(self, loader: CurriculumLoader) -> None:
        self._loader = loader
        self._span = loader.sampler.iteration()
        self._batches: Iterator[Any] | None = None
        self._walk: _Walk | None = None
        self._expected: Position | None = None

    def __iter__(self) -> "_LoaderIterator":
        return self

    def __next__(self) -> Any:
        loader = self._loader
        sampler = loader.sampler
        self._span.stop_if_done()
        sampler.cursor.reader = None
        before = sampler.cursor.position
        culprit = "The dataset, collate_fn or worker_init_fn"
        try:
            batch, after = self._fetch(before)
            sampler.cursor.commit(after)
            if loader.post_process is not None:
                culprit = "post_process"
                with noting_cuts(_windows_of(loader)) as cuts:
                    batch = loader.post_process(batch, sampler.state_dict())
                _check_cuts_are_counted(sampler.cursor.curriculum, cuts)
            sampler.note_delivery(after)
        except BaseException as error:
            # The batch was not delivered. Another try starts from it again, with new workers.
            sampler.cursor.commit(before)
            self._drop_workers()
            if isinstance(error, StopIteration):
                raise stop_iteration_error(culprit) from error
            raise
        self._expected = after
        if not self._span.reaches(after):
            self._batches = None  # let the workers go now: not every caller asks once more
        return batch

    def _drop_workers(self) -> None:
        # A traceback keeps them alive, and the garbage collector would wait seconds for each.
        with suppress(AttributeError, RuntimeError):
            cast(Any, self._batches)._shutdown_workers()
        self._batches = None
        self._loader._prefetcher = None

    def _start(self, prefetcher: _Prefetcher, position: Position) -> tuple["_Walk", Iterator[Any]]:
        self._batches = None  # so that the old workers go first
        walk = _Walk(self._loader, self._span, position)
        prefetcher.serving = walk
        prefetcher.requests.current = walk
        if prefetcher.own_generator is not None:
            prefetcher.own_generator.manual_seed(_batch_seed(position))
        # The workers' seed is drawn on the default device, which must be the generator's.
        device = prefetcher.loader.generator.device
        with nullcontext() if device == torch.get_default_device() else device:
            return walk, iter(prefetcher.loader)

    def _fetch(self, position: Position) -> tuple[Any, Position]:
        if self._loader._prefetcher is None:
            self._loader._prefetcher = _Prefetcher(self._loader)
        prefetcher = self._loader._prefetcher
        walk = self._walk
        is_running = position is self._expected and prefetcher.serving is walk
        if walk is None or self._batches is None or not (is_running and walk.catch_up(position, self._batches)):
            walk, self._batches = self._start(prefetcher, position)
            self._walk = walk
        try:
            batch = next(self._batches)
        except StopIteration:
            if walk.error is not None and not walk.ahead:
                raise walk.error from walk.error.__cause__
            raise
        return batch, walk.ahead.popleft().after


class _Request(NamedTuple):
    before: Position
    edits: int  # of the feedback, when it was made
    ids: list[Any]
    after: Position


class _Walk:
    """Requests for the workers. It walks ahead of the sampler, and notes where each batch will leave it."""

    def __init__(self, loader: CurriculumLoader, span: SamplerIterator, position: Position) -> None:
        self._is_seeded = loader._seed_batches
        self._next_request = loader.next_request
        self._workers = loader._options["num_workers"]
        self._span = span
        self._position = position
        self._is_over = False
        self.ahead: deque[_Request] = deque()
        self.error: Exception | None = None

    def __iter__(self) -> "_Walk":
        return self

    def __next__(self) -> Any:
        before = self._position
        if self._is_far_enough_ahead(before):
            raise StopIteration  # the DataLoader asks again with each batch that it delivers
        try:
            self._is_over = self._is_over or not self._span.reaches(before)
            if not self._is_over:
                ids, self._position = self._next_request(before)
        except Exception as error:  # it belongs to a later batch, so it waits its turn
            self.error = error
            self._is_over = True
        if self._is_over:
            raise StopIteration
        kept_ids = ids.copy()  # to compare, whatever a dataset does to its list
        self.ahead.append(_Request(before, _edits(before), kept_ids, self._position))
        return (_batch_seed(self._position), ids) if self._is_seeded else ids

    def _is_far_enough_ahead(self, position: Position) -> bool:
        """Feedback outdates what is read beyond its delay, so reading much further would only waste the workers."""
        curriculum = position.curriculum
        takes_feedback = curriculum.plan.adaptive or curriculum.order_kind.learns_from_results or _has_heard(position)
        within_delay = curriculum.settings.sampling.feedback_delay * position.shape.accumulation
        return bool(takes_feedback) and len(self.ahead) > max(within_delay, _BATCHES_PER_WORKER * self._workers, 2)

    def catch_up(self, position: Position, batches: Iterator[Any]) -> bool:
        """Make the next of `batches` the one at `position`, under all feedback so far. False if it must restart."""
        if not self.ahead:
            self._position = position
            return not self._is_over
        first = self.ahead[0]
        if first.before is position and first.edits == _edits(position):
            return True
        ids, after = self._next_request(position)
        if ids == first.ids:
            self.ahead[0] = first._replace(after=after)
            return True
        # Each outdated batch that is taken from the workers makes room for a new request.
        self._position = position
        self._is_over = False
        self.error = None
        for _ in range(len(self.ahead)):
            with suppress(Exception):  # a fault in a sample that training never gets
                next(batches)
            self.ahead.popleft()
        return True


def _has_heard(position: Position) -> bool:
    return position.feedback is not None and position.feedback.log.has_heard


def _edits(position: Position) -> int:
    return 0 if position.feedback is None else position.feedback.log.edits


def _batch_seed(after: Position) -> int:
    """Derive a seed from the batch's place in the stream, so it is the same on any number of ranks."""
    return seed_for(after.curriculum.settings.seed, after.seed_place)
