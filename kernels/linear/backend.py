"""What a linear backend provides."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import Backend
from .operands import DenseWeight, Int8Weight, Quantized, Residual, Rows, finish
from .rotation import dequantize_weight

RAGGED_OUTPUT = "an output width that is no multiple of 8"
CODES = "giving the rows' codes"


class LinearBackend(Backend, ABC):
    def quantize(self, rows: Rows) -> Quantized:
        """Rotates each group of 256 channels, and quantises each row. Only for a backend that declares CODES."""
        raise NotImplementedError

    @abstractmethod
    def multiply(self, rows: Rows, weight: Int8Weight, residual: Residual | None, out: Tensor | None) -> Tensor:
        """The whole layer, [rows, out]."""

    def add_dense(self, rows: Rows, weight: DenseWeight, residual: Residual) -> Tensor:
        """A 16-bit layer, added to its stream in place."""
        return finish(weight.multiply(rows.dense_once()), residual, residual.stream)

    def swiglu(self, rows: Rows, weight: Int8Weight | DenseWeight) -> Rows:
        """The next layer's input, for a weight whose outputs are [gate | up], and that has no side branch."""
        if isinstance(weight, Int8Weight):
            return Rows(self.multiply(rows, weight, None, None), "swiglu")
        # The halves are apart, as PyTorch's kernels take twice as long over strided ones.
        x, half = rows.dense_once(), len(weight.weight) // 2
        gates, values = (weight.outputs(start, start + half).multiply(x) for start in (0, half))
        return Rows(F.silu(gates, inplace=True).mul_(values))

    def error_and_product(self, rows: Rows, weight: Int8Weight) -> Tensor:
        """[2, rows, out], for a weight with no bias or side branch. The error is what quantising the rows adds."""
        x, found = rows.dense_once(), self.multiply(rows, weight, None, None)
        expected = F.linear(x, dequantize_weight(weight.codes, weight.scales, x.dtype))
        return torch.stack([found - expected, expected])

    def quantize_once(self, rows: Rows) -> Quantized:
        if rows.quantized is None:
            rows.quantized = self.quantize(rows)
        return rows.quantized
