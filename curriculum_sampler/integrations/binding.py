"""What joins a sampler to a framework. An adapter finds the framework's facts, and this makes the sampler follow them.

The framework decides the rank, the accumulation and, where the config names none, the seed. Its count of steps is
what the config's shares are shares of. It also says how many batches it has trained on, which may be fewer than it has
fetched, and a checkpoint holds the position after those.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

from packaging.version import Version

from curriculum_sampler.checkpoint.envelope import encode, is_ours
from curriculum_sampler.checkpoint.search import find_state
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError, CurriculumError, Wording, speaking
from curriculum_sampler.sampler import FRAMEWORK_STEPS, MADE_FOR_FRAMEWORK, CurriculumSampler
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.limits import MAX_STEPS

# The oldest releases on which `make test-oldest` passes.
FLOORS = {"accelerate": "1.9.0", "deepspeed": "0.16.9", "lightning": "2.4.0", "transformers": "4.57.6"}
FLOORS["trl"] = "1.20.0"
# Where a framework calls `load_state_dict`, nobody can pass it a keyword.
LOADED_FOR_YOU = Wording(
    load_not_strictly="make the sampler with strict=False", load_allowing="make the sampler with allow_changes="
)


def require_floor(package: ModuleType) -> None:
    floor = FLOORS[package.__name__.removeprefix("pytorch_")]
    if Version(Version(package.__version__).base_version) < Version(floor):
        raise ConfigError(
            f"{package.__name__} is at {package.__version__}, and this adapter needs {floor} or later.",
            "Upgrade it, or use CurriculumLoader in a loop of your own.",
        )


@contextmanager
def counting_steps(steps: int | None = MAX_STEPS) -> Iterator[list[CurriculumSampler]]:
    """A sampler that is made in here needs no length of its own. By default, `follow_run` is yet to give the count.

    It gives a list that fills with those samplers.
    """
    made: list[CurriculumSampler] = []
    token, list_token = FRAMEWORK_STEPS.set(steps), MADE_FOR_FRAMEWORK.set(made)
    try:
        yield made
    finally:
        MADE_FOR_FRAMEWORK.reset(list_token)
        FRAMEWORK_STEPS.reset(token)


def steps_per_epoch_after_load(sampler: CurriculumSampler, state: Any) -> int:
    """For a framework that counts its steps before it loads. A budget of format 2 may have had fewer in an epoch."""
    cursor = sampler.bind()
    position = cursor.position
    is_format_2 = isinstance(state, Mapping) and state.get("format_version") == 2
    if is_format_2 and "format" not in sampler.arguments["allow_changes"]:
        rules = cursor.curriculum.rules._replace(keeps_old_batches=True)
        position = cursor.builder.start(cursor.curriculum.under(rules), cursor.shape)
    return position.batcher.steps_per_epoch


class Binding:
    """`trained` gives the framework's count of micro-batches that are trained on, if it fetches ahead of that."""

    def __init__(
        self,
        sampler: CurriculumSampler,
        framework: str,
        wording: Wording = LOADED_FOR_YOU,
        trained: Callable[[], int] | None = None,
    ) -> None:
        self.sampler, self.wording, self.trained = sampler, wording, trained
        self.follows_accumulation = True  # else the run began under a release that did not, and keeps its batches
        self._framework = framework
        self._takes_seed = False
        self._ahead: deque[Position] = deque()  # before each batch that was fetched and is not trained on
        self._last: object = None  # the batcher as the last fetch left it
        self._counted = 0
        sampler.cursor.curriculum.messenger = replace(sampler.messenger, wording=wording)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a loader is not the one that the framework is counting."""
        return {**vars(self), "trained": None, "_ahead": deque(), "_last": None}

    def follow_placement(self, rank: int, world_size: int) -> None:
        given_rank, given_size = self.sampler.arguments["rank"], self.sampler.arguments["world_size"]
        if given_rank not in (None, rank) or given_size not in (None, world_size):
            raise ConfigError(
                f"The sampler is rank {given_rank} of {given_size}, but {self._framework}'s data-parallel rank is "
                f"{rank} of {world_size}.",
                "Leave rank and world_size out of the sampler's arguments.",
            )
        if (given_rank is None) != (given_size is None) or (self.sampler.rank, self.sampler.world_size) != (
            rank,
            world_size,
        ):
            self.sampler.follow(rank=rank, world_size=world_size)

    def follow_batch(self, micro: int, accumulation: int) -> None:
        """It may be called before every batch. A change that comes inside a step waits for that step's end."""
        cursor = self.sampler.bind()
        is_new = (micro, accumulation) != (cursor.shape.micro, cursor.shape.accumulation)
        if is_new and self.follows_accumulation and not cursor.position.batcher.in_step:
            self.sampler.follow(micro_batch_size=micro, gradient_accumulation_steps=accumulation)

    def follow_accumulation(self, accumulation: int) -> None:
        """As `follow_batch`, at the start of a run, with a warning where the user had said otherwise."""
        sampler, keys = self.sampler, self.sampler.cursor.curriculum.settings.whole
        own, micro = sampler.gradient_accumulation_steps, sampler.micro_batch_size
        said = sampler.arguments["gradient_accumulation_steps"], keys.gradient_accumulation_steps, keys.train_batch_size
        if own != accumulation and self.follows_accumulation and any(each not in (None, "auto") for each in said):
            batches = accumulation * sampler.world_size
            size = f"{batches} micro-batches" if sampler.cursor.budget else f"{micro * batches} samples"
            sampler.messenger.warn_once(
                f"gradient_accumulation_steps is {own} in the sampler and {accumulation} in {self._framework}, whose "
                f"value counts: a step has {size}."
            )
        self.follow_batch(micro, accumulation)

    def gathered(self, accumulation: int, ranks: int) -> int:
        """The batches that a rank supplies per step, when sequence-parallel `ranks` train on each other's in turn."""
        self.check_gathering(ranks)
        if accumulation % ranks:
            self.sampler.messenger.warn_once(
                f"{ranks} sequence-parallel ranks gather {ranks} micro-batches at a time, and an optimizer step has "
                f"{accumulation}. So a curriculum step is {ranks // math.gcd(accumulation, ranks)} optimizer steps: "
                f"save only after those, or make gradient_accumulation_steps a multiple of {ranks}."
            )
        return accumulation // math.gcd(accumulation, ranks)

    def check_gathering(self, ranks: int) -> None:
        cursor = self.sampler.cursor
        if ranks == 1 or not cursor.has_uneven_batches:
            return
        gather = f"{ranks} sequence-parallel ranks gather batches with as many rows each"
        if cursor.budget is None:
            raise ConfigError(f'{gather}, and last_step "short" may give each another number.', 'Set it to "fill".')
        if cursor.budget.packer.is_padded:
            raise ConfigError(
                f'{gather}, and dynamic_batching with the cost "padded" gives each another number.',
                'Use the cost "packed", with a collator that makes one row.',
            )

    def follow_seed(self, seed: int) -> None:
        """Unless the user named one, or the run has begun. A checkpoint's seed then wins over this one."""
        if "seed" not in self.sampler.cursor.curriculum.settings.whole.data_efficiency.model_fields_set:
            self._takes_seed = True
        if self._takes_seed and self.sampler.curriculum_step == 0:
            self.sampler.cursor.reseed(seed)

    def follow_run(self, steps: int | None, is_in_epochs: bool = False) -> None:
        """The framework's count of optimizer steps, or None if it has none. `total_steps` wins over it.

        With `is_in_epochs`, the framework goes on for that much data, even if the size of a step changes.
        """
        sampler, own = self.sampler, self.sampler.cursor.total_steps
        with speaking(self.wording):
            sampler.follow_run(steps, is_in_epochs)
        if own is not None and steps not in (None, own):
            sampler.messenger.warn_once(
                f"total_steps is {own:,}, and {self._framework} counts on {steps:,}. The run ends with the first of "
                f"the two. Shares in the config are of total_steps, but a learning rate follows {self._framework}."
            )

    def fetch(self, batches: Iterator[Any]) -> Any:
        """`next(batches)`, noting that the batch is yet to be trained on."""
        self._settle()
        before = self.sampler.bind().position
        with speaking(self.wording):
            batch = next(batches)
        self._ahead.append(before)
        self._last = self.sampler.cursor.position.batcher
        return batch

    def _settle(self) -> None:
        """Goes by the framework's count and not by a hook, since another callback may save before ours is called."""
        trained = self.trained() if self.trained else self._counted + len(self._ahead)
        if self.sampler.cursor.position.batcher is not self._last:  # the user has moved it, with a skip or a load
            self._ahead.clear()
        for _ in range(min(len(self._ahead), trained - self._counted)):
            self._ahead.popleft()
        self._counted = trained

    def recount(self) -> None:
        """For when the framework's count has jumped, as at a resume, with nothing trained on."""
        self._counted = self.trained() if self.trained else 0

    @property
    def position(self) -> Position:
        """After the last batch that was trained on."""
        self._settle()
        return self._ahead[0] if self._ahead else self.sampler.bind().position

    def position_after(self, batches: int) -> Position:
        """That of the last batch that was trained on, or of one that many later which is fetched."""
        self._settle()
        return self._ahead[batches] if batches < len(self._ahead) else self.sampler.cursor.position

    def rewind(self) -> None:
        """For when the framework drops what it has fetched ahead."""
        if (position := self.position) is not self.sampler.cursor.position:
            self.sampler.cursor.seek(position)

    def state_dict(self) -> dict[str, Any]:
        position, cursor = self.position, self.sampler.cursor
        return self.sampler.state_dict() if position is cursor.position else encode(position)

    def load(
        self, loader: Any, state: Any, checkpoint: object, unfollowed: BatchShape | None = None, **options: Any
    ) -> None:
        """Go on from `state`, or warn that `checkpoint` has none.

        `unfollowed` is the sampler's own shape, for a checkpoint that does not say that it followed the framework's.
        """
        sampler, inner = self.sampler, find_state(state) or state
        if state is None:
            sampler.messenger.warn_no_saved_position(checkpoint)
            return
        saved = inner if isinstance(inner, Mapping) and is_ours(inner) else {}
        seed = saved["fingerprint"].get("seed") if isinstance(saved.get("fingerprint"), Mapping) else None
        before, own_seed, shape = sampler.bind().position, sampler.cursor.curriculum.settings.seed, sampler.cursor.shape
        if unfollowed and not saved.get("global_batch_size") == unfollowed.total != shape.total:
            unfollowed = None
        try:
            if unfollowed:
                sampler.follow(micro_batch_size=unfollowed.micro, gradient_accumulation_steps=unfollowed.accumulation)
            if self._takes_seed and type(seed) is int and seed != own_seed:
                sampler.cursor.reseed(seed)
            with speaking(self.wording):
                loader.load_state_dict(state, **options)
        except CurriculumError:
            if sampler.cursor.shape != shape:
                sampler.follow(micro_batch_size=shape.micro, gradient_accumulation_steps=shape.accumulation)
            if self._takes_seed:
                sampler.cursor.reseed(own_seed)
            sampler.cursor.seek(before)
            raise
        if unfollowed:
            self.follows_accumulation = False
            sampler.messenger.warn_once(
                f"This run began with curriculum steps of {unfollowed.total} samples, which are not "
                f"{self._framework}'s optimizer steps. It keeps them, so that its batches stay the same."
            )
