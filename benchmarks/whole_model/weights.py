"""4-bit checkpoints and adapters: beside the peers with the same files, and beside Thyme on a plain INT8 checkpoint.

That is the `thyme-plain` row, which `of_plain_time` is against. Rows that end in `-mma` have only the `mma.sync`
kernels, as an RTX card does. Errors are against the same files in stock ComfyUI.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace

import torch

from harness import models, weights
from harness.host import Model
from harness.measure import DEVICE, GPU, metered

from ..report import Figures
from .bench import Bench
from .probes import BlockUpdate
from .small_card import BLOCKS
from .stacks import STACKS, Stack
from .standard import LORA_SIZE, Reference
from .workloads import Workload, deep_model

PEERS = ("stock", "kitchen", "kj-sage")
FREE_BYTES = 8 << 30


def cases(bench: Bench, workloads: dict[str, Workload]) -> dict[str, Callable[[], None]]:
    wan, h3 = workloads["wan14b-480p"], workloads["h3"]
    return {
        "wan14b-480p-q4_k": functools.partial(gguf, bench, wan),
        "wan14b-480p-lokr": functools.partial(adapter, bench, wan, weights.lokr),
        "h3-w4a8": functools.partial(w4a8, bench, h3),
        "h3-turbo": functools.partial(adapter, bench, h3, weights.joined_lora),
        "h3-turbo-8gib": functools.partial(turbo_on_a_small_card, bench, h3),
    }


def gguf(bench: Bench, workload: Workload) -> None:
    if "UnetLoaderGGUF" not in bench.host.nodes.NODE_CLASS_MAPPINGS:
        bench.report.add("thyme", not_installed="UnetLoaderGGUF")
        return
    model = weights.load_gguf(bench.host, "q4_k", workload.weights(), lambda _: "Q4_K")
    _compare(bench, workload, lambda _: model)


def w4a8(bench: Bench, workload: Workload) -> None:
    host = bench.host
    from comfy.quant_ops import QUANT_ALGOS

    if "asym_w4a8_int8" not in QUANT_ALGOS:
        bench.report.add("thyme", not_installed="a ComfyUI that loads W4A8")
        return
    model = host.load("w4a8", weights.w4a8(workload.weights()))
    _compare(bench, workload, lambda _: model)


def adapter(bench: Bench, workload: Workload, make: Callable[..., models.State]) -> None:
    file = bench.host.put("loras", "adapter", _adapter(workload, make))

    def with_adapter(stack: Stack) -> Model:
        return bench.host.node("LoraLoaderModelOnly", bench.checkpoints.get(workload, stack.checkpoint), lora_name=file)

    _compare(bench, workload, with_adapter)


def turbo_on_a_small_card(bench: Bench, workload: Workload) -> None:
    """All of H3's blocks, where a ballast tensor leaves 8 GiB free."""
    bench.checkpoints.release()
    import comfy.sd

    blocks = 3 if bench.report.options.tiny else BLOCKS
    one = _adapter(replace(workload, blocks=1), weights.joined_lora)
    lora = {
        re.sub(r"blocks\.0", f"blocks.{at}", key): x.cpu().clone() for at in range(blocks) for key, x in one.items()
    }
    model, _ = comfy.sd.load_lora_for_models(deep_model(bench.host, workload, blocks, "int8"), None, lora, 1.0, 0.0)
    del one
    bench.checkpoints.release()
    taken = max(0, torch.cuda.mem_get_info()[0] - FREE_BYTES) if GPU else 0
    ballast = torch.empty(taken, dtype=torch.uint8, device=DEVICE)

    def row(name: str, stack: Stack) -> Figures:
        bench.checkpoints.release()  # every stack starts from an empty card
        patched, forwards = metered(stack.apply(bench.host, model))
        sample = bench.sample(workload, patched, steps=3)  # adapters have followed their layers by the second
        sizes = {"weights_mib": patched.loaded_size() >> 20, "ballast_mib": ballast.numel() >> 20}
        return bench.cost(name, forwards[1:], blocks) | sizes | {"right": sample.isfinite().all().item()}

    bench.each_stack("h3", ("kitchen", "kj-chunks", "thyme", "thyme-mma"), row)
    bench.checkpoints.release()


def _adapter(workload: Workload, make: Callable[..., models.State]) -> models.State:
    with DEVICE:
        return {key: x.bfloat16() for key, x in make(workload.weights(), size=LORA_SIZE).items()}


def _compare(bench: Bench, workload: Workload, model_for: Callable[[Stack], Model]) -> None:
    report, reference, ours = bench.report, Reference(), STACKS[workload.family]["thyme"]
    plain = bench.checkpoints.get(workload, ours.checkpoint)

    def row(name: str, stack: Stack) -> Figures:
        is_plain = "plain" in name
        model, forwards = metered(stack.apply(bench.host, plain if is_plain else model_for(stack)))
        update = BlockUpdate()
        sample = bench.sample(workload, model := update.watching(model), report.options.steps)
        figures = bench.cost(name, forwards[1:], workload.blocks) | {"weights_mib": model.loaded_size() / 2**20}
        if is_plain:
            return figures
        if name.startswith("thyme") and (
            ms := report.find(report.case, name.replace("thyme", "thyme-plain")).get("ms")
        ):
            figures["of_plain_time"] = figures["ms"] / ms
        return figures | reference.errors(name, sample, update.rows)

    peers = [name for name in report.options.stacks or PEERS if not name.startswith("thyme")]
    for name, stack in STACKS[workload.family].items():
        if name in peers and (missing := stack.missing(bench.host)):
            report.add(name, not_installed=", ".join(missing))
        elif name in peers:
            bench.add_row(name, functools.partial(row, name, stack))
    for name in ("thyme-plain", "thyme", "thyme-plain-mma", "thyme-mma"):
        bench.add_row(name, functools.partial(row, name, replace(ours, mma=name.endswith("mma"))))
