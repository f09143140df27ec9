"""Wan and its variants. The plain block and the causal one are fused; other blocks stream their attention and MLP."""

from typing import Any

import comfy.model_management
import torch
from comfy.ldm.wan import ar_model as causal_host
from comfy.ldm.wan import model as host
from torch import Tensor, nn

from ....kernels.attention.norm_rope import rope_table
from ...blocks import cross_attention as wan_cross_attention
from ...blocks.context import BlockContext
from ...blocks.kv_cache import KVCache
from ...blocks.mlp import Mlp
from ...blocks.self_attention import SelfAttention
from ...blocks.sublayer import Sublayer
from ...hosts.comfy.lease import WeightLease
from ...replacement import MlpForward, Replacement, why_attention_is_shared
from ...settings import Module, Options
from ..family import Family, Noise
from . import outer as wan_outer
from .body import Gates, cross_branches

# These have no later use for the first block's input. VACE has, and a variant that we do not know might.
_DROP_THE_EMBEDDING = (
    "WanModel",
    "CausalWanModel",
    "CameraWanModel",
    "WanModel_S2V",
    "AnimateWanModel",
    "SCAILWanModel",
    "SCAIL2WanModel",
)


def _why_cache_is_hosts(attention: SelfAttention, x: Tensor, cache: dict[str, Any] | None) -> str | None:
    if cache is None:
        return None
    if not isinstance(cache, KVCache) or "k" in cache:
        return "its cache is in ComfyUI's form"
    return "its attention is exact" if not cache.prepared and attention.backend(x[0], cache).name == "exact" else None


class AttentionForward(Replacement):
    arguments: tuple[str, ...] = ("x", "freqs", "transformer_options")

    def __init__(self, attention: SelfAttention) -> None:
        super().__init__(attention.group.module, attention.run)
        self.attention = attention

    def declines(
        self, x: Tensor, freqs: Tensor, transformer_options: Options | None = None, kv_cache: Any = None
    ) -> str | None:
        return why_attention_is_shared(transformer_options, freqs) or _why_cache_is_hosts(self.attention, x, kv_cache)

    def forward(
        self, x: Tensor, freqs: Tensor, transformer_options: Options | None = None, kv_cache: Any = None
    ) -> Tensor:
        out = x.new_empty(x.shape)
        self.attention.stream([Sublayer(x[item], out[item]) for item in range(len(x))], freqs, kv_cache)
        return out


class CausalAttentionForward(AttentionForward):
    arguments = ("x", "freqs", "kv_cache", "transformer_options")


class BlockForward(Replacement):
    arguments: tuple[str, ...] = ("x", "e", "freqs", "context", "context_img_len", "transformer_options")

    def __init__(self, block: Module, attention: SelfAttention, mlp: Mlp, may_overwrite_input: bool) -> None:
        super().__init__(block, attention.run)
        self.attention, self.mlp, self.may_overwrite_input = attention, mlp, may_overwrite_input
        self.cross_attention = wan_cross_attention.CrossAttention(block.cross_attn, attention.run)
        self.eps = (block.norm1.eps, block.norm2.eps)
        self.cross_norm = None if isinstance(block.norm3, nn.Identity) else block.norm3

    def declines(
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int | None = 257,
        transformer_options: Options | None = None,
        kv_cache: Any = None,
        crossattn_cache: Any = None,
    ) -> str | None:
        return why_attention_is_shared(transformer_options, freqs) or _why_cache_is_hosts(self.attention, x, kv_cache)

    def forward(
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int | None = 257,
        transformer_options: Options | None = None,
        kv_cache: Any = None,
        crossattn_cache: Any = None,
    ) -> Tensor:
        options = transformer_options or {}
        if not x.is_contiguous():
            x = out = x.contiguous()
        else:
            out = x if self._owns_input(options) else torch.empty_like(x)

        learned = comfy.model_management.cast_to(self.module.modulation, dtype=x.dtype, device=x.device)
        gates = Gates(learned, e if e.ndim == 4 else e[:, None], x, self.eps)
        attention = gates.attention(x, out)
        self.attention.stream(attention, freqs, kv_cache)
        with WeightLease(None, x) as held:
            cross = cross_branches(attention, self.cross_norm, held)
            self.cross_attention.stream(cross, context, context_img_len, crossattn_cache)
        x = out
        if patches := self._cross_attention_patches(options):
            for patch in patches:
                x = patch({"x": x, "transformer_options": options})
            out = x.new_empty(x.shape)  # a patch may have kept what it saw or gave
        self.mlp.stream(gates.mlp(x, out))
        return out

    def _owns_input(self, options: Options) -> bool:
        watched = options.get("patches_replace", {}).get("dit") or options.get("patches", {}).get("double_block")
        hooked = self.module._forward_pre_hooks or self.module._forward_hooks
        return self.may_overwrite_input and self.run.private_stream and not (watched or hooked)

    def _cross_attention_patches(self, options: Options) -> list[Any]:
        return options.get("patches", {}).get("attn2_patch", [])


