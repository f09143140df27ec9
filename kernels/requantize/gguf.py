"""GGUF's block formats, decoded in plain PyTorch. csrc/gguf.cuh describes their bytes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Format(NamedTuple):
    block_bytes: int
    block_channels: int
    factors: slice  # the bytes of a block that hold FP16 numbers
    decode_blocks: Callable[[Tensor, Tensor], Tensor]  # from [blocks, bytes], and those numbers

    def row_bytes(self, width: int) -> int:
        return width // self.block_channels * self.block_bytes

    def decode(self, data: Tensor) -> Tensor:
        """Float32 [out, in], from uint8 [out, bytes]."""
        blocks = data.reshape(-1, self.block_bytes)
        factors = blocks[:, self.factors].clone(memory_format=torch.contiguous_format).view(torch.float16).float()
        return self.decode_blocks(blocks, factors).view(len(data), -1)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give all their lowest fields, then all their next ones, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unflatten(1, (-1, 1, run)) >> shifts[:, None]).flatten(1) & (1 << bits) - 1


def _q4_0(blocks: Tensor, scale: Tensor) -> Tensor:
    return scale * (_fields(blocks[:, 2:], 4, 16).float() - 8)


def _q8_0(blocks: Tensor, scale: Tensor) -> Tensor:
    return scale * blocks[:, 2:].view(torch.int8)


def _q4_k_or_q5_k(blocks: Tensor, factors: Tensor) -> Tensor:
    codes = _fields(blocks[:, -128:], 4, 32)
    if blocks.shape[1] > 16 + 128:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    first = blocks[:, 4:12].unflatten(1, (2, 4))  # of the scales, and of the offsets
    last = _fields(blocks[:, 12:16], 4, 4).unflatten(1, (2, 4)) | first >> 6 << 4
    scales, offsets = (factors[..., None] * torch.cat([first & 63, last], 2))[..., None].unbind(1)
    return scales * codes.unflatten(1, (8, 32)) - offsets


def _q6_k(blocks: Tensor, factor: Tensor) -> Tensor:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return (factor * blocks[:, 192:208].view(torch.int8))[..., None] * (codes.unflatten(1, (16, 16)).float() - 32)


FORMATS = {
    "Q4_0": Format(18, 32, slice(0, 2), _q4_0),
    "Q8_0": Format(34, 32, slice(0, 2), _q8_0),
    "Q4_K": Format(144, 256, slice(0, 4), _q4_k_or_q5_k),
    "Q5_K": Format(176, 256, slice(0, 4), _q4_k_or_q5_k),
    "Q6_K": Format(210, 256, slice(208, 210), _q6_k),
}
