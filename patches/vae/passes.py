"""Runs a plan's passes. The clip comes from RAM and goes back there a chunk at a time, while the card works on."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ...kernels.convolution.operands import Frames
from .context import VaeContext, unchanged
from .downloads import Downloads
from .strips import Pass
from .uploads import uploaded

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
    def converted(x: Tensor) -> Frames:
        return Frames(convert(x).to(context.dtype).contiguous())

    return map(converted, uploaded(clip, context.device))
