"""From a DeepSpeed config to validated settings."""
