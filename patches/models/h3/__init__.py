"""MiniMax H3: one packed sequence, modulated by segment, with the residual updated in place."""

from typing import Any

import torch
from comfy.ldm.minimax import model as host
from torch import Tensor

from ....kernels.linear.operands import Modulation
from ...blocks.context import BlockContext
from ...blocks.mlp import Mlp
from ...blocks.self_attention import SelfAttention
from ...blocks.sublayer import Sublayer
from ...hosts.comfy.lease import WeightLease
from ...replacement import MlpForward, Replacement, why_attention_is_shared
from ...settings import Module, Options
from ..family import Family, Noise
from .outer import EmbeddingForward, EmbeddingRelease, HeadForward, HeadModulation, Segment


class AttentionForward(Replacement):
    arguments = ("x", "rope_freqs", "transformer_options")

    def __init__(self, attention: SelfAttention) -> None:
        super().__init__(attention.group.module, attention.run)
        self.attention = attention

    def declines(
        self, x: Tensor, rope_freqs: Tensor | None = None, transformer_options: Options | None = None
    ) -> str | None:
        return why_attention_is_shared(transformer_options, rope_freqs)

    def forward(
        self, x: Tensor, rope_freqs: Tensor | None = None, transformer_options: Options | None = None
    ) -> Tensor:
        out = x.new_empty(x.shape)
        self.attention.stream([Sublayer(x, out)], rope_freqs)
        return out


class BlockForward(Replacement):
    arguments = ("x", "t_emb", "mod_segments", "rope_freqs", "transformer_options", "attention")

    def __init__(self, block: Module, attention: SelfAttention, mlp: Mlp) -> None:
        super().__init__(block, attention.run)
        self.attention, self.mlp = attention, mlp

    def bypassed_modules(self) -> list[Module]:
        return [self.module.norm1, self.module.norm2, *self.module.attn.modules(), *self.module.mlp.modules()]

    def declines(
        self,
        x: Tensor,
        t_emb: Tensor,
        mod_segments: list[Segment],
        rope_freqs: Tensor,
        transformer_options: Options | None = None,
        attention: Any = None,
    ) -> str | None:
        if attention is not None and attention is not self.module.attn:
            return "it was given another attention to run"
        return why_attention_is_shared(transformer_options, rope_freqs)

    def forward(
        self,
        x: Tensor,
        t_emb: Tensor,
        mod_segments: list[Segment],
        rope_freqs: Tensor,
        transformer_options: Options | None = None,
        attention: Any = None,
    ) -> Tensor:
        tables = self.module.adaln_proj(t_emb)
        index = x.new_empty(len(x), dtype=torch.int32)
        for start, stop, row in mod_segments:
            index[start:stop] = row
        # The host's block writes into x too, so whoever wants the input has copied it.
        self.attention.stream([_branch(x, self.module.norm1, *tables[:3], index=index)], rope_freqs)
        self.mlp.stream([_branch(x, self.module.norm2, *tables[3:], index=index)])
        return x


def _branch(x: Tensor, norm: Module, shift: Tensor, scale: Tensor, gate: Tensor, *, index: Tensor) -> Sublayer:
    with WeightLease(None, x) as held:
        weight, _ = held.norm(norm)
        scale, shift = torch.stack([(1 + scale.float()) * weight, shift.float()]).to(x.dtype)
    return Sublayer(x, x, Modulation("rms", norm.eps, scale, shift, index), residual=True, gate=gate.to(x.dtype))


class H3(Family):
    network = host.MiniMaxH3Model
    linears = r"blocks\.\d+\.(attn\.(qkv_proj|out_proj)|mlp\.fc[12])"
    loop_methods = ("_forward",)
    fused_blocks = (host.DiTBlock,)

    def block_forwards(self, network: Module, block: Module, run: BlockContext) -> list[Replacement]:
        forwards: list[Replacement] = []
        attn, ffn = getattr(block, "attn", None), getattr(block, "mlp", None)
        attention = mlp = None
        if run.precision is not None and attn is not None and type(attn) is host.Attention:
            attention = SelfAttention(
                attn, [attn.qkv_proj], (attn.q_norm, attn.k_norm), attn.out_proj, attn.heads, True, run
            )
            forwards.append(AttentionForward(attention))
        if run.int8_linears and ffn is not None and type(ffn) is host.MLP:
            mlp = Mlp(ffn, ffn.fc1, "swiglu", ffn.fc2, run)
            forwards.append(MlpForward(mlp))
        if attention and mlp and type(block) in self.fused_blocks:
            forwards.append(BlockForward(block, attention, mlp))
        return forwards

    def outer_forwards(self, network: Module, run: BlockContext) -> list[Replacement]:
        if not run.fuses_blocks:
            return []
        embedding = EmbeddingForward(network.video_patch_proj, run)
        modulation = HeadModulation(network.final_layer.adaln_proj, run)
        head = HeadForward(network.final_layer, modulation)
        return [embedding, EmbeddingRelease(network, embedding), modulation, head]

    def specimen(self, block: Module, noise: Noise, **factory: Any) -> tuple[Module, dict[str, Any]]:
        tokens, width = 24, 256
        specimen = host.DiTBlock(width, heads=2, head_dim=128, ffn=256, t_dim=32, eps=1e-5, qk_eps=1e-5, **factory)
        return specimen, {
            "x": noise(tokens, width),
            "t_emb": noise(2, 32),
            "mod_segments": [(0, 5, 1), (5, 11, 5), (11, tokens, 0)],
            "rope_freqs": host.rope_rotation_table(noise(tokens, 96), factory["dtype"]),
        }
