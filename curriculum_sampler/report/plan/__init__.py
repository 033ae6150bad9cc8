"""`plan`: what a curriculum will do, before training."""
