"""ComfyUI's VAEs at their real size with random weights: stock, under torch.compile, and through Thyme VAE.

`seconds` is the host's whole encode or decode, from RAM to RAM, and `peak_mib` is above its start. `error` is relative
L2 against float32, on the clip's first frames. `thyme-short` has so little free that it plans for a quarter of
stock's peak.
"""

import functools
import gc
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from harness import host as hosting
from harness import vaes
from harness.compare import relative_error
from harness.host import Size
from harness.measure import DEVICE, GPU, MIB, timed, weighed

from .report import Figures, Report, option_parser

Vae = Any
CLIPS: dict[str, tuple[str, Size]] = {
    "wan2.1-480p": ("wan2.1", (832, 480, 81)),
    "wan2.1-720p": ("wan2.1", (1280, 720, 81)),
    "wan2.2": ("wan2.2", (1280, 704, 121)),
    "h3": ("h3", (1344, 768, 124)),
}
CHECKED_FRAMES = {"wan2.1": 13, "wan2.2": 13, "h3": 22}  # enough to meet every shape of a longer clip
SHORT = 0.31  # of stock's peak; a plan leaves a fifth of what is free alone
MOST_ERROR = 1.2  # times stock's
MOST_GROWTH = 1.1  # of the peak, for ten times the frames
BACKEND = "auto" if GPU else "reference"


@dataclass(frozen=True)
class Case:
    report: Report
    name: str
    size: Size
    method: str

    def load(self, dtype: torch.dtype | None = None, int8: bool = False) -> Vae:
        hosting.start()
        weights = _weights(self.name, self.report.options.tiny)
        dtype = dtype or (None if GPU else torch.bfloat16)
        return vaes.load(
            self.name, self.report.options.tiny, dtype, vaes.with_int8_decoder(weights) if int8 else weights
        )

    def given(self, vae: Vae, frames: int) -> Tensor:
        (width, height, _), generator = self.size, torch.Generator().manual_seed(0)
        if self.method == "encode":
            return torch.rand(frames, height, width, 3, generator=generator)
        stride = vae.spacial_compression_decode()
        shape = vae.latent_channels, vae.downscale_ratio[0](frames), height // stride, width // stride
        return torch.randn(1, *shape, generator=generator)

    def first_frames(self, vae: Vae) -> Tensor:
        return getattr(vae, self.method)(self.given(vae, min(self.size[2], CHECKED_FRAMES[self.name])))

    def cost(self, vae: Vae) -> Figures:
        call = functools.partial(getattr(vae, self.method), self.given(vae, self.size[2]))
        runs = [weighed(lambda: timed(call)[1]) for _ in range(self.report.options.repeats)]
        return {"seconds": statistics.median(ms for ms, _ in runs) / 1000, "peak_mib": max(peak for _, peak in runs)}

    def found(self, row: str) -> Figures:
        return self.report.find(self.report.case, row)


def compare(case: Case) -> None:
    _release()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = case.first_frames(case.load(torch.float32))
    _release()
    stock = case.load()
    rows: dict[str, Callable[[], Vae]] = {"stock": lambda: stock, "stock-compiled": lambda: _compiled(case)}
    if (case.name, case.method) == ("h3", "decode") and vaes.loads_int8():
        int8 = functools.cache(lambda: case.load(int8=True))
        rows |= {"stock-int8": int8, "thyme-fast-int8": lambda: patched(int8(), "fast")}
    rows["thyme"] = lambda: patched(stock)
    if case.method == "decode":
        rows["thyme-fast"] = lambda: patched(stock, "fast")
    if case.name != "h3":
        rows["thyme-short"] = lambda: _with_free(patched(stock), case.found("stock")["peak_mib"] * MIB * SHORT)
    for name, make in rows.items():
        if figures := case.report.attempt(name, functools.partial(_row, case, name, make, expected)):
            case.report.add(name, **figures)


