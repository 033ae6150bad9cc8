"""Going on from a checkpoint of DeepSpeed's own sampler: by replay from the seed, or from its cluster files."""

import re
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.batching.fixed import FixedBatcher, batches_left_in
from curriculum_sampler.batching.size_rule import SizeRule
from curriculum_sampler.checkpoint.deepspeed_state import DeepSpeedState
from curriculum_sampler.config.values import plain_number
from curriculum_sampler.errors import CheckpointError, ConfigError, mismatch_error
from curriculum_sampler.order.deepspeed import DeepSpeedOrder
from curriculum_sampler.order.journal import Origin, read_cluster_file
from curriculum_sampler.order.shuffle.generator import seed_state
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.builder import taken_over
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.numbers import divided_up
from curriculum_sampler.support.progress_bars import replay_bar

# A load replays no more than this unless it is asked to recover.
MAX_REPLAY_STEPS = 500_000
MAX_REPLAY_SAMPLES = 500_000_000

_NUMBER = r"-?\d{1,18}(?:\.\d+)?(?:e-\d+)?"

_LEGACY = "This legacy DeepSpeed checkpoint saved NumPy's global RNG state, not the sampler's generator."
_REPLAYED = (
    "A replay from the seed has reached the saved positions, so the run goes on with the batches of an uninterrupted "
    "one."
)
_NOT_REPLAYED = (
    "The step, the difficulties and the cluster positions are restored, but the generator starts again from its seed, "
    "as it does in DeepSpeed, so the order from here on differs from that of an uninterrupted run."
)
_TOO_LONG = "The run is too long to replay while loading (`curriculum-sampler recover` or recover=True does it)"


def take_over(cursor: Cursor, theirs: DeepSpeedState, recover: bool | None) -> Position:
    """Make a position of DeepSpeed's state.

    With `recover`, a replay must succeed. With False, a legacy state gets none.
    """
    curriculum = cursor.curriculum
    counts = batcher_state(cursor, theirs)
    batcher = FixedBatcher(curriculum, cursor.shape)
    _check_schedules(curriculum, theirs)
    total = cursor.shape.total
    same_batch = counts["global_batch_size"] == total
    if counts["step_samples"] and (same_batch or not recover):  # a recovery says by itself that the run differs
        batches_left_in(counts, batcher.rules[None])
    unchanged_total = total if same_batch else None
    is_legacy = theirs.rng_state is None
    doubt = None
    if theirs.step == 0:
        order = DeepSpeedOrder.start(curriculum, 0, theirs.rng_state or seed_state(curriculum.settings.seed))
    elif recover:
        order = _recover(curriculum, theirs, unchanged_total)
    else:
        order, doubt = _resume(curriculum, theirs, unchanged_total, replays=recover is None or not is_legacy)
    if is_legacy and not recover:
        outcome = _REPLAYED if doubt is None else f"{doubt}. {_NOT_REPLAYED}"
        curriculum.messenger.warn_once(f"{_LEGACY} {outcome} Checkpoints saved from now on resume exactly.", _LEGACY)
    elif doubt is not None:
        curriculum.messenger.warn(
            f"{doubt}, so the run goes on from DeepSpeed's cluster files in {curriculum.pool.cache.folder}. The resume "
            "is exact only if they are as they were at the save: DeepSpeed rewrites them when it runs on."
        )
    curriculum.messenger.info(f"Took over a checkpoint of {theirs.writer} at step {theirs.step}.")
    # Another global batch is only an estimate, which is not worth reporting.
    return taken_over(theirs.step, {**counts, "global_batch_size": total}, order, batcher)


def batcher_state(cursor: Cursor, theirs: DeepSpeedState) -> dict[str, Any]:
    """Give what our batcher would have saved. DeepSpeed saves neither the global batch nor the epoch.

    Its count of samples lags by a micro-batch, and loses what short batches lacked. So we take the global batch to be
    ours if the count is within the last step or a tenth below that, and then work the true count out from the step.
    """
    rule = SizeRule.of(cursor.curriculum, cursor.shape)
    left = len(theirs.pending)
    global_batch = _estimated_global_batch(theirs, ours=cursor.shape.total)
    if global_batch == cursor.shape.total:
        consumed = max(0, theirs.step * global_batch - left)
        per_epoch = rule.steps_per_epoch * global_batch
    else:
        consumed = theirs.consumed
        per_epoch = rule.epoch_size
    epoch, in_epoch = divmod(consumed, per_epoch)
    return {
        "kind": "fixed",
        "consumed_samples": consumed,
        "consumed_tokens": 0,
        "epoch": epoch,
        "epoch_steps": divided_up(in_epoch, global_batch),
        "epoch_samples": in_epoch,
        "epoch_room": divided_up(in_epoch, global_batch) * global_batch,
        "passed": {},
        "thrown": [],
        "handed_out": [],
        "scheduled_size": None,
        "step_size": global_batch if theirs.step else 0,
        "tokens_in_step": 0,
        "step_slots": -left % global_batch,
        "step_samples": -left % global_batch,
        "global_batch_size": global_batch,
        "drop_last": rule.drop_last,
        "samples": [],
    }


