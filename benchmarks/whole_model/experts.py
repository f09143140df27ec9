"""Two whole FP8 experts on a machine that is short of RAM: the private RAM that sampling takes, stock and with Thyme.

Ballast takes all but 16 GiB of the machine's RAM first.
The source's blocks share a small file; the converted ones do not.
"""

import functools
import time

import psutil
import torch

from harness.compare import relative_error
from harness.measure import MIB

from ..report import Figures
from .bench import Bench
from .conversion import BLOCKS, with_private_peak
from .stacks import STACKS
from .workloads import Workload, deep_model

FREE_BYTES, MOST_EXTRA_MIB, SAMPLE_LIMIT = 16 << 30, 2048, 0.05
_PIECE = 1 << 30


def compare(bench: Bench, workload: Workload) -> None:
    tiny, ballast, samples = bench.report.options.tiny, [], {}
    size = (*workload.size[:2], 9)

    def row(name: str) -> Figures:
        bench.checkpoints.release()
        experts = [deep_model(bench.host, workload, 2 if tiny else BLOCKS, "fp8") for _ in range(2)]
        while not tiny and psutil.virtual_memory().available > FREE_BYTES + _PIECE / 2:
            ballast.append(torch.ones(_PIECE, dtype=torch.uint8))
        free, started = psutil.virtual_memory().available, time.perf_counter()

        def sample() -> torch.Tensor:
            patched = [bench.checkpoints.keep(STACKS["wan-fp8"][name].apply(bench.host, each)) for each in experts]
            return torch.cat([bench.host.sample(each, size, 2, cfg=1.0) for each in patched])

        samples[name], private_bytes = with_private_peak(sample)
        figures = {"free_mib": free / MIB, "seconds": time.perf_counter() - started, "private_mib": private_bytes / MIB}
        if name != "stock" and "stock" in samples:
            extra = figures["private_mib"] - bench.report.find(bench.report.case, "stock")["private_mib"]
            error = relative_error(samples[name], samples["stock"])
            figures |= {
                "over_stock_mib": extra,
                "sample_error": error,
                "right": extra <= MOST_EXTRA_MIB and error <= SAMPLE_LIMIT,
            }
        return figures

    for name in ("stock", "thyme"):
        bench.add_row(name, functools.partial(row, name))
