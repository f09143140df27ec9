"""The wrapper's embedding, with no transposing copy, and its head, with no float32 copy of the whole stream."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....kernels.notices import notice
from ...blocks.chunks import OUTER_ROWS, split
from ...blocks.embedding import embed, only_cuts_patches
from ...settings import Module
from . import parity as probe


def patch_outer(network: Module) -> None:
    embedding, head = network.original_patch_embedding, network.head
    if type(embedding).__name__ == "Conv3d" and only_cuts_patches(embedding):
        embedding._conv_forward = embed
    else:
        notice(f"{type(embedding).__name__} runs WanVideoWrapper's own forward: Thyme does not know this embedding")
    if type(head).__name__ == "Head" and probe.head_agrees(type(head), _head):
        head.forward = functools.partial(_head, head)
    else:
        notice(f"{type(head).__name__} runs WanVideoWrapper's own forward: Thyme does not know this kind of head")


def _head(head: Module, x: Tensor, e: Tensor, **options: Any) -> Tensor:
    theirs = functools.partial(type(head).forward, head, **options)
    if options.get("tr_num"):  # a range of tokens has a timestep of its own
        return theirs(x, e)
    if e.shape[:-1] == (1,):  # one timestep's modulation can be the norm's own weight and bias
        shift, scale = (row.flatten().to(x.dtype) for row in head.get_mod(e))
        return head.head(F.layer_norm(x, x.shape[-1:], 1 + scale, shift, head.norm.eps))
    parts = split(x.shape[1], OUTER_ROWS)
    return torch.cat([theirs(x[:, part], e if e.ndim == 2 else e[:, part]) for part in parts], 1)
