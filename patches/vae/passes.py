"""Runs a plan's passes. The clip comes from RAM and goes back there a chunk at a time, while the card works on."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ...kernels.convolution.operands import Frames
from .context import VaeContext, unchanged
from .layer import CHUNK
from .strips import Pass

Convert = Callable[[Tensor], Tensor]
_IN_FLIGHT = 2  # chunks on their way to RAM


def run(
    context: VaeContext, passes: Sequence[Pass], source: Tensor, target: Tensor, before: Convert, after: Convert
) -> None:
    """Both are [frames, height, width, channels], anywhere and in any order. `before` and `after` run on the card."""
    done, total = 0.0, sum(each.work for each in passes)
    for each in passes:
        is_first, is_last, shape = each is passes[0], each is passes[-1], each.chain.shapes[-1]
        stored = target if is_last else torch.empty(shape, dtype=context.dtype, device="cpu")
        for rows in each.strips:
            read, writer = each.chain.reads(rows), Writer(stored[:, rows.start : rows.stop])
            chunks = _chunks(context, source[:, read.start : read.stop], before if is_first else unchanged)
            for frames in each.chain.stream(context, chunks, rows):
                context.host.check_interrupt()
                writer.add(frames.summed(), after if is_last else unchanged)
                done += each.work / len(each.strips) * len(frames) / shape.frames
                context.progress(done / total)
                del frames
            writer.settle(0)
        context.loaded.clear()
        source = stored


def _chunks(context: VaeContext, clip: Tensor, convert: Convert) -> Iterator[Frames]:
    def fetched(start: int) -> Frames:
        x = clip[max(start, 0) : start + CHUNK]
        if x.is_cpu and context.device.type == "cuda":  # or the copy would wait for all that the card has yet to do
            x = torch.empty_like(x, pin_memory=True).copy_(x)
        return Frames(convert(x.to(context.device, non_blocking=x.is_pinned())).to(context.dtype).contiguous())

    return map(fetched, range(1 - CHUNK, len(clip), CHUNK))


class Writer:
    """Fills a tensor's frames in order. From a card to RAM, it does so a little later, so that the card never waits."""

    def __init__(self, target: Tensor) -> None:
        self.target, self.filled = target, 0
        self.waiting: deque[tuple[Tensor, Tensor, torch.cuda.Event]] = deque()

    def add(self, x: Tensor, convert: Convert) -> None:
        place, self.filled = self.target[self.filled : self.filled + len(x)], self.filled + len(x)
        x = convert(torch.empty_like(place, device=x.device).copy_(x))
        if x.is_cuda and place.is_cpu:
            self.waiting.append(
                (place, x.to("cpu", non_blocking=True), torch.cuda.current_stream(x.device).record_event())
            )
            self.settle(_IN_FLIGHT)
        else:
            place.copy_(x)

    def settle(self, left: int) -> None:
        while len(self.waiting) > left:
            place, arriving, event = self.waiting.popleft()
            event.synchronize()
            place.copy_(arriving)
