"""Orders: how the generator's draws become samples.

An order has an immutable state with `rng_state` and `draws` (a position per cluster), and one method:
`step(state, clusters before, clusters now, ...)` gives the next state and this rank's ids.
"""
