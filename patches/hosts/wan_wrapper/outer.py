"""The wrapper's embedding, with no transposing copy, and its head, with no float32 copy of the whole residual."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...blocks.chunks import OUTER_ROWS, split
from ...models.replacement import Replacement
from ...models.wan import outer


class EmbeddingForward(outer.EmbeddingForward):
    narrows = False  # the wrapper computes it in the type that it keeps


class HeadForward(Replacement):
    reimplements = True

    def why_unfit(self) -> str | None:
        return None if type(self.module).__name__ == "Head" else "Thyme does not know this kind of head"

    def forward(self, x: Tensor, e: Tensor, **options: Any) -> Tensor:
        head = self.module
        if options.get("tr_num"):  # a range of tokens has a timestep of its own
            return self.host(x, e, **options)
        if e.shape[:-1] == (1,):  # one timestep's modulation can be the norm's own weight and bias
            shift, scale = (row.flatten().to(x.dtype) for row in head.get_mod(e))
            return head.head(F.layer_norm(x, x.shape[-1:], 1 + scale, shift, head.norm.eps))
        parts = split(x.shape[1], OUTER_ROWS)
        return torch.cat([self.host(x[:, part], e if e.ndim == 2 else e[:, part], **options) for part in parts], 1)
