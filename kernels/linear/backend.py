"""What a linear backend provides."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..backend import Backend
from .operands import Int8Weight, Quantized, Residual, Rows

RAGGED_OUTPUT = "an output width that is no multiple of 8"
CODES = "giving the rows' codes"


class LinearBackend(Backend, ABC):
    def quantize(self, rows: Rows) -> Quantized:
        """Rotates each group of 256 channels, and quantises each row. Only for a backend that declares CODES."""
        raise NotImplementedError

    @abstractmethod
    def multiply(self, rows: Rows, weight: Int8Weight, residual: Residual | None, out: Tensor | None) -> Tensor:
        """The whole layer, [rows, out]."""

    def quantize_once(self, rows: Rows) -> Quantized:
        if rows.quantized is None:
            rows.quantized = self.quantize(rows)
        return rows.quantized