def long_clip(case: Case) -> None:
    _release()
    (width, height, frames), vae = case.size, patched(case.load())
    sides = (max(side // 64, 1) * 32 for side in (width, height))
    short = replace(case, size=(*sides, frames))
    short.first_frames(vae)
    peak = short.cost(vae)["peak_mib"]
    figures = replace(short, size=(*short.size[:2], 10 * frames)).cost(vae)
    growth = figures["peak_mib"] / peak
    case.report.add("thyme", **figures, growth=growth, right=growth <= MOST_GROWTH or not GPU)


def patched(vae: Vae, precision: str = "accurate") -> Vae:
    return hosting.start().nodes.NODE_CLASS_MAPPINGS["ThymeVaePatch"].execute(vae, precision, BACKEND)[0]


def how_it_ran(vae: Vae) -> str:
    host = hosting.start()
    return host.module("patches.report.vae").vae_report(host.module("patches.hosts.comfy.vae").record_of(vae))


def _row(case: Case, name: str, make: Callable[[], Vae], expected: Tensor) -> Figures:
    vae = make()
    if name == "stock-compiled":  # each length of clip is compiled anew, which takes minutes
        for _ in range(2):  # Wan's decoder compiles some more in its second run
            getattr(vae, case.method)(case.given(vae, case.size[2]))
        return case.cost(vae)
    figures = {"error": relative_error(case.first_frames(vae), expected)}
    figures = case.cost(vae) | figures
    if not name.startswith("thyme"):
        return figures
    for peer in ("stock", "stock-compiled", "stock-int8", "thyme"):
        if seconds := case.found(peer).get("seconds"):
            figures[f"vs_{peer}"] = seconds / figures["seconds"]
    text = figures["details"] = how_it_ran(vae)
    figures["right"] = "by Thyme" in text and ("fast" not in name or "In INT8" in text)
    if "error" in (stock := case.found("stock")):
        figures["of_stock_memory"] = figures["peak_mib"] / stock["peak_mib"]
        figures["right"] &= "fast" in name or figures["error"] <= MOST_ERROR * stock["error"]
    return figures


def _compiled(case: Case) -> Vae:
    """It is loaded the classic way, as dynamic VRAM would not keep the order of the weights' bytes."""
    import comfy.model_patcher

    with (
        mock.patch("comfy.memory_management.aimdo_enabled", False),
        mock.patch("comfy.model_patcher.CoreModelPatcher", comfy.model_patcher.ModelPatcher),
    ):
        vae = case.load()
    half = getattr(vae.first_stage_model, f"{case.method}r")
    for weight in half.parameters():
        if weight.ndim > 3:
            weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
    torch._dynamo.config.recompile_limit = 64
    # A transformer's blocks share one graph, which compiles far sooner than all of them in a row.
    for part in getattr(half, "transformer_blocks", [half]):
        part.compile(dynamic=False)
    return vae


def _with_free(vae: Vae, size: float) -> Vae:
    vae.patcher = vae.patcher.clone()
    vae.patcher.get_free_memory = lambda _: size
    return vae


@functools.lru_cache(1)
def _weights(name: str, small: bool) -> dict[str, Tensor]:
    with DEVICE:
        return vaes.state(name, small)


def _release() -> None:
    hosting.start()
    import comfy.model_management

    comfy.model_management.unload_all_models()
    gc.collect()
    comfy.model_management.soft_empty_cache()


def main() -> int:
    parser = option_parser("vae", __doc__)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each row")
    report, cases = Report(parser.parse_args()), {}
    for label, (name, size) in CLIPS.items():
        for method in ("decode", "encode"):
            case = Case(report, name, (32, 32, 5) if report.options.tiny else size, method)
            cases[f"{label}-{method}"] = functools.partial(compare, case)
            if "720p" not in label:
                cases[f"{label}-{method}-long"] = functools.partial(long_clip, case)
    return report.run(cases)


if __name__ == "__main__":
    sys.exit(main())