def _estimated_global_batch(theirs: DeepSpeedState, ours: int) -> int:
    left = len(theirs.pending)
    counted = theirs.consumed + left
    if left < ours and 0.9 * (theirs.step - 1) * ours <= counted <= theirs.step * ours:
        return ours
    return max(left + 1, divided_up(counted, max(1, theirs.step)))


def _check_schedules(curriculum: Curriculum, theirs: DeepSpeedState) -> None:
    metrics = curriculum.plan.metrics
    if curriculum.pool.is_plain or (theirs.step and theirs.difficulties.keys() != metrics.keys()):
        raise mismatch_error([f"the metrics are {list(theirs.difficulties)} in it and {list(metrics)} here"])
    fresh = DeepSpeedOrder.start(curriculum, theirs.step, {})
    today, old = (order.rounded(theirs.step, fresh.difficulties) for order in fresh.under_both_roundings())
    if not theirs.step:
        return

    differences = []
    for name, saved in theirs.difficulties.items():
        metric = metrics[name]
        if metric.schedule_type == "custom" or saved in (today[name], old[name]):
            continue
        is_stuck_at_maximum = metric.schedule_type == "fixed_discrete" and saved >= metric.max_difficulty
        if not is_stuck_at_maximum:
            differences.append(
                f"at step {theirs.step} the schedule of {name!r} gives {saved} in the checkpoint and {today[name]} here"
            )
    if differences:
        raise mismatch_error(differences)


def _resume(
    curriculum: Curriculum, theirs: DeepSpeedState, total: int | None, replays: bool
) -> tuple[DeepSpeedOrder, str | None]:
    """Give the order, and why it is from the files, if it is. `total` is None if it has changed.

    A replay is trusted over the files, which DeepSpeed may have rewritten.
    """
    if not replays:
        return _from_files(curriculum, theirs), "As recover is False, the run is not replayed"
    if theirs.step > MAX_REPLAY_STEPS or theirs.step * (total or 0) > MAX_REPLAY_SAMPLES:
        return _from_files(curriculum, theirs), _TOO_LONG
    try:
        replayed = _replay(curriculum, theirs, total) if total else None
    except ConfigError as error:
        return _from_files(curriculum, theirs), f"The run cannot be replayed from the seed ({error})"
    if replayed is None or (_fits_any_seed(replayed, theirs) and _file_contradicts(replayed, theirs)):
        return _from_files(curriculum, theirs), "A replay from the seed does not reach the saved state"
    return replayed, None


def _fits_any_seed(order: DeepSpeedOrder, theirs: DeepSpeedState) -> bool:
    return theirs.rng_state is None and not theirs.pending and len(order.clusters) == 1


def _file_contradicts(order: DeepSpeedOrder, theirs: DeepSpeedState) -> bool:
    """Tell whether the file of the only cluster is there, and has another order than the replay."""
    try:
        ids, _ = read_cluster_file(order.curriculum.pool.cache.folder, theirs.files[0])
    except CheckpointError:
        return False
    return not np.array_equal(ids, order.orders[0])


def _recover(curriculum: Curriculum, theirs: DeepSpeedState, total: int | None) -> DeepSpeedOrder:
    order = _replay(curriculum, theirs, total) if total else None
    if order is None:
        raise CheckpointError(
            f"A replay from seed {curriculum.settings.seed} to step {theirs.step} disagrees with the checkpoint: the "
            "run was resumed before, or its seed, schedule, global batch size or index differs from this config.",
            "Use the run's own config, or load the checkpoint without recovering.",
        )
    if _fits_any_seed(order, theirs):
        curriculum.messenger.warn(
            "This checkpoint has one cluster and no pending batch, so any seed would match it. The recovered order is "
            "right only if the config is the run's own and the run was never resumed before."
        )
    return order


def _replay(curriculum: Curriculum, theirs: DeepSpeedState, total: int) -> DeepSpeedOrder | None:
    """The saved step as a run from the seed reaches it, under today's rounding or else the old one."""
    origin = Origin(seed_state(curriculum.settings.seed), stock_until=theirs.step)
    today, old = DeepSpeedOrder.from_origin(curriculum, origin).under_both_roundings()
    order = _run_as_deepspeed(today, theirs.step, total)
    if _agrees(order, theirs):
        return order
    # Ramps rise, so roundings that agree at the first step agree at all.
    if old.rounded(1, old.difficulties) == old.difficulties:
        return None
    try:
        order = _run_as_deepspeed(old, theirs.step, total)
    except ConfigError:  # the old rounding leaves no samples, so it is not what ran
        return None
    return order if _agrees(order, theirs) else None


