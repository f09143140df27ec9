"""Our own linear: the row quantiser, then a GEMM whose epilogue does the rest."""

from torch import Tensor

from ..cards import Card
from ..dispatch import HALF_DTYPES, TENSOR_CORE_ARCHS, Call, Support
from ..jit import compiler_fault, load
from . import gemm, quantize
from .backend import LinearBackend
from .operands import Int8Weight, Quantized, Residual, Rows


class ThymeLinear(LinearBackend):
    def __init__(self, name: str, hopper: bool) -> None:
        self.name, self.hopper = name, hopper
        self.support = Support(("cuda",), (90,) if hopper else TENSOR_CORE_ARCHS, HALF_DTYPES, quantize.WIDTHS, ())

    def unavailable(self, card: Card) -> str | None:
        return super().unavailable(card) or compiler_fault(card.arch)

    def load(self, call: Call) -> None:
        load(quantize.variant(call.dtype), call.device)
        load(gemm.variant(self.hopper, call.dtype), call.device)

    def quantize(self, rows: Rows) -> Quantized:
        return quantize.quantize(rows)

    def multiply(self, rows: Rows, weight: Int8Weight, residual: Residual | None, out: Tensor | None) -> Tensor:
        codes, scales = self.quantize_once(rows)
        if out is None:
            out = rows.x.new_empty(codes.shape[0], weight.codes.shape[0])
        branch = weight.low_rank
        down, up = (None, None) if branch is None else (self.multiply(rows, branch.down, None, None), branch.up)
        stream, gate, index = (residual.stream, residual.gate, residual.index) if residual else (None, None, None)
        product = codes, scales, weight.codes, weight.scales
        gemm.gemm(self.hopper, *product, weight.bias, down, up, stream, gate, index, out)
        return out
