"""Trains on Python's manual with a few bad rows in it, finds those in the record, and repairs the run.

python examples/repair.py FOLDER
"""

import json
import random
import re
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers import DataCollatorWithFlattening, LlamaConfig, LlamaForCausalLM, TrainingArguments

from curriculum_sampler import batches
from curriculum_sampler.integrations.transformers import CurriculumTrainer

FIRST_ROWS = 600
ADDED_ROWS = 120
PLANTED = (60, 205, 451)
PROSE = re.compile("[A-Za-z][a-z ,.]{55,}")
SAVE_STEPS = 10
OUTLIER = 1.5  # times the median loss of its step


def read_texts() -> list[str]:
    lines = {line.strip() for topic in topics.values() for line in topic.splitlines()}
    texts = sorted(line for line in lines if PROSE.fullmatch(line))
    generator = random.Random(0)
    generator.shuffle(texts)
    for row in PLANTED:
        texts[row] = "".join(generator.choices("#$%&@^~|QXZJ0123456789", k=60))
    return texts[: FIRST_ROWS + ADDED_ROWS]


def make_trainer(folder: Path, texts: list[str], exclude: list[int]) -> CurriculumTrainer:
    """Tokens are bytes."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    schedule = {"num_train_epochs": 1, "learning_rate": 0.02, "per_device_train_batch_size": 8}
    return CurriculumTrainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=128, use_cache=False, **sizes)),
        TrainingArguments(str(folder), save_steps=SAVE_STEPS, disable_tqdm=True, report_to=[], **schedule),
        train_dataset=Dataset.from_dict({"input_ids": [list(text.encode()) for text in texts]}),
        data_collator=DataCollatorWithFlattening(),
        curriculum_config={"data_sampling": {"exclude": exclude}},
        curriculum_record=folder / "steps.jsonl",
        curriculum_allow_changes={"grow"},
    )


def find_bad_rows(record: Path) -> dict[int, int]:
    """Give the step of each row whose loss stands out in it."""
    step_of_row = {}
    for step in batches(record):
        limit = OUTLIER * statistics.median(step["losses"])
        for row, loss in zip(step["indices"], step["losses"], strict=True):
            if loss > limit:
                step_of_row[row] = step["step"]
    return step_of_row


def repair(folder: Path, texts: list[str]) -> tuple[CurriculumTrainer, Path | None]:
    """Give a trainer with the new rows and without the bad ones, and the last checkpoint from before those."""
    step_of_row = find_bad_rows(folder / "steps.jsonl")
    print(f"Bad rows, with their steps: {step_of_row}")
    last_good_step = min(step_of_row.values()) - 1
    saved_step = last_good_step - last_good_step % SAVE_STEPS
    checkpoint = folder / f"checkpoint-{saved_step}" if saved_step else None
    return make_trainer(folder, texts, exclude=sorted(step_of_row)), checkpoint


def main(folder: Path) -> None:
    texts = read_texts()
    folder.mkdir(parents=True)
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    make_trainer(folder, texts[:FIRST_ROWS], exclude=[]).train()
    (folder / "first-steps.jsonl").write_bytes((folder / "steps.jsonl").read_bytes())  # to look at later

    trainer, checkpoint = repair(folder, texts)
    print(f"Going on from {checkpoint}")
    trainer.train(checkpoint and str(checkpoint))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
