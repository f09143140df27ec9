"""What Thyme adds to the first run of a process: with empty caches and a full card, and then in a later process."""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import torch

from harness import ROOT
from harness import host as hosting
from harness.measure import DEVICE, MIB

from ..report import Figures
from .bench import Bench
from .workloads import WORKLOADS, deep_model

# BF16, which needs one trial more than FP16 does. The video is short, so that its own time hides nothing.
WORKLOAD = replace(WORKLOADS["h3"], size=(640, 384, 56))
BLOCKS = 8
LEFT_FREE = 256 * MIB  # too little for a child's context


def measure(bench: Bench) -> None:
    def row(*arguments: str) -> Figures:
        command = [sys.executable, "-m", __name__, *arguments]
        environment = os.environ | {"THYME_CACHE_DIR": cache}
        output = subprocess.run(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
        return dict(json.loads(output.splitlines()[-1]))

    with tempfile.TemporaryDirectory() as cache:
        bench.add_row("thyme-empty-caches", lambda: row("--full-card"))
        bench.add_row("thyme-later-process", row)


def _in_this_process(full_card: bool) -> Figures:
    host = hosting.start()
    model = deep_model(host, WORKLOAD, BLOCKS, "int8")
    kept = [model]

    def run(ballast: list[torch.Tensor]) -> float:
        started = time.perf_counter()
        kept.append(host.node("ThymeSagePatch", host.node("ThymeConvRotPatch", model)))
        ballast.clear()
        torch.cuda.empty_cache()
        host.sample(kept[-1], WORKLOAD.size, steps=1, cfg=1.0)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    host.sample(model, WORKLOAD.size, steps=1, cfg=1.0)  # what ComfyUI itself does once is not Thyme's
    gc.collect()  # as ComfyUI does between prompts; or a collection that the imports made due may fall in the run
    torch.cuda.empty_cache()
    taken = torch.cuda.mem_get_info()[0] - LEFT_FREE if full_card else 0
    first = run([torch.empty(taken, dtype=torch.uint8, device=DEVICE)])
    usual = min(run([]) for _ in range(2))
    report = host.module("patches.report.text").report_on(kept[-1])
    right = "Fallbacks\n  none" in report and "thyme ran" in report
    return {"seconds": first - usual, "usual_run_seconds": usual, "right": right, "details": report}


if __name__ == "__main__":
    with torch.inference_mode():
        print(json.dumps(_in_this_process("--full-card" in sys.argv)))
