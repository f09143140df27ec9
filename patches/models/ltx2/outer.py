"""LTX's timesteps and video head. The host's own code runs, on fewer tokens at a time."""

from typing import Any

import torch
from comfy.ldm.lightricks import model as host
from comfy.ldm.lightricks.av_model import CompressedTimestep
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...blocks.chunks import OUTER_ROWS, split
from ...settings import Module
from ..replacement import Replacement


class OuterForward(Replacement):
    def bypassed(self) -> list[Module]:
        return []

    def why_unfit(self) -> str | None:
        return None if set(self.module.patchifier.patch_size) == {1} else "a token is more than one latent pixel"


class TimestepForward(OuterForward):
    """With an image or a guide, the host embeds each token's timestep to keep a frame's first. It gets only those."""

    method = "_prepare_timestep"

    def forward(self, x: Tensor, batch_size: int, hidden_dtype: torch.dtype, **call: Any) -> Any:
        *shape, height, width = call["orig_shape"]
        area, present = height * width, call.get("grid_mask")
        if call.get("has_spatial_mask") or call.get("a_timestep") is None or x.shape[1:2] != (shape[2] * area,):
            return self.host(x, batch_size, hidden_dtype, **call)
        frames = {"orig_shape": [*shape, 1, 1], "grid_mask": None if present is None else present[::area]}
        embedded = self.host(x[:, ::area], batch_size, hidden_dtype, **call | frames)
        for each in tree_leaves(embedded):
            if isinstance(each, CompressedTimestep):
                each.patches_per_frame = area
        return embedded


class HeadForward(OuterForward):
    """Each slice is a video of one row."""

    method, owner = "_process_output", host.LTXVModel

    def forward(self, x: Tensor, embedded_timestep: Tensor, keyframe_idxs: Tensor | None, **call: Any) -> Tensor:
        parts, shape = split(x.shape[1], max(OUTER_ROWS // len(x), 1)), call["orig_shape"]
        if len(parts) == 1:
            return self.host(x, embedded_timestep, keyframe_idxs, **call)
        slices = []
        for part in parts:
            timestep = embedded_timestep[:, part] if embedded_timestep.shape[1] > 1 else embedded_timestep
            row = {"orig_shape": [*shape[:2], 1, 1, part.stop - part.start]}
            slices.append(self.host(x[:, part], timestep, None, **call | row).flatten(2))
        out = torch.cat(slices, 2)
        if (present := call.get("grid_mask")) is not None:  # a guide of lower resolution leaves gaps
            out, tokens = out.new_zeros(*out.shape[:2], len(present)), out
            out[:, :, present] = tokens
        return out.view(shape)
