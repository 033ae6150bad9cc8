"""Integer arithmetic that Python has no name for."""


def divided_up(amount: int, divisor: int) -> int:
    """The ceiling of the quotient, exact at any size."""
    return (amount + divisor - 1) // divisor
