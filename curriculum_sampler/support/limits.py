"""The largest sizes that the package takes."""

MAX_SAMPLES = 2**48
MAX_STEPS = 2**62  # also the length of a run that has no end
