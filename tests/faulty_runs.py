"""Runs that a fault of format 2 touched. As a script, with release d915025 first on the path, it records them."""

import json

import numpy as np

from curriculum_sampler import CurriculumLoader, CurriculumSampler, one_pass, truncate

from support import TESTS, config, metric, scores, stages, take, with_budget, with_mixture

FOLDER = TESTS / "fixtures" / "format-2-faults"
SIZE, SAVED_AFTER = 600, 3
LENGTHS = scores("lengths", SIZE)
SOURCES = {"sources": {"a": 300, "b": 300}}
ONLY_B_LATER = with_mixture(weights={"a": 1, "b": 0}, stages=[{"from_step": "80%", "weights": {"b": 1}}])
ONE_PASS = with_budget(one_pass("a", start=0.2, ramp="60%", seed=1234), 400)
CUT = metric(low=20, high=60, total_curriculum_step=40, clustering_type="single_cluster")
# A config, and the sampler's keywords.
RUNS = {
    "stage": (with_budget(ONLY_B_LATER, 400, cost="packed"), SOURCES),
    "anneal": (with_budget(config({"a": stages([100, 20], [10])}), 400, cost="packed"), {}),
    "one-pass": (ONE_PASS, {}),
    "one-window": (with_budget(None, 400), {}),
    "truncation": (with_budget(config({"a": CUT}), 400, cost="packed"), {}),
    "resized": (ONLY_B_LATER, SOURCES | {"micro_batch_size": 2}),
}


def build(name, **options):
    settings, keywords = RUNS[name]
    data = {"scores": {"a": scores("a", SIZE)}, "lengths": LENGTHS, "num_epochs": 1}
    sampler = CurriculumSampler(settings, SIZE, **data | keywords | options)
    if name != "truncation":
        return sampler

    def as_rows(ids):
        return np.array(ids)[:, None].repeat(100, 1)

    return CurriculumLoader(range(SIZE), sampler, collate_fn=as_rows, post_process=truncate("a"))


def ids_of(batches):
    return [[row[0] if isinstance(row, list) else row for row in batch] for batch in batches]


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in RUNS:
        run, before = build(name), []
        if name == "resized":
            before = take(earlier := build(name, micro_batch_size=8), 30)
            run.load_state_dict(earlier.state_dict(), allow_changes={"mixture"})
        if name == "one-pass":  # as under the Trainer
            run.follow_run(len(run))
        record = {"before": before + ids_of(take(run, SAVED_AFTER)), "state": run.state_dict(), "len": len(run)}
        record["batches"] = ids_of(take(run))
        (FOLDER / f"{name}.json").write_text(json.dumps(record, separators=(",", ":")) + "\n")
