"""A layer's plain LoRAs, stacked into one low-rank term that is on the card or in pinned RAM."""

from dataclasses import replace

import comfy.model_management
import torch
from torch import Tensor

from ...kernels import linear
from ...kernels.linear.operands import RANK_STEP, Band, Int8Weight, LowRank
from ...kernels.tensors import ceil_div
from .patch_kinds import Patch, Shape, factors


class SideBranch:
    """It begins on the card. `unpin` it before it is dropped: RAM that is freed while pinned breaks later copies."""

    def __init__(self, loras: list[Patch], shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        downs, ups = zip(*(factors(patch, shape, device) for patch in loras), strict=True)
        self.bands = linear.side_branch(torch.cat(downs).to(torch.float16), torch.cat(ups, 1).to(dtype))
        self.device, self.on_card = device, True
        self._pinned: list[Tensor] = []

    def for_pass(self) -> tuple[Band, ...]:
        return self.bands if self.on_card else _moved(self.bands, self.device, non_blocking=bool(self._pinned))

    def move(self, on_card: bool) -> None:
        if on_card != self.on_card:
            bands = _moved(self.bands, self.device if on_card else torch.device("cpu"), non_blocking=False)
            self.unpin()
            self.bands, self.on_card = bands, on_card
            self._pinned = [] if on_card else list(filter(comfy.model_management.pin_memory, self.tensors()))

    def unpin(self) -> None:
        if self._pinned:  # a pass's copies may still be under way
            torch.get_device_module(self.device).synchronize(self.device)
        while self._pinned:
            comfy.model_management.unpin_memory(self._pinned.pop())

    def tensors(self) -> list[Tensor]:
        return [x for band in self.bands if band.low_rank for x in _tensors(band.low_rank)]


def most_bytes(loras: list[Patch], shape: Shape) -> int:
    rank = sum(len(patch[1].weights[1]) for patch in loras)
    return RANK_STEP * ceil_div(rank, RANK_STEP) * (2 * shape[0] + shape[1] + 4)


def _tensors(low_rank: LowRank) -> tuple[Tensor, Tensor, Tensor]:
    return low_rank.down.codes, low_rank.down.scales, low_rank.up


def _moved(bands: tuple[Band, ...], device: torch.device, non_blocking: bool) -> tuple[Band, ...]:
    def moved(low_rank: LowRank) -> LowRank:
        codes, scales, up = (x.to(device, non_blocking=non_blocking) for x in _tensors(low_rank))
        return LowRank(Int8Weight(codes, scales), up)

    return tuple(band if band.low_rank is None else replace(band, low_rank=moved(band.low_rank)) for band in bands)
