"""Going on from a checkpoint of DeepSpeed's own sampler: by replay from the seed, or from its cluster files."""

import re
from typing import cast

import numpy as np

from curriculum_sampler.checkpoint.deepspeed_state import StockState
from curriculum_sampler.checkpoint.mismatch import check_remainder, mismatch_error, warn_new_passes
from curriculum_sampler.config.schema import plain_number
from curriculum_sampler.errors import CheckpointError, ConfigError
from curriculum_sampler.pool.clusters import NO_CLUSTERS
from curriculum_sampler.pool.curriculum import Curriculum, Difficulties
from curriculum_sampler.stream.cursor import Position, Progress, Step, Stream
from curriculum_sampler.stream.deepspeed import (
    Journal,
    Origin,
    ShuffledState,
    read_cluster_file,
    shuffled_start,
    with_progress,
)

# A load replays no more than this unless it is asked to recover.
MAX_REPLAY_STEPS = 500_000
MAX_REPLAY_SAMPLES = 500_000_000

LEGACY_WARNING = (
    "This legacy DeepSpeed checkpoint saved NumPy's global RNG state, not the sampler's generator. The step, the "
    "difficulties and the cluster positions are restored, but the generator starts again from its seed, as it does "
    "in DeepSpeed, so the order from here on differs from that of an uninterrupted run. If the run was never resumed "
    "before, `curriculum-sampler recover` or loading with recover=True gets the exact order back. Checkpoints saved "
    "from now on resume exactly."
)


def take_over(stream: Stream, stock: StockState, strict: bool, recover: bool) -> Position:
    progress, messenger = _progress(stream, stock), stream.curriculum.messenger
    try:
        _check_schedules(stream.curriculum, stock)
        if stock.pending:  # a recovery finds out by itself whether the global batch is the same
            check_remainder(stream, len(stock.pending), stream.shape.total if recover else _global_batch(stream, stock))
        step = _last_step(stream, stock, recover)
    except CheckpointError as error:
        if strict or recover:
            raise
        warn_new_passes(stream, error)
        return stream.restart(stock.step, stock.rng_state or stream.seed_state, progress._replace(in_step=0))
    if stock.rng_state is None and not recover:
        messenger.warn_once(LEGACY_WARNING)
    messenger.info(f"Took over a checkpoint of {stock.writer} at step {stock.step}.")
    return Position(step, stream.consume(progress, 0))


