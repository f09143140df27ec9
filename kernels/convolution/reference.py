"""Our INT8 convolution in plain PyTorch.

A tap reads other pixels, so no pixel can have a scale of its own. But after the norm all are of one size, and rotating
each 32 channels makes them near Gaussian, so one step serves a whole layer.
"""

import functools

import torch
from torch import Tensor

from ..backend import Support
from .backend import ExactConvolution, Prepared
from .operands import Frames, Norm, over_channels

GROUP = 32
WIDTHS = range(GROUP, 2049, GROUP)
_SIGNS = 0x9E3779B9  # as in csrc/activate.cu


@functools.cache
def _rotation(device: torch.device) -> Tensor:
    rows = [[(-1) ** ((i & j).bit_count() + (_SIGNS >> i & 1)) for j in range(GROUP)] for i in range(GROUP)]
    return torch.tensor(rows, device=device) * GROUP**-0.5


def rotated(x: Tensor) -> Tensor:
    """In float32, along the last dimension."""
    return (x.float().unflatten(-1, (-1, GROUP)) @ _rotation(x.device)).flatten(-2)


def step_for(x: Tensor) -> Tensor:
    """That with which no channel of these activated frames is clipped."""
    return (rotated(x).abs().amax() / 127).clamp(min=1e-30)


def quantize_weight(weight: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Codes like the weight, and each output's scale."""
    turned = rotated(weight.movedim(1, -1))
    scales = (turned.abs().amax((1, 2, 3, 4), keepdim=True) / 127).clamp(min=1e-30)
    return turned.div_(scales).round_().to(torch.int8).movedim(-1, 1), scales.flatten() * step


class ReferenceConvolution(ExactConvolution):
    name, automatic, quantises = "reference", False, True
    support = Support(widths=WIDTHS)

    def prepare(self, weight: Tensor, step: Tensor | None) -> Prepared:
        if step is None:
            return super().prepare(weight, step)
        codes, scales = quantize_weight(weight, step)
        return Prepared(
            over_channels((codes * scales.view(-1, 1, 1, 1, 1)).to(weight.dtype)), len(weight), weight.dtype, step
        )

    def activate(self, frames: Frames, norm: Norm, step: Tensor | None) -> Tensor:
        """Codes are whole numbers in the frames' type."""
        x = norm.activated(frames.summed().float())
        return (x if step is None else (rotated(x) / step).round().clamp(-128, 127)).to(frames.x.dtype)
