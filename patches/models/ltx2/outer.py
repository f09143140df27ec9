"""LTX's video head in chunks. The host's own code runs on each slice, as if that were a video of one row."""

from typing import Any

import torch
from comfy.ldm.lightricks import model as host
from torch import Tensor

from ...blocks.chunks import OUTER_ROWS, split
from ...settings import Module
from ..replacement import Replacement


class HeadForward(Replacement):
    method, owner = "_process_output", host.LTXVModel

    def bypassed(self) -> list[Module]:
        return []

    def why_unfit(self) -> str | None:
        return None if set(self.module.patchifier.patch_size) == {1} else "a token is more than one latent pixel"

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
