"""Rotated INT8 linears (ConvRot): the public functions, and `apply`, which the fused blocks call."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import Call
from ..dispatch import Dispatcher
from ..notices import Journal, notice
from ..tensors import ceil_div, check_choice, check_device, check_floating
from .backend import CODES, RAGGED_OUTPUT, LinearBackend
from .exact import ExactLinear
from .extension import ExtensionLinear
from .kitchen import KitchenLinear
from .operands import (
    ACTIVATIONS,
    GROUP,
    RANK_STEP,
    Band,
    CalledWeight,
    Int8Weight,
    LowRank,
    Quantized,
    Residual,
    Rows,
    Weight,
    finish,
)
from .reference import ReferenceLinear
from .rotation import dequantize_weight as dequantize_weight
from .thyme import THYME_BACKENDS
from .trial_spec import LinearTrialSpec

EXACT = ExactLinear()
BACKENDS: tuple[LinearBackend, ...] = (
    *THYME_BACKENDS,
    KitchenLinear(),
    ExtensionLinear(),
    EXACT,
    ReferenceLinear(),
)
dispatcher = Dispatcher("linear", BACKENDS, LinearTrialSpec.of)

_BAND_STEP = 256  # the GEMMs' widest tile
_MOST_BANDS = 8  # each costs two launches a chunk


def apply(
    rows: Rows, weight: Weight, *, residual: Residual | None = None, out: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """One layer, [rows, out]. `out` may have any row stride, and may be the residual's stream. Nothing is checked."""
    if isinstance(weight, CalledWeight):
        return finish(weight.multiply(rows.dense_once()), residual, out)
    if not weight.bands:
        return backend_for(rows, weight, backend).multiply(rows, weight, residual, out)
    out = rows.x.new_empty(rows.x.shape[0], weight.codes.shape[0]) if out is None else out
    for band in weight.bands:
        start, stop = band.start, band.stop
        added = None if residual is None else residual.outputs(start, stop)
        apply(rows, weight.outputs(start, stop), residual=added, out=out[:, start:stop], backend=backend)
    return out


def backend_for(rows: Rows, weight: Int8Weight, backend: str) -> LinearBackend:
    outputs = weight.codes.shape[0]
    return _choose(backend, rows, (RAGGED_OUTPUT,) if outputs % 8 else (), weight.sliced_from or outputs)


def quantize_rows(x: Tensor, *, activation: str | None = None, backend: str = "auto") -> Quantized:
    """Int8 codes [..., width] and float32 scales [..., 1] of the rotated rows of activation(x).

    "swiglu" reads [gate | up] and halves the width. A width that is no multiple of 256 is padded with zeros.
    """
    rows = _rows(x, activation)
    codes, scales = _choose(backend, rows, (CODES,), rows.width).quantize(rows)
    return codes.view(*x.shape[:-1], rows.width), scales.view(*x.shape[:-1], 1)


def quantize_weight(weight: Tensor) -> Quantized:
    """Int8 codes [out, in] and float32 scales [out, 1], as a ConvRot checkpoint holds them."""
    check_floating("weight", weight)
    if weight.ndim != 2:
        raise ValueError(f"weight must be [out, in], not {list(weight.shape)}")
    rows = _rows(weight, None)
    with Journal(quiet=True).open():  # every backend gives the same codes, once, so none is a fallback
        backend = _choose("auto", rows, (CODES,), rows.width)
    return backend.quantize(rows)


def low_rank(down: Tensor, up: Tensor) -> LowRank:
    """The side branch x @ down.T @ up.T, for `down` [rank, in] and `up` [out, rank] in the input's dtype."""
    padding = -down.shape[0] % RANK_STEP
    return LowRank(Int8Weight(*quantize_weight(F.pad(down, (0, 0, 0, padding)))), F.pad(up, (0, padding)).contiguous())


def side_branch(down: Tensor, up: Tensor) -> tuple[Band, ...]:
    """`low_rank`, less the blocks of zeros that `up` has where adapters for Q, K and V were joined into one."""
    outputs, rank = up.shape
    reached = F.pad(up, (0, 0, 0, -outputs % _BAND_STEP)).unflatten(0, (-1, _BAND_STEP)).any(1).cpu()
    ranks, tiles = reached.unique_consecutive(dim=0, return_counts=True)
    work = int(((ranks.sum(1) / RANK_STEP).ceil() * tiles).sum())
    if len(tiles) > _MOST_BANDS or 4 * work > 3 * ceil_div(rank, RANK_STEP) * len(reached):
        return (Band(0, outputs, low_rank(down, up)),)
    edges = [min(_BAND_STEP * edge, outputs) for edge in accumulate(tiles.tolist(), initial=0)]
    return tuple(
        Band(start, stop, low_rank(down[own], up[start:stop, own]) if own.any() else None)
        for (start, stop), own in zip(pairwise(edges), ranks, strict=True)
    )


def int8_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    backend: str = "auto",
) -> Tensor:
    """activation(x) @ weight.T + bias in x's dtype, for the codes and scales that `quantize_weight` gives."""
    rows = _rows(x, activation)
    check_device(x.device, codes=codes, scales=scales, bias=bias)
    if codes.dtype != torch.int8 or codes.ndim != 2 or codes.shape[1] != rows.width:
        raise ValueError(f"codes must be int8 [out, {rows.width}] to fit x, not {codes.dtype} {list(codes.shape)}")
    outputs = codes.shape[0]
    for argument, per_output in (("scales", scales), ("bias", bias)):
        if per_output is not None and per_output.numel() != outputs:
            raise ValueError(f"{argument} must have one value for each of {outputs} outputs, not {per_output.numel()}")
    bias = None if bias is None else bias.reshape(outputs).to(x.dtype)
    weight = Int8Weight(codes, scales.reshape(outputs, 1).float(), bias)
    return apply(rows, weight, backend=backend).view(*x.shape[:-1], outputs)


def _choose(backend: str, rows: Rows, needs: tuple[str, ...], outputs: int) -> LinearBackend:
    x, width = rows.x, rows.width
    return dispatcher.choose(backend, Call(x.device, x.dtype, width, needs, (width, outputs)))


def _rows(x: Tensor, activation: str | None) -> Rows:
    check_floating("x", x)
    check_choice("activation", activation, ACTIVATIONS)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be [..., width] with at least one channel, not {list(x.shape)}")
    if activation == "swiglu" and x.shape[-1] % 2:
        raise ValueError(f"x must be [..., gate | up] for swiglu, but its width, {x.shape[-1]}, is odd")
    rows = Rows(x.reshape(-1, x.shape[-1]), activation)
    if rows.width % GROUP:
        notice(f"a linear's input width of {rows.width} is padded with zeros to a multiple of {GROUP}")
        return Rows(F.pad(rows.dense(), (0, -rows.width % GROUP)))
    return rows
