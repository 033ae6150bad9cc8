"""A run of each feature, as release 0.3.0 saved it. To record them, run this file with that release first on the path.

Each file holds a state from inside a step, the micro-batches that follow, and the state after those.
"""

import json

import numpy as np

from curriculum_sampler import CurriculumSampler, TokenDocuments, TokenWindows, balanced, one_pass
from curriculum_sampler.config.settings import load_settings

from features import FEATURES, LABELS, ONCE, SAVED_AFTER, SIZE, SIZES, SLOW, SORTED, drive
from support import MIXTURE, TESTS, adaptive, config, scores, with_budget, with_mixture, with_sampling_keys

FOLDER = TESTS / "fixtures" / "format-4"
TOKEN_FILES = {name: TESTS / "fixtures" / "token-files" / f"megatron-{name}.bin" for name in ("int32", "uint16")}
RECORDED = 30
BATCHES_BEFORE_A_CHANGE = 10
WEIGHTS = np.arange(SIZE) % 4 / 2
KEYED = config({"a": SLOW}, epochs=9)
SKIPS = [{"at_step": 3, "steps": 2}, {"at_step": 24, "steps": 3}]
WARM_UP = {"batch_schedule": "0:12 6K:24 25K:48"}
SMALLER = {"num_samples": 300}

# A config, and the sampler's keywords. "before" is the run that this one took over from.
NEW_IN_FORMAT_4 = {
    "deepspeed-order": (config({"a": SLOW}, order="deepspeed", epochs=9), {}),
    "filled": (with_sampling_keys(ONCE, last_step="fill"), {}),
    "growing-accumulation": (
        with_sampling_keys(KEYED, **WARM_UP, batch_schedule_grows="accumulation"),
        {"lengths": True},
    ),
    "once-adaptive": (config({"a": adaptive()}, order="once", epochs=9), {}),
    "groups-batch-schedule": (
        with_sampling_keys(KEYED, batch_schedule="0:3 2K:6"),
        {"num_generations": 2, "lengths": True},
    ),
    "skip": (with_sampling_keys(config({"a": SLOW}, order="once", epochs=9), skip=SKIPS), {}),
    "exclude": (with_sampling_keys(KEYED, exclude=list(range(0, SIZE, 7))), {}),
    "exclude-mixture-budget": (
        with_sampling_keys(with_budget(with_mixture(ONCE, **MIXTURE), 300), exclude=list(range(0, SIZE, 7))),
        {"sources": SIZES, "lengths": True},
    ),
    "grown": (
        with_budget(ONCE, 200),
        {"lengths": True, "before": (with_budget(ONCE, 200), SMALLER | {"lengths": True})},
    ),
    "grown-keyed": (KEYED, {"before": (KEYED, SMALLER)}),
    "weights": (with_sampling_keys(None, samples_per_epoch=700), {"sample_weights": WEIGHTS}),
    "weights-keyed": (KEYED, {"sample_weights": balanced(LABELS)}),
    "weights-once-budget": (with_budget(ONCE, 300), {"sample_weights": WEIGHTS, "lengths": True}),
    "weights-sorted": (SORTED, {"sample_weights": WEIGHTS}),
    "weights-mixture": (with_mixture(KEYED, **MIXTURE), {"sample_weights": WEIGHTS, "sources": SIZES}),
    "weights-changed": (
        with_sampling_keys(None, samples_per_epoch=700),
        {
            "sample_weights": WEIGHTS,
            "before": (with_sampling_keys(None, samples_per_epoch=700), {"sample_weights": 2 - WEIGHTS}),
        },
    ),
    "one-source": (with_mixture(KEYED, batches="one_source", **MIXTURE), {"sources": LABELS}),
}
ON_TOKEN_FILES = ["windows-of-tokens", "documents"]
ON_NUMBERS = FEATURES | NEW_IN_FORMAT_4
NAMES = [*ON_NUMBERS, *ON_TOKEN_FILES]


def on_numbers(settings, options):
    options = dict(options)
    before = options.pop("before", None)
    size = options.pop("num_samples", SIZE)
    all_scores = {"a": scores("a", SIZE), "b": scores("b", SIZE), "y/b": scores("b", 100)}
    options["scores"] = {name: all_scores[name][:size] for name in load_settings(settings).metrics}
    options["lengths"] = scores("lengths", SIZE)[:size] if options.get("lengths") else None
    sampler = CurriculumSampler(settings, size, 12, 2, **options)
    if before is not None:
        earlier = on_numbers(*before)
        drive(earlier, BATCHES_BEFORE_A_CHANGE)
        sampler.load_state_dict(earlier.state_dict(), allow_changes={"schedule", "mixture", "grow"})
    return sampler


def on_token_files(name):
    if name == "documents":
        data = TokenDocuments(TOKEN_FILES, 3)
        settings = one_pass("length", num_epochs=20, max_tokens=8, cost="packed")
        return CurriculumSampler(settings, len(data), None, 2, lengths=data.lengths, scores={"length": data.lengths})
    data = TokenWindows(TOKEN_FILES, 4)
    return CurriculumSampler(None, len(data), 2, 2, sources=data.sources, lengths=data.lengths, num_epochs=20)


def build(name):
    return on_token_files(name) if name in ON_TOKEN_FILES else on_numbers(*ON_NUMBERS[name])


def record(name):
    sampler = build(name)
    drive(sampler, SAVED_AFTER)
    state = sampler.state_dict()
    batches = drive(sampler, RECORDED)
    return {"state": state, "batches": batches, "last_state": sampler.state_dict()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in NAMES:
        (FOLDER / f"{name}.json").write_text(json.dumps(record(name), separators=(",", ":")) + "\n")