def _run_as_deepspeed(order: DeepSpeedOrder, last_step: int, total: int) -> DeepSpeedOrder:
    curriculum = order.curriculum
    metrics = curriculum.plan.metrics
    last = {name: metric.min_difficulty for name, metric in metrics.items()}
    for step in replay_bar(range(1, last_step + 1), curriculum.messenger.speaks):
        # DeepSpeed's sampler stays at the maximum once it is there.
        stuck = {name: value for name, value in last.items() if value >= metrics[name].max_difficulty}
        last = {**order.rounded(step, curriculum.plan.difficulties(Reading.of_step(step))), **stuck}
        order = order.stepped(step, last, total, read=step == last_step)
    return order


def _agrees(order: DeepSpeedOrder, theirs: DeepSpeedState) -> bool:
    # DeepSpeed lists an empty cluster too when another job left a file of that name. Such entries stay at 0.
    empty_clusters = len(theirs.positions) - len(order.clusters)
    positions = order.draws.tolist() + [0] * empty_clusters
    handed_out = len(order.batch) - len(theirs.pending)
    return (
        order.difficulties == theirs.difficulties
        and positions == theirs.positions
        and order.batch[handed_out:].tolist() == theirs.pending
        and theirs.rng_state in (None, order.rng_state)
    )


class _ClusterFile(NamedTuple):
    name: str
    digest: str
    draws: int


class _Grown(NamedTuple):
    clusters: Clusters
    files: list[_ClusterFile]  # one for each cluster
    doubled: list[str]  # the names of the files that admit no new samples


def _grown_as_in_files(curriculum: Curriculum, theirs: DeepSpeedState) -> _Grown:
    """Grow our clusters by the thresholds in each file's name, and check them against that file."""
    pool = curriculum.pool
    clusters = NO_CLUSTERS
    files = []
    doubled = []
    for name, draws in zip(theirs.files, theirs.positions, strict=True):
        count_before = len(clusters)
        clusters = pool.grouping.refine(clusters, pool.cuts(_difficulties_in(name, curriculum, theirs)))
        if len(clusters) == count_before:
            doubled.append(name)
            continue
        ids, digest = read_cluster_file(pool.cache.folder, name)
        adds_one_cluster = len(clusters) == count_before + 1
        if not adds_one_cluster or not np.array_equal(np.sort(ids), np.sort(clusters.members(count_before))):
            raise mismatch_error(
                [f"the cluster file {name} does not hold the samples that this index and config admit"]
            )
        files.append(_ClusterFile(name, digest, draws))
    return _Grown(clusters, files, doubled)


def _from_files(curriculum: Curriculum, theirs: DeepSpeedState) -> DeepSpeedOrder:
    clusters, files, doubled = _grown_as_in_files(curriculum, theirs)
    difficulties = curriculum.plan.as_listed(theirs.difficulties)
    current = curriculum.pool.grouping.refine(clusters, curriculum.pool.cuts(difficulties))
    if not files or len(current) != len(clusters) or max(theirs.pending, default=0) >= curriculum.data.num_samples:
        raise mismatch_error(["its clusters and pending batch are not those that this index and config admit"])
    if doubled:
        curriculum.messenger.warn(
            f"DeepSpeed's clusters {', '.join(doubled)} admit no new samples. They are left out, so that each sample "
            "is in one cluster, and the order from here on differs from DeepSpeed's."
        )
    origin = Origin(
        rng_state=theirs.rng_state or seed_state(curriculum.settings.seed),
        step=theirs.step,
        history=clusters.history,
        files=tuple(file.name for file in files),
        file_digests=tuple(file.digest for file in files),
        draws=tuple(file.draws for file in files),
        pending=tuple(theirs.pending),
    )
    today, old = DeepSpeedOrder.from_origin(curriculum, origin).under_both_roundings()
    # The schedules were checked, so a ramp that is not at today's value is at the old one.
    rounds_as_today = all(difficulties[name] == today.difficulties[name] for name in curriculum.plan.ramps)
    order = today if rounds_as_today else old
    return order._replace(difficulties=difficulties, clusters=current)


def _difficulties_in(file_name: str, curriculum: Curriculum, theirs: DeepSpeedState) -> Difficulties:
    """DeepSpeed names a cluster after every metric and its difficulty, as in `cluster_voc20_seqlen64`."""
    for names in (theirs.difficulties, curriculum.plan.metrics):
        pattern = "cluster" + "".join(f"_{re.escape(name)}({_NUMBER})" for name in names)
        match = re.fullmatch(pattern, file_name)
        if match:
            return {name: plain_number(float(text)) for name, text in zip(names, match.groups(), strict=True)}
    raise mismatch_error(
        [f"the cluster file {file_name} is not named after the metrics {list(curriculum.plan.metrics)}"]
    )
