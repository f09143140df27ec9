"""Fits a VAE's layers into so much memory, with the result of whole frames.

Most of the memory is each convolution's last two frames, so a strip of rows goes through the whole clip before the next
begins. It reads a halo, which is computed twice, and which grows with every layer. So the layers may be cut into
passes, between which the clip waits in RAM. Of all such plans that fit, this takes the one with the least work.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from .context import VaeContext
from .layer import Chain, Layer, Shape

_WORK_A_BYTE = 50_000  # multiply-adds in the time that a byte takes to RAM and back
_WORK_A_STEP = 1e10  # and in that of Python's step through a layer
_FEWEST_ROWS = 2


class Pass(NamedTuple):
    chain: Chain
    strips: list[range]  # of its output's rows
    work: float
    peak: float  # bytes


def plan(context: VaeContext, layers: Sequence[Layer], shape: Shape, room: float) -> list[Pass]:
    """If none fits, the one that comes nearest."""
    whole = _in_strips(context, Chain(layers, shape), 1)
    if whole.peak <= room:
        return [whole]
    shapes = whole.chain.shapes
    stored = [math.prod(each) * context.dtype.itemsize for each in shapes]
    ends = [end for end in range(1, len(layers)) if _is_cut(layers, shapes, end, stored[end] <= context.ram_bytes)]
    best: dict[int, list[Pass]] = {0: []}  # for the layers before each end
    for end in (*ends, len(layers)):
        options = []
        for start, earlier in best.items():
            last = _fitted(context, Chain(layers[start:end], shapes[start]), room)
            moved = stored[start] * len(last.chain.reads(last.strips[0])) * len(last.strips) / shapes[start].height
            options.append([*earlier, last._replace(work=last.work + moved * _WORK_A_BYTE)])
        best[end] = min(
            options, key=lambda each: (max(room, *(one.peak for one in each)), sum(one.work for one in each))
        )
    return best[len(layers)]


def described(passes: Sequence[Pass]) -> str:
    counts = [len(each.strips) for each in passes]
    if counts == [1]:
        return "whole frames"
    return f"{len(counts)} passes, of {', '.join(map(str, counts))} strips" if counts[1:] else f"{counts[0]} strips"


def _is_cut(layers: Sequence[Layer], shapes: Sequence[Shape], end: int, fits_ram: bool) -> bool:
    """Around a change of resolution. Around a layer that reads whole frames too, where the clip is at its smallest."""
    if any(layers[at].halo >= shapes[at].height for at in (end - 1, end)):
        return True
    return fits_ram and len({each.height for each in shapes[end - 1 : end + 2]}) > 1


def _fitted(context: VaeContext, chain: Chain, room: float) -> Pass:
    """In the fewest strips that fit, unless more hardly save anything."""
    count, found = 1, _in_strips(context, chain, 1)
    while found.peak > room and (count := count + 1 + count // 8) * _FEWEST_ROWS <= chain.shapes[-1].height:
        narrower = _in_strips(context, chain, count)
        if count > 3 and narrower.peak > 0.97 * found.peak:
            break
        found = narrower
    return found


def _in_strips(context: VaeContext, chain: Chain, count: int) -> Pass:
    height = chain.shapes[-1].height
    strips = [range(*ends) for ends in pairwise(height * index // count for index in range(count + 1))]
    widest = chain.cost(context, strips[count // 2])
    steps = sum(each.frames for each in chain.shapes)
    return Pass(chain, strips, count * (widest.work + steps * _WORK_A_STEP), widest.held + widest.busy)
