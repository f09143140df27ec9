"""Time and peak memory of a call or of a model's forwards, on the GPU where there is one and else on the CPU."""

import functools
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

T = TypeVar("T")
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
MIB = 1 << 20

if not GPU:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start, and the lack of a GPU


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """The call's result, and its milliseconds."""
    if not GPU:
        started = time.perf_counter()
        return call(), (time.perf_counter() - started) * 1000
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    result = call()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end)


def weighed(call: Callable[[], T]) -> tuple[T, float]:
    """The call's result, and the peak MiB of its tensors above what was allocated before it."""
    if not GPU:
        # The CPU allocator keeps no statistics, but it tells the profiler of each allocation and release.
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
            result = call()
        changes = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        return result, max(itertools.accumulate((event.nbytes() for event in changes), initial=0)) / MIB
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return result, (torch.cuda.max_memory_allocated() - before) / MIB


@dataclass(frozen=True)
class Forward:
    ms: float
    peak_mib: float


def record_forward(forwards: list[Forward], forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    (result, ms), peak_mib = weighed(lambda: timed(lambda: forward(*args, **kwargs)))
    forwards.append(Forward(ms, peak_mib))
    return result


def metered(model: Any) -> tuple[Any, list[Forward]]:
    """A clone of a ComfyUI model, and the list to which it adds each of its forwards."""
    forwards: list[Forward] = []
    model = model.clone()
    model.add_wrapper_with_key("apply_model", "harness.measure", functools.partial(record_forward, forwards))
    return model, forwards
