"""Scoring a dataset, and writing the index."""
