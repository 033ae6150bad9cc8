"""Data under a plan: which samples are admitted, and in which clusters."""
