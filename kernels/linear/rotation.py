"""ConvRot's rotation in plain PyTorch."""

import functools

import torch
from torch import Tensor

from .operands import GROUP


def rotate(x: Tensor) -> Tensor:
    """ConvRot's orthogonal Hadamard matrix, which is its own inverse, on each group of channels. Gives float32."""
    y = x.float()
    for stride in (1, 4, 16, 64):
        a, b, c, d = y.reshape(-1, 4, stride).unbind(1)
        y = torch.stack([a + b + c - d, a + b - c + d, a - b + c + d, b - a + c + d], 1)
    return y.reshape(x.shape) * GROUP**-0.5


def dequantize_weight(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weight that the codes stand for. They and the rotation are exact in any dtype, so the scales come last."""
    matrix = rotation.__wrapped__ if torch.compiler.is_compiling() else rotation
    working = torch.float32 if codes.is_cpu else dtype  # a CPU takes a hundred times as long over this in 16 bits
    rotated = codes.to(working).reshape(-1, GROUP) @ matrix(codes.device, working)
    return rotated.view(codes.shape).mul_(scales).to(dtype)


@functools.cache
def rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    return rotate(torch.eye(GROUP, device=device)).to(dtype)
