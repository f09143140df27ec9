"""Our own: csrc/activate.cu or csrc/group_norm.cu, before cuDNN's convolution or that of csrc/convolution.cu."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import HALF_DTYPES, TENSOR_CORE_ARCHS, Call, Support
from ..cards import Card
from ..jit import Variant, compiler_fault, launch, launch_op, load
from ..tensors import ceil_div
from .backend import FAST, ExactConvolution, Prepared
from .operands import Frames, GroupNorm, Norm
from .reference import WIDTHS, quantize_weight

TILES = {128: 4, 96: 6, 32: 4}  # a tile's outputs, and each warp's rows
_THREADS, _TILE_WIDTH = 256, 16
_PIXELS_A_THREAD = 64  # in the group norm; each thread writes its sums out


@functools.cache
def activate_variant(dtype: torch.dtype) -> Variant:
    return Variant.of("activate", dtype, _THREADS)


@functools.cache
def group_norm_variant(dtype: torch.dtype, apply: bool) -> Variant:
    return Variant.of("group_norm", dtype, _THREADS, apply=apply)


@functools.cache
def variant(dtype: torch.dtype, tile: int, int8: bool) -> Variant:
    stage_bytes = (4 * TILES[tile] + 2) * (_TILE_WIDTH + 2) * 32 + 384 + 9 * tile * 32
    return Variant.of("convolution", dtype, _THREADS, 2 * stage_bytes, tile_outputs=tile, rows=TILES[tile], int8=int8)


def tile_for(outputs: int) -> int:
    """A tile costs about as much to load as 32 more outputs."""
    return min(TILES, key=lambda tile: ceil_div(outputs, tile) * (tile + 32))


def fragments(weight: Tensor) -> Tensor:
    """[out, in, 3, 3, 3] as the bytes that csrc/convolution.cu reads."""
    tile = tile_for(len(weight))
    padded = F.pad(weight.movedim(1, -1), (0, 0) * 4 + (0, -len(weight) % tile)).contiguous()
    # tile, group, lane in the quad, fragment, pair; frame, row, column; step, half of its depth, word
    words = padded.view(torch.int32).view(-1, tile // 16, 4, 2, 2, 3, 3, 3, padded[0, 0, 0, 0].nbytes // 32, 2, 4)
    return words.permute(0, 5, 8, 7, 6, 1, 2, 4, 10, 3, 9).contiguous().view(len(words), -1)


class CudnnConvolution(ExactConvolution):
    name, plain = "thyme-cudnn", False
    support = Support(("cuda",), TENSOR_CORE_ARCHS, HALF_DTYPES, WIDTHS, (FAST,))

    def unavailable(self, card: Card) -> str | None:
        return super().unavailable(card) or compiler_fault(card.arch)

    def load(self, call: Call) -> None:
        load(activate_variant(call.dtype), call.device)

    def activate(self, frames: Frames, norm: Norm, step: Tensor | None) -> Tensor:
        x, bias, residual = frames.x, frames.bias, frames.residual
        frames.bias = frames.residual = None
        if isinstance(norm, GroupNorm):
            return _group_normed(x, bias, residual, norm)
        out = x.new_empty(x.shape, dtype=x.dtype if step is None else torch.int8)
        _activate(x, bias, residual, norm.gain, step, out)
        return out


class ThymeConvolution(CudnnConvolution):
    name, quantises, copies, frugal = "thyme", True, 0, True

    def itemsize(self, dtype: torch.dtype, int8: bool) -> int:
        return 1 if int8 else dtype.itemsize

    def prepare(self, weight: Tensor, step: Tensor | None) -> Prepared:
        if step is None:
            return Prepared(fragments(weight), len(weight), weight.dtype)
        codes, scales = quantize_weight(weight, step)
        return Prepared(fragments(codes), len(weight), weight.dtype, step, F.pad(scales, (0, -len(weight) % 4)))

    def convolve(self, history: Tensor | None, x: Tensor, prepared: Prepared, border: int) -> Tensor:
        size = (side - 2 * border for side in x.shape[1:3])
        out = x.new_empty(len(x), *size, ceil_div(prepared.outputs, 4) * 4, dtype=prepared.dtype)
        _convolution(x, history, prepared.weight, prepared.scales, out)
        return out[..., : prepared.outputs]


def _group_normed(x: Tensor, bias: Tensor | None, residual: Tensor | None, norm: GroupNorm) -> Tensor:
    frames, height, width, channels = x.shape
    lanes = _THREADS // (channels // 8)
    blocks = ceil_div(height * width, lanes * _PIXELS_A_THREAD)
    sums = x.new_empty(frames, blocks * lanes, 2, norm.groups, channels // norm.groups, dtype=torch.float32)
    _group_norm(x, bias, residual, sums, None, None, None, blocks, 0.0)
    out = x.new_empty(frames, height + 2, width + 2, channels)
    _group_norm(x, None, None, sums.sum((1, 4)), norm.gain, norm.shift, out, 4 * blocks, norm.eps)
    return out


@launch_op("x", "sums", "out")
def _group_norm(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    sums: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    out: Tensor | None,
    blocks: int,
    eps: float,
) -> None:
    added = residual, 0 if residual is None else residual.stride(0), bias
    fields = (x, x.stride(0), *added, sums, gain, shift, out, *x.shape[1:], sums.shape[-1], float(eps))
    launch(group_norm_variant(x.dtype, out is not None), x.device, (blocks, len(x)), fields)


@launch_op("x", "out")
def _activate(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, gain: Tensor, step: Tensor | None, out: Tensor
) -> None:
    """Each frame is contiguous."""
    frames, height, width, channels = x.shape
    added = residual, 0 if residual is None else residual.stride(0), bias
    fields = (x, x.stride(0), *added, gain, step, out, height * width, channels)
    launch(activate_variant(x.dtype), x.device, (ceil_div(height * width, _THREADS // 4), frames), fields)


@launch_op("out")
def _convolution(x: Tensor, history: Tensor | None, weights: Tensor, scales: Tensor | None, out: Tensor) -> None:
    frames, height, width, outputs = out.shape
    tile, earlier = tile_for(outputs), 0 if history is None else len(history)
    border = (x.shape[1] - height) // 2
    fields = (x, history, earlier, height, width, border, x.shape[3] * x.itemsize, weights, scales, out, outputs)
    grid = (len(weights) * ceil_div(width, _TILE_WIDTH), ceil_div(height, 4 * TILES[tile]), frames)
    launch(variant(out.dtype, tile, scales is not None), x.device, grid, fields)
