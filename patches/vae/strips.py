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
_COST_OF_HALO = 0.25  # of the memory of as many whole rows, as it narrows from layer to layer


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
        options, count = [], 1
        for start, earlier in reversed(best.items()):  # more layers take no fewer strips, and fit no better
            last = _fitted(context, Chain(layers[start:end], shapes[start]), room, count)
            count = len(last.strips)
            moved = stored[start] * sum(len(last.chain.reads(rows)) for rows in last.strips) / shapes[start].height
            options.append([*earlier, last._replace(work=last.work + moved * _WORK_A_BYTE)])
            if last.peak > room:
                break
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
    """Around resampling in time or space, or a layer that reads whole frames, where the clip is at its smallest."""
    if any(layers[at].halo >= shapes[at].height for at in (end - 1, end)):
        return True
    return fits_ram and len({(each.frames, each.height) for each in shapes[end - 1 : end + 2]}) > 1


def _fitted(context: VaeContext, chain: Chain, room: float, count: int) -> Pass:
    """In the fewest strips from `count` up that fit, unless more hardly save anything."""
    found = _in_strips(context, chain, count)
    while found.peak > room and (count := count + 1 + count // 8) * _FEWEST_ROWS <= chain.shapes[-1].height:
        narrower = _in_strips(context, chain, count)
        if count > 3 and narrower.peak > 0.97 * found.peak:
            break
        found = narrower
    return found


def _in_strips(context: VaeContext, chain: Chain, count: int) -> Pass:
    """The outer two have a halo on one side only, so they take more rows."""
    height, given = chain.shapes[-1].height, chain.shapes[0].height
    halo = len(chain.reads(range(height // 2, height // 2 + 1))) * height // given // 2
    more = min(int(halo * _COST_OF_HALO), height // count // 2) if count > 2 else 0
    borders = (more + (height - 2 * more) * index // count for index in range(1, count))
    strips = [range(*ends) for ends in pairwise((0, *borders, height))]
    outer = chain.cost(context, strips[-1])
    inner = chain.cost(context, strips[count // 2]) if count > 2 else outer
    work = min(count, 2) * outer.work + max(count - 2, 0) * inner.work
    steps = sum(each.frames for each in chain.shapes)
    return Pass(
        chain, strips, work + count * steps * _WORK_A_STEP, max(each.held + each.busy for each in (outer, inner))
    )
