"""A block's time or a forward's, kernel by kernel. Once a process has been profiled, its launches are slower."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from harness.host import Model
from harness.measure import GPU

from ..report import Figures
from .bench import Bench
from .probes import watch
from .stacks import Stack
from .workloads import Workload

KINDS = {
    "attention": re.compile(r"attention_(hopper|mma)|attn|sdpa|flash|fmha", re.IGNORECASE),
    "gemm": re.compile(r"gemm|nvjet|xmma|cutlass|mm$", re.IGNORECASE),
}


def compare(bench: Bench, workload: Workload) -> None:
    def row(name: str, stack: Stack) -> Figures:
        kernels = _kernels(bench, workload, stack)
        total = sum(kernel["ms"] for kernel in kernels)
        for kernel in kernels:
            print("    {ms:8.3f} ms {calls:4} × {kind:9} {name:.80}".format(**kernel), flush=True)
        shares = {
            f"{kind}_share": sum(kernel["ms"] for kernel in kernels if kernel["kind"] == kind) / total
            for kind in (*KINDS, "other")
        }
        return {"kernels_ms": total, **shares, "details": kernels}

    bench.each_stack(workload.family, ("thyme",), row)


def kernels_of_forward(model: Model, sample: Callable[[Model], object]) -> Figures:
    """Of the second forward that `sample` makes. What a forward takes beyond them, the card waits for Python."""
    trace, forwards = _trace(), itertools.count()

    def wrapper(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if next(forwards) != 1:
            return forward(*args, **kwargs)
        _start(trace)
        try:
            return forward(*args, **kwargs)
        finally:
            trace.stop()

    model = model.clone()
    model.add_wrapper_with_key("apply_model", __name__, wrapper)
    sample(model)
    kernels = _kernels_in(trace)
    ms, launches = (sum(kernel[figure] for kernel in kernels) for figure in ("ms", "calls"))
    return {"kernels_ms": ms, "launches": launches, "details": kernels}


def _kernels(bench: Bench, workload: Workload, stack: Stack) -> list[Figures]:
    """Of the second block in the second step, when nothing is left to load or compile."""
    trace = _trace()
    model = watch(bench.patched(workload, stack), lambda *_: _start(trace), lambda *_: trace.stop(), forward=1, block=1)
    bench.sample(workload, model, steps=2)
    return _kernels_in(trace)


def _trace() -> profile:
    return profile(activities=[ProfilerActivity.CUDA if GPU else ProfilerActivity.CPU], acc_events=True)


def _start(trace: profile) -> None:
    if GPU:
        torch.cuda.synchronize()
    trace.start()


def _kernels_in(trace: profile) -> list[Figures]:
    """On a CPU, its operators."""
    kernels = [
        {
            "name": event.key,
            "kind": next((kind for kind, pattern in KINDS.items() if pattern.search(event.key)), "other"),
            "calls": event.count,
            "ms": (event.self_device_time_total if GPU else event.self_cpu_time_total) / 1000,
        }
        for event in trace.key_averages()
        if event.device_type == (DeviceType.CUDA if GPU else DeviceType.CPU)
    ]
    return sorted(kernels, key=lambda kernel: -kernel["ms"])
