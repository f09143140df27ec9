"""Wan's cross-attention, a chunk of queries at a time. Its linears are INT8, and its softmax is the host's own."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from comfy.ldm.wan import model as host
from torch import Tensor, nn

from ...kernels.linear.operands import Rows, Weight
from ..hosts.comfy.lease import Group, Layer, WeightLease
from ..settings import Module
from . import waves
from .chunks import CROSS_ROWS, fastest_split
from .context import BlockContext
from .sublayer import Sublayer

KINDS = {host.WanT2VCrossAttention: "t2v_cross_attn", host.WanI2VCrossAttention: "i2v_cross_attn"}

Memory = tuple[Tensor, Tensor]  # K and V, each [batch, tokens, width]


class CrossAttention:
    def __init__(self, module: Module, run: BlockContext) -> None:
        self.run, self.module, self.group = run, module, Group(module)
        self.reads_image = hasattr(module, "k_img")
        self.q, self.output = run.layer(module.q), run.layer(module.o)
        self.q_norm, self.tilings = module.norm_q, (waves.of_linear(module.q), waves.of_linear(module.o))
        self.text = (run.layer(module.k), run.layer(module.v), module.norm_k)
        if self.reads_image:
            self.image = (run.layer(module.k_img), run.layer(module.v_img), module.norm_k_img)

    def stream(
        self, branches: list[Sublayer], context: Tensor, image_tokens: int | None, cache: dict[str, Any] | None
    ) -> None:
        like = branches[0].source
        with self.run.hold(self.group, like) as held:
            memories = self._memories(held, context, image_tokens, cache)
            q, output = held.linear(self.q), held.linear(self.output)
            q_norm = _normalizer(held, self.q_norm)
            for item, branch in enumerate(branches):
                own = [(k, v) if len(k) == 1 else (k[item, None], v[item, None]) for k, v in memories]
                if item == 0 and (watch := self.run.watch(like)):
                    rows = branch.read(watch.tokens(len(like)))
                    watch.linear(rows, q)
                    watch.linear(Rows(self._attend(rows, q, q_norm, own)), output)
                for part in fastest_split(branch.source, CROSS_ROWS, self.tilings):
                    branch.write(part, Rows(self._attend(branch.read(part), q, q_norm, own)), output, self.run)

    def _attend(self, rows: Rows, weight: Weight, norm: Callable[[Tensor], Tensor], memories: list[Memory]) -> Tensor:
        q = norm(self.run.project(rows, weight)[None])
        heads = self.module.num_heads
        first, *rest = [self.run.host_attention(q, k, v, heads, low_precision_attention=False) for k, v in memories]
        return (first + rest[0] if rest else first)[0]

    def _memories(
        self, held: WeightLease, context: Tensor, image_tokens: int | None, cache: dict[str, Any] | None
    ) -> list[Memory]:
        if cache is not None and cache.get("is_init"):
            return [(cache["k"], cache["v"])]
        text = self._projection(held, *self.text)
        if self.reads_image and image_tokens != 0:
            memories = [text(context[:, image_tokens:]), self._projection(held, *self.image)(context[:, :image_tokens])]
        else:
            memories = [text(context)]
        if cache is not None:
            # From its second call on, the causal host reads the whole context as text.
            cache["k"], cache["v"] = text(context) if self.reads_image else memories[0]
            cache["is_init"] = True
        return memories

    def _projection(self, held: WeightLease, k: Layer, v: Layer, norm: Module) -> Callable[[Tensor], Memory]:
        weights, normed = (held.linear(k), held.linear(v)), _normalizer(held, norm)

        def project(context: Tensor) -> Memory:
            rows = Rows(context.reshape(-1, context.shape[2]))
            if watch := self.run.watch(context):
                watch.linear(Rows(context[0, watch.tokens(context.shape[1])]), *weights)
            keys, values = (self.run.project(rows, weight).unflatten(0, context.shape[:2]) for weight in weights)
            return normed(keys), values

        return project


def _normalizer(held: WeightLease, norm: Module) -> Callable[[Tensor], Tensor]:
    if isinstance(norm, nn.Identity):
        return norm
    weight, _ = held.norm(norm)
    return lambda x: F.rms_norm(x, weight.shape, weight, norm.eps)
