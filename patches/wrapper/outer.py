"""The wrapper's embedding, with no transposing copy, and its head, a chunk of tokens at a time."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..chunks import OUTER_ROWS, split
from ..embedding import embed, only_cuts_patches
from ..settings import Module


def patch_outer(network: Module) -> None:
    embedding = network.original_patch_embedding
    if type(embedding).__name__ == "Conv3d" and only_cuts_patches(embedding):
        embedding.forward = lambda latent: embed(latent, embedding.weight, embedding.bias)
    if type(network.head).__name__ == "Head":
        network.head.forward = functools.partial(_head_in_slices, network.head)


def _head_in_slices(head: Module, x: Tensor, e: Tensor, **options: Any) -> Tensor:
    """Whole, its float32 norm would take more memory than a fused block."""
    theirs = functools.partial(type(head).forward, head, **options)
    if options.get("tr_num"):  # a range of tokens has a timestep of its own
        return theirs(x, e)
    parts = split(x.shape[1], OUTER_ROWS)
    return torch.cat([theirs(x[:, part], e if e.ndim == 2 else e[:, part]) for part in parts], 1)
