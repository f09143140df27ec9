"""Our kernels' arithmetic in plain PyTorch, on any device.

Q and K are balanced, rotated and INT8: Q with a scale for each token, and K with four for each block of 128 keys.
`fast` multiplies P and V in FP8. `accurate` multiplies unsigned 8-bit P by INT8 V, each scaled block by block.
A block whose tokens differ much in the size of V is uneven: each token gets a scale of its own, which P carries.
An outlier key is left unquantised, and meets unquantised Q.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import Support
from ..tensors import ceil_div
from .backend import ACCURATE, GROUPED, KEY_BIAS, Sample, StreamingBackend, grown
from .masks import KeyBias
from .norm_rope import NO_NORM_ROPE, NormRope
from .prepared import PreparedKV
from .statistics import K_GAIN, K_MEAN, Q_GAIN, V_GAIN, V_MEAN, measure

BLOCK = 128
_SMALLEST_SCALE = 1e-30
_LARGEST_EXPONENT = 60
_SCORES_AT_ONCE = 1 << 24


def hadamard(x: Tensor) -> Tensor:
    """Sylvester's matrix on the last dimension, not normalised."""
    y = x
    for level in range(x.shape[-1].bit_length() - 1):
        a, b = y.reshape(-1, 2, 1 << level).unbind(1)
        y = torch.stack([a + b, a - b], 1)
    return y.reshape(x.shape)


def _on_int8_grid(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    scale = (x.abs().amax(dims, keepdim=True) / 127).clamp(min=_SMALLEST_SCALE)
    return (x / scale).round() * scale


def _on_fp8_grid(x: Tensor) -> Tensor:
    step = (x.abs().clamp(min=2**-6).log2().floor() - 3).exp2()
    return (x / step).round() * step


def _in_groups(keys: Tensor) -> Tensor:
    """Runs of four keys take turns among a block's four scales, as the threads of a quad hold them."""
    return keys.unflatten(2, (-1, 8, 4, 4))


def _outliers(groups: Tensor) -> Tensor:
    """The keys that csrc/outlier_keys.cuh sets aside."""
    peaks = groups.abs().amax(-1, keepdim=True)
    stands_out = 3 * peaks > peaks.amax((3, 5), keepdim=True)
    return stands_out & (stands_out.sum((3, 5), keepdim=True) == 1) & (peaks > 16 * groups.shape[-1] ** 0.5)


def _on_value_grid(centred: Tensor, mean: Tensor, present: Tensor, fp8: bool) -> tuple[Tensor, Tensor, Tensor]:
    """[..., BLOCK, dim] as csrc/values.cu rounds it, each token's exponent, and whether its block is uneven."""
    own = centred + mean
    sizes, peaks = (x.abs().amax(-1, keepdim=True) for x in (own, centred))
    peak = peaks.amax(-2, keepdim=True)
    lost = (peaks > 2 * sizes) | (peaks > 448) | (sizes < 1 / 8) if fp8 else peak > 6 * sizes
    uneven = (lost & present).any(-2, keepdim=True) & (peak > 0)
    exponents = (sizes.log2() - 0.005).ceil().clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT) * uneven
    own = own / exponents.exp2()
    by_token = (_on_fp8_grid(own) if fp8 else (own * 127).round() / 127) * exponents.exp2() - mean
    by_block = _on_fp8_grid(centred) if fp8 else _on_int8_grid(centred, (-2, -1))
    present = present * torch.where(peak < 2.0**_LARGEST_EXPONENT, 1, torch.nan)
    return torch.where(uneven, by_token, by_block) * present, exponents, uneven.expand_as(exponents)


