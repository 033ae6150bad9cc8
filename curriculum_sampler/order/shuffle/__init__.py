"""Randomness by integer arithmetic: the generator, permutations and lotteries."""
