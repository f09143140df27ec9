"""Launches csrc/quantize.cu."""

import functools

import torch
from torch import Tensor

from ..jit import Variant, launch, launch_op
from ..jit.launcher import Field
from ..tensors import ceil_div, vectorizable
from .operands import ACTIVATIONS, GROUP, Quantized, Rows

NORMS = (None, "layer", "rms")
ROUNDS = 2  # groups that half a warp holds in registers
MOST_THREADS = 1024
SHARED_BYTES_A_THREAD = 84
WIDTHS = range(GROUP, MOST_THREADS * ROUNDS * 16 + 1, GROUP)


@functools.cache
def variant(dtype: torch.dtype, activation: str | None = None, norm: str | None = None) -> Variant:
    return Variant.of(
        "quantize",
        dtype,
        MOST_THREADS,
        MOST_THREADS * SHARED_BYTES_A_THREAD,
        activation_kind=ACTIVATIONS.index(activation),
        norm_kind=NORMS.index(norm),
        row_rounds=ROUNDS,
    )


def threads_for(width: int) -> int:
    return 32 * ceil_div(width, 32 * ROUNDS * 16)


def quantize(rows: Rows, with_errors: bool = False) -> Quantized:
    """`with_errors`, as many rows come first that hold the codes' rounding errors."""
    count = rows.x.shape[0] * (1 + with_errors)
    codes, scales = (
        rows.x.new_empty(count, rows.width, dtype=torch.int8),
        rows.x.new_empty(count, 1, dtype=torch.float32),
    )
    if (modulation := rows.modulation) is None:
        _quantize(rows.x, codes, scales, rows.activation, None, 0.0, None, None, None)
    else:
        tables = modulation.scale, modulation.shift, modulation.index
        _quantize(rows.x, codes, scales, None, modulation.norm, modulation.eps, *tables)
    return codes, scales


@launch_op("codes", "scales")
def _quantize(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    activation: str | None,
    norm: str | None,
    eps: float,
    scale: Tensor | None,
    shift: Tensor | None,
    index: Tensor | None,
) -> None:
    x = vectorizable(x)
    tables: list[Field] = [None, None, 0]
    if scale is not None and shift is not None:
        scale, shift = vectorizable(scale), vectorizable(shift)
        if len(scale) > 1 and scale.stride(0) != shift.stride(0):
            scale, shift = torch.stack([scale, shift])
        tables = [scale, shift, scale.stride(0)]
    index = None if index is None else index.contiguous()
    count, width = len(x), codes.shape[1]
    fields = (x, x.stride(0), codes, scales, width, *tables, index, float(eps))
    launch(
        variant(x.dtype, activation, norm),
        x.device,
        (count, len(codes) // max(count, 1)),
        fields,
        threads=threads_for(width),
    )
