"""What every whole-model case works with: the host, the checkpoints, the chosen stacks and the report."""

import functools
import statistics
from collections.abc import Callable, Sequence

from torch import Tensor

from harness import host as hosting
from harness.host import Host, Model
from harness.measure import Forward

from ..report import Figures, Report
from .stacks import STACKS, Stack, install_peer
from .workloads import Checkpoints, Workload


class Bench:
    def __init__(self, report: Report) -> None:
        self.report = report

    @functools.cached_property
    def host(self) -> Host:
        host = hosting.start()
        import comfy.memory_management
        import comfyui_version

        self.report.environment["comfyui"] = comfyui_version.__version__
        self.report.environment["vram"] = "dynamic" if comfy.memory_management.aimdo_enabled else "classic"
        print("  ComfyUI {comfyui}, {vram} VRAM".format(**self.report.environment), flush=True)
        for path in (host.path / "comfy_extras" / "nodes_model_advanced.py", *self.report.options.peers):
            self.report.prepare(path.name, functools.partial(install_peer, host, path))
        return host

    @functools.cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.host)

    def patched(self, workload: Workload, stack: Stack) -> Model:
        return stack.apply(self.host, self.checkpoints.get(workload, stack.checkpoint))

    def sample(self, workload: Workload, model: Model, steps: int) -> Tensor:
        return self.host.sample(self.checkpoints.keep(model), workload.size, steps, cfg=1.0, text=workload.text)

    def each_stack(self, setup: str, default: Sequence[str], row: Callable[[str, Stack], Figures]) -> None:
        """Adds a row for each stack that --stacks names, or else each default one, if its nodes are installed."""
        for name, stack in STACKS[setup].items():
            if name not in (self.report.options.stacks or default):
                continue
            if missing := stack.missing(self.host):
                self.report.add(name, not_installed=", ".join(missing))
            else:
                self.add_row(name, functools.partial(row, name, stack))

    def add_row(self, name: str, row: Callable[[], Figures]) -> None:
        if figures := self.report.attempt(name, row):
            self.report.add(name, **figures)

    def cost(self, name: str, forwards: Sequence[Forward], blocks: int) -> Figures:
        """Time a block and peak memory and, for Thyme, their ratios to the fastest and the smallest peer so far."""
        ms = statistics.median(forward.ms for forward in forwards) / blocks
        peak_mib = max(forward.peak_mib for forward in forwards)
        figures = {"ms": ms, "peak_mib": peak_mib, "details": {"forwards_ms": [forward.ms for forward in forwards]}}
        measured = [row for row in self.report.rows if row["case"] == self.report.case and "ms" in row]
        peers = [row for row in measured if not row["name"].startswith("thyme")]
        if peers and name.startswith("thyme"):
            figures["vs_fastest"] = min(peer["ms"] for peer in peers) / ms
            figures["of_smallest"] = peak_mib / min(peer["peak_mib"] for peer in peers)
        return figures
