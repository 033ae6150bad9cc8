"""Train a tiny language model under a curriculum, kill it mid-epoch, resume it, and compare with an unbroken run."""

import ast
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

from curriculum_sampler import CurriculumLoader, CurriculumSampler, write_index

SAMPLES, LONGEST, BATCH, EPOCHS = 2000, 128, 32, 3
SAVE_EVERY, KILL_AT = 25, 90


def docstrings() -> list[bytes]:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and len(text := ast.get_docstring(node) or "") > 1:
                found.append(" ".join(text.split()).encode()[:LONGEST])
        if len(found) >= SAMPLES:
            break
    return found[:SAMPLES]


def curriculum(index: Path) -> dict:
    length = {
        "index_to_sample_path": index / "length_index_to_sample",
        "index_to_metric_path": index / "length_index_to_metric",
        "difficulty_type": "value",
        "min_difficulty": 32,
        "max_difficulty": LONGEST,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 120, "difficulty_step": 8},
    }
    learning = {"enabled": True, "curriculum_metrics": {"length": length}}
    return {"enabled": True, "data_sampling": {"enabled": True, "num_epochs": EPOCHS, "curriculum_learning": learning}}


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(256, 32), nn.Dropout(0.1))
        self.recur = nn.GRU(32, 96, batch_first=True)
        self.predict = nn.Linear(96, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.predict(self.recur(self.embed(tokens[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


def collate(samples: list[tuple[int, list[int]]]) -> tuple[list[int], torch.Tensor]:
    rows = [torch.tensor(tokens) for _, tokens in samples]
    return [sample for sample, _ in samples], nn.utils.rnn.pad_sequence(rows, batch_first=True)


def train(work: Path, name: str, kill_at: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset = list(enumerate(json.loads((work / "texts.json").read_text())))
    model = ByteModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    sampler = CurriculumSampler(curriculum(work / "length"), len(dataset), BATCH)
    loader = CurriculumLoader(dataset, sampler, num_workers=1, collate_fn=collate)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, batches = work / f"{name}.pt", []
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for key, part in parts.items():
            part.load_state_dict(saved[key])
        torch.set_rng_state(saved["dropout"])
        batches = saved["batches"]

    def save() -> None:
        state = {key: part.state_dict() for key, part in parts.items()}
        torch.save({**state, "dropout": torch.get_rng_state(), "batches": batches}, work / "partial")
        (work / "partial").replace(checkpoint)

    with tqdm(total=EPOCHS * len(loader), initial=sampler.curriculum_step, unit="step", mininterval=0.5) as bar:
        while sampler.epoch < EPOCHS:
            for ids, tokens in loader:
                loss = model(tokens)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                batches.append(ids)
                bar.set_postfix(loss=f"{loss.item():.2f}", **sampler.current_difficulties, refresh=False)
                bar.update()
                if sampler.curriculum_step % SAVE_EVERY == 0:
                    save()
                if sampler.curriculum_step == kill_at:
                    bar.close()
                    os.kill(os.getpid(), signal.SIGKILL)
    save()


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        work, texts = Path(folder), docstrings()
        print(f"Scoring {len(texts):,} docstrings of the standard library by length.")
        (work / "texts.json").write_text(json.dumps([list(text) for text in texts]))
        write_index([len(text) for text in texts], work, "length")
        for title, name, kill_at in [
            ("An uninterrupted run:", "whole", 0),
            (f"A second run, killed with SIGKILL at step {KILL_AT}:", "broken", KILL_AT),
            ("A new process resumes it from its last checkpoint:", "broken", 0),
        ]:
            print(title, flush=True)
            status = subprocess.run([sys.executable, __file__, folder, name, str(kill_at)], check=False).returncode
            if status != (-signal.SIGKILL if kill_at else 0):
                print(f"That run ended with status {status}.")
                return 1
        whole, broken = (torch.load(work / f"{name}.pt", weights_only=True) for name in ("whole", "broken"))
    same_batches = sum(one == other for one, other in zip(whole["batches"], broken["batches"], strict=True))
    same_weights = all(torch.equal(weight, broken["model"][key]) for key, weight in whole["model"].items())
    print(f"Same batches: {same_batches} of {len(whole['batches'])}.")
    print(f"Final weights: {'bit-identical' if same_weights else 'DIFFERENT'}.")
    return 0 if same_weights and same_batches == len(whole["batches"]) else 1


if __name__ == "__main__":
    sys.exit(train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])) if sys.argv[1:] else main())
