"""Turns an order of ids into the micro-batches of each step."""
