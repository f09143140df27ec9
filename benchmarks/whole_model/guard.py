"""What the guard costs in a 20-step run, and what it does with a healthy model and with one block of outliers.

A run of 4 steps has two watched ones. The weights are on the card as the run starts. A first step that has to load them
keeps Python busier, and `loading_extra_ms` is what the guard adds to that one.
"""

import functools
import statistics
from dataclasses import replace

from harness import models
from harness.host import Model
from harness.measure import Forward, record_forward

from ..report import Figures
from .bench import Bench
from .stacks import STACKS
from .workloads import Workload, deep_model

STEPS, WATCHED_STEPS = 20, (0, 7, 14)
LOADS, PLANTED_BLOCK = 4, 1


def measure(bench: Bench, workload: Workload, blocks: int) -> None:
    bench.checkpoints.release()
    source, stack = deep_model(bench.host, workload, blocks, "int8"), STACKS[workload.family]["thyme"]

    def moved(model: Model) -> dict[str, list[str]]:
        plots = bench.host.module("patches.report.text").error_plot(model)
        return {f"{block['name']} {plot['kind']}": block["moves"] for plot in plots for block in plot["blocks"]}

    def healthy() -> Figures:
        steps: list[Forward] = []
        model = source.clone()  # wrapped before our nodes, so that the time includes reading the guard's figures
        model.add_wrapper_with_key("calc_cond_batch", "benchmarks.guard", functools.partial(record_forward, steps))
        nodes = tuple(
            (node, inputs | {"error_budget": 0} if "Patch" in node else inputs) for node, inputs in stack.nodes
        )
        model, unguarded = stack.apply(bench.host, model), replace(stack, nodes=nodes).apply(bench.host, model)
        # The host loads the weights again for another clone, and the time of that varies.
        for each in (model, unguarded, unguarded, *(model, unguarded) * LOADS, model):
            bench.sample(workload, each, 1)
        first, loading, unguarded_loading = steps[2], *([step.ms for step in steps[at::2]] for at in (3, 4))
        steps.clear()
        bench.sample(workload, model, STEPS)
        # A card slows as it warms, so a watched step is held against the next ones; the first, against another first.
        usual = [first.ms, *(statistics.median(step.ms for step in steps[at + 1 : at + 4]) for at in WATCHED_STEPS[1:])]
        extra = [steps[at].ms - ms for at, ms in zip(WATCHED_STEPS, usual, strict=True)]
        return {
            "percent_of_run": 100 * sum(extra) / sum(step.ms for step in steps),
            "percent_of_4_steps": 100 * 2 * statistics.mean(extra) / (4 * statistics.median(step.ms for step in steps)),
            "loading_extra_ms": statistics.median(loading) - statistics.median(unguarded_loading),
            "watched_peak_mib": max(steps[at].peak_mib for at in WATCHED_STEPS),
            "other_peak_mib": steps[-1].peak_mib,
            "right": len(moved(model)) == 2 * blocks and not any(moved(model).values()),
            "details": {
                "steps_ms": [step.ms for step in steps],
                "unguarded_first_ms": first.ms,
                "loading_ms": {"guarded": loading, "unguarded": unguarded_loading},
                "report": _report(bench, model),
            },
        }

    def planted() -> Figures:
        model, weights = source.clone(), replace(workload, blocks=2).weights()
        changed = models.with_outliers(weights, PLANTED_BLOCK).items()
        model.add_patches(
            {f"diffusion_model.{key}": (new - weights[key],) for key, new in changed if new is not weights[key]}
        )
        del weights, changed
        model = stack.apply(bench.host, model)
        bench.sample(workload, model, 3)
        found = {subject: moves for subject, moves in moved(model).items() if moves}
        return {
            "moved": found,
            "right": list(found) == [f"blocks.{PLANTED_BLOCK} attention"],
            "details": _report(bench, model),
        }

    bench.add_row("thyme", healthy)
    bench.add_row("thyme-planted", planted)


def _report(bench: Bench, model: Model) -> str:
    return str(bench.host.module("patches.report.text").report_on(model))
