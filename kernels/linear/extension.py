"""Our quantiser from csrc/quantize_library.cu, with PyTorch's INT8 product."""

import functools
from ctypes import c_bool, c_int, c_longlong, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import HALF_DTYPES, TENSOR_CORE_ARCHS, Call, Support
from ..cards import Card, card_of
from ..jit import KernelError, compiler_fault, kernel_op
from ..jit.extension import EntryPoint, build_library, open_library, toolkit_fault
from ..tensors import vectorizable
from .backend import CODES
from .operands import ACTIVATIONS, Quantized, Rows
from .quantize import WIDTHS, threads_for, variant
from .reference import ReferenceLinear

LIBRARY = "quantize_library"
SIGNATURES = {
    "thyme_check": (),
    "thyme_quantize": (c_void_p, c_longlong, c_void_p, c_void_p, c_int, c_int, c_bool, c_int, c_int, c_void_p),
}
_ROW_STEP = 32  # torch._int_mm refuses some other row counts
_ROWS_AT_ONCE = 8192  # keeps one product within 32-bit offsets


class ExtensionLinear(ReferenceLinear):
    name = "thyme-extension"
    support = Support(("cuda",), TENSOR_CORE_ARCHS, HALF_DTYPES, WIDTHS, features=(CODES,))
    plain, patience = False, 600.0  # its trial builds it

    def competes(self, card: Card) -> bool:
        return self.support.rules_out_card(card) is None and compiler_fault(card.arch) is not None

    def unavailable(self, card: Card) -> str | None:
        return super().unavailable(card) or toolkit_fault()

    def load(self, call: Call) -> None:
        check = _entry_point("thyme_check", call.device)
        with torch.cuda.device(call.device):
            check()

    def quantize(self, rows: Rows) -> Quantized:
        x = rows.x if rows.modulation is None else rows.dense()
        codes = x.new_empty(x.shape[0], rows.width, dtype=torch.int8)
        scales = x.new_empty(x.shape[0], 1, dtype=torch.float32)
        _quantize_by_library(x, codes, scales, rows.activation)
        return codes, scales

    def integer_product(self, codes: Tensor, weight_codes: Tensor) -> Tensor:
        count, outputs = codes.shape[0], weight_codes.shape[0]
        if count == 0 or outputs == 0:
            return super().integer_product(codes, weight_codes)
        # A copy of the weight is aligned for cuBLAS, and costs little beside the int32 result.
        weight_codes = weight_codes.clone(memory_format=torch.contiguous_format)
        parts = F.pad(codes, (0, 0, 0, -count % _ROW_STEP)).split(_ROWS_AT_ONCE)
        return torch.cat([torch._int_mm(part, weight_codes.T) for part in parts])[:count]


@functools.cache
def entry_points(arch: int) -> dict[str, EntryPoint] | str:
    """Or why there are none: a failed build is not tried again for each layer."""
    try:
        return open_library(build_library(LIBRARY, variant(torch.bfloat16).defines, arch), SIGNATURES)
    except KernelError as error:
        return str(error)


def _entry_point(name: str, device: torch.device) -> EntryPoint:
    found = entry_points(card_of(device).arch)
    if isinstance(found, str):
        raise KernelError(found)
    return found[name]


@kernel_op("codes", "scales")
def _quantize_by_library(x: Tensor, codes: Tensor, scales: Tensor, activation: str | None) -> None:
    x, (count, width) = vectorizable(x), codes.shape
    buffers = x.data_ptr(), x.stride(0), codes.data_ptr(), scales.data_ptr()
    kind = x.dtype == torch.float16, ACTIVATIONS.index(activation)
    with torch.cuda.device(x.device):
        stream = torch.cuda.current_stream().cuda_stream
        _entry_point("thyme_quantize", x.device)(*buffers, count, width, *kind, threads_for(width), stream)
