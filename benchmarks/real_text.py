"""Real text that every machine has, and a small causal model to train on it."""

import ast
import sysconfig
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

VOCABULARY, LONGEST = 1024, 512


def functions(count: int) -> list[list[int]]:
    """The tokens of functions of Python's standard library, under a byte-pair encoding that is made from them."""
    texts = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        lines = path.read_text(errors="replace").splitlines()
        nodes = (node for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.FunctionDef))
        texts += ["\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in nodes]
    texts = texts[:: max(1, len(texts) // count)][:count]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False))
    return [each.ids[:LONGEST] for each in tokenizer.encode_batch(texts)]


class LanguageModel(torch.nn.Module):
    def __init__(self, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(VOCABULARY, width), torch.nn.Embedding(LONGEST, width)
        block = torch.nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.blocks = torch.nn.TransformerEncoder(block, layers, torch.nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = torch.nn.Linear(width, VOCABULARY)
        for embedding in (self.tokens, self.places):
            torch.nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, rows: list[list[int]]) -> torch.Tensor:
        """The summed loss of these rows, which are padded on the right."""
        padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in rows], True, -100)
        inputs, width = padded[:, :-1].clamp(min=0), padded.shape[1] - 1
        mask = torch.nn.Transformer.generate_square_subsequent_mask(width)
        hidden = self.blocks(self.tokens(inputs) + self.places.weight[:width], mask, is_causal=True)
        return torch.nn.functional.cross_entropy(
            self.head(hidden).flatten(0, 1), padded[:, 1:].flatten(), reduction="sum"
        )
