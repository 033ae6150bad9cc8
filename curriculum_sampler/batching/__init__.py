"""Batchers: from a source to the micro-batches of each step."""
