"""A sparse block beside our dense one. Random weights have no structure, so the guard makes it dense."""

import functools

from harness.compare import relative_error
from harness.host import Model
from harness.measure import GPU, metered

from ..report import Figures
from .bench import Bench
from .stacks import STACKS
from .workloads import Workload

MOST_MEMORY = 1.5


def compare(bench: Bench, workload: Workload) -> None:
    dense, samples = bench.patched(workload, STACKS[workload.family]["thyme"]), {}

    def sparse(**inputs: float) -> Model:
        return bench.host.node("ThymeSparsePatch", dense, start_percent=0, **inputs)

    def row(name: str, model: Model) -> Figures:
        model, forwards = metered(model)
        samples[name] = bench.sample(workload, model, bench.report.options.steps)
        figures = bench.cost("", forwards[1:], workload.blocks)
        text = bench.host.module("patches.report.text").report_on(model)
        if plain := bench.report.find(bench.report.case, "thyme"):
            memory, ran_sparse = figures["peak_mib"] / plain["peak_mib"], f"{workload.blocks} INT8, sparse" in text
            figures |= {"vs_dense": plain["ms"] / figures["ms"], "of_dense_memory": memory}
            figures["from_dense"] = relative_error(samples[name], samples["thyme"])
            figures["right"] = ran_sparse == (name == "thyme-sparse") and (memory <= MOST_MEMORY or not GPU)
        return figures | {"details": text}

    for name, model in {
        "thyme": dense,
        "thyme-sparse": sparse(error_budget=0),
        "thyme-sparse-guarded": sparse(),
    }.items():
        bench.add_row(name, functools.partial(row, name, model))
