"""A whole clip from an image, by stage: encoding, sampling with all of the model's blocks, and decoding.

Weights are random, and already on the card. The text encoder and H3's audio VAE are left out, as Thyme leaves them
alone. Sparse attention runs without its guard, which would find no structure in random weights and go dense.
"""

import functools
import gc
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from harness import models, vaes
from harness.host import Host, Model, Size, conditioning
from harness.measure import DEVICE, timed, weighed

from .bench_vae import Vae, how_it_ran, patched
from .report import Figures, Report, option_parser
from .whole_model.bench import Bench
from .whole_model.stacks import STACKS
from .whole_model.workloads import WORKLOADS, Workload, deep_model

STAGES = ("encode", "sample", "decode")
PEER = "kj-sage"


@dataclass(frozen=True)
class Clip:
    workload: Workload
    blocks: int
    steps: int
    vae: str


CLIPS = {
    "wan14b-i2v": Clip(replace(WORKLOADS["wan14b-480p"], make=models.wan_i2v), 40, 4, "wan2.1"),
    "h3-i2v": Clip(WORKLOADS["h3"], 50, 8, "h3"),
}
# The model's stack, whether sparse attention follows it, and the precision of Thyme VAE.
ROWS: dict[str, tuple[str, bool, str | None]] = {
    "stock-int8": ("stock-int8", False, None),
    PEER: (PEER, False, None),
    "thyme": ("thyme", False, "accurate"),
    "thyme-sparse": ("thyme", True, "accurate"),
    "thyme-sparse-fast": ("thyme", True, "fast"),
}


def compare(bench: Bench, clip: Clip) -> None:
    host, report = bench.host, bench.report
    bench.checkpoints.release()
    loaded = deep_model(host, clip.workload, clip.blocks, "int8")
    with DEVICE:
        weights = vaes.state(clip.vae, report.options.tiny)
    stock_vae = vaes.load(clip.vae, report.options.tiny, weights=weights)

    def row(name: str, model: Model, sparse: bool, precision: str | None) -> Figures:
        model = bench.checkpoints.keep(host.node("ThymeSparsePatch", model, error_budget=0) if sparse else model)
        vae = patched(stock_vae, precision) if precision else stock_vae
        _make(host, model, vae, replace(clip, steps=2), (*clip.workload.size[:2], 5))  # loads, compiles and tries
        pictures, figures = _make(host, model, vae, clip, clip.workload.size)
        figures["right"] = pictures.isfinite().all().item()
        if precision:
            text = figures["details"] = f"{host.module('patches.report.text').report_on(model)}\n\n{how_it_ran(vae)}"
            figures["right"] &= text.count("by Thyme") == 2 and ("INT8, sparse" in text) == sparse
            if peer := report.find(report.case, PEER).get("seconds"):
                figures[f"vs_{PEER}"] = peer / figures["seconds"]
        return figures

    for name, (stack_name, *rest) in ROWS.items():
        stack = STACKS[clip.workload.family][stack_name]
        if missing := stack.missing(host):
            report.add(name, not_installed=", ".join(missing))
        else:
            bench.add_row(name, lambda name=name, stack=stack, rest=rest: row(name, stack.apply(host, loaded), *rest))


def _make(host: Host, model: Model, vae: Vae, clip: Clip, size: Size) -> tuple[Tensor, Figures]:
    figures: Figures = {}
    gc.collect()  # as ComfyUI does between prompts

    def stage(name: str, call: Any, *args: Any) -> Any:
        (result, ms), peak = weighed(lambda: timed(lambda: call(*args)))
        figures.update({f"{name}_seconds": ms / 1000, f"{name}_mib": peak})
        return result

    generator = torch.Generator().manual_seed(0)
    image = torch.rand(1, size[1], size[0], 3, generator=generator)
    prompt = conditioning(model, clip.workload.text, generator)
    prompt, latent = stage("encode", _from_h3_image if clip.vae == "h3" else _from_wan_image, prompt, vae, size, image)
    sampler = host.nodes.KSampler().sample
    (latent,) = stage("sample", sampler, model, 1, clip.steps, 1.0, "euler", "simple", prompt, prompt, latent)
    (pictures,) = stage("decode", host.nodes.VAEDecode().decode, vae, latent)
    seconds, peaks = ([figures[f"{name}_{unit}"] for name in STAGES] for unit in ("seconds", "mib"))
    return pictures, {"seconds": sum(seconds), "peak_mib": max(peaks), **figures}


def _from_wan_image(prompt: Any, vae: Vae, size: Size, image: Tensor) -> tuple[Any, Any]:
    from comfy_extras.nodes_wan import WanImageToVideo

    positive, _, latent = WanImageToVideo.execute(prompt, prompt, vae, *size, 1, image).args
    return positive, latent


def _from_h3_image(prompt: Any, vae: Vae, size: Size, image: Tensor) -> tuple[Any, Any]:
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3ImageToVideo

    encoder = SimpleNamespace(tokenize=lambda *_, **__: None, encode_from_tokens_scheduled=lambda _: prompt)
    return MiniMaxH3ImageToVideo.execute(encoder, vae, "", *size, image).args


def main() -> int:
    parser = option_parser("clip", __doc__)
    parser.add_argument("--peers", nargs="+", type=Path, default=[], metavar="PATH", help="node packs or node files")
    report = Report(parser.parse_args())
    clips = {
        name: replace(clip, workload=clip.workload.tiny(), blocks=2, steps=2) if report.options.tiny else clip
        for name, clip in CLIPS.items()
    }
    bench = Bench(report)
    return report.run({name: functools.partial(compare, bench, clip) for name, clip in clips.items()})


if __name__ == "__main__":
    sys.exit(main())
