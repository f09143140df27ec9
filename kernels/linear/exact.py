"""A 16-bit product with the INT8 weight dequantised: what is left when INT8 would be slower, or too far off."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import Support
from .backend import RAGGED_OUTPUT, LinearBackend
from .operands import GROUP, Int8Weight, Residual, Rows, finish
from .reference import rotate


class ExactLinear(LinearBackend):
    name = "exact"
    support = Support(features=(RAGGED_OUTPUT,))
    plain = True

    def multiply(self, rows: Rows, weight: Int8Weight, residual: Residual | None, out: Tensor | None) -> Tensor:
        x = rows.dense_once()
        y = F.linear(x, dequantize_weight(weight.codes, weight.scales, x.dtype), weight.bias)
        if (branch := weight.low_rank) is not None:
            y.addmm_(F.linear(x, dequantize_weight(branch.down.codes, branch.down.scales, x.dtype)), branch.up.T)
        return finish(y, residual, out)


def dequantize_weight(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weight that the codes stand for. They and the rotation are exact in any dtype, so the scales come last."""
    matrix = rotation.__wrapped__ if torch.compiler.is_compiling() else rotation
    working = torch.float32 if codes.is_cpu else dtype  # a CPU takes a hundred times as long over this in 16 bits
    rotated = codes.to(working).reshape(-1, GROUP) @ matrix(codes.device, working)
    return rotated.view(codes.shape).mul_(scales).to(dtype)


@functools.cache
def rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    return rotate(torch.eye(GROUP, device=device)).to(dtype)
