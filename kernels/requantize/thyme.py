"""Launches csrc/requantize.cu and csrc/w4a8.cu."""

import functools

import torch
from torch import Tensor

from ..backend import TENSOR_CORE_ARCHS, Call, Support
from ..cards import Card
from ..jit import Variant, compiler_fault, launch, launch_op, load
from ..linear.operands import Quantized
from ..linear.quantize import MOST_THREADS, ROUNDS, SHARED_BYTES_A_THREAD, WIDTHS, threads_for
from ..tensors import ceil_div
from .backend import RUN, RequantizeBackend

DENSE = "F16"
W4A8 = Variant.of("w4a8", torch.float16, 256)


@functools.cache
def variant(form: str) -> Variant:
    sizes = MOST_THREADS, MOST_THREADS * SHARED_BYTES_A_THREAD
    return Variant.of("requantize", torch.float16, *sizes, format=form, merges=form == DENSE, row_rounds=ROUNDS)


class ThymeRequantize(RequantizeBackend):
    name = "thyme"
    support = Support(("cuda",), TENSOR_CORE_ARCHS, widths=WIDTHS)

    def unavailable(self, card: Card) -> str | None:
        return super().unavailable(card) or compiler_fault(card.arch)

    def load(self, call: Call) -> None:
        load(variant(DENSE), call.device)

    def widen_gguf(self, data: Tensor, form: str, width: int) -> Quantized:
        codes, scales = _empty(data, width)
        _requantize(data, form, codes, scales, None, None)
        return codes, scales

    def widen_w4a8(self, nibbles: Tensor, group_scales: Tensor, levels: Tensor | None) -> Tensor:
        codes = nibbles.new_empty(len(nibbles), 2 * nibbles.shape[1])
        _widen_w4a8(nibbles, group_scales, levels, codes)
        return codes

    def merge(self, dense: Tensor, base: Quantized | None) -> Quantized:
        codes, scales = _empty(dense, dense.shape[1])
        base_codes, base_scales = base or (None, None)
        _requantize(dense, DENSE, codes, scales, base_codes, base_scales)
        return codes, scales


def _empty(like: Tensor, width: int) -> Quantized:
    return like.new_empty(len(like), width, dtype=torch.int8), like.new_empty(len(like), 1, dtype=torch.float32)


def _packed(x: Tensor | None) -> Tensor | None:
    """Contiguous, from an address that 16-byte loads can read."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


@launch_op("codes", "scales")
def _requantize(
    data: Tensor, form: str, codes: Tensor, scales: Tensor, base_codes: Tensor | None, base_scales: Tensor | None
) -> None:
    count, width = codes.shape
    fields = _packed(data), codes, scales, width, _packed(base_codes), _packed(base_scales)
    launch(variant(form), data.device, (count,), fields, threads=threads_for(width))


@launch_op("codes")
def _widen_w4a8(nibbles: Tensor, group_scales: Tensor, levels: Tensor | None, codes: Tensor) -> None:
    runs, runs_a_group = codes.numel() // RUN, codes.shape[1] // group_scales.shape[1] // RUN
    fields = _packed(nibbles), _packed(group_scales), group_scales.itemsize, runs_a_group, _packed(levels), codes, runs
    launch(W4A8, codes.device, (ceil_div(runs, W4A8.threads),), fields)
