"""ThymeSaveCheckpoint's file: in stock ComfyUI against BF16, and with Thyme against converting on the fly."""

import time

import torch

from harness.compare import relative_error

from ..report import Figures
from .bench import Bench
from .stacks import STACKS
from .standard import SAMPLE_LIMIT, STEPS
from .workloads import Workload


def compare(bench: Bench, workload: Workload) -> None:
    host, source = bench.host, bench.checkpoints.get(workload, "bf16")
    import comfy.sd

    started = time.perf_counter()
    host.nodes.NODE_CLASS_MAPPINGS["ThymeSaveCheckpoint"].execute(source, "benchmark/saved")
    path = max((host.base_directory / "output" / "diffusion_models" / "benchmark").iterdir())
    bench.report.add("save", seconds=time.perf_counter() - started, file_mib=path.stat().st_size >> 20)
    saved = comfy.sd.load_diffusion_model(str(path))

    def stock() -> Figures:
        error = relative_error(*(bench.sample(workload, model, STEPS) for model in (saved, source)))
        return {"sample_error": error, "right": error <= SAMPLE_LIMIT}

    def thyme() -> Figures:
        stack = STACKS[workload.family]["thyme"]
        samples = [bench.sample(workload, stack.apply(host, model), STEPS) for model in (saved, source)]
        return {"from_converting": relative_error(*samples), "right": torch.equal(*samples)}

    for row in (stock, thyme):
        bench.add_row(row.__name__, row)
