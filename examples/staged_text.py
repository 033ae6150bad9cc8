"""Pretrain a small model on real text: a staged mixture under a token budget, with an anneal on the best samples.

The sources are the docstrings and the functions of Python's standard library, and the tokens are bytes. The figures at
the end are counted on the tensors that the model got. It takes a few seconds.
"""

import ast
import sysconfig
import zlib
from collections import Counter
from pathlib import Path

import torch

from curriculum_sampler import CurriculumLoader, CurriculumSampler

LONGEST, PADDING = 256, 256
STEPS = 300

best_last = {
    "difficulty_type": "quantile",
    "easy": "high",
    "min_difficulty": 0.25,
    "max_difficulty": 1,
    "schedule_type": "fixed_discrete",
    "schedule_config": {"difficulty": [1, 0.25], "max_step": ["80%"]},
}
CONFIG = {
    "enabled": True,
    "data_sampling": {
        "enabled": True,
        "total_steps": STEPS,
        "dynamic_batching": {"enabled": True, "max_tokens": 1024},
        "mixture": {
            "unit": "tokens",
            "weights": {"prose": 4, "code": 1},
            "stages": [{"from_step": "50%", "weights": {"prose": 1, "code": 4}}],
        },
        "curriculum_learning": {"enabled": True, "order": "once", "curriculum_metrics": {"variety": best_last}},
    },
}


def read_sources():
    """Each source's texts, as bytes. No text is there twice."""
    source_of = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text(errors="replace")
        lines = text.split("\n")
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef):
                code = "\n".join(lines[node.lineno - 1 : node.end_lineno])
                source_of.setdefault(code.encode()[:LONGEST], "code")
                source_of.setdefault((ast.get_docstring(node) or "").encode()[:LONGEST], "prose")
    return {
        name: [text for text, own in source_of.items() if own == name and len(text) > 20] for name in ("prose", "code")
    }


def variety(text):
    """It stands in for a quality score: repetitive text compresses well."""
    return len(zlib.compress(text)) / len(text)


def padded(texts):
    rows = [torch.tensor(list(text)) for text in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


class Model(torch.nn.Module):
    """It predicts each byte from the eight before it, and keeps what it was given."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(PADDING + 1, 32)
        self.context = torch.nn.Conv1d(32, 128, 8)
        self.head = torch.nn.Linear(128, PADDING)
        self.given = []

    def forward(self, rows):
        self.given.append([bytes(row[row != PADDING].tolist()) for row in rows])
        inputs = torch.nn.functional.pad(self.embedding(rows[:, :-1]).transpose(1, 2), (7, 0))
        logits = self.head(self.context(inputs).relu().transpose(1, 2))
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), rows[:, 1:].flatten(), ignore_index=PADDING, reduction="sum"
        )


def train(sources):
    texts = [*sources["prose"], *sources["code"]]
    scores = {"variety": [variety(text) for text in texts]}
    sampler = CurriculumSampler(CONFIG, sources=sources, scores=scores, lengths=[len(text) for text in texts])
    loader = CurriculumLoader(sources, sampler, collate_fn=padded)
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(sampler.num_epochs):
        for rows in loader:
            loss = model(rows) / (sampler.tokens_in_step - sampler.samples_in_step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if sampler.curriculum_step % 50 == 0:
                print(f"step {sampler.curriculum_step}: loss {loss.item():.2f}")
    return model


def describe(model, sources):
    prose = set(sources["prose"])
    bars = {name: sorted(map(variety, texts))[len(texts) * 3 // 4] for name, texts in sources.items()}
    for first, last in ((1, 149), (150, 240), (241, STEPS)):
        texts = [text for batch in model.given[first - 1 : last] for text in batch]
        tokens = Counter()
        best = 0
        for text in texts:
            name = "prose" if text in prose else "code"
            tokens[name] += len(text)
            best += variety(text) >= bars[name]
        print(
            f"steps {first}-{last}: {tokens['prose'] / tokens.total():.0%} of the tokens are prose, and "
            f"{best / len(texts):.0%} of the samples are of their source's best quarter"
        )


if __name__ == "__main__":
    texts_by_source = read_sources()
    describe(train(texts_by_source), texts_by_source)
