"""Requantising in plain PyTorch: the kernels' oracle, and what runs where they cannot."""

import torch
from torch import Tensor

from ..cards import Card
from ..linear.operands import GROUP, Quantized
from ..linear.rotation import rotation
from .backend import RequantizeBackend
from .gguf import FORMATS

_SMALLEST_SCALE = 1e-30
_ROWS_AT_ONCE = 2048  # float32 copies of a whole layer would take more than a gigabyte


class ReferenceRequantize(RequantizeBackend):
    name = "reference"
    plain = True

    def competes(self, card: Card) -> bool:
        return False

    def widen_gguf(self, data: Tensor, form: str, width: int) -> Quantized:
        return _joined([_rounded(_rotated(FORMATS[form].decode(part))) for part in data.split(_ROWS_AT_ONCE)])

    def widen_w4a8(self, nibbles: Tensor, group_scales: Tensor, levels: Tensor | None) -> Tensor:
        parts = []
        for pairs, scales in zip(nibbles.split(_ROWS_AT_ONCE), group_scales.split(_ROWS_AT_ONCE), strict=True):
            codes = torch.stack([pairs & 15, pairs >> 4 & 15], 2).view(*scales.shape, -1).int()
            values = (codes - 8 if levels is None else levels[codes]) * scales.float()[..., None]
            parts.append(values.flatten(1).round().clamp(-127, 127).to(torch.int8))
        return torch.cat(parts)

    def merge(self, dense: Tensor, base: Quantized | None) -> Quantized:
        """Rounding to the grid that a weight came from would undo any change below half a step.

        So each row's step is made 2% to 4% larger. The old codes then fall evenly between the new ones, and a change
        of any size moves its share of them across: the rounding is unbiased, with half the noise of a stochastic one.
        """
        headroom = 1 + (256 + torch.arange(len(dense), device=dense.device)[:, None] % 256) * (1 / (256 * 48))
        parts = []
        for start in range(0, len(dense), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values = _rotated(dense[rows].float())
            parts.append(_rounded(values if base is None else values + base[0][rows] * base[1][rows], headroom[rows]))
        return _joined(parts)


def _rotated(weight: Tensor) -> Tensor:
    matrix = rotation.__wrapped__ if torch.compiler.is_compiling() else rotation
    return (weight.reshape(-1, GROUP) @ matrix(weight.device, torch.float32)).view(weight.shape)


def _rounded(rotated: Tensor, headroom: Tensor | float = 1.0) -> Quantized:
    scales = (rotated.abs().amax(1, keepdim=True) * (1 / 127) * headroom).clamp(min=_SMALLEST_SCALE)
    return (rotated / scales).round().to(torch.int8), scales


def _joined(parts: list[Quantized]) -> Quantized:
    return torch.cat([codes for codes, _ in parts]), torch.cat([scales for _, scales in parts])
