"""Thyme Compare's ratio, beside that of the standard case's `stock` and `thyme` rows if those have run."""

import torch

from harness.host import conditioning

from ..report import Figures
from .bench import Bench
from .stacks import STACKS
from .workloads import Workload

_SAME = 0.05


def measure(bench: Bench, workload: Workload, standard_case: str) -> None:
    def row() -> Figures:
        ours, stock = (bench.patched(workload, STACKS[workload.family][name]) for name in ("thyme", "stock"))
        positive = conditioning(stock, workload.text, torch.Generator().manual_seed(0))
        latent = bench.host.empty_latent(stock, workload.size)
        text = bench.host.node(
            "ThymeCompare", bench.checkpoints.keep(ours), baseline=stock, positive=positive, latent=latent
        )
        figures = {"ratio": float(text.split()[0]), "details": text}
        if all(times := [bench.report.find(standard_case, name).get("ms") for name in ("stock", "thyme")]):
            share = figures["ratio"] * times[1] / times[0]
            figures |= {"of_benchmarks": share, "right": bench.report.options.tiny or abs(share - 1) <= _SAME}
        return figures

    bench.add_row("thyme", row)
