"""Runs a plan's passes. The clip comes from RAM and goes back there a chunk at a time, while the card works on."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ...kernels.convolution.operands import Frames
from .context import VaeContext, unchanged
from .downloads import Downloads
from .layer import CHUNK
from .strips import Pass

Convert = Callable[[Tensor], Tensor]
_IN_FLIGHT = 4  # chunks on their way to RAM


def run(
    context: VaeContext, passes: Sequence[Pass], source: Tensor, target: Tensor, before: Convert, after: Convert
) -> None:
    """Both are [frames, height, width, channels], anywhere and in any order. `before` and `after` run on the card."""
    done, total = 0.0, sum(each.work for each in passes)
    for each in passes:
        is_first, is_last, shape = each is passes[0], each is passes[-1], each.chain.shapes[-1]
        stored = target if is_last else torch.empty(shape, dtype=context.dtype, device="cpu")
        with Downloads(_IN_FLIGHT) as downloads:
            for rows in each.strips:
                read, filled = each.chain.reads(rows), 0
                chunks = _chunks(context, source[:, read.start : read.stop], before if is_first else unchanged)
                for frames in each.chain.stream(context, chunks, rows):
                    context.host.check_interrupt()
                    place, filled = stored[filled : filled + len(frames), rows.start : rows.stop], filled + len(frames)
                    x = torch.empty_like(place, device=context.device).copy_(frames.summed())
                    downloads.copy(place, after(x) if is_last else x)
                    done += each.work / len(each.strips) * len(frames) / shape.frames
                    context.progress(done / total)
                    del frames, x
        context.loaded.clear()
        source = stored


def _chunks(context: VaeContext, clip: Tensor, convert: Convert) -> Iterator[Frames]:
    def fetched(start: int) -> Frames:
        x = clip[max(start, 0) : start + CHUNK]
        if x.is_cpu and context.device.type == "cuda":  # or the copy would wait for all that the card has yet to do
            x = torch.empty_like(x, pin_memory=True).copy_(x)
        return Frames(convert(x.to(context.device, non_blocking=x.is_pinned())).to(context.dtype).contiguous())

    return map(fetched, range(1 - CHUNK, len(clip), CHUNK))
