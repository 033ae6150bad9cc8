"""`compare`: the same training under a curriculum, a shuffle and two controls."""
