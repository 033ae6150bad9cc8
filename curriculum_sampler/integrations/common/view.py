"""Answers an adapter's questions about a sampler. No question moves it along the stream."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.config.values import Number
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.kinds import excluded_ids
from curriculum_sampler.order.learning import sizes_by_class
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.stream.loss import unnamed_loss_error
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.numbers import divided_up


class PlaceInStep(NamedTuple):
    """Counts this rank's micro-batches: all of a step, and those before the last one."""

    accumulation: int
    batches_before: int


class SamplerView:
    def __init__(self, sampler: CurriculumSampler) -> None:
        self.sampler = sampler

    # What the user has asked for.

    @property
    def settings(self) -> Settings:
        return self.sampler.cursor.curriculum.settings

    @property
    def is_plain(self) -> bool:
        """Tell whether the run is a shuffle with no curriculum."""
        return self.sampler.cursor.curriculum.pool.is_plain

    @property
    def has_relative_marks(self) -> bool:
        """Tell whether the config names a share of the run, such as "40%"."""
        return bool(self.sampler.cursor.curriculum.plan.relative_marks)

    @property
    def has_budget(self) -> bool:
        return self.settings.budget is not None

    @property
    def has_groups(self) -> bool:
        """Tell whether the run repeats prompts, for several generations each."""
        return bool(self.sampler.cursor.curriculum.rules.generations)

    @property
    def has_uneven_batches(self) -> bool:
        """Tell whether micro-batches may differ in their number of samples."""
        return self.sampler.cursor.curriculum.settings.has_uneven_batches

    @property
    def learns_from_results(self) -> bool:
        return self.settings.results is not None

    @property
    def has_uneven_epochs(self) -> bool:
        """Tell whether epochs may differ in their number of steps."""
        return self.settings.sampling.has_uneven_epochs

    @property
    def has_uneven_steps(self) -> bool:
        """Tell whether steps may differ in their number of samples."""
        return self.sampler.cursor.curriculum.has_uneven_steps

    @property
    def has_uneven_micro_batches(self) -> bool:
        """Tell whether the micro-batches of different steps may differ in their number of samples."""
        curriculum = self.sampler.cursor.curriculum
        grows = bool(self.settings.batch_sizes) and not self.varies_accumulation
        return grows or self.has_budget or curriculum.last_step != "fill"

    @property
    def is_repaired(self) -> bool:
        """Tell whether a skip, an exclusion or a growth keeps some epoch from having `steps_per_epoch` steps."""
        return self.fetched.curriculum.is_resized or not self.fetched.has_usual_epochs

    @property
    def varies_accumulation(self) -> bool:
        """Tell whether steps may differ in their number of micro-batches."""
        return self.settings.sampling.varies_accumulation

    def fixed_accumulation_error(self, reason: str, remedy: str = "") -> ConfigError:
        """Make the error for a framework that cannot follow an accumulation that varies."""
        return ConfigError(
            f'batch_schedule_grows is "accumulation", but {reason}, so the accumulation cannot be set for you.',
            f'{remedy} Or set it to "micro_batch".' if remedy else 'Set it to "micro_batch".',
        )

    @property
    def has_loss_to_scale(self) -> bool:
        return self.settings.sampling.loss in ("rows", "tokens")

    def check_loss_is_named(self) -> None:
        """Refuse a budget that names no `loss`, for a framework that averages the losses of a step's micro-batches."""
        batches = self.sampler.cursor.shape.batches_per_step
        if self.has_budget and batches > 1 and self.settings.sampling.loss is None:
            raise unnamed_loss_error(self.settings.origin, batches)

    @property
    def total_tokens(self) -> int | None:
        return self.settings.sampling.total_tokens

    @property
    def has_given_placement(self) -> bool:
        """Tell whether the user has passed both a rank and a world size."""
        arguments = self.sampler.arguments
        return arguments["rank"] is not None and arguments["world_size"] is not None

    @property
    def metric_names(self) -> list[str]:
        return list(self.sampler.cursor.curriculum.plan.metrics)

    @property
    def custom_metrics(self) -> list[str]:
        metrics = self.sampler.cursor.curriculum.plan.metrics
        return [name for name, metric in metrics.items() if metric.schedule_type == "custom"]

    @property
    def adaptive_metrics(self) -> list[str]:
        return list(self.sampler.cursor.curriculum.plan.adaptive)

    @property
    def sources_of_adaptive_metrics(self) -> dict[str, str]:
        """Give the source of each adaptive metric that belongs to one."""
        mixture = self.settings.mixture
        if mixture is None:
            return {}
        adaptive = self.adaptive_metrics
        owners = {}
        for source in mixture.sources:
            for metric in mixture.own_metrics(source) or ():
                if metric in adaptive:
                    owners[metric] = source
        return owners

    def are_from(self, source: str, ids: Sequence[int]) -> Array:
        """Tell for each sample, whether it is of this source. Without a mixture, all are."""
        layout = self.sampler.cursor.curriculum.data.layout
        if layout is None:
            return np.ones(len(ids), dtype=bool)
        matches: Array = layout.sources_of(np.array(ids)) == layout.numbers[source]
        return matches

    # Sizes and lengths.

    @property
    def shape(self) -> BatchShape:
        return self.sampler.bind().shape

    @property
    def most_tokens(self) -> int | None:
        """Give the most in a collated micro-batch, padding included.

        Only a sample that goes alone is over the budget.
        """
        budget = self.sampler.run.budget
        if budget is None:
            return None
        max_tokens = budget.keys.max_tokens or 0
        if budget.keys.too_long != "alone":
            return max_tokens
        multiple = budget.keys.pad_to_multiple_of
        longest_padded = divided_up(budget.longest, multiple) * multiple
        return max(max_tokens, longest_padded)

    @property
    def steps_per_epoch(self) -> int:
        return self.sampler.cursor.position.batcher.steps_per_epoch

    @property
    def new_rows_in_last_batch(self) -> int | None:
        """The rows of a pass's last micro-batch that are no repeats, on all ranks. None if it has no repeats."""
        cursor = self.sampler.cursor
        sampling = self.settings.sampling
        if not cursor.position.order.epoch_is_a_pass or self.has_uneven_batches or sampling.batch_schedule:
            return None
        shape = self.shape
        repeats = len(self.sampler) * shape.stride - cursor.curriculum.epoch_size
        rows = shape.stride
        if cursor.curriculum.last_step == "even" and repeats > 0:
            rows_less_per_rank, repeats = divmod(repeats, shape.batches_per_step)
            rows -= rows_less_per_rank * shape.world_size
        return rows - repeats if 0 < repeats < rows else None

    @property
    def own_total_steps(self) -> int | None:
        """The config's or the argument's, and never a framework's count."""
        return self.sampler.cursor.ending.total_steps

    @property
    def given_steps(self) -> int | None:
        """The length that the run was given, even if its sources' caps end it sooner."""
        return self.sampler.run.given_steps(self.sampler.bind().position)

    @property
    def steps_left(self) -> int:
        return self.sampler.run.steps_left()

    def steps_in_epochs(self, epochs: Fraction) -> int:
        """Count the steps from the run's start, where epochs differ in length."""
        return self.sampler.run.steps_in_epochs(epochs)

    def batches_left_in_epochs(self, epochs: int) -> int:
        """Count this rank's, up to the end of that many."""
        run = self.sampler.run
        return run.forecast(run.ending_after(epochs)).batches

    def facts_for_all_ranks(self) -> dict[str, Any]:
        """Ranks that differ in one of these would draw different batches."""
        state = self.sampler.state_dict()
        parts = self.fetched.encode()
        facts = dict(state["fingerprint"])
        for key in ("lengths", "max_tokens", "packing"):
            facts[key] = parts["batcher"].get(key)
        for key in ("scores", "lengths"):
            facts[f"the sources' {key}"] = parts["source"].get(key)
        facts["the data"] = digest(state["contents"])
        facts["skip"] = self.fetched.curriculum.plan.skips
        facts["exclude"] = digest(self.fetched.curriculum.excluded)
        facts["order"] = state["order"]
        facts["sample_results"] = self.settings.results
        facts["total_tokens"] = self.total_tokens
        facts["batch_schedule"] = self.sampler.cursor.curriculum.plan.listed_size_changes
        return facts

    # Where the stream stands, after the last batch that was fetched.

    @property
    def fetched(self) -> Position:
        return self.sampler.cursor.position

    @property
    def mark(self) -> object:
        """The same object until a fetch, a skip or a load moves the sampler."""
        return self.fetched.progress

    @property
    def is_inside_step(self) -> bool:
        return bool(self.fetched.batches_left)

    @property
    def batches_left_in_step(self) -> int:
        """0 between steps."""
        return self.fetched.own_batches_left

    @property
    def accumulation(self) -> int:
        """Count this rank's micro-batches in the step that is under way, or else in the next."""
        return self.sampler.bind().position.accumulation

    @property
    def place_in_step(self) -> PlaceInStep:
        """Give where the last batch stands in its step."""
        position = self.fetched
        accumulation = position.current.batch_count // position.shape.world_size
        return PlaceInStep(accumulation, batches_before=accumulation - position.own_batches_left - 1)

    @property
    def has_run_out(self) -> bool:
        return self.sampler.cursor.ending.is_over(self.fetched)

    def ids_by_step(self, start: Position, batches: int) -> dict[int, list[int]]:
        """Give the ids of this rank's last micro-batch in each step after `start`."""
        by_step = {}
        position = start
        for _ in range(batches):
            ids, position = position.advanced()
            by_step[position.step] = ids
        return by_step

    def own_slots(self) -> list[range]:
        """Give, for each of this rank's micro-batches of the last step, where its samples stand in `step_ids`."""
        position = self.fetched
        starts = position.current.batches.starts
        own = range(position.shape.rank, len(starts) - 1, position.shape.world_size)
        return [range(starts[batch], starts[batch + 1]) for batch in own]

    def sources_in_step(self) -> list[str] | None:
        """Name the source of each of `step_ids`. It is None without a mixture."""
        layout = self.fetched.curriculum.data.layout
        if layout is None:
            return None
        return [layout.names[number] for number in layout.sources_of(self.fetched.current.ids).tolist()]

    @property
    def excluded_samples(self) -> Array:
        """Give the samples that are excluded, or soon will be."""
        return np.concatenate([excluded_ids(self.fetched.order), self.fetched.pending_exclusions])

    def next_global_batch(self) -> list[int]:
        """The ids of all ranks, from between two steps."""
        ids: list[int] = self.sampler.bind().position.after_step().current.batches.ids.tolist()
        return ids

    def figures_at(self, position: Position) -> dict[str, Number]:
        """Give the thresholds, weights, counters and classes' sizes, under the names that a log has for them."""
        figures = {f"difficulty/{name}": value for name, value in position.difficulties.items()}
        figures |= {f"weight/{name}": weight for name, weight in position.shares_by_source.items()}
        figures["consumed_samples"] = position.progress.samples
        figures |= {f"consumed_samples/{name}": count for name, count in position.consumed_by_source.items()}
        if position.curriculum.data.lengths is not None:
            figures["consumed_tokens"] = position.progress.tokens
        return figures | {f"samples/{name}": size for name, size in sizes_by_class(position.order).items()}


def unknown_batch_error(view: SamplerView, reason: str) -> ConfigError:
    """Make the error for a loss that an adapter should scale, and cannot match with its micro-batch."""
    return ConfigError(
        f'loss is "{view.settings.sampling.loss}", but {reason}, so it cannot be weighted for you.',
        'Set loss to "weighted", and weight it yourself by the sampler\'s samples_in_step or tokens_in_step.',
    )
