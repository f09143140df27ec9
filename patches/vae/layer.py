"""A layer of a convolutional VAE: which rows it reads, what it costs, and its step over a chunk of frames."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import NamedTuple

import torch

from ...kernels.convolution.operands import Frames
from .context import VaeContext

Step = Callable[[Frames], Frames]
CHUNK = 2  # frames. A clip's first frame goes alone, as it is not resampled in time


class Shape(NamedTuple):
    frames: int
    height: int
    width: int
    channels: int


class Cost(NamedTuple):
    work: float = 0  # multiply-adds
    held: float = 0  # bytes that last from chunk to chunk, weights included
    busy: float = 0  # bytes more, during a step


class Layer:
    """`shape` is that of its whole input, and `rows` are those that are wanted of its output."""

    halo = 0  # rows of input that it reads on either side

    def gives(self, shape: Shape) -> Shape:
        return shape

    def reads(self, shape: Shape, rows: range) -> range:
        height = self.gives(shape).height
        start, stop = rows.start * shape.height // height, -(-rows.stop * shape.height // height)
        return range(max(start - self.halo, 0), min(stop + self.halo, shape.height))

    def cost(self, context: VaeContext, shape: Shape, rows: range) -> Cost:
        return self.cost_of(context, shape._replace(height=len(self.reads(shape, rows))))

    def start(self, context: VaeContext, shape: Shape, rows: range) -> Step:
        """A step from the rows that it reads to those wanted. The others saw a false edge, and are dropped."""
        step = self.step(context, shape)
        first = rows.start - self.reads(shape, rows).start * self.gives(shape).height // shape.height
        return lambda frames: step(frames).part(rows=slice(first, first + len(rows)))

    def cost_of(self, context: VaeContext, strip: Shape) -> Cost:
        """By default, that of a copy."""
        return Cost(busy=chunk_bytes(context, strip) + chunk_bytes(context, self.gives(strip)))

    def step(self, context: VaeContext, shape: Shape) -> Step:
        """For one strip, from the clip's start. It keeps what it needs of earlier frames."""
        raise NotImplementedError


class Chain:
    """Layers in a row."""

    def __init__(self, layers: Sequence[Layer], shape: Shape) -> None:
        self.layers = layers
        self.shapes = list(accumulate(layers, lambda each, layer: layer.gives(each), initial=shape))

    def reads(self, rows: range) -> range:
        return self._rows(rows)[0]

    def cost(self, context: VaeContext, rows: range) -> Cost:
        work = held = busy = 0.0
        for layer, shape, wanted in self._each(rows):
            cost, given = layer.cost(context, shape, wanted), layer.gives(shape)
            work, held, busy = work + cost.work, held + cost.held, max(busy, cost.busy)
            if given.frames != shape.frames:  # its output waits to be taken in pairs
                held += chunk_bytes(context, given._replace(height=len(wanted))) * (1 + (given.frames > shape.frames))
        return Cost(work, held, busy)

    def steps(self, context: VaeContext, rows: range) -> list[Step]:
        return [layer.start(context, shape, wanted) for layer, shape, wanted in self._each(rows)]

    def stream(self, context: VaeContext, chunks: Iterator[Frames], rows: range) -> Iterator[Frames]:
        """Unlike a generator, `map` holds no chunk that it has handed on."""
        for step, before, after in zip(self.steps(context, rows), self.shapes, self.shapes[1:], strict=False):
            chunks = map(step, chunks) if before.frames == after.frames else _in_pairs(map(step, chunks))
        return chunks

    def _rows(self, rows: range) -> list[range]:
        backwards = reversed(list(zip(self.layers, self.shapes, strict=False)))
        return list(accumulate(backwards, lambda wanted, each: each[0].reads(each[1], wanted), initial=rows))[::-1]

    def _each(self, rows: range) -> Iterator[tuple[Layer, Shape, range]]:
        return zip(self.layers, self.shapes, self._rows(rows)[1:], strict=False)


def chunk_bytes(context: VaeContext, shape: Shape) -> int:
    return min(shape.frames, CHUNK) * shape.height * shape.width * shape.channels * context.dtype.itemsize


def _in_pairs(chunks: Iterator[Frames]) -> Iterator[Frames]:
    def pairs(frames: Frames) -> list[Frames]:
        if len(frames) == 1 and (following := next(chunks, None)) is not None:
            return [Frames(torch.cat([frames.summed(), following.summed()]))]
        return [frames.part(slice(start, start + CHUNK)) for start in range(0, len(frames), CHUNK)]

    return chain(islice(chunks, 1), chain.from_iterable(map(pairs, chunks)))
