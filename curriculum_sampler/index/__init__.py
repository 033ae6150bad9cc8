"""Difficulty indexes: sample ids sorted by score, in DeepSpeed's file format."""
