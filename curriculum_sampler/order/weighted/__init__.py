"""Drawing by `sample_weights`: what the orders need to give a sample several times in a pass, or not at all."""
