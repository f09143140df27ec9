"""The layers that only Wan's VAEs have: their resampling, its shortcuts, and their attention."""

import math
import sys
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ....kernels.convolution.operands import Frames
from ...settings import Module
from ...vae.context import VaeContext
from ...vae.convolutions import Convolution, weights_of
from ...vae.layer import Chain, Cost, Layer, Shape, Step, chunk_bytes


class Attention(Layer):
    """The host's own, over each frame. It is a hundredth of the work."""

    halo = sys.maxsize

    def __init__(self, module: Module) -> None:
        self.module = module

    def cost_of(self, context: VaeContext, strip: Shape) -> Cost:
        return Cost(2 * math.prod(strip) * strip.height * strip.width, busy=10 * chunk_bytes(context, strip))

    def step(self, context: VaeContext, shape: Shape) -> Step:
        return lambda frames: Frames(
            self.module(frames.summed().movedim(3, 0)[None].contiguous())[0].movedim(0, 3).contiguous()
        )


class Upsample(Layer):
    """Doubling each pixel and then a 3 x 3 convolution, as one transposed 4 x 4 with four ninths of the work."""

    halo = 1

    def __init__(self, module: Module) -> None:
        self.module = module

    def gives(self, shape: Shape) -> Shape:
        return Shape(shape.frames, 2 * shape.height, 2 * shape.width, self.module.out_channels)

    def cost_of(self, context: VaeContext, strip: Shape) -> Cost:
        weights = weights_of(self.module) * 16 // 9
        return Cost(
            math.prod(strip[:3]) * weights, weights * context.dtype.itemsize, super().cost_of(context, strip).busy
        )

    def step(self, context: VaeContext, shape: Shape) -> Step:
        weight, bias = context.load(self.module, lambda weight, bias: (_transposed(weight), bias))
        return lambda frames: Frames(
            F.conv_transpose2d(frames.summed().movedim(3, 1), weight, stride=2, padding=1).movedim(1, 3).contiguous(),
            bias,
        )


def _transposed(weight: Tensor) -> Tensor:
    taps = F.pad(weight.float().flip(2, 3), (1, 1, 1, 1))
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    return (
        (taps[..., 1:] + taps[..., :-1]).transpose(0, 1).to(weight.dtype).contiguous(memory_format=torch.channels_last)
    )


class TimeUpsample(Convolution):
    """Makes two frames of each but the first, which it does not even see."""

    def gives(self, shape: Shape) -> Shape:
        return shape._replace(frames=2 * shape.frames - 1)

    def step(self, context: VaeContext, shape: Shape) -> Step:
        convolve = super().step(context, shape._replace(frames=shape.frames - 1))
        return _after_first(
            lambda frames: Frames(
                convolve(frames).summed().unflatten(3, (2, -1)).movedim(3, 1).flatten(0, 1).contiguous()
            )
        )


class TimeDownsample(Convolution):
    """The first frame passes as it is."""

    def step(self, context: VaeContext, shape: Shape) -> Step:
        convolve = super().step(context, shape)

        def first(frames: Frames) -> Frames:
            convolve(frames)  # for its history
            return Frames(frames.x.clone())

        return _after_first(convolve, first)


def _after_first(step: Step, first: Step = lambda frames: frames) -> Step:
    steps = iter([first])

    def either(frames: Frames) -> Frames:
        chosen = next(steps, step)
        return chosen(frames)

    return either


