"""Saved states: our format, DeepSpeed's formats, and the files that hold them."""
