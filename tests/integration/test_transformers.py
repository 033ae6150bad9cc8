"""The real Trainer. The `on_ranks` function runs in processes of its own."""

from functools import partial

import pytest
import torch

from curriculum_sampler import CheckpointError, CurriculumSampler, sorted_pass

import ranks
from ranks import new_warnings
from support import config, flat, scores, take

launch = partial(ranks.launch, preloaded=True)
SIZE = 48
ROWS = [{"input_ids": [sample + 1] * (1 + sample % 5), "unused": "text"} for sample in range(SIZE)]
SCORES = {"a": scores("a", SIZE)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(SIZE + 1, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
        self.seen = {True: [], False: []}

    def forward(self, input_ids, noise=None):
        self.seen[self.training].append((input_ids[:, 0] - 1).tolist())
        return {"loss": (self.layers(input_ids) - noise).square().mean()}


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return SIZE

    def __getitem__(self, sample):
        self.read.append(sample)
        return ROWS[sample]


def pad_and_mask(rows):
    assert all(row.keys() == {"input_ids"} for row in rows)
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": tokens, "noise": torch.rand(())}


def on_ranks_train(resumes):
    import datasets
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

    from curriculum_sampler.integrations.transformers import CurriculumTrainer, CurriculumTrainerMixin

    class Mixed(CurriculumTrainerMixin, Seq2SeqTrainer):
        pass

    def trainer(cls, folder, data, **options):
        torch.manual_seed(0)
        arguments = Seq2SeqTrainingArguments(
            folder,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            num_train_epochs=3,
            save_steps=1,
            logging_steps=1,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
            **options,
        )
        ours = {} if cls is Trainer else {"curriculum_config": config(epochs=1), "curriculum_scores": SCORES}
        return cls(Model(), arguments, train_dataset=data, eval_dataset=Rows(), data_collator=pad_and_mask, **ours)

    results = []
    for number, step in enumerate(resumes):
        data = Rows() if number < 2 else datasets.Dataset.from_list(ROWS)
        options = {"dataloader_num_workers": 2, "restore_callback_states_from_checkpoint": True} if number == 2 else {}
        run = trainer(Mixed if number == 1 else CurriculumTrainer, "again" if step else "run", data, **options)
        run.train(resume_from_checkpoint=f"run/checkpoint-{step}" if step else None)
        assert number == 2 or data.read == flat(run.model.seen[True])
        logged = [entry["difficulty/a"] for entry in run.state.log_history if "loss" in entry]
        results.append([run.model.seen[True], [weight.tolist() for weight in run.model.parameters()], logged])
    assert new_warnings() == []
    run.evaluate()
    plain = trainer(Trainer, "plain", Rows(), max_steps=2)
    plain.evaluate()
    assert run.model.seen[False] == plain.model.seen[False] != []
    if resumes == [0]:
        plain.train()
    else:
        with pytest.raises(CheckpointError, match="no sampler state"):
            trainer(CurriculumTrainer, "switched", Rows()).train(resume_from_checkpoint="plain/checkpoint-2")
    return results


@pytest.mark.parametrize("world", [1, 2])
def test_a_restart_gives_identical_weights(tmp_path, world):
    steps_per_epoch = 8 // world
    resumes = [3, steps_per_epoch, steps_per_epoch + 1]
    whole = launch(on_ranks_train, world, tmp_path, [0], launcher=world > 1)
    resumed = launch(on_ranks_train, world, tmp_path, resumes, launcher=world > 1)
    for rank in range(world):
        ((seen, weights, logged),) = whole[rank]
        assert seen == take(CurriculumSampler(config(), SIZE, 3, 2, rank, world, SCORES))
        assert (logged[0], logged[-1]) == (20, 100)
        for step, result in zip(resumes, resumed[rank], strict=True):
            assert result == [seen[2 * step :], weights, logged]
            assert result[0][:4] != seen[:4]


def test_a_column_of_tokens_scores_a_row_by_their_number(tmp_path):
    import datasets
    from transformers import TrainingArguments

    from curriculum_sampler.integrations.transformers import CurriculumTrainer

    arguments = TrainingArguments(tmp_path, per_device_train_batch_size=4, num_train_epochs=1, use_cpu=True)
    trainer = CurriculumTrainer(
        Model(),
        arguments,
        train_dataset=datasets.Dataset.from_list(ROWS),
        data_collator=pad_and_mask,
        curriculum_config=sorted_pass("length"),
        curriculum_scores={"length": "input_ids"},
    )
    trainer.train()
    lengths = [len(ROWS[sample]["input_ids"]) for sample in flat(trainer.model.seen[True])]
    assert lengths == sorted(len(row["input_ids"]) for row in ROWS)
