"""The orders in which one set of samples can be drawn, by their names in a config."""

from curriculum_sampler.stream.deepspeed import DeepSpeedSource
from curriculum_sampler.stream.keyed import KeyedSource
from curriculum_sampler.stream.once import OnceSource
from curriculum_sampler.stream.source import Source

ORDERS: dict[str, type[Source]] = {"keyed": KeyedSource, "once": OnceSource, "deepspeed": DeepSpeedSource}