class ReferenceKV(PreparedKV):
    """Holds what the codes stand for, in float32, as [batch, heads, tokens, dim]."""

    def __init__(self, sample: Sample, capacity: int, precision: str) -> None:
        super().__init__(sample.k)
        self.fp8 = precision == "fast"
        self.statistics, self.awaits_sample = measure(sample), sample.k.shape[1] == 0
        shape = (self.batch, self.heads, ceil_div(capacity, BLOCK) * BLOCK, self.dim)
        self.keys, self.values = (self.statistics.new_empty(shape) for _ in range(2))
        self.notes = self.statistics.new_empty(*shape[:3], 2)  # the exponent, and whether the block is uneven

    def _store(self, k: Tensor, v: Tensor, start: int, norm_rope: NormRope) -> None:
        if self.awaits_sample:
            self.statistics, self.awaits_sample = measure(Sample.of(norm_rope.apply(k), v)), False
        stop = start + k.shape[1]
        touched = slice(start // BLOCK * BLOCK, ceil_div(stop, BLOCK) * BLOCK)
        self.keys, self.values, self.notes = (grown(x, touched.stop) for x in (self.keys, self.values, self.notes))
        frozen = self.statistics.split(1, 2)
        self.keys[:, :, start:stop] = hadamard((norm_rope.apply(k).transpose(1, 2) - frozen[K_MEAN]) * frozen[K_GAIN])
        self.values[:, :, start:stop] = (v.transpose(1, 2) - frozen[V_MEAN]) * frozen[V_GAIN]
        for storage in (self.keys, self.values):
            storage[:, :, max(stop, self.length) : touched.stop] = 0
        keys = _in_groups(self.keys[:, :, touched])
        outlier = _outliers(keys)
        keys.copy_(torch.where(outlier, keys, _on_int8_grid(keys * ~outlier, (3, 5, 6))))
        values = self.values[:, :, touched].unflatten(2, (-1, BLOCK))
        present = torch.arange(touched.start, touched.stop, device=k.device).view(-1, BLOCK, 1) < max(stop, self.length)
        rounded, *notes = _on_value_grid(values, (frozen[V_MEAN] * frozen[V_GAIN])[:, :, None], present, self.fp8)
        values.copy_(rounded)
        self.notes[:, :, touched] = torch.cat(notes, -1).flatten(2, 3)

    def attend(
        self,
        q: Tensor,
        scale: float,
        norm_rope: NormRope = NO_NORM_ROPE,
        biases: Callable[[slice], Tensor] | None = None,
    ) -> Tensor:
        """`biases` gives what is added to the logits, in base 2, for a part of each key head's queries."""
        frozen = self.statistics.split(1, 2)
        # Query heads that share a key head are just more of its queries.
        queries = norm_rope.apply(q).transpose(1, 2).reshape(self.batch, self.heads, -1, self.dim)
        queries = hadamard(queries * frozen[Q_GAIN]) * (scale * math.log2(math.e) / self.dim)
        outlier = self.outlier_keys()[:, :, None, : self.length]
        at_once = max(1, _SCORES_AT_ONCE // (self.batch * self.heads * self.length))
        parts = [slice(start, start + at_once) for start in range(0, queries.shape[2], at_once)]
        out = torch.cat(
            [self._weighted_values(queries[:, :, part], outlier, biases(part) if biases else 0) for part in parts], 2
        )
        largest = torch.finfo(q.dtype).max
        out = (out / frozen[V_GAIN] + frozen[V_MEAN]).clamp(-largest, largest).to(q.dtype)
        return out.reshape(self.batch, q.shape[2], -1, self.dim).transpose(1, 2).contiguous()

    def attend_biased(self, q: Tensor, scale: float, bias: KeyBias, norm_rope: NormRope = NO_NORM_ROPE) -> Tensor:
        return self.attend(q, scale, norm_rope, lambda _: bias.base2[:, None, None].float())

    def outlier_keys(self) -> Tensor:
        """[batch, heads, keys], in whole blocks."""
        return _outliers(_in_groups(self.keys[:, :, : ceil_div(self.length, BLOCK) * BLOCK])).flatten(2)

    def _weighted_values(self, queries: Tensor, outlier: Tensor, biases: Tensor | float) -> Tensor:
        keys = self.keys[:, :, : self.length].mT
        scores = torch.where(outlier, queries @ keys, _on_int8_grid(queries, (3,)) @ keys) + biases
        scores = scores - scores.amax(-1, keepdim=True)
        exponents, uneven = self.notes[:, :, None, : self.length].unbind(-1)
        blocks = F.pad(
            (scores + exponents).masked_fill(outlier, -1e30).clamp(min=-1e30),
            (0, -self.length % BLOCK),
            value=-torch.inf,
        )
        blocks = blocks.unflatten(-1, (-1, BLOCK))
        peaks = blocks.amax(-1, keepdim=True)
        p = (blocks - peaks).exp2()
        p = _on_fp8_grid(p * 128) / 128 if self.fp8 else (p * 255).round() / 255
        exact = scores.exp2()
        p = torch.where(outlier, exact, (p * peaks.exp2()).flatten(-2)[..., : self.length] * (-exponents).exp2())
        # An uneven block counts unrounded, and holds V with its mean.
        counted, frozen = torch.where(uneven > 0, exact, p), self.statistics.split(1, 2)
        surplus = (p - counted).sum(-1, keepdim=True) * frozen[V_MEAN] * frozen[V_GAIN]
        return (p @ self.values[:, :, : self.length] + surplus) / counted.sum(-1, keepdim=True)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


class ReferenceAttention(StreamingBackend):
    name = "reference"
    support = Support(widths=(64, 128), features=(GROUPED, ACCURATE, KEY_BIAS))
    automatic, plain = False, True

    def allocate(self, sample: Sample, capacity: int, precision: str) -> PreparedKV:
        return ReferenceKV(sample, capacity, precision)

    def arithmetic(self, precision: str) -> str:
        return "FP8" if precision == "fast" else "INT8"
