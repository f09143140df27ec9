"""Our own linear: the row quantiser, then a GEMM whose epilogue does the rest."""

from torch import Tensor

from ..backend import HALF_DTYPES, TENSOR_CORE_ARCHS, Call, Support
from ..cards import Card
from ..jit import compiler_fault, load
from . import gemm, quantize
from .backend import CODES, LinearBackend
from .operands import DenseWeight, Int8Weight, Quantized, Residual, Rows


class ThymeLinear(LinearBackend):
    def __init__(self, name: str) -> None:
        self.name, archs = name, (90,) if name == gemm.HOPPER else TENSOR_CORE_ARCHS
        self.support = Support(("cuda",), archs, HALF_DTYPES, quantize.WIDTHS, (CODES,))

    def unavailable(self, card: Card) -> str | None:
        return super().unavailable(card) or compiler_fault(card.arch)

    def load(self, call: Call) -> None:
        load(quantize.variant(call.dtype), call.device)
        load(gemm.variant(self.name, call.dtype), call.device)

    def quantize(self, rows: Rows) -> Quantized:
        return quantize.quantize(rows)

    def multiply(self, rows: Rows, weight: Int8Weight, residual: Residual | None, out: Tensor | None) -> Tensor:
        codes, scales = self.quantize_once(rows)
        if out is None:
            out = rows.x.new_empty(codes.shape[0], weight.codes.shape[0])
        branch = weight.low_rank
        down, up = (None, None) if branch is None else (self._down(rows, branch.down), branch.up)
        stream, gate, index = (residual.stream, residual.gate, residual.index) if residual else (None, None, None)
        product = codes, scales, weight.codes, weight.scales
        gemm.gemm(self.name, *product, weight.bias, down, up, stream, gate, index, out)
        return out

    def _down(self, rows: Rows, weight: Int8Weight) -> Tensor:
        out = rows.x.new_empty(rows.x.shape[0], weight.codes.shape[0])
        product = *self.quantize_once(rows), weight.codes, weight.scales
        gemm.gemm(gemm.narrow(self.name), *product, None, None, None, None, None, None, out)
        return out

    def swiglu(self, rows: Rows, weight: Int8Weight | DenseWeight) -> Rows:
        if isinstance(weight, DenseWeight):
            return super().swiglu(rows, weight)
        return self._swiglu(rows, *self.quantize_once(rows), weight.codes, weight.scales, weight.bias)

    def _swiglu(
        self, rows: Rows, a: Tensor, a_scales: Tensor | None, b: Tensor, b_scales: Tensor | None, bias: Tensor | None
    ) -> Rows:
        out = rows.x.new_empty(len(a), len(b) // 2)
        gemm.gemm(self.name, a, a_scales, b, b_scales, bias, None, None, None, None, None, out)
        return Rows(out)

    def error_and_product(self, rows: Rows, weight: Int8Weight) -> Tensor:
        """In two launches: the guard's few rows are bound by Python."""
        both, count = quantize.quantize(rows, with_errors=True), rows.x.shape[0]
        out = rows.x.new_empty(2 * count, weight.codes.shape[0])
        gemm.gemm(self.name, *both, weight.codes, weight.scales, None, None, None, None, None, None, out)
        rows.quantized = both[0][count:], both[1][count:]
        return out.view(2, count, -1)


class HopperLinear(ThymeLinear):
    """It fuses 16-bit layers too. Other cards keep cuBLAS, which a GeForce's owner may have told to add in FP16."""

    def add_dense(self, rows: Rows, weight: DenseWeight, residual: Residual) -> Tensor:
        product, stream = (rows.dense_once(), None, weight.weight, None, weight.bias), residual.stream
        gemm.gemm(self.name, *product, None, None, stream, residual.gate, residual.index, stream)
        return stream

    def swiglu(self, rows: Rows, weight: Int8Weight | DenseWeight) -> Rows:
        if isinstance(weight, Int8Weight):
            return super().swiglu(rows, weight)
        return self._swiglu(rows, rows.dense_once(), None, weight.weight, None, weight.bias)


THYME_BACKENDS = (HopperLinear(gemm.HOPPER), *map(ThymeLinear, gemm.MMA_TILES))
