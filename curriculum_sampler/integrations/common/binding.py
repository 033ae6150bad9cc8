"""Joins a sampler to a framework. An adapter finds the framework's facts, and this makes the sampler follow them.

The framework decides the rank, the accumulation and, where the config names none, the seed. Its count of steps is
what the config's shares are shares of.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from curriculum_sampler.checkpoint.envelope import is_ours
from curriculum_sampler.checkpoint.migrate import size_of_unaligned_step
from curriculum_sampler.checkpoint.restore import without_state
from curriculum_sampler.checkpoint.search import find_state
from curriculum_sampler.errors import LOADED_FOR_YOU, ConfigError, Wording, speaking
from curriculum_sampler.integrations.common.collated import COUNT_ALL_TOKENS, over_budget
from curriculum_sampler.integrations.common.progress import Progress
from curriculum_sampler.integrations.common.schedulers import planned_steps
from curriculum_sampler.integrations.common.view import SamplerView, unknown_batch_error
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.numbers import divided_up

_TOLERANCE_OF_AN_ESTIMATE = 0.05


class Binding:
    def __init__(
        self,
        sampler: CurriculumSampler,
        framework: str,
        wording: Wording = LOADED_FOR_YOU,
        trained: Callable[[], int] | None = None,
    ) -> None:
        self.sampler = sampler
        self.wording = wording
        self.view = SamplerView(sampler)
        self.progress = Progress(sampler, wording, trained)
        self._framework = framework
        sampler.messenger.wording = wording

    def follow_placement(self, rank: int, world_size: int) -> None:
        sampler = self.sampler
        given_rank = sampler.arguments["rank"]
        given_size = sampler.arguments["world_size"]
        if given_rank not in (None, rank) or given_size not in (None, world_size):
            raise ConfigError(
                f"The sampler is rank {given_rank} of {given_size}, but {self._framework}'s data-parallel rank is "
                f"{rank} of {world_size}.",
                "Leave rank and world_size out of the sampler's arguments.",
            )
        is_half_given = (given_rank is None) != (given_size is None)
        if is_half_given or sampler.rank != rank or sampler.world_size != world_size:
            sampler.following.follow_sizes(rank=rank, world_size=world_size)

    def follow_batch(self, micro: int, accumulation: int) -> None:
        """Take the framework's sizes, before any batch. A change that comes inside a step waits for that step's end."""
        shape = self.view.shape
        if self.view.varies_accumulation:  # then the framework follows the sampler
            accumulation = shape.accumulation
        is_new = micro != shape.micro or accumulation != shape.accumulation
        if is_new and not self.view.is_inside_step:
            self.sampler.following.follow_sizes(micro_batch_size=micro, gradient_accumulation_steps=accumulation)

    def follow_accumulation(self, accumulation: int) -> None:
        """Do as `follow_batch` at the start of a run, and warn where the user had said otherwise."""
        sampler = self.sampler
        own = self.view.shape.accumulation
        if self.view.varies_accumulation:
            if accumulation not in (1, own):
                sampler.following.follow_sizes(
                    micro_batch_size=sampler.micro_batch_size, gradient_accumulation_steps=accumulation
                )
            return
        if own != accumulation and self._has_given_accumulation:
            batches = accumulation * sampler.world_size
            size = (
                f"{batches} micro-batches" if self.view.has_budget else f"{sampler.micro_batch_size * batches} samples"
            )
            sampler.messenger.warn_once(
                f"gradient_accumulation_steps is {own} in the sampler and {accumulation} in {self._framework}, whose "
                f"value counts: a step has {size}."
            )
        self.follow_batch(sampler.micro_batch_size, accumulation)

    @property
    def _has_given_accumulation(self) -> bool:
        keys = self.view.settings.whole
        argument = self.sampler.arguments["gradient_accumulation_steps"]
        given = [argument, keys.gradient_accumulation_steps, keys.train_batch_size]
        return any(each not in (None, "auto") for each in given)

    def gathered(self, accumulation: int, ranks: int) -> int:
        """The batches that a rank supplies per step, when sequence-parallel `ranks` train on each other's in turn."""
        self.check_gathering(ranks)
        if ranks > 1 and self.view.has_loss_to_scale:
            raise unknown_batch_error(self.view, f"{ranks} sequence-parallel ranks train on each other's batches")
        common = math.gcd(accumulation, ranks)
        if accumulation % ranks:
            self.sampler.messenger.warn_once(
                f"{ranks} sequence-parallel ranks gather {ranks} micro-batches at a time, and an optimizer step has "
                f"{accumulation}. So a curriculum step is {ranks // common} optimizer steps: "
                f"save only after those, or make gradient_accumulation_steps a multiple of {ranks}."
            )
        return accumulation // common

    def check_gathering(self, ranks: int) -> None:
        if ranks > 1 and self.view.varies_accumulation:
            raise self.view.fixed_accumulation_error(f"{ranks} sequence-parallel ranks train on each other's batches")
        if ranks == 1 or not self.view.has_uneven_batches:
            return
        gather = f"{ranks} sequence-parallel ranks gather batches with as many rows each"
        budget = self.view.settings.budget
        if budget is None:
            raise ConfigError(f'{gather}, and last_step "short" may give each another number.', 'Set it to "fill".')
        if budget.cost == "padded":
            raise ConfigError(
                f'{gather}, and dynamic_batching with the cost "padded" gives each another number.',
                'Use the cost "packed", with a collator that makes one row.',
            )

    def check_collated(self, batch: Any, remedy: str = COUNT_ALL_TOKENS, most_tokens: int | None = None) -> None:
        """Refuse a batch that the collator has put over the budget.

        `most_tokens` is for a batch that holds several of the sampler's.
        """
        budget = self.view.settings.budget
        if budget is None:
            return
        lengths = self.sampler.cursor.curriculum.data.lengths
        has_pairs = lengths is not None and lengths.are_pairs
        error = over_budget(batch, budget, most_tokens or self.view.most_tokens or 0, remedy, has_pairs)
        if error is not None:
            raise error

    def follow_seed(self, seed: int) -> None:
        """Take the framework's seed, unless the user named one or the run has begun.

        A checkpoint's seed wins over it.
        """
        if not self.view.settings.has_own_seed and self.view.fetched.step == 0:
            self.sampler.run.reseed(seed)

    def follow_run(self, steps: int | None, is_in_epochs: bool = False) -> None:
        """The framework's count of optimizer steps, or None if it has none. `total_steps` wins over it.

        With `is_in_epochs`, the framework goes on for that much data, even if the size of a step changes.
        """
        with speaking(self.wording):
            self.sampler.following.follow_run(steps, is_in_epochs)
            self.sampler.run.check_has_length()
        own = self.view.own_total_steps
        if own is not None and steps not in (None, own):
            self.sampler.messenger.warn_once(
                f"total_steps is {own:,}, and {self._framework} counts on {steps:,}. The run ends with the first of "
                f"the two. Shares in the config are of total_steps, but a learning rate follows {self._framework}."
            )

    def follow_epochs(self, epochs: int | Fraction) -> int:
        """Do as `follow_run` where epochs differ in length, so that the framework cannot count. Give the steps."""
        with speaking(self.wording):
            self.sampler.following.follow_run(None, epochs=Fraction(epochs))
            steps = self.sampler.run.steps_in_epochs(epochs)
            self.sampler.following.follow_run(steps, epochs=Fraction(epochs))
        return steps

    def steps_for_total_tokens(self) -> int:
        """Ask after any load, since a resume under another batch size has another number of steps left."""
        self.sampler.bind()
        forecast = self.sampler.run.forecast()
        if not forecast.is_exact:
            self.sampler.messenger.info_once_in_run(
                f"total_tokens will take about {forecast.last_step:,} steps. That is an estimate, since this run is "
                "too long to draw ahead or takes feedback. So the run and its learning rate may end a little apart."
            )
        return forecast.last_step

    def check_agrees_with_total_tokens(self, steps: int | None, counter: str, remedy: str) -> None:
        """`counter` names what counts on that many steps. `remedy` has a place for the right `{steps}`."""
        if steps is None or self.view.total_tokens is None:
            return
        needed = self.steps_for_total_tokens()
        tolerance = 0 if self.sampler.run.forecast().is_exact else needed * _TOLERANCE_OF_AN_ESTIMATE
        if abs(steps - needed) > tolerance:
            raise ConfigError(
                f"total_tokens is {self.view.total_tokens:,}, which takes {needed:,} steps, but {counter} {steps:,}.",
                remedy.format(steps=needed),
            )

    def warn_if_ends_differ(self, steps_done: int, max_steps: int) -> None:
        """Call it after each of the framework's steps. Under feedback, its `max_steps` was only an estimate."""
        total_tokens = self.view.total_tokens
        if total_tokens is None or max_steps <= 0:
            return
        position = self.progress.position
        if position.batches_left:
            return
        tokens = position.progress.tokens
        parts_done = (steps_done / max_steps, tokens / total_tokens)
        if max(parts_done) >= 1 and min(parts_done) < 1 - _TOLERANCE_OF_AN_ESTIMATE:
            self.sampler.messenger.warn_once(
                f"The run ends after {steps_done:,} of its estimated {max_steps:,} steps, with {tokens:,} of its "
                f"{total_tokens:,} total_tokens, because feedback chose samples of other lengths. For steps that hold "
                "the same tokens whatever is chosen, use dynamic_batching."
            )

    def check_scheduler(self, scheduler: Any, calls_per_step: int = 1) -> None:
        """A learning rate must not decay toward another end than `total_tokens`."""
        calls = planned_steps(scheduler)
        remedy = "Plan it for {steps} steps, which the sampler gives as total_steps."
        if calls_per_step > 1:
            remedy += f" Multiply them by {calls_per_step}, since {self._framework} steps it once per process."
        self.check_agrees_with_total_tokens(
            None if calls is None else divided_up(calls, calls_per_step),
            f"the learning rate's {type(scheduler).__name__} is planned for",
            remedy,
        )

    def leave_end_to_framework(self) -> None:
        """The config's `num_epochs` no longer ends the run."""
        cursor = self.sampler.cursor
        cursor.ending = cursor.ending._replace(num_epochs=MAX_STEPS)

    def end_with_own_epochs(self) -> None:
        cursor = self.sampler.cursor
        cursor.ending = Ending.of(cursor.curriculum, has_default_cap=self.sampler.whole_run)

    def ignore_set_epoch(self, is_ignored: bool = True) -> None:
        """Ignore `set_epoch`, for a framework that calls it with a count that need not be the sampler's."""
        self.sampler.epoch_requests.are_ignored = is_ignored

    def load(
        self, loader: Any, state: Any, checkpoint: object, batches_done: int | None = None, **options: Any
    ) -> None:
        """Go on from `state`. If `checkpoint` has none, `batches_done` is the framework's count of micro-batches."""
        with speaking(self.wording):
            if state is not None:
                loader.load_state_dict(state, **options)
                return
            cursor = self.sampler.bind()
            cursor.seek(without_state(self.sampler.run, checkpoint, self.sampler.arguments["strict"], batches_done))

    def make_room_for_saved_step(self, state: object) -> None:
        """Let an unfinished step of another accumulation end at its own size. Call this before a load.

        It is for adapters that call `follow_batch` before each batch, which brings their own size back.
        """
        size = size_of_unaligned_step(_our_part_of(state))
        shape = self.view.shape
        if size is not None and size % shape.stride == 0:
            self.follow_batch(shape.micro, size // shape.stride)


def _our_part_of(state: object) -> Mapping[str, Any]:
    """Empty for a state of DeepSpeed's."""
    inner = find_state(state) or state
    return inner if isinstance(inner, Mapping) and is_ours(inner) else {}