class CausalBlockForward(BlockForward):
    arguments = ("x", "e", "freqs", "context", "context_img_len", "kv_cache", "crossattn_cache", "transformer_options")

    def _cross_attention_patches(self, options: Options) -> list[Any]:
        return []  # the host's causal block runs none


_ATTENTIONS = {host.WanSelfAttention: AttentionForward, causal_host.CausalWanSelfAttention: CausalAttentionForward}
_BLOCKS = {host.WanAttentionBlock: BlockForward, causal_host.CausalWanAttentionBlock: CausalBlockForward}


class Wan(Family):
    network = host.WanModel
    linears = r"(vace_)?blocks\.\d+\.(self_attn|cross_attn|ffn)\.\w+"
    loop_methods = ("forward", "_forward", "forward_orig", "forward_block")
    fused_blocks = tuple(_BLOCKS)

    def caches_keys(self, network: Module) -> bool:
        return isinstance(network, causal_host.CausalWanModel)

    def blocks(self, network: Module) -> list[Module]:
        return [*network.blocks, *getattr(network, "vace_blocks", ())]

    def block_forwards(self, network: Module, block: Module, run: BlockContext) -> list[Replacement]:
        forwards: list[Replacement] = []
        attn, ffn = getattr(block, "self_attn", None), getattr(block, "ffn", None)
        attention = mlp = None
        if run.precision is not None and attn is not None and type(attn) in _ATTENTIONS:
            norms = (attn.norm_q, attn.norm_k)
            attention = SelfAttention(attn, [attn.q, attn.k, attn.v], norms, attn.o, attn.num_heads, False, run)
            forwards.append(_ATTENTIONS[type(attn)](attention))
        if run.int8_linears and isinstance(ffn, nn.Sequential) and len(ffn) == 3:
            mlp = Mlp(ffn, ffn[0], "gelu_tanh", ffn[2], run)
            forwards.append(MlpForward(mlp))
        if attention and mlp and type(block) in _BLOCKS and type(block.cross_attn) in wan_cross_attention.KINDS:
            may_overwrite = block is not network.blocks[0] or type(network).__name__ in _DROP_THE_EMBEDDING
            forwards.append(_BLOCKS[type(block)](block, attention, mlp, may_overwrite))
        return forwards

    def outer_forwards(self, network: Module, run: BlockContext) -> list[Replacement]:
        forwards: list[Replacement] = []
        if run.fuses_blocks:
            forwards += [
                wan_outer.EmbeddingForward(network.patch_embedding, run),
                wan_outer.HeadForward(network.head, run),
            ]
        if run.precision is not None and isinstance(network, causal_host.CausalWanModel):
            forwards.append(wan_outer.CacheFactory(network, run))
        return forwards

    def specimen(self, block: Module, noise: Noise, **factory: Any) -> tuple[Module, dict[str, Any]]:
        kind = type(block) if type(block) in _BLOCKS else host.WanAttentionBlock
        cross = wan_cross_attention.KINDS.get(type(getattr(block, "cross_attn", None)), "t2v_cross_attn")
        tokens, width = 23, 256
        specimen = kind(cross, width, ffn_dim=256, num_heads=2, cross_attn_norm=True, operation_settings=factory)
        angles = noise(1, tokens, 1, 64)
        return specimen, {
            "x": noise(1, tokens, width),
            "e": noise(1, 3, 6, width) / 2,
            "freqs": rope_table(angles),
            "context": noise(1, 9, width),
            "context_img_len": 4,
        }
