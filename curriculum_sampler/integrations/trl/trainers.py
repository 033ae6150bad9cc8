"""TRL: its trainers with the keywords of `CurriculumTrainerMixin`."""

from collections.abc import Callable, Iterator
from typing import Any

from curriculum_sampler.errors import ConfigError, needing

with needing("trl"):
    import torch
    import trl
    from trl.trainer.dpo_trainer import DPOTrainer
    from trl.trainer.grpo_trainer import GRPOTrainer
    from trl.trainer.reward_trainer import RewardTrainer
    from trl.trainer.rloo_trainer import RLOOTrainer
    from trl.trainer.sft_trainer import SFTTrainer

from unittest.mock import patch

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.integrations.common import Binding
from curriculum_sampler.integrations.common.floors import require_floor
from curriculum_sampler.integrations.transformers.loader import our_loader
from curriculum_sampler.integrations.transformers.trainer import CurriculumTrainerMixin
from curriculum_sampler.integrations.transformers.trl_trainers import kind_of, release_error, trl_name
from curriculum_sampler.integrations.trl.rewards import (
    check_reward_name,
    combined_rewards,
    mean_rewards,
    share_of_equal_groups,
)
from curriculum_sampler.support.numbers import divided_up


class _OnTRL(CurriculumTrainerMixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_floor(trl)
        super().__init__(*args, **kwargs)


class CurriculumGroupsMixin(_OnTRL):
    """Serves TRL's trainers that generate for many prompts at once, such as GRPOTrainer and DistillationTrainer.

    A curriculum step is one generation, however often it is used.

    Unless there is a `curriculum_signal`, each generation's mean reward is reported to the adaptive metrics. A
    source's own metric hears that of its rows. Under `sample_results`, each prompt's rewards are reported.

    Args:
        curriculum_reward: The name of the one reward function that counts, in place of the weighted sum of all.
    """

    _left_at: object = None  # the mark that the last fetch left
    _first_step = 0  # the curriculum step in which TRL's count of micro-batches was 0
    _ids_by_step: dict[int, list[int]]  # this rank's, of the last fetch

    def __init__(self: Any, *args: Any, curriculum_reward: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._curriculum_reward = curriculum_reward
        if curriculum_reward is not None:
            check_reward_name(curriculum_reward, getattr(self, "reward_func_names", []))
            if self.signal_reporter is not None:
                raise ConfigError("curriculum_reward and curriculum_signal are both given.", "Leave one out.")

    def sampler_keywords(self: Any, settings: Settings) -> dict[str, Any]:
        args = self.args
        if hasattr(args, "steps_per_generation"):
            splits = args.steps_per_generation
            repeats = splits * self.num_iterations
        elif kind_of(self).takes == "steps":
            splits = args.gradient_accumulation_steps
            repeats = splits
        else:
            raise ConfigError(
                f"{trl_name(self) or type(self).__name__} takes each batch once, and CurriculumGroupsMixin repeats it.",
                "Use CurriculumTrainerMixin.",
            )
        if settings.batch_sizes:
            raise ConfigError(
                f"{settings.origin} has a batch_schedule, but TRL splits a generation of one size.", "Leave it out."
            )
        if self.accelerator.split_batches:
            raise ConfigError(
                "split_batches would make batches of another size than generation_batch_size.", "Set it to False."
            )
        at_once = divided_up(args.gradient_accumulation_steps, repeats)
        delay = settings.sampling.feedback_delay
        is_adaptive = any(metric.schedule_type == "adaptive" for metric in settings.metrics.values())
        if at_once > delay and (is_adaptive or settings.results is not None):
            raise ConfigError(
                f"The Trainer fetches the prompts of {at_once} generations at once, before the first has a reward, and "
                f"feedback_delay is {delay}.",
                f"Raise feedback_delay to {at_once}, or raise steps_per_generation.",
            )
        return {
            "micro_batch_size": self._train_batch_size * splits,
            "gradient_accumulation_steps": repeats,
            "num_generations": getattr(self, "num_generations", 1),
            # TRL drops an epoch's last few prompts, but "once" promises every sample.
            "drop_last": not settings.order_kind.gives_unseen_first or args.dataloader_drop_last or None,
        }

    @property
    def _binding_in_training(self: Any) -> Binding | None:
        loader = our_loader(self.callback_handler.train_dataloader)
        return None if loader is None else loader.binding

    def get_batch_samples(self: Any, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        binding = self._binding_in_training
        if binding.view.mark is not self._left_at:
            self._put_in_phase(binding)
        start = binding.view.fetched
        batches, num_items = super().get_batch_samples(epoch_iterator, *args, **kwargs)
        self._left_at = binding.view.mark
        needs_ids = binding.view.sources_of_adaptive_metrics or binding.view.learns_from_results
        self._ids_by_step = binding.view.ids_by_step(start, len(batches)) if needs_ids else {}
        return batches, num_items

    def _put_in_phase(self: Any, binding: Binding) -> None:
        """TRL generates by its own count of micro-batches, which a resume, a skip or a cut parts from the stream."""
        repeats = binding.view.shape.accumulation
        phase = (repeats - binding.view.batches_left_in_step) % repeats
        count = self.state.global_step * self.args.gradient_accumulation_steps
        count_in_phase = count + (phase - count) % repeats
        setattr(self, kind_of(self).counter, count_in_phase)
        self._buffered_inputs = None
        step_of_next_batch = binding.sampler.curriculum_step + (0 if phase else 1)
        self._first_step = step_of_next_batch - count_in_phase // repeats

    def _prepare_inputs(self: Any, generation_batch: Any) -> Any:
        # Without this flag, TRL sets its count anew from the optimizer's, which short steps put out of phase.
        with patch.multiple(self.args, ignore_data_skip=True):
            return super()._prepare_inputs(generation_batch)  # type: ignore[misc]

    def _calculate_rewards(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._rewards_by_function = super()._calculate_rewards(*args, **kwargs)  # type: ignore[misc]
        return self._rewards_by_function

    def _generate_and_score_completions(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._generate_and_report(super()._generate_and_score_completions, *args, **kwargs)  # type: ignore[misc]

    def _prepare_training_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The self-distillation trainers' name for the same."""
        return self._generate_and_report(super()._prepare_training_batch, *args, **kwargs)  # type: ignore[misc]

    def _generate_and_report(self: Any, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_training = self.model.training
        scored = generate(*args, **kwargs)
        if self.model.training and not is_training:  # as continuous batching leaves it, even in evaluation
            self.model.eval()
        binding = self._binding_in_training
        has_rewards = bool(getattr(self, "reward_func_names", None))
        if not is_training or not has_rewards or binding is None:
            return scored
        cycles, phase = divmod(self._step, binding.view.shape.accumulation)
        if phase:  # a resume inside a cycle generates again, for a step whose reward is in the checkpoint
            return scored
        if binding.view.adaptive_metrics and self.signal_reporter is None:
            self._report_rewards(binding, self._first_step + cycles)
        if binding.view.learns_from_results:
            self._report_results(binding, self._first_step + cycles)
        return scored

    def _report_results(self: Any, binding: Binding, step: int) -> None:
        """TRL has gathered the rewards of all ranks' rows."""
        if self._curriculum_reward is None:
            rewards = combined_rewards(self._rewards_by_function, self.reward_weights)
        else:
            rewards = self._rewards_by_function[:, self.reward_func_names.index(self._curriculum_reward)]
        ids = self._ids_by_step[step]
        own_rewards = rewards.view(-1, len(ids))[self.accelerator.process_index]
        binding.sampler.report_samples(ids, own_rewards, step)
        self._metrics["train"]["samples/equal_groups"].append(share_of_equal_groups(rewards, self.num_generations))

    def _report_rewards(self: Any, binding: Binding, step: int) -> None:
        ids = self._ids_of_all_ranks(binding, step) if binding.view.sources_of_adaptive_metrics else None
        if self._curriculum_reward is not None:
            rewards = self._rewards_by_function[:, self.reward_func_names.index(self._curriculum_reward)]
        elif ids is not None or not self._metrics["train"].get("reward"):
            rewards = combined_rewards(self._rewards_by_function, self.reward_weights)
        else:  # as it is logged, after whatever a subclass does to it
            rewards = torch.tensor(self._metrics["train"]["reward"][-1:], dtype=torch.float64)
        binding.sampler.report(mean_rewards(binding.view, rewards, ids), step)

    def _ids_of_all_ranks(self: Any, binding: Binding, step: int) -> list[int]:
        own = torch.tensor(self._ids_by_step[step], device=self.accelerator.device)
        return list(self.accelerator.gather(own).tolist())


class CurriculumSFTTrainer(_OnTRL, SFTTrainer):
    """An SFTTrainer with the keywords of `CurriculumTrainerMixin`."""


class CurriculumDPOTrainer(_OnTRL, DPOTrainer):
    """A DPOTrainer with the keywords of `CurriculumTrainerMixin`."""


class CurriculumRewardTrainer(_OnTRL, RewardTrainer):
    """A RewardTrainer with the keywords of `CurriculumTrainerMixin`."""


class CurriculumGRPOTrainer(CurriculumGroupsMixin, GRPOTrainer):
    """A GRPOTrainer with the keywords of `CurriculumTrainerMixin`."""


class CurriculumRLOOTrainer(CurriculumGroupsMixin, RLOOTrainer):
    """An RLOOTrainer with the keywords of `CurriculumTrainerMixin`."""


class _ExperimentalDistillation:
    """Stands in for the trainer in the releases of TRL that have it only among their experiments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise release_error("DistillationTrainer")


_Distillation: Any = getattr(trl, "DistillationTrainer", _ExperimentalDistillation)


class CurriculumDistillationTrainer(CurriculumGroupsMixin, _Distillation):  # type: ignore[misc]
    """A DistillationTrainer with the keywords of `CurriculumTrainerMixin`."""
