"""Wan's block, whichever host's it is: self-attention, cross-attention and an MLP, modulated by frame."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ....kernels.linear.operands import Modulation
from ...blocks.context import BlockContext
from ...blocks.cross_attention import CrossAttention, Memory
from ...blocks.host import WeightLease
from ...blocks.kv_cache import KVCache
from ...blocks.mlp import Mlp
from ...blocks.self_attention import Projections, Segment, SelfAttention, segments_of_batch
from ...blocks.sublayer import Sublayer, columns, modulated, row_of_each_token
from ...settings import Module

CROSS_KINDS = {"WanT2VCrossAttention": "t2v_cross_attn", "WanI2VCrossAttention": "i2v_cross_attn"}
_TEXT, _IMAGE = range(2)


def self_attention(attn: Module, context: BlockContext) -> SelfAttention:
    projections = Projections([attn.q, attn.k, attn.v], (attn.norm_q, attn.norm_k), attn.o)
    return SelfAttention(attn, [projections], attn.num_heads, False, context)


def mlp(ffn: Module, context: BlockContext) -> Mlp:
    return Mlp(ffn, [ffn[0]], "gelu_tanh", ffn[2], context)


def has_plain_mlp(block: Module) -> bool:
    ffn = getattr(block, "ffn", None)
    return isinstance(ffn, nn.Sequential) and len(ffn) == 3 and getattr(ffn[1], "approximate", None) == "tanh"


def is_plain(block: Module) -> bool:
    return has_plain_mlp(block) and type(getattr(block, "cross_attn", None)).__name__ in CROSS_KINDS


class Body:
    def __init__(self, block: Module, context: BlockContext) -> None:
        cross = block.cross_attn
        self.block, self.reads_image = block, hasattr(cross, "k_img")
        self.attention, self.mlp = self_attention(block.self_attn, context), mlp(block.ffn, context)
        sources = [(cross.k, cross.v, cross.norm_k)]
        sources += [(cross.k_img, cross.v_img, cross.norm_k_img)] if self.reads_image else []
        self.cross_attention = CrossAttention(cross, cross.q, cross.norm_q, sources, cross.o, cross.num_heads, context)
        self.eps = block.norm1.eps, block.norm2.eps
        self.cross_norm = None if isinstance(block.norm3, nn.Identity) else block.norm3

    def run(
        self,
        x: Tensor,
        out: Tensor,
        e: Tensor,
        rope: Tensor,
        prompt: Tensor,
        image_tokens: int | None,
        caches: tuple[KVCache | None, dict[str, Any] | None] = (None, None),
        patches: Sequence[Callable[[Tensor], Tensor]] = (),
        attend: Callable[[list[list[Segment]]], None] | None = None,
    ) -> Tensor:
        """`out` may be `x`. `attend` stands for the plain self-attention."""
        gated = self.halves(e, x)
        attention = gated(x, out, 0)
        (attend or partial(self.attention.stream, cache=caches[0]))(segments_of_batch(attention, rope))
        with self.cross_attention.lease(x) as lease:
            modulation = self._cross_modulation(lease)
            cross = [Sublayer(each.target, each.target, modulation, residual=True) for each in attention]
            self.cross_attention.stream(lease, cross, self._memories(lease, prompt, image_tokens, caches[1]))
        x = out
        for patch in patches:
            x = patch(x)
        out = x.new_empty(x.shape) if patches else out  # a patch may have kept what it saw or gave
        self.mlp.stream(gated(x, out, 1))
        return out

    def halves(self, e: Tensor, x: Tensor) -> Callable[[Tensor, Tensor, int], list[Sublayer]]:
        """`e` is [batch or 1, frames, 6, width]: shift, scale and gate, for the attention and for the MLP."""
        tables = columns(self.block.modulation.to(e) + e, x.dtype)
        index = row_of_each_token(e.shape[1], x.shape[1], x.device)
        return lambda source, to, half: modulated(source, to, ("layer", self.eps[half]), tables[3 * half :], index)

    def _cross_modulation(self, lease: WeightLease) -> Modulation | None:
        if self.cross_norm is None:
            return None
        weight, bias = lease.norm(self.cross_norm)
        assert bias is not None
        return Modulation("layer", self.cross_norm.eps, weight[None], bias[None])

    def _memories(
        self, lease: WeightLease, prompt: Tensor, image_tokens: int | None, cache: dict[str, Any] | None
    ) -> list[Memory]:
        if cache is not None and cache.get("is_init"):
            return [(cache["k"], cache["v"])]
        text = self.cross_attention.projection(lease, _TEXT)
        if self.reads_image and image_tokens != 0:
            image = self.cross_attention.projection(lease, _IMAGE)
            memories = [text(prompt[:, image_tokens:]), image(prompt[:, :image_tokens])]
        else:
            memories = [text(prompt)]
        if cache is not None:
            # From its second call on, the causal host reads the whole prompt as text.
            cache["k"], cache["v"] = text(prompt) if self.reads_image else memories[0]
            cache["is_init"] = True
        return memories


def title(network: Module) -> str:
    """The weights of Wan 2.1 and 2.2 14B have the same shapes, so neither is named."""
    return {1536: "Wan 1.3B", 3072: "Wan 2.2 5B", 5120: "Wan 14B"}.get(network.dim, "Wan")
