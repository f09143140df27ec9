"""Our own: csrc/convolution_hopper.cu or csrc/convolution_mma.cu, or only our norm before cuDNN's convolution."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import HALF_DTYPES, TENSOR_CORE_ARCHS, Call, Support
from ..cards import Card, card_of
from ..jit import Variant, compiler_fault, launch, launch_op, load
from ..tensors import ceil_div
from . import activate
from .backend import FAST, ExactConvolution, Prepared
from .operands import Frames, Norm
from .reference import WIDTHS, quantize_weight

# A tile's outputs and its rows, by whether it is for Hopper and whether it is for INT8.
_HOPPERS = {128: 16, 96: 16, 32: 16}
TILES = {
    (True, False): _HOPPERS,
    (True, True): _HOPPERS,
    (False, False): {96: 16, 64: 24, 32: 16},
    (False, True): {128: 16, 96: 24, 32: 16},
}
_TILE_WIDTH = 16


@functools.cache
def variant(hopper: bool, dtype: torch.dtype, tile: int, int8: bool) -> Variant:
    rows = TILES[hopper, int8][tile]
    pixels, weights = (rows + 2) * (_TILE_WIDTH + 2) * 32 + 256, 9 * tile * 32
    shape = {"tile_outputs": tile, "tile_rows": rows, "int8": int8}
    if hopper:
        return Variant.of("convolution_hopper", dtype, 384, 3 * (pixels + weights) + 512 * tile, **shape)
    return Variant.of("convolution_mma", dtype, 256, 2 * ((2 - int8) * pixels + weights), **shape)


def tile_for(hopper: bool, outputs: int, int8: bool) -> int:
    """A tile costs about as much to load as 32 more outputs."""
    return min(TILES[hopper, int8], key=lambda tile: ceil_div(outputs, tile) * (tile + 32))


def winograd_weights(weight: Tensor) -> Tensor:
    """FP16 [out, in, 4, 3, 3], for the products of csrc/convolution.cuh."""
    first, middle, last = weight.unbind(2)
    ends = first.float().add(last).div_(2)
    return torch.stack(
        [each.half() for each in (ends.sub(middle, alpha=0.5), ends.add(middle, alpha=0.5), first, last)], 2
    )


def fragments(weight: Tensor, hopper: bool) -> Tensor:
    """[out, in, products, 3, 3] as the bytes that a kernel reads."""
    tile, lane_pairs = tile_for(hopper, len(weight), weight.itemsize == 1), 4 if hopper else 2
    padded = F.pad(weight.movedim(1, -1), (0, 0) * 4 + (0, -len(weight) % tile)).contiguous()
    # tile, group, lane in the quad, its pair, which of that; product, row, column; step, half of its depth, word
    sizes = tile // (8 * lane_pairs), 4, lane_pairs, 2, *weight.shape[2:], weight.shape[1] * weight.itemsize // 32, 2, 4
    order = (0, 5, 8, 6, 7, 9, 1, 3, 2, 4, 10) if hopper else (0, 5, 8, 7, 6, 1, 2, 4, 10, 3, 9)
    return padded.view(torch.int32).view(-1, *sizes).permute(order).reshape(len(padded) // tile, -1)


class CudnnConvolution(ExactConvolution):
    name, plain, planar = "thyme-cudnn", False, False
    support = Support(("cuda",), TENSOR_CORE_ARCHS, HALF_DTYPES, WIDTHS, (FAST,))

    def unavailable(self, card: Card) -> str | None:
        return super().unavailable(card) or compiler_fault(card.arch)

    def load(self, call: Call) -> None:
        load(activate.variant(call.dtype, self.planar), call.device)

    def activate(self, frames: Frames, norm: Norm, step: Tensor | None) -> Tensor:
        return activate.activate(frames, norm, step, self.planar)


class ThymeConvolution(CudnnConvolution):
    quantises, copies, frugal, planar = True, 0, True, True

    def __init__(self, hopper: bool) -> None:
        self.name, self.hopper = "thyme" if hopper else "thyme-mma", hopper
        self.support = Support(("cuda",), (90,) if hopper else TENSOR_CORE_ARCHS, HALF_DTYPES, WIDTHS, (FAST,))

    def itemsizes(self, dtype: torch.dtype, int8: bool) -> tuple[float, int]:
        return (1, 1) if int8 else (2 * 4 / 3, 2)

    def prepare(self, weight: Tensor, step: Tensor | None) -> Prepared:
        if step is None:
            return Prepared(fragments(winograd_weights(weight), self.hopper), len(weight), weight.dtype)
        codes, scales = quantize_weight(weight, step)
        padded = F.pad(scales, (0, -len(weight) % 8))
        return Prepared(fragments(codes, self.hopper), len(weight), weight.dtype, step, padded)

    def convolve(
        self, history: Tensor | None, x: Tensor, prepared: Prepared, border: int, bias: Tensor, residual: Tensor | None
    ) -> Frames:
        weights, outputs, dtype, _, scales = prepared
        out = x.new_empty(
            x.shape[0], x.shape[2] - 2 * border, x.shape[3] - 2 * border, outputs + -outputs % 8, dtype=dtype
        )
        if outputs % 8:
            _convolution(self.hopper, x, history, weights, scales, None, None, out)
            return Frames(out[..., :outputs], bias, residual)
        _convolution(self.hopper, x, history, weights, scales, bias, residual, out)
        return Frames(out)


@launch_op("out")
def _convolution(
    hopper: bool,
    x: Tensor,
    history: Tensor | None,
    weights: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    """Each frame of the residual is contiguous."""
    (frames, height, width, outputs), int8 = out.shape, scales is not None
    tile, earlier = tile_for(hopper, outputs, int8), 0 if history is None else len(history)
    added = bias, residual, 0 if residual is None else residual.stride(0)
    sizes = frames, earlier, height, width, (x.shape[2] - height) // 2, x.shape[1]
    tiles = len(weights) * ceil_div(width, _TILE_WIDTH) * ceil_div(height, TILES[hopper, int8][tile])
    tiles *= frames if int8 else ceil_div(frames, 2)
    blocks = min(tiles, card_of(x.device).multiprocessors) if hopper else tiles
    launch(
        variant(hopper, out.dtype, tile, int8),
        x.device,
        (blocks,),
        (x, history, *sizes, weights, scales, *added, out, outputs),
    )
