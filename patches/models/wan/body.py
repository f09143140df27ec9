"""How the three branches of a Wan block sit on its stream, whichever host's block it is."""

import torch
from torch import Tensor

from ....kernels.linear.operands import Modulation
from ...blocks.sublayer import Sublayer
from ...hosts.comfy.lease import WeightLease
from ...settings import Module


def frame_of_each_token(frames: int, tokens: int, device: torch.device) -> Tensor | None:
    """Which row of a per-frame modulation the host's `repeat_e` gives each token. None if there is only one."""
    if frames == 1:
        return None
    return torch.arange(tokens, dtype=torch.int32, device=device) // -(-tokens // frames)


class Gates:
    """One call's modulation. `e` is [batch or 1, frames, 6, width]: shift, scale and gate, for each of two halves."""

    def __init__(self, learned: Tensor, e: Tensor, x: Tensor, eps: tuple[float, float]) -> None:
        table = (learned + e).to(x.dtype)
        table[:, :, 1::3].add_(1)
        self.eps, self.index = eps, frame_of_each_token(table.shape[1], x.shape[1], x.device)
        self.tables = [table[item if len(table) > 1 else 0].unbind(1) for item in range(len(x))]

    def attention(self, source: Tensor, target: Tensor) -> list[Sublayer]:
        return self._branches(source, target, 0)

    def mlp(self, source: Tensor, target: Tensor) -> list[Sublayer]:
        return self._branches(source, target, 1)

    def _branches(self, source: Tensor, target: Tensor, half: int) -> list[Sublayer]:
        gated = []
        for item, columns in enumerate(self.tables):
            shift, scale, gate = columns[3 * half : 3 * half + 3]
            modulation = Modulation("layer", self.eps[half], scale, shift, self.index)
            gated.append(Sublayer(source[item], target[item], modulation, residual=True, gate=gate))
        return gated


def cross_branches(attention: list[Sublayer], norm: Module | None, held: WeightLease) -> list[Sublayer]:
    """In place, on what self-attention wrote."""
    modulation = None
    if norm is not None:
        weight, bias = held.norm(norm)
        assert bias is not None
        modulation = Modulation("layer", norm.eps, weight[None], bias[None])
    return [Sublayer(branch.target, branch.target, modulation, residual=True) for branch in attention]
