"""K and V, quantised once into SageAttention 2's layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...tensors import ceil_div
from ..norm_rope import NO_NORM_ROPE, NormRope
from ..peer import normed
from ..prepared import PreparedKV
from . import tokens, values
from .archs import LOOPS
from .main_loop import attend_quantized


class SageKV(PreparedKV):
    """A range that replaces everything is quantised by the kernels; any other is merged in by plain PyTorch."""

    def __init__(self, sampled_k: Tensor, loop_name: str) -> None:
        super().__init__(sampled_k)
        self.loop_name, self.loop = loop_name, LOOPS[loop_name]
        self.mean = sampled_k.mean(1).contiguous() if sampled_k.shape[1] else None
        self.keys = sampled_k.new_empty(self.batch, 0, self.heads, self.dim, dtype=torch.int8)
        self.key_scales = sampled_k.new_empty(self.batch, self.heads, 0, dtype=torch.float32)
        self.values, self.value_scales = values.empty(sampled_k, self.loop)

    def _store(self, k: Tensor, v: Tensor, start: int, norm_rope: NormRope) -> None:
        if self.mean is None:
            self.mean = tokens.sampled_mean(k, norm_rope)
        block, stop = self.loop.key_block, start + k.shape[1]
        if start == 0 and stop >= self.length:
            self.values, self.value_scales = values.quantize(v, self.loop)
            self.keys, self.key_scales = tokens.quantize(k, norm_rope, block, block, self.mean)
            return
        self._merge_keys(normed(k, norm_rope).float() - self.mean[:, None], start)
        self.values = values.with_room(self.values, ceil_div(stop, block) * block)
        values.write(self.values, self.value_scales, v, start, self.loop.fp8_peak)

    def _merge_keys(self, centred: Tensor, start: int) -> None:
        """Older keys that share a scale with the new ones are quantised again with them."""
        block, stop = self.loop.key_block, start + centred.shape[1]
        first, last = start // block, ceil_div(stop, block)
        if stop > self.keys.shape[1]:
            self.keys = F.pad(self.keys, (0, 0, 0, 0, 0, stop - self.keys.shape[1]))
            self.key_scales = F.pad(self.key_scales, (0, last - self.key_scales.shape[2]))
        codes = self.keys[:, first * block : min(last * block, max(stop, self.length))]
        scales = self.key_scales[..., first:last]
        merged = tokens.decode(codes, scales, block)
        merged[:, start - first * block : stop - first * block] = centred
        for target, result in zip((codes, scales), tokens.encode(merged, block, block), strict=True):
            target.copy_(result)

    def attend(self, q: Tensor, scale: float, norm_rope: NormRope = NO_NORM_ROPE) -> Tensor:
        keys = self.keys[:, : self.length], self.key_scales
        return attend_quantized(q, norm_rope, scale, keys, (self.values, self.value_scales), self.loop_name)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.keys, self.key_scales, self.values, self.value_scales))
