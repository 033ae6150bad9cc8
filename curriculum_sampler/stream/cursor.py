"""The position on the stream of batches.

Positions are immutable, and the next one is a pure function of the last. So a snapshot is a reference, and a loader
can peek as far ahead as it likes. Only `commit` and `seek` move the cursor.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.batcher import FixedBatcher, Sizes
from curriculum_sampler.stream.deepspeed import DeepSpeedSource
from curriculum_sampler.stream.generator import RngState, seed_state
from curriculum_sampler.stream.keyed import KeyedSource
from curriculum_sampler.stream.source import Source, Thresholds

ORDERS: dict[str, type[Source]] = {"keyed": KeyedSource, "deepspeed": DeepSpeedSource}

# Every slot that is passed over still draws from the generator, so one skip is limited to what takes minutes.
MAX_SKIP_STEPS, MAX_SKIP_SAMPLES = 10**7, 10**10


class Position(NamedTuple):
    step: int  # the last that was begun
    batcher: FixedBatcher
    source: Source

    def encode(self) -> dict[str, dict[str, Any]]:
        cursor = {"curriculum_step": self.step}
        return {"cursor": cursor, "batcher": self.batcher.encode(), "source": self.source.encode()}


class Cursor:
    def __init__(self, curriculum: Curriculum, shape: BatchShape) -> None:
        settings = curriculum.settings
        self.curriculum, self.num_epochs = curriculum, settings.sampling.num_epochs
        batcher = FixedBatcher(Sizes(shape, curriculum.num_samples, settings.whole.dataloader_drop_last))
        self.position = Position(0, batcher, self._new_source(0, seed_state(settings.seed)))

    @property
    def shape(self) -> BatchShape:
        return self.position.batcher.sizes.shape

    def commit(self, position: Position) -> None:
        """Move to a position that `peek` gave, once its batch is delivered."""
        self.position = position

    def seek(self, position: Position) -> None:
        """Jump. The position is copied, so whoever has peeked ahead sees that it is not the one they left."""
        self.position = Position(*position)

    def reseed(self, seed: int) -> None:
        """Go to the start of the run that has this seed."""
        curriculum = self.curriculum
        curriculum.settings = curriculum.settings.overridden(seed=seed)
        curriculum.fingerprint = {**curriculum.fingerprint, "seed": seed}
        self.position = Position(0, FixedBatcher(self.position.batcher.sizes), self._new_source(0, seed_state(seed)))

    def is_over(self, position: Position) -> bool:
        return position.batcher.epoch >= self.num_epochs

    def peek(self, position: Position, batches: int = 1) -> tuple[list[int], Position]:
        """This rank's next micro-batch, or several of one step, and the position after that."""
        step, batcher, source = position
        if not batcher.in_step:
            step += 1
            self.curriculum.check_files()
            batcher, source = batcher.draw(source, Thresholds(step, self.curriculum.difficulties(step)))
        ids, batcher = batcher.hand_out(batches)
        return ids, Position(step, batcher, source)

    def skipped(self, position: Position, batches: int) -> Position:
        """Some micro-batches on, or at the run's end. It reads no ids but those of a step that it leaves half done."""
        self.curriculum.check_files()
        if to_finish := min(batches, position.batcher.batches_left_in_step):
            position = self.peek(position, to_finish)[1]
        step, batcher, source = position
        steps, rest = divmod(batches - to_finish, batcher.batches_per_step)
        steps = min(steps, batcher.steps_left(self.num_epochs))
        if steps > (most := min(MAX_SKIP_STEPS, MAX_SKIP_SAMPLES // batcher.sizes.total)):
            raise ConfigError(
                f"Going from step {step:,} to step {step + steps:,} is over the limit of {most:,} steps at a time "
                f"({MAX_SKIP_STEPS:,} steps or {MAX_SKIP_SAMPLES:,} samples), since each is drawn on the way.",
                "Start from a checkpoint near that step, or skip in several calls.",
            )
        for first, last, difficulties in self.curriculum.stretches(step + 1, step + steps):
            batcher, source = batcher.skip(source, Thresholds(first, difficulties), last - first + 1)
        position = Position(step + steps, batcher, source)
        return self.peek(position, rest)[1] if rest and not self.is_over(position) else position

    def reshaped(self, position: Position, shape: BatchShape, is_asked_for: bool = False) -> Position:
        """The same place, for another rank or split. Another global batch gets a warning, unless it was asked for."""
        self.curriculum.check_files()
        step, batcher, source = position
        saved = batcher.encode()
        if is_asked_for and not batcher.in_step:
            saved["global_batch_size"] = shape.total
        return Position(step, batcher.resized(shape).decode(saved, source, self.curriculum.messenger, True), source)

    def decode(self, saved: Mapping[str, Any], strict: bool) -> Position:
        """From what a position's `encode` gave. The run keeps the order that it was saved in."""
        step = saved["cursor"]["curriculum_step"]
        source = ORDERS[saved["source"]["order"]].decode(self.curriculum, step, saved["source"])
        batcher = self.position.batcher.decode(saved["batcher"], source, self.curriculum.messenger, strict)
        return Position(step, batcher, source)

    def restarted(self, step: int, saved_batcher: Mapping[str, Any], rng_state: RngState) -> Position:
        """After `step`, with every pass still to begin, in the config's order."""
        source = self._new_source(step, rng_state)
        return Position(step, self.position.batcher.restart(saved_batcher, source), source)

    def _new_source(self, step: int, rng_state: RngState) -> Source:
        return ORDERS[self.curriculum.order].start(self.curriculum, step, rng_state)
