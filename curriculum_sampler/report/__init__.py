"""Answers about a curriculum, an index or a checkpoint, without training."""
