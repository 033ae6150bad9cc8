"""GRPO on graded sums, at a pace set by the reward. It trains a tiny model from nothing, in two minutes on one core.

A sum's level is its larger term, from 1 to 9. The level rises while the mean reward is above the target.
Usage: python grpo_arithmetic.py [STEPS]
"""

import sys
import tempfile

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
    set_seed,
)
from trl import GRPOConfig

from curriculum_sampler.integrations.trl import CurriculumGRPOTrainer

set_seed(0)
sums = [(a, b) for a in range(10) for b in range(10)]
dataset = Dataset.from_list([{"prompt": f"{a} + {b} =", "answer": str(a + b), "level": max(a, b)} for a, b in sums])

vocabulary = [*map(str, range(19)), "+", "=", "<end>"]
words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, unk_token="<end>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), **sizes))


def is_right(completions, answer, **_):
    return [float(completion.strip() == right) for completion, right in zip(completions, answer, strict=True)]


level = {
    "difficulty_type": "value",
    "min_difficulty": 1,
    "max_difficulty": 9,
    "schedule_type": "adaptive",
    "schedule_config": {"target": 0.5, "gain": 0.2, "difficulty_step": 1},
}
config = {
    "enabled": True,
    "data_sampling": {
        "enabled": True,
        "curriculum_learning": {"enabled": True, "curriculum_metrics": {"level": level}},
    },
}


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            print(f"step {state.global_step}: reward {logs['reward']:.2f}, level {logs['difficulty/level']}")


with tempfile.TemporaryDirectory() as folder:
    arguments = GRPOConfig(
        folder,
        max_steps=int(sys.argv[1]) if len(sys.argv) > 1 else 600,
        per_device_train_batch_size=256,
        num_generations=16,
        max_completion_length=1,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=20,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        bf16=False,
    )
    trainer = CurriculumGRPOTrainer(
        model,
        is_right,
        arguments,
        train_dataset=dataset,
        processing_class=tokenizer,
        callbacks=[Progress()],
        curriculum_config=config,
        curriculum_scores={"level": "level"},
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
