"""LTX has one class for all its attentions: a norm over all heads, a RoPE table for each head, and optional gates."""

from typing import Any

import torch
from comfy.ldm.lightricks import model as host
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ....kernels.attention.masks import KeyBias
from ...blocks.context import BlockContext
from ...blocks.cross_attention import CrossAttention
from ...blocks.self_attention import Projections, SelfAttention, segments_of_batch
from ...blocks.sequence import QueryRange
from ...blocks.sublayer import Sublayer
from ...settings import Module, Options
from ..replacement import ATTENTION, UNKNOWN_MASK, UNKNOWN_ROPE, Call, Replacement

Table = tuple[Tensor, bool]  # RoPE's, and whether its pairs are split in halves

_MOST_GUIDES = 32  # runs of tokens with one strength. Each has launches of its own, and a spatial mask makes hundreds
# By a forward's mask. Finding them waits for the card, so its blocks share the answer.
_ranges_by_mask = WeakTensorKeyDictionary()


def cross_attention(attn: Module, context: BlockContext) -> CrossAttention:
    sources = [(attn.to_k, attn.to_v, attn.k_norm)]
    return CrossAttention(
        attn, attn.to_q, attn.q_norm, sources, attn.to_out[0], attn.heads, context, attn.to_gate_logits
    )


def is_table(pe: Any, x: Tensor) -> bool:
    return isinstance(pe, tuple) and len(pe) == 2 and pe[0].ndim == 6 and pe[0].shape[1] == x.shape[1]


def _ranges(mask: Any, tokens: int) -> tuple[QueryRange, ...] | None:
    """None where there would be too many."""
    if mask is not None and mask.tracked_mask not in _ranges_by_mask:
        _ranges_by_mask[mask.tracked_mask] = _find_ranges(mask, tokens)
    return () if mask is None else _ranges_by_mask[mask.tracked_mask]


def _find_ranges(mask: Any, tokens: int) -> tuple[QueryRange, ...] | None:
    """Each of the guides' tokens has the same bias on all the video's keys."""
    first, strengths = mask.guide_start, mask.tracked_mask[0, 0, :, 0]
    starts = [0, *((strengths[1:] != strengths[:-1]).nonzero()[:, 0] + 1).tolist()]
    if len(starts) > _MOST_GUIDES:
        return None
    ranges = [QueryRange(slice(0, first), KeyBias.of(mask.noisy_mask[0, 0]))]
    for start, stop in zip(starts, [*starts[1:], mask.tracked_count], strict=True):
        ranges.append(QueryRange(slice(first + start, first + stop), KeyBias.of(mask.tracked_mask[0, :, start])))
    ranges.append(QueryRange(slice(first + mask.tracked_count, tokens)))
    return tuple(each for each in ranges if each.queries.stop > each.queries.start)


class AttentionForward(Replacement):
    """The video's self-attention."""

    level, reads_weights, reimplements = ATTENTION, True, True

    def __init__(self, attn: Module, context: BlockContext) -> None:
        super().__init__(attn, context)
        inputs, norms = [attn.to_q, attn.to_k, attn.to_v], (attn.q_norm, attn.k_norm)
        projections = Projections(inputs, norms, attn.to_out[0], attn.to_gate_logits)
        self.attention = SelfAttention(attn, [projections], attn.heads, True, context)

    def declines(self, x: Tensor, call: Call) -> str | None:
        if (call.get("transformer_options") or {}).get("stg_skip_self_attn"):
            return "spatio-temporal guidance skips its attention"
        if not is_table(call.get("pe"), x):
            return UNKNOWN_ROPE
        if (mask := call.get("mask")) is None:
            return None
        if torch.compiler.is_compiling():
            return "torch.compile cannot read its guides' strengths"
        known = type(mask) is host.GuideAttentionMask and _ranges(mask, x.shape[1]) is not None
        return None if known else UNKNOWN_MASK

    def forward(self, x: Tensor, pe: Table, mask: Any = None, transformer_options: Options | None = None) -> Tensor:
        out = x.new_empty(x.shape)
        self.stream([Sublayer(x[item], out[item]) for item in range(len(x))], pe, mask)
        return out

    def stream(self, sublayers: list[Sublayer], pe: Table, mask: Any) -> None:
        ranges = _ranges(mask, len(sublayers[0].source)) or ()
        batch = segments_of_batch(sublayers, pe[0])
        self.attention.stream([[each._replace(ranges=ranges, split_half=pe[1])] for (each,) in batch])
