"""Causal Wan at the 5B width: the last chunk's time against a full KV cache, the cache's size, and a CUDA graph."""

import functools
import statistics
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from harness import models
from harness.compare import relative_error
from harness.host import CAUSAL, Model
from harness.measure import GPU, MIB, metered, timed

from ..report import Figures
from .bench import Bench
from .probes import watch, with_block_times
from .stacks import STACKS, Stack
from .workloads import Workload, deep_model

# Six latent frames of 2640 tokens each.
WORKLOAD = Workload(models.wan, (3072, 14336), (960, 704, 21), text=512)
STEPS = 4
FULL_DEPTH = 30
SAMPLE_LIMIT = 0.05


def compare(bench: Bench, workload: Workload, blocks: int) -> None:
    bench.checkpoints.release()
    loaded = {form: deep_model(bench.host, workload, blocks, form, CAUSAL) for form in ("bf16", "int8")}
    chunks = (workload.size[2] - 1) // 4 + 1
    last_chunk = (chunks - 1) * (STEPS + 1)
    stock = {}

    def sample(model: Model) -> Tensor:
        return bench.host.sample_causal(bench.checkpoints.keep(model), workload.size, STEPS, workload.text)

    def row(name: str, stack: Stack) -> Figures:
        model, forwards = metered(stack.apply(bench.host, loaded[stack.checkpoint]))
        model, marks = with_block_times(model) if GPU else (model, [])
        caches = []
        result = sample(watch(model, lambda _, __, kwargs: caches.append(kwargs["kv_cache"])))
        figures = bench.cost(name, forwards[last_chunk:], blocks)
        figures["cache_mib"] = cache_mib = _cache_bytes(caches[0]) / MIB
        if marks:  # blocks this short leave the host's embeddings a large share of a four-block forward
            spans = [start.elapsed_time(end) for start, end in marks[last_chunk:]]
            figures["block_alone_ms"] = statistics.median(spans) / blocks
        if name == "stock":
            stock.update(sample=result, cache_mib=cache_mib)
        elif stock:
            error = relative_error(result, stock["sample"])
            figures |= {"of_stock_cache": cache_mib / stock["cache_mib"], "sample_error": error}
            figures["right"] = error <= SAMPLE_LIMIT
        return figures

    def graph_row() -> None:
        model = STACKS["wan"]["thyme"].apply(bench.host, loaded["int8"])
        sample(watch(model, functools.partial(_replay_block, bench), forward=last_chunk + 1))

    bench.each_stack("wan", ("stock", "thyme"), row)
    if GPU:
        bench.report.attempt("thyme-graph", graph_row)


def _replay_block(bench: Bench, block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Captures the block, changes its input, and compares a replay with an ordinary call."""
    cache, x = kwargs["kv_cache"], args[0].clone()
    end = cache["end"]

    def call() -> Tensor:
        result = block.forward(x.clone(), *args[1:], **kwargs)
        cache["end"] = end
        return result

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        replayed = call()
    x.copy_(x.flip(1))
    graph.replay()
    expected = call()
    figures = {"error": relative_error(replayed, expected), "right": torch.equal(replayed, expected)}
    bench.report.add("thyme-graph", **figures, replay_ms=statistics.median(timed(graph.replay)[1] for _ in range(9)))


def _cache_bytes(cache: dict[str, Any]) -> int:
    """The host's cache holds tensors, and ours a PreparedKV for each batch item."""
    held = [*cache.values(), *getattr(cache, "prepared", {}).values()]
    return sum(getattr(part, "nbytes", 0) for part in held)
