"""Launches csrc/quantize.cu."""

import functools

import torch
from torch import Tensor

from ..jit import Variant, launch, launch_op
from ..jit.launcher import Field
from ..tensors import ceil_div, vectorizable
from .operands import ACTIVATIONS, GROUP, HeadGates, Quantized, Rows

MODULATIONS = (None, "layer", "rms", "head_gates")
_THREAD_CHANNELS = 16
ROUNDS = 2  # groups that half a warp holds in registers
MOST_THREADS = 1024
SHARED_BYTES_A_THREAD = 84
WIDTHS = range(GROUP, MOST_THREADS * ROUNDS * _THREAD_CHANNELS + 1, GROUP)


@functools.cache
def variant(dtype: torch.dtype, activation: str | None = None, modulation: str | None = None) -> Variant:
    return Variant.of(
        "quantize",
        dtype,
        MOST_THREADS,
        MOST_THREADS * SHARED_BYTES_A_THREAD,
        activation_kind=ACTIVATIONS.index(activation),
        modulation_kind=MODULATIONS.index(modulation),
        row_rounds=ROUNDS,
    )


def threads_for(width: int) -> int:
    return 32 * ceil_div(width, 32 * ROUNDS * _THREAD_CHANNELS)


def quantize(rows: Rows, with_errors: bool = False) -> Quantized:
    """`with_errors`, as many rows come first that hold the codes' rounding errors."""
    count = rows.x.shape[0] * (1 + with_errors)
    codes, scales = (
        rows.x.new_empty(count, rows.width, dtype=torch.int8),
        rows.x.new_empty(count, 1, dtype=torch.float32),
    )
    if (modulation := rows.modulation) is None:
        _quantize(rows.x, codes, scales, rows.activation, None, 0.0, None, None, None)
    elif isinstance(modulation, HeadGates):
        if rows.width // modulation.logits.shape[1] % _THREAD_CHANNELS:
            return quantize(Rows(rows.dense()), with_errors)
        _quantize(rows.x, codes, scales, None, "head_gates", 0.0, modulation.logits, None, None)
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
    modulation: str | None,
    eps: float,
    scale: Tensor | None,
    shift: Tensor | None,
    index: Tensor | None,
) -> None:
    x = vectorizable(x)
    count, width = len(x), codes.shape[1]
    tables: list[Field] = [None, None, 0]
    if scale is not None and shift is not None:
        scale, shift = vectorizable(scale), vectorizable(shift)
        if len(scale) > 1 and scale.stride(0) != shift.stride(0):
            scale, shift = torch.stack([scale, shift])
        tables = [scale, shift, scale.stride(0)]
    elif scale is not None:
        tables = [scale.contiguous(), None, scale.shape[1]]
    index = None if index is None else index.contiguous()
    head_size = 0 if scale is None else width // scale.shape[1]
    fields = (x, x.stride(0), codes, scales, width, *tables, index, float(eps), head_size)
    launch(
        variant(x.dtype, activation, modulation),
        x.device,
        (count, len(codes) // max(count, 1)),
        fields,
        threads=threads_for(width),
    )
