"""The learners for `sample_results`. Each takes groups of rollouts on prompts, and learns from their advantages."""

import copy
import re
from functools import cache
from itertools import cycle
from typing import NamedTuple, Protocol

import numpy as np
import torch

GENERATIONS = 8
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRAINED_LAYERS = 2
_HELD_OUT = 200
_QUESTIONS = 1200


class Groups(NamedTuple):
    """A row per prompt."""

    ids: np.ndarray
    answers: np.ndarray
    rewards: np.ndarray

    @property
    def advantages(self) -> np.ndarray:
        """GRPO's."""
        centred = self.rewards - self.rewards.mean(axis=1, keepdims=True)
        return centred / (self.rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4)


class Learner(Protocol):
    def roll_out(self, ids: np.ndarray) -> Groups: ...

    def learn(self, groups: Groups) -> None: ...

    def value(self) -> float:
        """The chance of a right answer, on prompts that are never trained on."""


def simulated_difficulties(size: int) -> np.ndarray:
    return np.random.default_rng(size).normal(2, 4, size)


class Simulated:
    """One skill, against each prompt's difficulty. It rises by the policy gradient of that one number."""

    def __init__(self, size: int, seed: int, rate: float) -> None:
        self._difficulties = simulated_difficulties(size)
        self._held_out = simulated_difficulties(_HELD_OUT)
        self._draw = np.random.default_rng(seed)
        self._rate = rate
        self._skill = 0.0

    def _chances(self, difficulties: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(2 * (difficulties - self._skill)))

    def roll_out(self, ids: np.ndarray) -> Groups:
        is_right = self._draw.random((len(ids), GENERATIONS)) < self._chances(self._difficulties[ids])[:, None]
        return Groups(ids, is_right, is_right.astype(float))

    def learn(self, groups: Groups) -> None:
        gradients = groups.rewards - self._chances(self._difficulties[groups.ids])[:, None]
        self._skill += self._rate * float((groups.advantages * gradients).mean())

    def value(self) -> float:
        return float(self._chances(self._held_out).mean())


class _Prompts(NamedTuple):
    model: torch.nn.Module
    states: torch.Tensor  # of each prompt's tokens, before the layers that are trained; padded on the right
    last_places: torch.Tensor
    answers: torch.Tensor


def _questions(vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """The first or the last letter of a word from the model's vocabulary. The first questions are held out."""
    words = sorted(token[1:] for token in vocabulary if re.fullmatch("Ġ[a-z]{4,}", token))
    chosen = np.random.default_rng(0).choice(words, _QUESTIONS, replace=False).tolist()
    ends = (("starts", 0), ("ends", -1))
    return [
        (f'The word "{word}" {verb} with the letter "', word[place]) for word, (verb, place) in zip(chosen, cycle(ends))
    ]


@cache
def _prompts() -> _Prompts:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    questions = _questions(tokenizer.get_vocab())
    prompts = tokenizer([question for question, _ in questions], padding=True, return_tensors="pt")
    outputs = (model.model(ids, output_hidden_states=True, use_cache=False) for ids in prompts.input_ids.split(64))
    states = torch.cat([output.hidden_states[-1 - _TRAINED_LAYERS] for output in outputs])
    answers = torch.tensor(tokenizer.convert_tokens_to_ids([letter for _, letter in questions]))
    return _Prompts(model, states, prompts.attention_mask.sum(dim=1) - 1, answers)


class Pretrained:
    """GRPO on the last layers of a real model, with answers of one token, sampled from its whole vocabulary.

    What the frozen layers make of each prompt is worked out once. Each batch is used for one update, so the ratio of
    the policies is 1, and there is no KL term.
    """

    def __init__(self, size: int, seed: int, rate: float) -> None:
        self._prompts = _prompts()
        self._layers = copy.deepcopy(self._prompts.model.model.layers[-_TRAINED_LAYERS:]).requires_grad_()
        self._optimizer = torch.optim.Adam(self._layers.parameters(), rate, fused=True)
        self._generator = torch.Generator().manual_seed(seed)

    def _log_chances(self, rows: torch.Tensor) -> torch.Tensor:
        trunk = self._prompts.model.model
        states = self._prompts.states[rows]
        positions = trunk.rotary_emb(states, torch.arange(states.shape[1])[None])
        for layer in self._layers:
            states = layer(states, position_embeddings=positions)
        last_states = states[torch.arange(len(rows)), self._prompts.last_places[rows]]
        return self._prompts.model.lm_head(trunk.norm(last_states)).log_softmax(dim=1)

    @torch.no_grad()
    def chances(self, rows: torch.Tensor) -> torch.Tensor:
        return self._log_chances(rows).gather(1, self._prompts.answers[rows, None])[:, 0].exp()

    @torch.no_grad()
    def roll_out(self, ids: np.ndarray) -> Groups:
        rows = torch.as_tensor(ids) + _HELD_OUT
        answers = torch.multinomial(self._log_chances(rows).exp(), GENERATIONS, True, generator=self._generator)
        return Groups(ids, answers.numpy(), (answers == self._prompts.answers[rows, None]).double().numpy())

    def learn(self, groups: Groups) -> None:
        has_gradient = groups.advantages.any(axis=1)  # the other groups need no second look
        if not has_gradient.any():
            return
        advantages = torch.tensor(groups.advantages[has_gradient], dtype=torch.float32)
        log_chances = self._log_chances(torch.as_tensor(groups.ids[has_gradient]) + _HELD_OUT)
        of_answers = log_chances.gather(1, torch.as_tensor(groups.answers[has_gradient]))
        loss = -(advantages * of_answers).sum() / groups.answers.size
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._layers.parameters(), 1)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def value(self) -> float:
        return self.chances(torch.arange(_HELD_OUT)).mean().item()


@cache
def pretrained_difficulties(size: int) -> np.ndarray:
    """How unlikely the model finds each right answer, before any training."""
    return -Pretrained(size, 0, 1e-5).chances(torch.arange(size) + _HELD_OUT).log().numpy()
