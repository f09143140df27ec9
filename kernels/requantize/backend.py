"""What a requantising backend provides. All widths are multiples of 256."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..backend import Backend
from ..linear.operands import Quantized

RUN = 16  # channels that a thread takes, and so the step of W4A8's group sizes


class RequantizeBackend(Backend, ABC):
    @abstractmethod
    def widen_gguf(self, data: Tensor, form: str, width: int) -> Quantized:
        """For uint8 [out, bytes] in one of `gguf.FORMATS`."""

    @abstractmethod
    def widen_w4a8(self, nibbles: Tensor, group_scales: Tensor, levels: Tensor | None) -> Tensor:
        """The codes, for int8 [out, in / 2], FP8 or float32 [out, groups], and float32 [16] or else -8 to 7."""

    @abstractmethod
    def merge(self, dense: Tensor, base: Quantized | None) -> Quantized:
        """FP16 [out, in], plus any INT8 weight, rounded so that however little it differs from one is kept."""
