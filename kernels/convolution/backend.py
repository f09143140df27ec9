"""What a convolution backend provides: a norm and SiLU, and then a causal 3 x 3 x 3 convolution."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import Backend
from .operands import TAPS, Frames, Norm, convolve_each, over_channels, with_earlier_frames

FAST = "8 bits"  # a call with this need may run in them


class Prepared(NamedTuple):
    weight: Tensor  # in the backend's own form
    outputs: int
    dtype: torch.dtype
    step: Tensor | None = None  # of the input's INT8 codes, where it has them
    scales: Tensor | None = None  # from an integer sum to an output


class ConvolutionBackend(Backend, ABC):
    quantises = False  # whether it makes use of a `step`
    copies = TAPS  # of its input, which it holds while it multiplies

    def itemsizes(self, dtype: torch.dtype, int8: bool) -> tuple[float, int]:
        """The bytes of what it prepares, for each weight, and of what it activates."""
        return dtype.itemsize, dtype.itemsize

    @abstractmethod
    def prepare(self, weight: Tensor, step: Tensor | None) -> Prepared:
        """Copies a weight [out, in, 3, 3, 3]. `step` is a float32 scalar."""

    @abstractmethod
    def activate(self, frames: Frames, norm: Norm, step: Tensor | None) -> Tensor:
        """The convolution's input, in its own form. It leaves `frames` summed. Only an RMS norm can have a `step`."""

    @abstractmethod
    def convolve(
        self, history: Tensor | None, x: Tensor, prepared: Prepared, border: int, bias: Tensor, residual: Tensor | None
    ) -> Frames:
        """`history` has what `activate` gave for up to two frames before. `border` is the norm's."""


class ExactConvolution(ConvolutionBackend):
    name, plain = "exact", True

    def prepare(self, weight: Tensor, step: Tensor | None) -> Prepared:
        return Prepared(over_channels(weight), len(weight), weight.dtype)

    def activate(self, frames: Frames, norm: Norm, step: Tensor | None) -> Tensor:
        return norm.activated(frames.summed())

    def convolve(
        self, history: Tensor | None, x: Tensor, prepared: Prepared, border: int, bias: Tensor, residual: Tensor | None
    ) -> Frames:
        if history is None and len(x) == 1:  # a still, or a clip's first frame
            return Frames(convolve_each(x, prepared.weight[:, -x.shape[3] :], padding=1 - border), bias, residual)
        return Frames(
            convolve_each(with_earlier_frames(history, x), prepared.weight, padding=1 - border), bias, residual
        )