def _global_batch(stream: Stream, stock: StockState) -> int:
    """The global batch of the saved run, which the state gives only roughly: ours, unless the counts rule that out."""
    total, counted = stream.shape.total, stock.consumed + len(stock.pending)
    if len(stock.pending) < total and 0.9 * (stock.step - 1) * total <= counted <= stock.step * total:
        return total
    return max(len(stock.pending) + 1, -(-counted // max(1, stock.step)))


def _progress(stream: Stream, stock: StockState) -> Progress:
    total, left = stream.shape.total, len(stock.pending)
    if _global_batch(stream, stock) != total:
        return Progress(stock.consumed, *divmod(stock.consumed, stream.curriculum.num_samples))
    consumed = max(0, stock.step * total - left)
    return Progress(consumed, *divmod(consumed, stream.steps_per_epoch * total), -left % total)


def _check_schedules(curriculum: Curriculum, stock: StockState) -> None:
    if curriculum.is_plain or (stock.step and stock.difficulties.keys() != curriculum.metrics.keys()):
        raise mismatch_error([f"the metrics are {list(stock.difficulties)} in it and {list(curriculum.metrics)} here"])
    today, before = (
        curriculum.by_name(curriculum.fixed_difficulties(max(1, stock.step), old)) for old in (False, True)
    )
    found = [
        f"at step {stock.step} the schedule of {name!r} gives {saved} in the checkpoint and {today[name]} here"
        for name, saved in stock.difficulties.items()
        if stock.step
        and (metric := curriculum.metrics[name]).schedule_type != "custom"
        and saved not in (today[name], before[name])
        and not (metric.schedule_type == "fixed_discrete" and saved >= metric.max_difficulty)  # it sticks there
    ]
    if found:
        raise mismatch_error(found)


def _last_step(stream: Stream, stock: StockState, recover: bool) -> Step:
    messenger = stream.curriculum.messenger
    if stock.step == 0:
        order = shuffled_start(Origin(stock.rng_state or stream.seed_state))
        return stream.start().step._replace(order=order)
    if recover:
        return _recover(stream, stock)
    if stock.rng_state is None:
        return _from_files(stream, stock)
    if stock.step > MAX_REPLAY_STEPS or stock.step * stream.shape.total > MAX_REPLAY_SAMPLES:
        reason = "The run is too long to replay while loading (`curriculum-sampler recover` or recover=True does it)"
    else:
        try:
            if (step := _replay(stream, stock)) is not None:
                return step
            reason = "A replay from the seed does not reach the saved state"
        except ConfigError as error:
            reason = f"The run cannot be replayed from the seed ({error})"
    step = _from_files(stream, stock)
    messenger.warn(
        f"{reason}, so the run goes on from DeepSpeed's cluster files in {stream.curriculum.cache.folder}. The resume "
        "is exact only if they are as they were at the save: DeepSpeed rewrites them when it runs on."
    )
    return step


def _recover(stream: Stream, stock: StockState) -> Step:
    step = _replay(stream, stock)
    if step is None:
        raise CheckpointError(
            f"A replay from seed {stream.curriculum.settings.seed} to step {stock.step} disagrees with the checkpoint: "
            "the run was resumed before, or its seed, schedule, global batch size or index differs from this config.",
            "Use the run's own config, or load the checkpoint without recovering.",
        )
    if stock.rng_state is None and not stock.pending and len(step.clusters) == 1:
        stream.curriculum.messenger.warn(
            "This checkpoint has one cluster and no pending batch, so any seed would match it. The recovered order is "
            "right only if the config is the run's own and the run was never resumed before."
        )
    return step


def _replay(stream: Stream, stock: StockState) -> Step | None:
    """The saved step as a run from the seed reaches it, under today's rounding or else the old one."""
    curriculum = stream.curriculum
    if _global_batch(stream, stock) != stream.shape.total:
        return None
    roundings = [False] if curriculum.fixed_difficulties(1) == curriculum.fixed_difficulties(1, True) else [False, True]
    for undershoot in roundings:
        try:
            step = _run_as_stock(stream, stock.step, undershoot)
        except ConfigError:
            if undershoot:  # the old rounding leaves no samples, so it is not what ran
                break
            raise
        if _agrees(curriculum, step, stock):
            return step
    return None


def _run_as_stock(stream: Stream, last_step: int, undershoot: bool) -> Step:
    curriculum = stream.curriculum
    order = shuffled_start(Origin(stream.seed_state, stock_until=last_step))
    lowest = tuple(metric.min_difficulty for metric in curriculum.metrics.values())
    highest = [metric.max_difficulty for metric in curriculum.metrics.values()]
    step = Step(0, lowest, NO_CLUSTERS, order, undershoot=undershoot)
    for number in with_progress(range(1, last_step + 1), curriculum.messenger.speaks):
        # DeepSpeed's sampler stays at the maximum once it is there.
        choices = zip(step.difficulties, curriculum.difficulties(number, undershoot), highest, strict=True)
        difficulties = tuple(last if last >= top else scheduled for last, scheduled, top in choices)
        step = stream.draw(Position(step, Progress()), number == last_step, difficulties)
    return step


def _agrees(curriculum: Curriculum, step: Step, stock: StockState) -> bool:
    # DeepSpeed lists an empty cluster too when another job left a file of that name. Such entries stay at 0.
    positions = step.order.draws.tolist() + [0] * (len(stock.positions) - len(step.clusters))
    batch = cast(ShuffledState, step.order).batch.tolist()
    return (
        curriculum.by_name(step.difficulties) == stock.difficulties
        and positions == stock.positions
        and batch[len(batch) - len(stock.pending) :] == stock.pending
        and stock.rng_state in (None, step.order.rng_state)
    )


def _from_files(stream: Stream, stock: StockState) -> Step:
    curriculum, grouping = stream.curriculum, stream.curriculum.grouping
    clusters, kept, doubled = NO_CLUSTERS, [], []
    for name, position in zip(stock.files, stock.positions, strict=True):
        count = len(clusters)
        clusters = grouping.refine(clusters, curriculum.cuts(_difficulties_in(name, curriculum, stock)))
        if len(clusters) == count:
            doubled.append(name)
            continue
        ids, content = read_cluster_file(curriculum.cache.folder, name)
        if len(clusters) != count + 1 or not np.array_equal(np.sort(ids), np.sort(clusters.members(count))):
            raise mismatch_error(
                [f"the cluster file {name} does not hold the samples that this index and config admit"]
            )
        kept.append((name, content, position))
    difficulties = tuple(stock.difficulties[name] for name in curriculum.metrics)
    current = grouping.refine(clusters, curriculum.cuts(difficulties))
    if not kept or len(current) != len(clusters) or max(stock.pending, default=0) >= curriculum.num_samples:
        raise mismatch_error(["its clusters and pending batch are not those that this index and config admit"])
    if doubled:
        curriculum.messenger.warn(
            f"DeepSpeed's clusters {', '.join(doubled)} admit no new samples. They are left out, so that each sample "
            "is in one cluster, and the order from here on differs from DeepSpeed's."
        )
    files, digests, draws = zip(*kept, strict=True)
    rng_state = stock.rng_state or stream.seed_state
    origin = Origin(rng_state, stock.step, clusters.history, files, digests, draws, tuple(stock.pending))
    order, _ = stream.shuffled.replay(Journal(origin), stock.step)
    today = curriculum.fixed_difficulties(stock.step)
    before = curriculum.fixed_difficulties(stock.step, undershoot=True)
    undershoot = any(saved == old != new for saved, old, new in zip(difficulties, before, today, strict=True))
    own_ids = stream.own_share(order.batch) if stock.pending else None
    return Step(stock.step, difficulties, current, order, own_ids, undershoot)


def _difficulties_in(file_name: str, curriculum: Curriculum, stock: StockState) -> Difficulties:
    """DeepSpeed names a cluster after every metric and its difficulty, as in `cluster_voc20_seqlen64`."""
    for names in (stock.difficulties, curriculum.metrics):
        pattern = "cluster" + "".join(rf"_{re.escape(name)}(-?\d{{1,18}}(?:\.\d+)?(?:e-\d+)?)" for name in names)
        if match := re.fullmatch(pattern, file_name):
            texts = dict(zip(names, match.groups(), strict=True))
            return tuple(plain_number(float(texts[name])) for name in curriculum.metrics)
    raise mismatch_error([f"the cluster file {file_name} is not named after the metrics {list(curriculum.metrics)}"])
