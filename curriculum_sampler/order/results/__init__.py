"""The order of `sample_results`, which draws samples by what was last reported of them."""
