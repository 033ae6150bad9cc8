"""The oldest release of each framework that the adapters take."""

from types import ModuleType

from packaging.version import Version

from curriculum_sampler.errors import ConfigError

# Those on which `make test-oldest` passes.
FLOORS = {
    "accelerate": "1.9.0",
    "axolotl": "0.19.0",  # by `make test-axolotl`
    "deepspeed": "0.16.9",
    "lightning": "2.4.0",
    "transformers": "4.57.6",
    "trl": "1.9.0",
}


def require_floor(package: ModuleType) -> None:
    floor = FLOORS[package.__name__.removeprefix("pytorch_")]
    release = Version(package.__version__).base_version
    if Version(release) < Version(floor):
        raise ConfigError(
            f"{package.__name__} is at {package.__version__}, and this adapter needs {floor} or later.",
            "Upgrade it, or use CurriculumLoader in a loop of your own.",
        )
