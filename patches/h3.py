"""MiniMax H3: one packed sequence, modulated by segment, with the residual updated in place."""

import weakref
from typing import Any

import torch
from comfy.ldm.minimax import model as host
from torch import Tensor, nn

from ..kernels.linear.operands import Modulation
from .branch import Branch
from .chunks import split
from .family import Family, Noise
from .foreign import is_replaced
from .mlp import Mlp
from .replacement import MlpForward, Replacement, why_attention_is_shared
from .run import Run
from .self_attention import SelfAttention
from .settings import Options
from .weights import Group, Held

Segment = tuple[int, int, int | Tensor]  # start, stop, and the modulation's row: one for all, or one for each token

# For the embedding and the head. It is fixed, because the host's float32 kernels may round differently by size.
OUTER_ROWS = 4096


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
        self.attention.stream([Branch(x, out)], rope_freqs)
        return out


class BlockForward(Replacement):
    arguments = ("x", "t_emb", "mod_segments", "rope_freqs", "transformer_options", "attention")

    def __init__(self, block: nn.Module, attention: SelfAttention, mlp: Mlp) -> None:
        super().__init__(block, attention.run)
        self.attention, self.mlp = attention, mlp

    def bypassed_modules(self) -> list[nn.Module]:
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


def _branch(x: Tensor, norm: nn.Module, shift: Tensor, scale: Tensor, gate: Tensor, *, index: Tensor) -> Branch:
    with Held(None, x) as held:
        weight, _ = held.norm(norm)
        scale, shift = torch.stack([(1 + scale.float()) * weight, shift.float()]).to(x.dtype)
    return Branch(x, x, Modulation("rms", norm.eps, scale, shift, index), residual=True, gate=gate.to(x.dtype))


class EmbeddingForward(Replacement):
    """Gives the model's dtype at once, so that the float32 result exists only a chunk at a time."""

    arguments = ("rows",)

    def __init__(self, module: nn.Module, run: Run) -> None:
        super().__init__(module, run)
        self.group = Group(module)
        self.result: weakref.ref[Tensor] | None = None

    def why_unfit(self) -> str | None:
        return None

    def forward(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(len(rows), self.module.out_features, dtype=self.run.dtype)
        with Held(self.group, rows):
            for part in split(len(rows), OUTER_ROWS):
                out[part] = self.host(rows[part])
        if not torch.compiler.is_compiling():
            self.result = weakref.ref(out)
        return out


class EmbeddingRelease(Replacement):
    """The host copies the embedding into the stream and never drops it. It asks for RoPE next, so we empty it then."""

    method = "rope_freqs"

    def __init__(self, network: nn.Module, embedding: EmbeddingForward) -> None:
        super().__init__(network, embedding.run)
        self.embedding = embedding

    def bypassed_modules(self) -> list[nn.Module]:
        return [self.module.video_patch_proj]

    def why_unfit(self) -> str | None:
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self.embedding.result is not None:
            embedded, self.embedding.result = self.embedding.result(), None
            if embedded is not None and not self.patched_inside and not is_replaced(self.module, "_forward"):
                embedded.set_()
        return self.host(*args, **kwargs)


class HeadForward(Replacement):
    """Calls the host's head on slices of the video. Whatever else it takes, such as a bank's sigmas, passes through."""

    arguments = ("x", "t_emb", "video_seg", "audio_seg")

    def __init__(self, module: nn.Module, run: Run) -> None:
        super().__init__(module, run)
        self.group = Group(module)

    def bypassed_modules(self) -> list[nn.Module]:
        return []

    def __call__(
        self, x: Tensor, t_emb: Tensor, video_seg: Segment, audio_seg: Segment, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        results: list[tuple[Tensor, Tensor]] = []
        with Held(self.group, x):
            for part in split(video_seg[1] - video_seg[0], OUTER_ROWS):
                audio = _within(audio_seg, slice(0, 1)) if results else audio_seg
                results.append(self.host(x, t_emb, _within(video_seg, part), audio, *args, **kwargs))
        return torch.cat([video for video, _ in results]), results[0][1]


def _within(segment: Segment, part: slice) -> Segment:
    start, stop, row = segment
    return start + part.start, min(start + part.stop, stop), row[part] if isinstance(row, Tensor) and row.ndim else row


class H3(Family):
    network = host.MiniMaxH3Model
    linears = r"blocks\.\d+\.(attn\.(qkv_proj|out_proj)|mlp\.fc[12])"
    loop_methods = ("_forward",)
    fused_blocks = (host.DiTBlock,)

    def block_forwards(self, network: nn.Module, block: nn.Module, run: Run) -> list[Replacement]:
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

    def outer_forwards(self, network: nn.Module, run: Run) -> list[Replacement]:
        if not run.fuses_blocks:
            return []
        embedding = EmbeddingForward(network.video_patch_proj, run)
        return [embedding, EmbeddingRelease(network, embedding), HeadForward(network.final_layer, run)]

    def specimen(self, block: nn.Module, noise: Noise, **factory: Any) -> tuple[nn.Module, dict[str, Any]]:
        tokens, width = 24, 256
        specimen = host.DiTBlock(width, heads=2, head_dim=128, ffn=256, t_dim=32, eps=1e-5, qk_eps=1e-5, **factory)
        return specimen, {
            "x": noise(tokens, width),
            "t_emb": noise(2, 32),
            "mod_segments": [(0, 5, 1), (5, 11, 5), (11, tokens, 0)],
            "rope_freqs": host.rope_rotation_table(noise(tokens, 96).float(), factory["dtype"]),
            "transformer_options": {},
        }
