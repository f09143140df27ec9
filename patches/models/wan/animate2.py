"""Wan Animate 2. A pose video goes through each block first, and each frame then also attends to its pose's keys."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....kernels.attention.norm_rope import rope_table
from ...blocks.context import BlockContext
from ...blocks.self_attention import Segment, segments_of_batch
from ...blocks.sequence import QueryRange
from ...blocks.sublayer import of_item
from ...settings import Module, Options
from ..family import Noise
from ..replacement import Replacement
from .block import BlockForward

BLOCK_NAME = "WanAnimate2Block"  # ComfyUI 0.30 lacks the class


# By network, its last block's pose K and V.
_last_keys: "weakref.WeakKeyDictionary[Module, list[weakref.ref[Tensor]]]" = weakref.WeakKeyDictionary()


class Animate2Forward(BlockForward):
    def __init__(self, network: Module, block: Module, context: BlockContext) -> None:
        super().__init__(block, context, True)
        self.last_keys = _last_keys.setdefault(network, [])

    def _room_for_keys(self, x: Tensor, options: Options | None) -> tuple[Tensor, Tensor]:
        """The host's loop still holds the last block's, but is done with them."""
        shape = (*x.shape[:2], self.body.attention.heads, self.body.attention.head_size)
        if torch.compiler.is_compiling() or not self._owns_input(options or {}):
            return x.new_empty(shape), x.new_empty(shape)
        held = [each for ref in self.last_keys if (each := ref()) is not None]
        fit = [each for each in held if (each.shape, each.device, each.dtype) == (shape, x.device, x.dtype)]
        k, v = fit + [x.new_empty(shape) for _ in range(2 - len(fit))]
        self.last_keys[:] = weakref.ref(k), weakref.ref(v)
        return k, v


class PoseForward(Animate2Forward):
    method = "forward_pose"

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int | None = 257,
        transformer_options: Options | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        kept = self._room_for_keys(x, transformer_options)
        attend = partial(self.body.attention.stream, kept=kept)
        return self.run(x, e, freqs, context, context_img_len, transformer_options, attend), *kept


class CachedPoseForward(Animate2Forward):
    method = "kv_from_input"

    def forward(  # type: ignore[override]
        self, x: Tensor, e: Tensor, freqs: Tensor, transformer_options: Options | None = None
    ) -> tuple[Tensor, Tensor]:
        kept = self._room_for_keys(x, transformer_options)
        sublayers = self.body.halves(e if e.ndim == 4 else e[:, None], x)(x, x, 0)
        self.body.attention.keys_and_values(segments_of_batch(sublayers, freqs), *kept)
        return kept


class VideoForward(Animate2Forward):
    method = "forward_gen"

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        k_pose: Tensor | None,
        v_pose: Tensor | None,
        f_gen: int,
        hw: int,
        buffers: Any,
        ref_strength: float = 1.0,
        context_img_len: int | None = 257,
        transformer_options: Options | None = None,
    ) -> Tensor:
        """The first of `f_gen` frames of `hw` tokens is the reference image, and has no pose."""
        gains = None
        if ref_strength != 1:
            gains = x.new_ones(x.shape[1], 1, 1)
            gains[:hw] = ref_strength

        def ranges(item: int) -> tuple[QueryRange, ...]:
            if k_pose is None or v_pose is None:
                return ()
            poses = zip(*(of_item(each, item)[None].split(hw, 1) for each in (k_pose, v_pose)), strict=True)
            return tuple(
                QueryRange(slice(at * hw, (at + 1) * hw), None, pose) for at, pose in enumerate((None, *poses))
            )

        def attend(batch: list[list[Segment]]) -> None:
            own = ([each._replace(ranges=ranges(item), value_gains=gains)] for item, (each,) in enumerate(batch))
            self.body.attention.stream(list(own))

        return self.run(x, e, freqs, context, context_img_len, transformer_options, attend)


def forwards(network: Module, block: Module, context: BlockContext) -> list[Replacement]:
    return [kind(network, block, context) for kind in (PoseForward, CachedPoseForward, VideoForward)]


def tiny_arguments(noise: Noise, width: int) -> dict[str, Any]:
    frames, area, heads = 3, 8, width // 128
    tokens = frames * area
    return {
        "x": noise(1, tokens, width),
        "freqs": rope_table(noise(1, tokens, 1, 64)),
        "k_pose": noise(1, tokens - area, heads, 128),
        "v_pose": noise(1, tokens - area, heads, 128),
        "f_gen": frames,
        "hw": area,
        "buffers": (*torch.empty(2, 1, tokens + area, heads, 128), torch.empty(1, tokens, width)),
        "ref_strength": 3.0,
    }
