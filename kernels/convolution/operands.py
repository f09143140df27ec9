"""What goes into a video VAE's convolution. All frames are channels-last: [frames, height, width, channels]."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

TAPS = 3  # in time: a frame and the two before it


@dataclass
class Frames:
    """x + bias + residual. Whoever reads them next adds these into x, which saves a pass over memory."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None

    def __len__(self) -> int:
        return len(self.x)

    def part(self, frames: slice = slice(None), rows: slice = slice(None)) -> "Frames":
        return Frames(self.x[frames, rows], self.bias, None if self.residual is None else self.residual[frames, rows])

    def summed(self) -> Tensor:
        for term in (self.bias, self.residual):
            self.x = self.x if term is None else self.x.add_(term)
        self.bias = self.residual = None
        return self.x


@dataclass(frozen=True)
class RmsNorm:
    """Over each pixel's channels. The convolution after it pads with zeros."""

    gain: Tensor  # float32, and times the root of the number of channels
    border: ClassVar[int] = 0

    def activated(self, x: Tensor) -> Tensor:
        width = len(self.gain)
        return F.silu(F.rms_norm(x, (width,), (self.gain * width**-0.5).to(x.dtype), 1e-24 / width), inplace=True)


@dataclass(frozen=True)
class GroupNorm:
    """Over each frame. Its result has a reflected border, as the convolution after it pads that way."""

    gain: Tensor  # float32
    shift: Tensor
    groups: int
    eps: float
    border: ClassVar[int] = 1

    def activated(self, x: Tensor) -> Tensor:
        normed = F.group_norm(x.movedim(3, 1), self.groups, self.gain.to(x.dtype), self.shift.to(x.dtype), self.eps)
        return reflected(F.silu(normed, inplace=True).movedim(1, 3), 1, 1)


Norm = RmsNorm | GroupNorm


def reflected(x: Tensor, before: int, after: int) -> Tensor:
    """With a border of one pixel or none on either side. PyTorch's own padding would leave channels-last."""
    frames, height, width, channels = x.shape
    out = x.new_empty(frames, before + height + after, before + width + after, channels)
    out[:, before : before + height, before : before + width] = x
    for lines in (out.movedim(1, 0), out.movedim(2, 0)):
        for edge, inside in [(0, 2)] * before + [(-1, -3)] * after:
            lines[edge] = lines[inside]
    return out


def later_history(history: Tensor | None, x: Tensor) -> Tensor:
    """The frames that the next chunk's convolution reads."""
    return (x if history is None or len(x) >= TAPS - 1 else torch.cat([history, x]))[1 - TAPS :]


def with_earlier_frames(history: Tensor | None, x: Tensor, picked: slice = slice(None)) -> Tensor:
    """Each picked frame's channels after those of the two before it. A convolution in time is then one in channels,
    and every card and version of PyTorch has a fast kernel for that."""
    frames = [*(() if history is None else history), *x]
    if missing := len(x) + TAPS - 1 - len(frames):
        frames = [torch.zeros_like(x[0])] * missing + frames
    starts = range(len(x))[picked]
    out = x.new_empty(len(starts), *x.shape[1:3], TAPS * x.shape[3])
    for start, frame in zip(starts, out, strict=True):
        torch.cat(frames[start : start + TAPS], 2, out=frame)
    return out


def over_channels(weight: Tensor) -> Tensor:
    """A channels-last copy of a [out, in, time, height, width] weight, for what `with_earlier_frames` gives."""
    return weight.permute(0, 3, 4, 2, 1).clone(memory_format=torch.contiguous_format).flatten(3).permute(0, 3, 1, 2)


def convolve_each(x: Tensor, weight: Tensor, stride: int = 1, padding: int = 1) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, None, stride, padding).permute(0, 2, 3, 1).contiguous()
