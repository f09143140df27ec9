"""Our own attention: csrc/attention_hopper.cu and csrc/attention_mma.cu, on the same prepared K and V."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import HALF_DTYPES, TENSOR_CORE_ARCHS, Call, Support
from ..cards import Card, card_of
from ..jit import Variant, compiler_fault, launch, launch_op, load
from ..tensors import ceil_div, vectorizable
from . import norm_rope_kernel
from .backend import ACCURATE, GROUPED, KEY_BIAS, Sample, StreamingBackend, precision_of
from .blocks import BLOCK, HEAD_DIMS, Blocks
from .masks import KeyBias
from .norm_rope import NO_NORM_ROPE, NormRope
from .prepared import PreparedKV
from .statistics import measure_fused
from .tiles import TILES, launches, variant

# From Q's codes and scales to the queries' order, and their tiles' routes and biases; see csrc/sparse_layout.cuh.
Router = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


@functools.cache
def values_variant(dtype: torch.dtype, dim: int, fp8: bool) -> Variant:
    return Variant.of("values", dtype, dim, head_dim=dim, fp8=fp8)


class ThymeKV(PreparedKV):
    def __init__(self, sample: Sample, capacity: int, tile: str, fp8: bool) -> None:
        super().__init__(sample.k)
        self.tile, self.fp8 = tile, fp8
        self.blocks, self.awaits_sample = Blocks.empty(measure_fused(sample), capacity), sample.k.shape[1] == 0

    def _store(self, k: Tensor, v: Tensor, start: int, norm_rope: NormRope) -> None:
        if self.awaits_sample:
            self.blocks.statistics.copy_(measure_fused(Sample.of(norm_rope_kernel.apply(k, norm_rope), v)))
            self.awaits_sample = False
        length = max(self.length, start + k.shape[1])
        self.blocks = self.blocks.holding(length)
        norm_rope_kernel.write_keys(k, norm_rope, self.blocks, start, length)
        write_values(v, *self.blocks, start, length, self.fp8, None)

    def attend(
        self,
        q: Tensor,
        scale: float,
        norm_rope: NormRope = NO_NORM_ROPE,
        router: Router | None = None,
        out: Tensor | None = None,
        bias: KeyBias | None = None,
    ) -> Tensor:
        # Logits are in base 2, and neither rotation was normalised.
        multiplier = scale * math.log2(math.e) / self.dim
        q, norm_rope = norm_rope_kernel.fusable(q, norm_rope)
        codes, scales = norm_rope_kernel.quantize_queries(q, norm_rope, self.blocks.statistics, multiplier)
        biases, biased = (None, None) if bias is None else _in_blocks(bias, self.batch)
        routing = router(codes, scales) if router else (None, biased, biases)
        out, log_totals = q.new_empty(q.shape) if out is None else out, torch.empty_like(scales)
        _attention(codes, scales, *self.blocks, self.length, out, log_totals, self.tile, self.fp8, *routing)
        norm_rope_kernel.correct(q, norm_rope, self.blocks, self.length, self.fp8, multiplier, out, log_totals, biases)
        return out

    def attend_biased(self, q: Tensor, scale: float, bias: KeyBias, norm_rope: NormRope = NO_NORM_ROPE) -> Tensor:
        return self.attend(q, scale, norm_rope, bias=bias)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.blocks)


class ThymeAttention(StreamingBackend):
    def __init__(self, name: str) -> None:
        self.name, self.hopper, self.query_tile = name, TILES[name].hopper, TILES[name].queries
        archs = (90,) if self.hopper else TENSOR_CORE_ARCHS
        self.support = Support(("cuda",), archs, HALF_DTYPES, HEAD_DIMS, (GROUPED, ACCURATE, KEY_BIAS))

    def unavailable(self, card: Card) -> str | None:
        return super().unavailable(card) or compiler_fault(card.arch)

    def load(self, call: Call) -> None:
        for kernel in self.variants(call.dtype, call.width, precision_of(call), KEY_BIAS in call.needs):
            load(kernel, call.device)

    def variants(self, dtype: torch.dtype, dim: int, precision: str, key_biases: bool = False) -> list[Variant]:
        fp8 = self.uses_fp8(precision)
        return [variant(self.name, dtype, dim, fp8, False, key_biases), values_variant(dtype, dim, fp8)]

    def allocate(self, sample: Sample, capacity: int, precision: str) -> PreparedKV:
        return ThymeKV(sample, capacity, self.name, self.uses_fp8(precision))

    def apply_norm_rope(self, x: Tensor, norm_rope: NormRope) -> Tensor:
        return norm_rope_kernel.apply(x, norm_rope)

    def arithmetic(self, precision: str) -> str:
        return "FP8" if self.uses_fp8(precision) else "INT8"

    def uses_fp8(self, precision: str) -> bool:
        """On mma.sync, integers are both the faster and the closer choice, so they serve both precisions."""
        return self.hopper and precision == "fast"


THYME_BACKENDS = tuple(map(ThymeAttention, TILES))


def _in_blocks(bias: KeyBias, batch: int) -> tuple[Tensor, Tensor]:
    """[batch, blocks, BLOCK], and int32 [batch, blocks], which is 1 where a block has any bias."""
    padded = F.pad(bias.base2.expand(batch, -1), (0, -bias.base2.shape[1] % BLOCK))
    blocks = padded.contiguous().view(batch, -1, BLOCK)
    return blocks, (blocks != 0).any(2).int()


@launch_op("values", "notes")
def write_values(
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    notes: Tensor,
    statistics: Tensor,
    start: int,
    length: int,
    fp8: bool,
    order: Tensor | None,
) -> None:
    v = vectorizable(v)
    batch, tokens, heads, dim = v.shape
    touched = ceil_div(start + tokens, BLOCK) - start // BLOCK
    fields = (v, *v.stride()[:3], tokens, start, order, *Blocks(keys, values, notes, statistics).fields(length))
    launch(values_variant(v.dtype, dim, fp8), v.device, (touched * heads, batch), fields)


@launch_op("out", "log_totals")
def _attention(
    q: Tensor,
    q_scales: Tensor,
    keys: Tensor,
    values: Tensor,
    notes: Tensor,
    statistics: Tensor,
    length: int,
    out: Tensor,
    log_totals: Tensor,
    tile: str,
    fp8: bool,
    order: Tensor | None,
    routes: Tensor | None,
    biases: Tensor | None,
) -> None:
    batch, queries, heads, dim = q.shape
    fields = (*Blocks(keys, values, notes, statistics).fields(length), q, q_scales, out, log_totals, queries, heads)
    kernel = variant(tile, out.dtype, dim, fp8, order is not None, order is None and biases is not None)
    if order is None or routes is None:
        grids = launches(tile, queries, batch * heads, card_of(q.device).multiprocessors)
    else:
        grids = [(0, TILES[tile].queries, routes.shape[1])]
    for start, each, count in grids:
        launch(kernel, q.device, (count, heads, batch), (*fields, start, each, order, routes, biases))
