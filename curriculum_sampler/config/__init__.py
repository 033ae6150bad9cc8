"""Turns a DeepSpeed config into validated settings."""
