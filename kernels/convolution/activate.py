"""Launches csrc/activate.cu and csrc/group_norm.cu, which make a convolution's input."""

import functools

import torch
from torch import Tensor

from ..jit import Variant, launch, launch_op
from ..tensors import ceil_div
from .operands import Frames, GroupNorm, Norm

_THREADS = 256
_PIXELS_A_THREAD = 64  # in the group norm; each thread writes its sums out


@functools.cache
def variant(dtype: torch.dtype, planar: bool) -> Variant:
    return Variant.of("activate", dtype, _THREADS, planar=planar)


@functools.cache
def group_norm_variant(dtype: torch.dtype, planar: bool, apply: bool) -> Variant:
    return Variant.of("group_norm", dtype, _THREADS, planar=planar and apply, apply=apply)


def activate(frames: Frames, norm: Norm, step: Tensor | None, planar: bool) -> Tensor:
    """A `planar` result is [frames, steps, height, width, 32 bytes], in FP16 or INT8."""
    x, bias, residual = frames.x, frames.bias, frames.residual
    frames.bias = frames.residual = None
    count, height, width, channels = x.shape
    size = height + 2 * norm.border, width + 2 * norm.border
    if planar:
        dtype = torch.float16 if step is None else torch.int8
        out = x.new_empty(count, channels * dtype.itemsize // 32, *size, 32 // dtype.itemsize, dtype=dtype)
    else:
        out = x.new_empty(count, *size, channels)
    if isinstance(norm, GroupNorm):
        lanes = _THREADS // (channels // 8)
        blocks = ceil_div(height * width, lanes * _PIXELS_A_THREAD)
        sums = x.new_empty(count, blocks * lanes, 2, norm.groups, channels // norm.groups, dtype=torch.float32)
        _group_norm(x, bias, residual, sums, None, None, None, blocks, 0.0)
        _group_norm(x, None, None, sums.sum((1, 4)), norm.gain, norm.shift, out, 4 * blocks, norm.eps)
    else:
        _activate(x, bias, residual, norm.gain, step, out)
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
    kernel = group_norm_variant(x.dtype, out is not None and out.ndim == 5, out is not None)
    launch(kernel, x.device, (blocks, len(x)), fields)


@launch_op("x", "out")
def _activate(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, gain: Tensor, step: Tensor | None, out: Tensor
) -> None:
    """Each frame is contiguous. Wide pixels get more lanes, so that what a block reads twice stays in the cache."""
    frames, height, width, channels = x.shape
    lanes = next((each for each in (16, 8) if channels % (8 * each) == 0 and channels >= 24 * each), 4)
    added = residual, 0 if residual is None else residual.stride(0), bias
    fields = (x, x.stride(0), *added, gain, step, out, height * width, channels, lanes)
    launch(variant(x.dtype, out.ndim == 5), x.device, (ceil_div(height * width * lanes, _THREADS), frames), fields)
