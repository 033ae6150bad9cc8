"""Holds what every layer may use: ranks, logging, progress bars, files and the cache."""
