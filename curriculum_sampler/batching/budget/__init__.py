"""The batcher of a token budget, and its parts."""
