"""The wrapper's head, a chunk of tokens at a time: its float32 norm would take more memory than a fused block."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..chunks import OUTER_ROWS, split
from ..settings import Module


def chunk_head(head: Module) -> None:
    if type(head).__name__ == "Head":
        head.forward = functools.partial(_in_slices, head)


def _in_slices(head: Module, x: Tensor, e: Tensor, **options: Any) -> Tensor:
    theirs = functools.partial(type(head).forward, head, **options)
    if options.get("tr_num"):  # a range of tokens has a timestep of its own
        return theirs(x, e)
    parts = split(x.shape[1], OUTER_ROWS)
    return torch.cat([theirs(x[:, part], e if e.ndim == 2 else e[:, part]) for part in parts], 1)
