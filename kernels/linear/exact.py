"""A 16-bit product with the INT8 weight dequantised: what is left when INT8 would be slower, or too far off."""

import torch.nn.functional as F
from torch import Tensor

from ..backend import Support
from .backend import RAGGED_OUTPUT, LinearBackend
from .operands import Int8Weight, Residual, Rows, finish
from .rotation import dequantize_weight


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
