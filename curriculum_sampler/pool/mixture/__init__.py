"""A mixture of sources: where they lie, their shares over the run, and their own curricula."""
