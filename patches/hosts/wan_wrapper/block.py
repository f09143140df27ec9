"""The wrapper's plain block, fused. A call that uses any of the wrapper's extras goes to the wrapper's own forward."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.notices import notice
from ...blocks.context import BlockContext
from ...blocks.cross_attention import CrossAttention
from ...blocks.self_attention import SelfAttention
from ...models.wan.body import Gates, cross_branches
from ...settings import Module
from .layer import Int8Layer
from .mlp import is_plain, streamed
from .self_attention import DENSE_MODES, leaves_out_keys

CROSS_KINDS = {"WanT2VCrossAttention": "t2v_cross_attn", "WanI2VCrossAttention": "i2v_cross_attn"}

# Any other argument switches on an extra, unless it is None, False or 0.
_PLAIN_ARGUMENTS = frozenset(
    {"e", "freqs", "context", "clip_embed", "seq_lens", "grid_sizes", "transformer_options"}
    | {"current_step", "last_step", "seq_chunks", "num_latent_frames", "frame_tokens", "original_seq_len"}
    # The settings of extras, which come even when those are off.
    | {"nag_params", "audio_scale", "ip_scale", "mtv_strength", "humo_audio_scale"}
    | {"lynx_ip_scale", "lynx_ref_scale", "onetoall_ref_scale"}
)


class FusedBlock:
    def __init__(self, block: Module, run: BlockContext) -> None:
        attn = block.self_attn
        self.block, self.run = block, run
        norms = (attn.norm_q, attn.norm_k)
        self.attention = SelfAttention(attn, [attn.q, attn.k, attn.v], norms, attn.o, attn.num_heads, False, run)
        self.cross_attention, self.mlp = CrossAttention(block.cross_attn, run), streamed(block.ffn, run)
        self.eps = (block.norm1.eps, block.norm2.eps)
        self.cross_norm = None if isinstance(block.norm3, nn.Identity) else block.norm3

    def declines(self, x: Tensor, call: dict[str, Any]) -> str | None:
        """Why it cannot take this call."""
        for name, value in call.items():
            if not (name in _PLAIN_ARGUMENTS or value is None or (isinstance(value, int) and value == 0)):
                return f"Thyme does not fuse what its {name} asks for"
        if "comfy" not in self.block.rope_func:
            return "the sampler's rope_function is not comfy"
        if self.block.kv_cache is not None:
            return "it attends to Stand-In's keys too"
        if leaves_out_keys(self.block.self_attn.attention_mode, call["seq_lens"], x.shape[1]):
            return "its attention leaves out padded keys"
        return _why_shapes_differ(x, call)

    def __call__(self, x: Tensor, call: dict[str, Any]) -> Tensor:
        """In place, as the wrapper's own block overwrites its input too."""
        x, e, context = x.contiguous(), call["e"].to(x.device), call["context"]
        # Where frames have timesteps of their own, the wrapper repeats each one's modulation for all its tokens.
        e = e[:, None] if e.ndim == 3 else e[:, :, :: call["frame_tokens"]].transpose(1, 2).contiguous()
        image = call.get("clip_embed") if self.cross_attention.reads_image else None
        with torch.autocast(x.device.type, enabled=False), self.run.hold(None, x) as held:
            gates = Gates(self.block.modulation, e, x, self.eps)
            attention = gates.attention(x, x)
            self.attention.stream(attention, call["freqs"])
            context = context.to(x.dtype) if image is None else torch.cat([image.to(x.dtype), context.to(x.dtype)], 1)
            cross = cross_branches(attention, self.cross_norm, held)
            self.cross_attention.stream(cross, context, 0 if image is None else image.shape[1], None)
            self.mlp.stream(gates.mlp(x, x))
        return x


def _why_shapes_differ(x: Tensor, call: dict[str, Any]) -> str | None:
    e, freqs, context, image = call["e"], call["freqs"], call["context"], call.get("clip_embed")
    if context is None or len(context) != len(x) or (image is not None and len(image) != len(x)):
        return "it has not exactly one prompt for each video"
    if not isinstance(e, Tensor) or len(e) != 1 or (e.ndim == 4 and call["original_seq_len"] != x.shape[1]):
        return "its timesteps have a shape that Thyme does not know"
    if freqs.ndim != 6 or freqs.shape[1:3] != (x.shape[1], 1):
        return "its RoPE table has a shape that Thyme does not know"
    return None


class Fusing:
    """Goes just before the plain block in the order of classes, so that VACE's blocks reach it through `super()`."""

    fused: FusedBlock

    def forward(self, x: Tensor, *args: Any, **call: Any) -> Any:
        cause = "it was called in a way that Thyme does not know" if args else self.fused.declines(x, call)
        if cause is None:
            return self.fused(x, call), None, None, None
        report_unfused(cause)
        return super().forward(x, *args, **call)  # type: ignore[misc]


def why_unfusable(block: Module) -> str | None:
    if type(getattr(block, "cross_attn", None)).__name__ not in CROSS_KINDS or not is_plain(block.ffn):
        return "Thyme does not fuse this kind of block"
    if block.self_attn.ref_adapter is not None or block.ref_attn_k_img is not None:
        return "it has a reference adapter"
    if block.self_attn.attention_mode not in DENSE_MODES:
        return f"its loader's attention_mode is {block.self_attn.attention_mode}"
    branches = (block.self_attn, block.cross_attn)
    linears = [getattr(attn, name, None) for attn in branches for name in ("q", "k", "v", "o", "k_img", "v_img")]
    if not all(layer is None or isinstance(layer, Int8Layer) for layer in (*linears, block.ffn[0], block.ffn[2])):
        return "some of its linears are not INT8"
    bypassed = (part for branch in (*branches, block.ffn) for part in branch.modules())
    if any(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part) for part in bypassed):
        return "another pack has patched inside it"
    return None


def report_unfused(cause: str) -> None:
    notice(f"a block runs WanVideoWrapper's own forward: {cause}")


def fuse(block: Module, run: BlockContext) -> None:
    block.__class__ = _fusing(block.__class__)
    block.fused = FusedBlock(block, run)


def plain_class(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__name__ == "WanAttentionBlock")


@functools.cache
def _fusing(kind: type) -> type:
    plain = plain_class(kind)
    return type(kind.__name__, (Fusing, plain) if kind is plain else (kind, _fusing(plain)), {})
