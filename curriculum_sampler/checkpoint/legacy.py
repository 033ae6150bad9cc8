"""States that hold NumPy's global generator where the sampler's should be, as DeepSpeed's did before 0.20.2."""

from collections.abc import Mapping

OUR_LEGACY_WARNING = (
    "This legacy checkpoint holds NumPy's global RNG state as np_rng_state, not the sampler's generator. The step and "
    "the cluster positions are restored, and the generator is worked out again from the seed. The order from here on "
    "may differ only if the run was ever loaded with strict=False, or the state is damaged, which cannot be ruled out "
    "without its generator. Checkpoints saved from now on resume exactly."
)


def is_global_rng_state(value: object) -> bool:
    """Tell whether this is what `np.random.get_state` returns, in either of its forms."""
    if isinstance(value, Mapping):
        return str(value.get("bit_generator")) == "MT19937"
    return isinstance(value, list | tuple) and len(value) == 5 and str(value[0]) == "MT19937"
