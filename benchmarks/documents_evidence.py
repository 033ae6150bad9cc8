"""Does short-to-long training help? A small Llama on the sections of Python's manual, for equal CPU time.

The folder is that of Debian's package python3.11-doc. Each arm's learning rate is chosen on another seed.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from common import print_versions, row
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM

from curriculum_sampler import CurriculumLoader, CurriculumSampler, TokenDocuments, TokenWindows, compare, one_pass

SECONDS = 60
CHECKS = 5
ROW = 512
VOCABULARY = 4096
EOS = 0
HELD_OUT = 0.005
RATES = (0.001, 0.003, 0.009)
TUNING_SEED = 100
PACKED = {"dynamic_batching": {"enabled": True, "max_tokens": ROW, "cost": "packed"}}
WINDOWS, PIECES, SHORT_FIRST = "shuffled windows", "shuffled pieces", "pieces, short to long"


def write_tokens(folder: Path, work: Path) -> None:
    """The files train.bin and held-out.bin get different sections."""
    pages = (path.read_text() for path in sorted(folder.rglob("*.rst.txt")))
    sections = [each for page in pages for each in re.split(r"\n\n(?=.+\n[-=~^]{4,}\n|\.\. \w+:: \w)", page)]
    np.random.default_rng(0).shuffle(sections)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(sections, VOCABULARY, special_tokens=["<eos>"], show_progress=False)
    documents = [[*each.ids, EOS] for each in tokenizer.encode_batch(sections)]
    held_out = round(HELD_OUT * len(documents))
    for name, own in {"train": documents[held_out:], "held-out": documents[:held_out]}.items():
        np.concatenate(own).astype(np.uint16).tofile(work / f"{name}.bin")


def rows_of_pieces(path: Path, work: Path, seed: int, is_short_first: bool = False) -> CurriculumLoader:
    pieces = TokenDocuments(path, ROW, "uint16", EOS, cache=work)
    config = {"data_sampling": PACKED}
    if is_short_first:
        config = one_pass("length", start=0.3, ramp="85K tokens", max_tokens=ROW, cost="packed")
    scores = {"length": pieces.lengths}
    sampler = CurriculumSampler(config, len(pieces), lengths=pieces.lengths, scores=scores, seed=seed)
    return CurriculumLoader(pieces, sampler, collate_fn=pieces.collator(pad_to=ROW), seed_batches=False)


def rows_of(arm: str, work: Path, seed: int) -> CurriculumLoader:
    if arm != WINDOWS:
        return rows_of_pieces(work / "train.bin", work, seed, is_short_first=arm == SHORT_FIRST)
    windows = TokenWindows(work / "train.bin", ROW, "uint16", key="input_ids", eos=EOS, cache=work)
    return CurriculumLoader(windows, CurriculumSampler(None, len(windows), 1, seed=seed), seed_batches=False)


def held_out_loss(model: torch.nn.Module, rows: list[dict]) -> float:
    with torch.no_grad():
        losses = [model(**each).loss.item() for each in rows]
    return float(np.average(losses, weights=[(each["labels"] >= 0).sum().item() for each in rows]))


def trained(rows: CurriculumLoader, seed: int, rate: float, held_out: list[dict]) -> Iterator[tuple[float, float]]:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, tie_word_embeddings=True, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    spent = 0.0
    batches = iter(rows)
    for check in range(1, CHECKS + 1):
        while spent < SECONDS * check / CHECKS:
            began = time.process_time()
            progress = spent / SECONDS
            optimizer.param_groups[0]["lr"] = rate * min(10 * progress + 0.01, 1 - progress)
            model(**next(batches)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            spent += time.process_time() - began
        yield spent, held_out_loss(model, held_out)
    row(seed, rate, f"{rows.sampler.curriculum_step} rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("/usr/share/doc/python3.11/html/_sources"))
    torch.set_num_threads(1)
    print_versions("numpy", "torch", "transformers")
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_tokens(parser.parse_args().folder, work)
        held_out = list(rows_of_pieces(work / "held-out.bin", work, 0))
        row(f"{(work / 'train.bin').stat().st_size // 2:,} tokens", f"{len(held_out)} rows held out")

        @cache
        def curve(arm: str, seed: int, rate: float) -> list[tuple[float, float]]:
            points = list(trained(rows_of(arm, work, seed), seed, rate, held_out))
            row(arm, f"{points[-1][1]:.3f}")
            return points

        arms = (WINDOWS, PIECES, SHORT_FIRST)
        rates = {arm: min(RATES, key=lambda rate, arm=arm: curve(arm, TUNING_SEED, rate)[-1][1]) for arm in arms}
        for seed in range(5):  # the arms take turns, since a machine's speed drifts
            for arm in arms:
                curve(arm, seed, rates[arm])
        for arm in (PIECES, SHORT_FIRST):

            def train(sampler: CurriculumSampler, seed: int, arm: str = arm) -> list:
                own = arm if sampler.arm == "curriculum" else WINDOWS
                return curve(own, seed, rates[own])

            result = compare(train, None, 1, micro_batch_size=1, baseline={}, version=arm, progress=False)
            own, windows = result["arms"]["curriculum"], result["arms"]["shuffle"]
            speedup = "{:.2f} ({:.2f} to {:.2f})".format(own["speedup"], *own["interval"])
            ends = [f"{each['last_value']:.3f}" for each in (own, windows)]
            row(arm, *ends, own["ends"], speedup, own["verdict"], f"rates {rates[arm]}, {rates[WINDOWS]}")


if __name__ == "__main__":
    main()
