"""Our forwards for the wrapper's block and its parts. A call that uses any of its extras goes to its own block."""

import re
from typing import Any

import torch
from torch import Tensor

from ...blocks.context import BlockContext
from ...models import replacement
from ...models.replacement import BLOCK, Call, Replacement, why_not_attention
from ...models.wan.body import Body
from ...settings import Module
from .self_attention import leaves_out_keys, why_mode_stays

# Any other argument switches on an extra, unless it is None, False or 0.
_PLAIN_ARGUMENTS = frozenset(
    {"e", "freqs", "context", "clip_embed", "seq_lens", "grid_sizes", "transformer_options"}
    | {"current_step", "last_step", "seq_chunks", "num_latent_frames", "frame_tokens", "original_seq_len"}
    # The settings of extras, which come even when those are off.
    | {"nag_params", "audio_scale", "ip_scale", "mtv_strength", "humo_audio_scale"}
    | {"lynx_ip_scale", "lynx_ref_scale", "onetoall_ref_scale"}
)
# Those of extras are used only when their arguments come.
_PLAIN_PARTS = re.compile(r"|\d|(norm_)?[qkvo](_img)?")


def plain_class(block: Module) -> Any:
    return next(base for base in reversed(type(block).__mro__) if base.__name__ == "WanAttentionBlock")


class BlockForward(Replacement):
    level, reads_weights, reimplements = BLOCK, True, True

    def __init__(self, block: Module, context: BlockContext) -> None:
        super().__init__(block, context)
        self.body, self.owner = Body(block, context), None if type(block) is plain_class(block) else plain_class(block)

    def bypassed(self) -> list[Module]:
        names = ("norm1", "self_attn", "norm3", "cross_attn", "norm2", "ffn")
        parts = (each for name in names for each in getattr(self.module, name).named_modules())
        return [part for name, part in parts if _PLAIN_PARTS.fullmatch(name)]

    def why_unfit(self) -> str | None:
        attn = self.module.self_attn
        if attn.ref_adapter is not None or self.module.ref_attn_k_img is not None:
            return "it has a reference adapter"
        return why_mode_stays(attn) or super().why_unfit()

    def declines(self, x: Tensor, call: Call) -> str | None:
        for name, value in call.items():
            if not (name in _PLAIN_ARGUMENTS or value is None or (isinstance(value, int) and value == 0)):
                return f"Thyme does not fuse what its {name} asks for"
        if "comfy" not in self.module.rope_func:
            return "the sampler's rope_function is not comfy"
        if self.module.kv_cache is not None:
            return "it attends to Stand-In's keys too"
        if leaves_out_keys(self.module.self_attn.attention_mode, call["seq_lens"], x.shape[1]):
            return "its attention leaves out padded keys"
        e, context, image = call["e"], call["context"], call.get("clip_embed")
        if context is None or len(context) != len(x) or (image is not None and len(image) != len(x)):
            return "it has not exactly one prompt for each video"
        if not isinstance(e, Tensor) or len(e) != 1 or (e.ndim == 4 and call["original_seq_len"] != x.shape[1]):
            return "its timesteps have a shape that Thyme does not know"
        return why_not_attention(self.body.attention, x, call)

    def forward(self, x: Tensor, e: Tensor, freqs: Tensor, context: Tensor, **call: Any) -> tuple[Any, ...]:
        """In place, as the wrapper's own block overwrites its input too."""
        x, e = x.contiguous(), e.to(x.device)
        # Where frames have timesteps of their own, the wrapper repeats each one's modulation for all its tokens.
        e = e[:, None] if e.ndim == 3 else e[:, :, :: call["frame_tokens"]].transpose(1, 2).contiguous()
        image = call.get("clip_embed") if self.body.reads_image else None
        prompt = context.to(x.dtype) if image is None else torch.cat([image.to(x.dtype), context.to(x.dtype)], 1)
        return self.body.run(x, x, e, freqs, prompt, 0 if image is None else image.shape[1]), None, None, None


class MlpForward(replacement.MlpForward):
    """It takes any layers, as those that are not INT8 are called."""

    def bypassed(self) -> list[Module]:
        return [part for part in self.module if self.context.host.is_int8(part) or not hasattr(part, "in_features")]

    def why_unfit(self) -> str | None:
        scaled = any(getattr(layer, "scale_weight", None) is not None for layer in self.module)
        return "it is kept in scaled FP8, where the wrapper's result depends on the input's size" if scaled else None
