"""WanVideoWrapper as a host, and its Wan as a family."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....kernels.attention.norm_rope import rope_table
from ....kernels.linear.operands import Weight
from ...blocks.context import BlockContext
from ...blocks.host import Host, WeightLease
from ...models.family import Family, Noise, Tiny
from ...models.replacement import BLOCK, Replacement
from ...models.transformer import module_names, uncompiled
from ...models.wan import body
from ...settings import Module
from ..parity import with_random_weights
from . import block as forwards
from .layer import CalledLayer, Int8Layer
from .outer import EmbeddingForward, HeadForward
from .self_attention import METHODS, AttentionForward

_TOKENS, _WIDTH, _HEADS = 23, 256, 2
_LINEARS = re.compile(r"(self|cross)_attn\.([qkvo]|[kv]_img)|ffn\.[02]")


class WrapperLease(WeightLease):
    """The wrapper's block swap has put the weights on the card by now."""

    def linear(self, layer: Module) -> Weight:
        return layer.operand(self.device) if isinstance(layer, Int8Layer) else CalledLayer(layer)


class Wrapper(Host):
    name = "WanVideoWrapper"

    def __init__(self, model: Module) -> None:
        self.packages = (type(model).__module__.rpartition(".")[0], "comfy.")

    def lessor(self, module: Module | None = None) -> Callable[[Tensor], WeightLease]:
        return WrapperLease

    def why_unfit(self, part: Module) -> str | None:
        return "some of its linears are not INT8" if hasattr(part, "in_features") and not self.is_int8(part) else None

    def is_int8(self, layer: Module) -> bool:
        return isinstance(layer, Int8Layer)

    def run(self, forward: Replacement, x: Any, call: dict[str, Any]) -> Any:
        if not forward.reads_weights:
            return forward.forward(x, **call)
        with torch.autocast(x.device.type, enabled=False):
            return forward.forward(x if forward.level == BLOCK else x.to(forward.context.config.dtype), **call)


class WrapperWan(Family):
    def blocks(self, network: Module) -> list[Module]:
        return [uncompiled(block) for block in (*network.blocks, *getattr(network, "vace_blocks", ()))]

    def linears(self, block: Module) -> list[Module]:
        """The wrapper's extras add others, and read their weights."""
        return [part for part, name in module_names(block).items() if _LINEARS.fullmatch(name)]

    def block_forwards(self, network: Module, block: Module, context: BlockContext) -> list[Replacement]:
        found: list[Replacement] = []
        settings = context.config.settings
        if settings.precision:
            found += [AttentionForward(block.self_attn, method, context) for method in METHODS]
        if settings.linears and body.has_plain_mlp(block):
            found.append(forwards.MlpForward(body.mlp(block.ffn, context)))
        if settings.fuses_blocks and body.is_plain(block):
            found.append(forwards.BlockForward(block, context))
        return found

    def outer_forwards(self, network: Module, context: BlockContext) -> list[Replacement]:
        if not (
            context.config.settings.fuses_blocks and any(isinstance(each, Int8Layer) for each in network.modules())
        ):
            return []
        return [EmbeddingForward(network.original_patch_embedding, context), HeadForward(network.head, context)]

    def tiny_blocks(self, network: Module, noise: Noise, **factory: Any) -> list[Tiny]:
        block = self.blocks(network)[0]
        cross = body.CROSS_KINDS.get(type(getattr(block, "cross_attn", None)).__name__, "t2v_cross_attn")
        tiny = _square(forwards.plain_class(block), cross, *[_WIDTH] * 4, _HEADS, cross_attn_norm=True)
        arguments = {
            "x": noise(1, _TOKENS, _WIDTH),
            "e": noise(1, 6, _WIDTH) / 2,
            "freqs": rope_table(noise(1, _TOKENS, 1, _WIDTH // _HEADS // 2)),
            "context": noise(1, 9, _WIDTH),
            "clip_embed": noise(1, 4, _WIDTH),
            "seq_lens": None,
            "grid_sizes": None,
            "current_step": 0,
        }
        return [(tiny, arguments)]

    def tiny_outer_forwards(
        self, network: Module, noise: Noise, context: BlockContext
    ) -> list[tuple[Replacement, dict[str, Any]]]:
        if type(network.head).__name__ != "Head":
            return []
        head = with_random_weights(_square(type(network.head), _WIDTH, _WIDTH // 4, (1, 2, 2)), noise)
        return [(HeadForward(head, context), {"x": noise(1, _TOKENS, _WIDTH), "e": noise(1, _WIDTH)})]


def _square(kind: type, *args: object, **kwargs: object) -> Module:
    """Without weights yet. Every matrix is square, whatever shape the wrapper declares for it."""
    with torch.device("meta"):
        tiny = kind(*args, **kwargs)
    for part in tiny.modules():
        if hasattr(part, "in_features"):
            part.in_features = part.out_features = _WIDTH
    return tiny
