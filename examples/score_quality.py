"""Scores the windows of make_shards.py by how much they surprise a small model of trusted text. Low is good.

That is the idea of CCNet's filter. Noise surprises such a model most. Repeats do not, so a rule ranks them last.
"""

import numpy as np

from curriculum_sampler import TokenWindows, analyze

VOCABULARY = 256
FEWEST_DISTINCT_TOKENS = 12
WORST = 100.0


class Surprise:
    """The mean of -log p(token | the token before it), with p counted in the trusted windows."""

    def __init__(self, trusted):
        counts = np.full((VOCABULARY, VOCABULARY), 0.01)
        for window in trusted:
            np.add.at(counts, (window[:-1], window[1:]), 1)
        self.by_pair = -np.log(counts / counts.sum(axis=1, keepdims=True))

    def __call__(self, windows):
        surprises = self.by_pair[windows[:, :-1], windows[:, 1:]].mean(axis=1)
        is_varied = [len(set(window.tolist())) >= FEWEST_DISTINCT_TOKENS for window in windows]
        return np.where(is_varied, surprises, WORST)


if __name__ == "__main__":
    trusted = TokenWindows("shards/*/000.bin", 64, "uint16")
    data = TokenWindows(["shards/prose/*.bin", "shards/code/*.bin"], 64, "uint16", overlap=1)
    analyze(data, {"surprise": Surprise(trusted)}, "scores", collate_fn=np.stack)
