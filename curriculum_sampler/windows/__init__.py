"""Token files as a dataset of windows."""
