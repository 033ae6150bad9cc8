"""From an order of ids to the micro-batches of each step."""
