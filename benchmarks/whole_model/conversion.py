"""Converting a whole model with ThymeConvRotPatch: its seconds, and the private RAM that it takes beyond its result.

The blocks share a small file that has just been written, so no time goes to reading a disk.
"""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

import psutil

from comfy_thyme.kernels.linear import dequantize_weight
from harness.compare import relative_error
from harness.measure import DEVICE, MIB

from ..report import Figures
from .bench import Bench
from .workloads import Workload, deep_model

T = TypeVar("T")
BLOCKS = 40
WEIGHT_LIMIT = 0.015


def measure(bench: Bench, workload: Workload) -> None:
    bench.checkpoints.release()
    model = deep_model(bench.host, workload, BLOCKS, "bf16")

    def row() -> Figures:
        started = time.perf_counter()
        patched, private_bytes = with_private_peak(lambda: bench.host.node("ThymeConvRotPatch", model))
        seconds = time.perf_counter() - started
        sources = {path: slot.source for path, slot in patched.convert_layers().items()}
        layers = bench.host.module("patches.hosts.comfy.convert").convert(patched, sources)
        result_bytes = sum(layer.codes.nbytes for layer in layers.values())
        path, last = list(layers.items())[-1]
        error = relative_error(
            dequantize_weight(last.codes.to(DEVICE), last.scales.to(DEVICE)), sources[path].weight.to(DEVICE)
        )
        return {
            "seconds": seconds,
            "result_mib": result_bytes / MIB,
            "private_mib": private_bytes / MIB,
            "beyond_result_mib": (private_bytes - result_bytes) / MIB,
            "weight_error": error,
            "right": len(layers) == len(patched.linears.layers) and error <= WEIGHT_LIMIT,
        }

    bench.add_row("thyme", row)


def with_private_peak(call: Callable[[], T]) -> tuple[T, int]:
    """The call's result, and the most bytes that it added to the process's memory, mapped files apart."""
    process, finished = psutil.Process(), threading.Event()

    def private() -> int:
        memory = process.memory_info()
        return memory.private if psutil.WINDOWS else memory.rss - getattr(memory, "shared", 0)

    def watch() -> None:
        while not finished.wait(0.005):
            readings.append(private())

    readings = [private()]
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()
    finally:
        finished.set()
        watcher.join()
    return result, max(*readings, private()) - readings[0]
