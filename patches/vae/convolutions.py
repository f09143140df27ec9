"""The causal convolutions of a VAE, and its residual block."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.convolution.backend import ConvolutionBackend
from ...kernels.convolution.operands import (
    Frames,
    Norm,
    convolve_each,
    later_history,
    over_channels,
    reflected,
    with_earlier_frames,
)
from ...kernels.convolution.reference import step_for
from ..settings import Module
from .context import VaeContext
from .layer import Cost, Layer, Shape, Step, chunk_bytes

_ALIGNMENT = 8  # of the channels, for tensor cores


class History:
    """The last frames that a convolution read, while there are more to come."""

    def __init__(self, total: int) -> None:
        self.total, self.seen = total, 0
        self.frames: Tensor | None = None

    def advance(self, x: Tensor) -> Tensor | None:
        """Takes in a chunk, and gives the frames before it."""
        earlier, self.seen = self.frames, self.seen + len(x)
        self.frames = later_history(earlier, x) if self.seen < self.total else None
        return earlier


class Convolution(Layer):
    """One with no norm before it, on PyTorch's kernel. With a stride, it pads only below and to the right."""

    def __init__(self, module: Module, reflect: bool = False) -> None:
        self.module, self.reflect = module, reflect
        (*_, self.taps, self.side, _), (*_, self.time_stride, self.stride, _) = (
            (1, *each) for each in (module.kernel_size, module.stride)
        )
        self.halo = self.side // 2 * self.stride

    def gives(self, shape: Shape) -> Shape:
        frames = (shape.frames - 1) // self.time_stride + 1
        return Shape(frames, shape.height // self.stride, shape.width // self.stride, self.module.out_channels)

    def cost_of(self, context: VaeContext, strip: Shape) -> Cost:
        chunk, given = chunk_bytes(context, strip), self.gives(strip)
        held = weights_of(self.module) * context.dtype.itemsize + chunk * (self.taps > 1)
        return Cost(
            math.prod(given[:3]) * weights_of(self.module), held, chunk * (1 + self.taps) + chunk_bytes(context, given)
        )

    def step(self, context: VaeContext, shape: Shape) -> Step:
        spare, history = -shape.channels % _ALIGNMENT, History(shape.frames)
        weight, bias = context.load(self.module, lambda weight, bias: (self._prepared(weight, spare), bias))

        def step(frames: Frames) -> Frames:
            x, padding = self._padded(F.pad(frames.summed(), (0, spare)) if spare else frames.summed())
            if self.taps > 1:
                picked = slice(-history.seen % self.time_stride, None, self.time_stride)
                x = with_earlier_frames(history.advance(x), x, picked)
            return Frames(convolve_each(x, weight, self.stride, padding), bias)

        return step

    def _prepared(self, weight: Tensor, spare: int) -> Tensor:
        return over_channels(F.pad(weight if weight.ndim == 5 else weight[:, :, None], (0, 0) * 3 + (0, spare)))

    def _padded(self, x: Tensor) -> tuple[Tensor, int]:
        """With the zeros that are left for the kernel to add."""
        if self.side == 1 or (self.stride == 1 and not self.reflect):
            return x, self.side // 2
        return reflected(x, int(self.stride == 1), 1) if self.reflect else F.pad(x, (0, 0, 0, 1, 0, 1)), 0


class NormedConvolution(Layer):
    """A norm, SiLU and a 3 x 3 x 3 convolution. An `exact` one stays in 16 bits."""

    halo = 1

    def __init__(self, norm: Callable[[VaeContext], Norm], module: Module, exact: bool = False) -> None:
        self.norm, self.module, self.exact = norm, module, exact

    def gives(self, shape: Shape) -> Shape:
        return shape._replace(channels=self.module.out_channels)

    def backend(self, context: VaeContext) -> tuple[ConvolutionBackend, bool]:
        """And whether it runs in INT8."""
        fast = context.fast and not self.exact
        backend = context.convolution(self.module, fast)
        return backend, fast and backend.quantises

    def cost_of(self, context: VaeContext, strip: Shape) -> Cost:
        backend, int8 = self.backend(context)
        (weight_size, size), chunk = backend.itemsizes(context.dtype, int8), chunk_bytes(context, strip)
        activated = chunk * size / context.dtype.itemsize
        held = weights_of(self.module) * weight_size + activated * (strip.frames > 1)
        busy = chunk + activated * (1 + backend.copies) + chunk_bytes(context, self.gives(strip))
        return Cost(math.prod(strip[:3]) * weights_of(self.module), held, busy)

    def step(self, context: VaeContext, shape: Shape) -> Callable[..., Frames]:
        """It may be given frames to add to its result."""
        (backend, int8), history, norm = self.backend(context), History(shape.frames), self.norm(context)
        scale = context.steps[self.module] if int8 else None
        prepared, bias = context.load(self.module, lambda weight, bias: (backend.prepare(weight, scale), bias))

        def step(frames: Frames, added: Frames | None = None) -> Frames:
            x = backend.activate(frames, norm, prepared.step)
            if context.calibrating and not self.exact:
                found = step_for(norm.activated(frames.x))
                context.steps[self.module] = torch.maximum(found, context.steps.get(self.module, found))
            both = bias if added is None or added.bias is None else bias + added.bias
            return backend.convolve(
                history.advance(x), x, prepared, norm.border, both, None if added is None else added.x
            )

        return step


class ResidualBlock(Layer):
    halo = 2

    def __init__(self, first: NormedConvolution, second: NormedConvolution, shortcut: Convolution | None) -> None:
        self.first, self.second, self.shortcut = first, second, shortcut

    def gives(self, shape: Shape) -> Shape:
        return self.first.gives(shape)

    def cost_of(self, context: VaeContext, strip: Shape) -> Cost:
        first, second = self.first.cost_of(context, strip), self.second.cost_of(context, self.gives(strip))
        busy = max(first.busy, second.busy + chunk_bytes(context, strip))
        return Cost(first.work + second.work, first.held + second.held, busy)

    def step(self, context: VaeContext, shape: Shape) -> Step:
        first, second = self.first.step(context, shape), self.second.step(context, self.gives(shape))
        shortcut = self.shortcut and self.shortcut.step(context, shape)
        return lambda frames: second(first(frames), shortcut(frames) if shortcut else frames)


def weights_of(convolution: Module) -> int:
    return int(convolution.in_channels * convolution.out_channels * math.prod(convolution.kernel_size))