class Patchify(Layer):
    """Each 2 x 2 pixels become one, by channel, column and row."""

    def gives(self, shape: Shape) -> Shape:
        return Shape(shape.frames, shape.height // 2, shape.width // 2, 4 * shape.channels)

    def step(self, context: VaeContext, shape: Shape) -> Step:
        return lambda frames: Frames(
            _in_cells(frames.summed(), 1, 2).permute(0, 2, 4, 6, 5, 3, 1).flatten(3).contiguous()
        )


class Unpatchify(Layer):
    def gives(self, shape: Shape) -> Shape:
        return Shape(shape.frames, 2 * shape.height, 2 * shape.width, shape.channels // 4)

    def step(self, context: VaeContext, shape: Shape) -> Step:
        return lambda frames: Frames(
            frames.summed().unflatten(3, (-1, 2, 2)).permute(0, 1, 5, 2, 4, 3).flatten(3, 4).flatten(1, 2)
        )


class FirstHalf(Layer):
    """Of the channels, such as the encoder's mean without its variance."""

    def gives(self, shape: Shape) -> Shape:
        return shape._replace(channels=shape.channels // 2)

    def step(self, context: VaeContext, shape: Shape) -> Step:
        return lambda frames: Frames(frames.summed().chunk(2, 3)[0])


class Stage(Layer):
    """Wan 2.2's layers of one resolution. Their input is added to their output, repeated or averaged to its size."""

    def __init__(self, layers: Sequence[Layer], time_factor: int = 1) -> None:
        self.layers, self.time_factor = layers, time_factor

    def gives(self, shape: Shape) -> Shape:
        return Chain(self.layers, shape).shapes[-1]

    def reads(self, shape: Shape, rows: range) -> range:
        return Chain(self.layers, shape).reads(_even(rows, shape, self.gives(shape)))

    def cost(self, context: VaeContext, shape: Shape, rows: range) -> Cost:
        inner = Chain(self.layers, shape).cost(context, rows)
        return inner._replace(
            busy=inner.busy + chunk_bytes(context, shape._replace(height=len(self.reads(shape, rows))))
        )

    def start(self, context: VaeContext, shape: Shape, rows: range) -> Step:
        given, read = self.gives(shape), self.reads(shape, rows)
        made = _even(rows, shape, given)
        steps = Chain(self.layers, shape).steps(context, made)
        own = slice(*(row * shape.height // given.height - read.start for row in (made.start, made.stop)))

        def step(frames: Frames) -> Frames:
            out = frames
            for each in steps:
                out = each(out)
            out = self.joined(out, frames.summed()[:, own])
            return out.part(rows=slice(rows.start - made.start, rows.stop - made.start))

        return step

    def joined(self, out: Frames, x: Tensor) -> Frames:
        if out.x.shape[2] > x.shape[2]:
            _add_repeated(out.x, x, self.time_factor)
        else:
            out.x += _averaged(x, self.time_factor, x.shape[2] // out.x.shape[2], out.x.shape[3])
        return out


class StageStart(Stage):
    """A stage's blocks. It hands on their input too, as the second half of the channels, for `StageEnd`.

    A pass may end between the two, where the clip takes a quarter of the RAM that it takes after the stage.
    """

    def gives(self, shape: Shape) -> Shape:
        return shape._replace(channels=2 * shape.channels)

    def joined(self, out: Frames, x: Tensor) -> Frames:
        return Frames(torch.cat([out.summed(), x], 3))


class StageEnd(Stage):
    def __init__(self, resampling: Sequence[Layer], time_factor: int) -> None:
        super().__init__([FirstHalf(), *resampling], time_factor)

    def joined(self, out: Frames, x: Tensor) -> Frames:
        return super().joined(out, x.chunk(2, 3)[1])


def _even(rows: range, shape: Shape, given: Shape) -> range:
    """Where a row of input makes two."""
    return range(rows.start & ~1, rows.stop + 1 & ~1) if given.height > shape.height else rows


def _in_cells(x: Tensor, time: int, space: int) -> Tensor:
    """A view: [frames, time, height, space, width, space, channels]."""
    return x.unflatten(2, (-1, space)).unflatten(1, (-1, space)).unflatten(0, (-1, time))


def _add_repeated(out: Tensor, x: Tensor, time: int) -> None:
    """The channels that a cell has to spare tell its frames apart first, then its rows, and then its columns."""
    spare, sizes = x.shape[3] // out.shape[3], []
    for factor in (time, 2, 2):
        sizes.append(min(factor, spare))
        spare //= sizes[-1]
    cells, frames = x.unflatten(3, (-1, *sizes)).permute(0, 4, 1, 5, 2, 6, 3), len(out) // len(x)
    _in_cells(out, frames, 2).add_(cells[:, -frames:])  # a first frame is the last of its cell


def _averaged(x: Tensor, time: int, space: int, channels: int) -> Tensor:
    x = F.pad(x, (0, 0) * 3 + (-len(x) % time, 0)) if len(x) % time else x
    return _in_cells(x, time, space).permute(0, 2, 4, 6, 1, 3, 5).flatten(3).unflatten(3, (channels, -1)).mean(4)
