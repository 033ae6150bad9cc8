"""Making positions: a run's start, and the same place under another shape, run length or rule."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError, wording_in_force
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.rules import Rules
from curriculum_sampler.pool.truncation import LengthLimit, Truncation
from curriculum_sampler.stream.batchers.batcher import Batcher
from curriculum_sampler.stream.batchers.budget.budget import Budget
from curriculum_sampler.stream.batchers.budget.tokens import TokenBatcher
from curriculum_sampler.stream.batchers.fixed import FixedBatcher
from curriculum_sampler.stream.batchers.groups import GroupBatcher
from curriculum_sampler.stream.batchers.short import ShortBatcher
from curriculum_sampler.stream.corrections import format_2_faults, has_misplaced_shares, keeping_warning
from curriculum_sampler.stream.feedback.pace import Pace, no_feedback, without_set_weights
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run_length import FrameworkRun, RunLength, drift, saved_steps_per_epoch, step_size
from curriculum_sampler.stream.shuffle.generator import RngState, seed_state
from curriculum_sampler.stream.sources.mixture import MixtureSource
from curriculum_sampler.stream.sources.orders import ORDERS, Order, rescheduled
from curriculum_sampler.support.messages import Messenger

SOURCES: dict[str, Order] = {**ORDERS, "mixture": MixtureSource}

_SILENT = Messenger(is_silent=True)


class Builder:
    """It moves no cursor, so whatever it refuses has changed nothing."""

    def __init__(self, framework_run: FrameworkRun | None, generations: int | None) -> None:
        self.framework_run = framework_run
        self.generations = generations
        self._budgets: dict[LengthLimit | None, Budget] = {}  # each reads all lengths

    def run(self, curriculum: Curriculum) -> RunLength:
        return RunLength.of(curriculum.settings, self.framework_run)

    def budget(self, curriculum: Curriculum) -> Budget | None:
        if curriculum.settings.budget is None:
            return None
        limit = curriculum.longest_limit()
        if limit not in self._budgets:
            self._budgets[limit] = Budget(curriculum, curriculum.settings.budget)
        return self._budgets[limit]

    def _batcher(self, curriculum: Curriculum, shape: BatchShape) -> Batcher:
        if self.generations is not None:
            return GroupBatcher.new(curriculum, shape, self.generations)
        if (budget := self.budget(curriculum)) is not None:
            return TokenBatcher.new(budget, shape, curriculum.rules.is_corrected)
        is_short = curriculum.settings.sampling.last_step == "short"
        return (ShortBatcher if is_short else FixedBatcher).new(curriculum, shape)

    def start(self, curriculum: Curriculum, shape: BatchShape, pace: Pace | None = None) -> Position:
        """Under the rules of format 3 if the run needs them, unless it has to keep its old batches."""
        rules = curriculum.rules._replace(is_corrected=_has_new_features(curriculum))
        position = self._start_under(curriculum.under(rules), shape, pace)
        if rules.is_corrected or rules.keeps_old_batches or not self._faults(position):
            return position
        return self._start_under(curriculum.under(rules._replace(is_corrected=True)), shape, pace)

    def _start_under(self, curriculum: Curriculum, shape: BatchShape, pace: Pace | None) -> Position:
        batcher = self._batcher(curriculum, shape)
        curriculum = self._in_run(curriculum, batcher.steps_per_epoch, 0)
        source = SOURCES[curriculum.order].start(curriculum, 0, seed_state(curriculum.settings.seed))
        return Position(0, batcher, source, pace or Pace.decode(curriculum, 0, no_feedback(), {}))

    def _faults(self, position: Position) -> list[str]:
        return list(format_2_faults(position, self.budget(position.source.curriculum)))

    def _in_run(self, curriculum: Curriculum, steps_per_epoch: int, shift: int) -> Curriculum:
        if not curriculum.has_shares:
            return curriculum
        run = self.run(curriculum)
        run_steps = run.in_steps(steps_per_epoch)
        if run_steps is None:
            raise ConfigError(
                f"{curriculum.settings.origin}: {curriculum.shares[0]}, a share of the run, but the run has no length.",
                f"{wording_in_force().give_run_length}, or give steps in place of shares.",
            )
        return curriculum.in_run(run_steps, run.is_frameworks, shift)

    def in_new_run(self, position: Position) -> Position:
        """After the run's length has changed."""
        before = position.source.curriculum
        shift = before.shift if self.run(before).epochs is not None else 0
        curriculum = self._in_run(before, position.batcher.steps_per_epoch, before.shift)
        if curriculum is before:
            return position
        if position.step == 0:
            return self.start(_free_to_correct(curriculum), position.batcher.shape, position.pace)
        curriculum = self._in_run(curriculum, position.batcher.steps_per_epoch, shift)
        curriculum.messenger.warn(
            f"The run now has {curriculum.run_steps:,} steps, not {before.run_steps:,}, so the config's shares of it "
            f"are other steps. It goes on after step {position.step:,} under those, and every cluster keeps its place."
        )
        return self.carried_on(self._rescheduled(position, curriculum), may_correct=True, is_resized=False)

    def reshaped(self, position: Position, shape: BatchShape, messenger: Messenger) -> Position:
        saved = position.batcher.encode()
        batcher = position.batcher.resized(shape).decode(saved, position.source, messenger, True)
        if step_size(saved) == step_size(batcher.encode()):
            return position._replace(batcher=batcher)
        if position.step == 0 and (position.source.curriculum.has_shares or "plan" in saved):
            return self.start(_free_to_correct(position.source.curriculum), shape, position.pace)
        return self.carried_on(position._replace(batcher=batcher), may_correct=True, is_resized=True)

    def truncating(self, position: Position, truncation: Truncation | None) -> Position:
        rules = position.source.curriculum.rules._replace(truncation=truncation)
        if position.step == 0:
            position = self.start(position.source.curriculum.under(rules), position.batcher.shape, position.pace)
        else:
            position = self._under(position, rules)
        return self.carried_on(position, may_correct=not rules.keeps_old_batches, is_resized=False)

    def curriculum_of(self, saved: Mapping[str, Any], curriculum: Curriculum) -> Curriculum:
        """This config as the saved run had it: in its format, and with shares in steps of its size."""
        is_corrected = saved["format_version"] >= 3 or _has_new_features(curriculum)
        truncation = curriculum.rules.truncation
        was_cut_by_a_loader = saved["cursor"]["truncation"] is not None and saved["cursor"]["truncated_by"] is None
        if truncation is None and was_cut_by_a_loader:  # which may be yet to be made
            truncation = curriculum.if_it_cuts(Truncation(**saved["cursor"]["truncation"]))
        curriculum = curriculum.under(Rules(is_corrected, not is_corrected, truncation))
        if not curriculum.has_shares:
            return curriculum
        run = self.run(curriculum)
        keeps_shift = run.epochs is not None or run.steps == saved["cursor"]["run_steps"]
        steps_per_epoch = saved_steps_per_epoch(saved["batcher"], curriculum)
        return self._in_run(curriculum, steps_per_epoch, saved["cursor"]["shift"] if keeps_shift else 0)

    def decode(
        self, saved: Mapping[str, Any], shape: BatchShape, strict: bool, saved_under: Curriculum, curriculum: Curriculum
    ) -> Position:
        """From what a position's `encode` gave, maybe under other schedules. It keeps the order of its checkpoint."""
        step = saved["cursor"]["curriculum_step"]
        source = SOURCES[saved["source"]["order"]].decode(saved_under, step, saved["source"])
        pace = Pace.decode(curriculum, step, saved["cursor"], source.difficulties)
        batcher = self._batcher(curriculum, shape)
        if saved_under is not curriculum:
            source = rescheduled(batcher.settled(saved["batcher"], source), curriculum, step)
        held = curriculum.from_portable(saved["batcher"]["samples"], saved["source"])
        batcher = batcher.decode({**saved["batcher"], "samples": held}, source, curriculum.messenger, strict)
        return Position(step, batcher, source, pace)

    def carried_on(self, position: Position, may_correct: bool, is_resized: bool) -> Position:
        """A run that was loaded or resized, under the rules and with the shares that it goes on with."""
        curriculum = position.source.curriculum
        run, rules = self.run(curriculum), curriculum.rules
        is_misplaced = not rules.is_corrected and not is_resized and has_misplaced_shares(position, run)
        if not rules.is_corrected:
            faults = self._faults(position)
            if is_misplaced:
                faults.append("the config's shares of the run moved with an earlier change of batch size")
            if not may_correct:
                if faults:
                    curriculum.messenger.warn_once(keeping_warning(faults, curriculum.messenger.wording))
                return position
            needs_shift = is_resized and curriculum.has_shares and run.epochs is not None and drift(position) != 0
            if faults or needs_shift:
                position = self._under(position, Rules(True, False, rules.truncation))
            elif rules.keeps_old_batches:
                position = self._rebound(position, curriculum.under(rules._replace(keeps_old_batches=False)))
        return self._with_shares_in_place(position, is_resized or is_misplaced)

    def _with_shares_in_place(self, position: Position, realigns: bool) -> Position:
        before = position.source.curriculum
        curriculum = self._in_run(before, position.batcher.steps_per_epoch, before.shift)
        if self.run(before).epochs is not None and (realigns or curriculum is not before):
            curriculum = self._in_run(before, position.batcher.steps_per_epoch, drift(position))
        return position if curriculum is before else self._rescheduled(position, curriculum)

    def _rescheduled(self, position: Position, curriculum: Curriculum) -> Position:
        saved = position.batcher.encode()
        source = rescheduled(position.batcher.settled(saved, position.source), curriculum, position.step)
        batcher = position.batcher.decode(saved, source, _SILENT, True).replanned()
        return position._replace(batcher=batcher, source=source)

    def _rebound(self, position: Position, curriculum: Curriculum) -> Position:
        """In a curriculum with the same schedules."""
        saved = position.source.encode()
        return position._replace(source=SOURCES[saved["order"]].decode(curriculum, position.step, saved))

    def _under(self, position: Position, rules: Rules) -> Position:
        position = self._rebound(position, position.source.curriculum.under(rules))
        batcher = self._batcher(position.source.curriculum, position.batcher.shape)
        batcher = batcher.decode(position.batcher.encode(), position.source, _SILENT, True)
        return position._replace(batcher=batcher.replanned())

    def restarted(
        self, like: Position, step: int, saved_batcher: Mapping[str, Any], rng_state: RngState, saved_pace: Any
    ) -> Position:
        """After `step`, with every pass still to begin, in the config's order and at its weights."""
        fresh = self.start(_free_to_correct(like.source.curriculum), like.batcher.shape)
        curriculum = fresh.source.curriculum
        source = SOURCES[curriculum.order].start(curriculum, step, rng_state)
        pace = Pace.decode(curriculum, step, without_set_weights(saved_pace), {})
        return Position(step, fresh.batcher.restart(saved_batcher, source), source, pace)


def _has_new_features(curriculum: Curriculum) -> bool:
    return any(curriculum.settings.sampling.newer_than_format_2())


def _free_to_correct(curriculum: Curriculum) -> Curriculum:
    return curriculum.under(curriculum.rules._replace(keeps_old_batches=False))
