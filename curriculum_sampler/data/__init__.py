"""Holds what a run knows of its samples: their scores, lengths, sources and contents."""
