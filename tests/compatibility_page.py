"""Makes docs/compatibility.md from the rows in tests/integration/matrix. `make api` runs this."""

import runpy

from support import ROOT, TESTS

PAGE = ROOT / "docs" / "compatibility.md"
FRAMEWORKS = ("accelerate", "torchdata", "transformers", "trl", "lightning", "deepspeed")
OPENING = """# What each framework's options do here

This page is made from the tests, by `make api`. [The recipes](frameworks.md) have a page of their own.

- **Exact:** the model gets the same ids that the sampler alone would give, for the same global batch. Under the Trainer
  and Lightning, a plain shuffle also has the steps, learning rates and validations of the framework's own loader.
- **Refused by name:** you get a `ConfigError` that names the option, before any wrong batch.

The rows run on CPUs, with 1 or 2 ranks over gloo. FSDP, context parallelism, XLA and Lightning's DeepSpeed strategy
need other devices, and have not been run. Further tests show that DeepSpeed's losses are bit-identical after a restart,
under ZeRO 0 to 3, pipelines and tensor parallelism. On DeepSpeed 0.19.6, ZeRO 3's losses on two gloo ranks vary from
run to run with any loader."""


def page():
    files = (TESTS / "integration" / "matrix" / f"test_{name}.py" for name in FRAMEWORKS)
    return "\n\n".join([OPENING, *(runpy.run_path(str(file))["MATRIX"].table() for file in files)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
