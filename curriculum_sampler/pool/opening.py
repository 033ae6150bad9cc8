"""Makes a curriculum of a config and what a caller gives of the data, with the plan of an endless run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.data.contents import Contents
from curriculum_sampler.data.data import Data, GivenData, open_data
from curriculum_sampler.data.datasets import contents_of
from curriculum_sampler.data.ids import configured_ids
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.index.scored_windows import WindowsIdentity
from curriculum_sampler.plans.plan import Plan
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mixture import open_mixed_curriculum
from curriculum_sampler.pool.pool import Pool
from curriculum_sampler.pool.rules import Rules
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.messages import Messenger


def open_curriculum(
    settings: Settings,
    given: GivenData,
    messenger: Messenger,
    generations: int | None = None,
    writes_cache: bool = True,
) -> Curriculum:
    if generations is not None:
        settings = settings.for_one_shape()
    if given.sample_weights is not None:
        _check_weights_suit(settings)
    folder = settings.learning.data_cluster_path
    cache = Cache(None if folder is None else Path(folder).absolute(), messenger, writes_cache)
    if given.sources is None and settings.mixture is None:
        pool = Pool(open_data(settings, given), Plan.of(settings), settings.order_kind, cache)
        curriculum = Curriculum(settings, pool, messenger)
    else:
        curriculum = open_mixed_curriculum(settings, given, cache, messenger)
    curriculum = curriculum.under(Rules(truncation=curriculum.configured_truncation, generations=generations))
    settings.refuse_under_deepspeed_order(curriculum.additions)
    _check_tokens_can_be_counted(curriculum)
    if settings.budget is not None and _needs_tight_epochs(curriculum, settings.budget):
        tight = settings.with_budget(settings.budget.model_copy(update={"tight_epochs": True}))
        curriculum = replace(curriculum, settings=tight)
    return _with_exclusions(curriculum).knowing(_given_contents(curriculum.data, given))


def _needs_tight_epochs(curriculum: Curriculum, budget: DynamicBatching) -> bool:
    data = curriculum.data
    if data.weights is not None:  # each pass holds other samples, so no number of steps can be fixed for all
        return curriculum.pool.epoch_is_a_pass
    # A number that would do for any schedule leaves rows of one shape up to a fifth empty.
    windows = None if data.lengths is None else data.lengths.windows
    are_pieces = windows is not None and windows.is_of_documents
    return are_pieces and curriculum.pool.runs_ahead and budget.tight_epochs is None


def _check_weights_suit(settings: Settings) -> None:
    if settings.results is not None:
        raise ConfigError(
            f"{settings.origin} has sample_results, and there are sample_weights. Both say how often a sample comes.",
            "Keep one of them.",
        )
    if settings.order_kind.gives_unseen_first and Plan.of(settings).can_exclude:
        raise ConfigError(
            f'{settings.origin}: order is "{settings.order_kind.name}", and a fall, a window or feedback may shut a '
            "sample out before it has had the visits that sample_weights give it.",
            'Set order to "keyed", which draws by weight within the pool.',
        )


def _with_exclusions(curriculum: Curriculum) -> Curriculum:
    settings = curriculum.settings
    if not settings.sampling.exclude:
        return curriculum
    excluded = configured_ids(settings.sampling.exclude, curriculum.data.num_samples, settings.origin)
    curriculum.check_leaves_samples(excluded)
    curriculum = replace(curriculum, excluded=excluded)
    if not curriculum.epoch_size:
        raise ConfigError(f"{settings.origin}: exclude has every sample that is ever admitted.", "Exclude fewer.")
    return curriculum


def _given_contents(data: Data, given: GivenData) -> Contents:
    contents = Contents(indexes=data.whole_fingerprints)
    for dataset in (given.windows, given.sources):
        if isinstance(dataset, WindowsIdentity | Mapping):
            contents = contents_of(dataset, data.num_samples, data.layout).over(contents)
    return contents


def _check_tokens_can_be_counted(curriculum: Curriculum) -> None:
    sampling = curriculum.settings.sampling
    if sampling.loss == "tokens" and curriculum.rules.generations is not None:
        raise ConfigError(
            f'{curriculum.settings.origin}: loss is "tokens", and with num_generations only the prompts have lengths.',
            "Leave loss out, and count the generated tokens yourself.",
        )
    use = 'loss is "tokens"' if sampling.loss == "tokens" else next(sampling.uses_of_tokens(), None)
    lengths = curriculum.data.lengths
    if use is None or (lengths is not None and lengths.longest):
        return
    raise ConfigError(
        f"{curriculum.settings.origin}: {use}, but the samples have no lengths to count tokens by.",
        lambda wording: f"Pass {wording.lengths_keyword}=, with each sample's number of tokens.",
    )
