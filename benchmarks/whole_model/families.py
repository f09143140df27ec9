"""The other popular models, at their real width and the size of ComfyUI's own template.

Most have twelve main blocks, which repeat a few, so that what a forward does once weighs little. Wan's have four.

`ms` is a whole forward here. A sample is right if it is close to stock's, or as close as the host's own INT8 is.
That favours a stack that rounds where stock does; `--stacks` with `float32`, which is slow, has no such favourite.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from harness import families, models
from harness.compare import relative_error
from harness.families import Architecture
from harness.host import Model, Size
from harness.measure import DEVICE, metered

from ..report import Figures
from .bench import Bench
from .block_profile import kernels_of_forward
from .stacks import FLOAT32, STACKS, Stack
from .workloads import FORMS

SAMPLE_LIMIT = 0.015
Inputs = dict[str, Any]  # of `Architecture.sample`


def plain(architecture: Architecture, size: Size) -> Inputs:
    return {"latent": architecture.latent(size)}


def guided(architecture: Architecture, size: Size) -> Inputs:
    return dict(zip(("conditioning", "latent"), families.with_guides(architecture, 0.7, size), strict=True))


def controlled(architecture: Architecture, size: Size) -> Inputs:
    return plain(architecture, size) | {"conditioning": families.with_control(architecture, size)}


@dataclass(frozen=True)
class Case:
    small: Architecture
    real: dict[str, Any]  # what differs at the real width
    size: Size
    text: int
    setup: str = "any"
    inputs: Callable[[Architecture, Size], Inputs] = plain
    repeats: int = 12


# fmt: off
_WAN = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 4}
_LTX2 = Case(families.LTX2_3, {
    "text_width": 7680, "caption_channels": 3840, "connector_num_attention_heads": 30, "num_layers": 1,
    "num_attention_heads": 32, "cross_attention_dim": 4096,
    "audio_num_attention_heads": 32, "audio_cross_attention_dim": 2048,
}, (1280, 704, 121), 1024, "ltx2")
CASES = {
    "ltx2": _LTX2,
    "ltx2-guides": replace(_LTX2, inputs=guided),
    "qwen-image": Case(families.QWEN_IMAGE, {
        "text_width": 3584, "joint_attention_dim": 3584, "num_attention_heads": 24, "num_layers": 1,
    }, (1328, 1328, 1), 128),
    "z-image": Case(families.Z_IMAGE, {
        "text_width": 2560, "cap_feat_dim": 2560, "dim": 3840, "n_heads": 30, "n_kv_heads": 30, "n_layers": 1,
    }, (1024, 1024, 1), 128),
    "flux2": Case(families.FLUX2, {
        "text_width": 15360, "context_in_dim": 15360, "hidden_size": 6144, "num_heads": 48,
        "depth": 1, "depth_single_blocks": 3,
    }, (1024, 1024, 1), 512, repeats=3),
    "krea2": Case(families.KREA2, {
        "text_width": 12 * 2560, "txtdim": 2560, "txtheads": 20, "txtkvheads": 20,
        "features": 6144, "heads": 48, "kvheads": 12, "multiplier": 4, "layers": 1,
    }, (1024, 1024, 1), 128),
    "vace": Case(families.VACE, _WAN | {"vace_layers": 1}, (720, 720, 81), 512, "any-wan", controlled, 1),
    "animate2": Case(families.ANIMATE2, _WAN, (832, 480, 81), 512, "any-wan", controlled, 1),
}
# fmt: on


def compare(bench: Bench, case: Case) -> None:
    host, options = bench.host, bench.report.options
    architecture = case.small if options.tiny else case.small.but(**case.real)
    size, text = (architecture.size, 16) if options.tiny else (case.size, case.text)
    if not architecture.is_known():
        bench.report.add("thyme", not_installed=f"a ComfyUI that has {architecture.kind}")
        return
    bench.checkpoints.release()
    samples: dict[str, Tensor] = {}
    repeats = min(case.repeats, 2) if options.tiny else case.repeats

    @functools.cache
    def checkpoint(form: str) -> Model:
        with DEVICE:
            state: models.State = architecture.state(torch.bfloat16)
        return architecture.load_deeper(host, form, FORMS[form](state, families.block_linears(state)), repeats)

    def sample(model: Model, steps: int) -> Tensor:
        inputs = case.inputs(architecture, size)
        return architecture.sample(host, bench.checkpoints.keep(model), steps=steps, text=text, **inputs)

    def kernels(stack: Stack) -> Figures:
        return kernels_of_forward(stack.apply(host, checkpoint(stack.checkpoint)), lambda model: sample(model, 2))

    def row(name: str, stack: Stack) -> Figures:
        model, forwards = metered(stack.apply(host, checkpoint(stack.checkpoint)))
        samples[name] = sample(model, options.steps)
        if name == FLOAT32:
            return {
                f"error_of_{each}": relative_error(samples[each], samples[name]) for each in samples if each != name
            }
        figures = bench.cost(name, forwards[1:], 1) | {"steps": options.steps}
        if name != "stock" and "stock" in samples:
            figures["sample_error"] = error = relative_error(samples[name], samples["stock"])
            if name.startswith("thyme"):
                hosts = bench.report.find(bench.report.case, "stock-int8").get("sample_error", 0.0)
                figures["right"] = error <= max(SAMPLE_LIMIT, hosts)
        return figures

    bench.each_stack(case.setup, [name for name in STACKS[case.setup] if name != FLOAT32], row)
    for name in options.profile:
        if "ms" in bench.report.find(bench.report.case, name):
            bench.add_row(f"{name}-kernels", functools.partial(kernels, STACKS[case.setup][name]))
    bench.checkpoints.release()
