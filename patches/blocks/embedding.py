"""A convolution over patches that do not overlap, done as the matrix product that it is."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..settings import Module
from .chunks import OUTER_ROWS, split


def only_cuts_patches(conv: Module) -> bool:
    return conv.stride == conv.kernel_size and (conv.padding, conv.dilation, conv.groups) == ((0, 0, 0), (1, 1, 1), 1)


def embed(latent: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """Its channels lie last, so that a host's transpose yields a stream, where a convolution's would need a copy."""
    patches = latent
    for axis, size in enumerate(weight.shape[2:], 2):
        patches = patches.unfold(axis, size, size)
    patches = patches.movedim(1, 4)
    rows, matrix = patches.flatten(4).flatten(0, 3), weight.flatten(1)
    if dtype is None:
        out = F.linear(rows, matrix, bias)
    else:  # a chunk at a time, as the whole in float32 would be the forward's largest tensor
        out = rows.new_empty(len(rows), len(weight), dtype=dtype)
        for part in split(len(rows), OUTER_ROWS):
            out[part] = F.linear(rows[part], matrix, bias)
    return out.unflatten(0, patches.shape[:4]).movedim(4, 1)
