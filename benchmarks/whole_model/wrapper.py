"""Wan in WanVideoWrapper: its own fastest and smallest settings beside Thyme's nodes."""

import functools
from dataclasses import replace

from harness import wrapper as hosting
from harness.measure import Forward, record_forward

from ..report import Figures
from .bench import Bench
from .probes import BlockUpdate
from .stacks import Stack
from .standard import Reference
from .workloads import Workload

STACKS = ("stock", "sage", "sage-chunks", "sage-fp8", "sage-fp8-chunks", "thyme")


def compare(bench: Bench, workload: Workload) -> None:
    if hosting.checkout() is None:
        bench.report.add("wrapper", not_installed=f"set {hosting.VARIABLE}")
        return
    workload = replace(workload, widths=workload.widths or (hosting.SMALL_WIDTH,))
    wrapper, reference = hosting.WrapperNodes(bench.host), Reference()

    @functools.cache
    def file(form: str) -> str:
        return bench.host.put("diffusion_models", f"wrapper-bench-{form}", workload.checkpoint(form))

    def row(name: str, stack: Stack) -> Figures:
        bench.checkpoints.release()
        model = stack.apply(bench.host, wrapper.load_file(file(stack.checkpoint), workload.blocks, **stack.loader))
        network, update = model.model.diffusion_model, BlockUpdate()
        if stack.loader.get("attention_mode", network.attention_mode) != network.attention_mode:
            raise RuntimeError(f"the wrapper has fallen back to {network.attention_mode}")
        if "compile_args" not in stack.loader:  # hooks would be compiled with the block
            update.watch_once(network.blocks[0])
        forwards: list[Forward] = []
        # The sampler passes only the arguments that the forward's signature names.
        network.forward = functools.wraps(network.forward)(functools.partial(record_forward, forwards, network.forward))
        steps = bench.report.options.steps
        sample = wrapper.sample(model, workload.size, workload.text, steps=steps, force_offload=False, **stack.sampler)
        return bench.cost(name, forwards[1:], workload.blocks) | reference.errors(name, sample, update.rows)

    bench.each_stack("wrapper", STACKS, row)
    bench.checkpoints.release()
