"""Argument checks, so that a mistake is named before anything is launched."""

import torch
from torch import Tensor

from ..tensors import check_choice, check_device, check_floating

LAYOUTS = ("NHD", "HND")


def to_nhd(layout: str, **tensors: Tensor) -> list[Tensor]:
    check_choice("layout", layout, LAYOUTS)
    for argument, x in tensors.items():
        check_floating(argument, x)
        if x.ndim != 4:
            raise ValueError(f"{argument} must have 4 dimensions ({layout} with a batch first), not {list(x.shape)}")
    return [x if layout == "NHD" else x.transpose(1, 2) for x in tensors.values()]


def check_like(argument: str, x: Tensor, batch: int, dim: int, dtype: torch.dtype, device: torch.device) -> None:
    check_device(device, **{argument: x})
    for what, found, expected in (
        ("dtype", x.dtype, dtype),
        ("batch", x.shape[0], batch),
        ("head size", x.shape[3], dim),
    ):
        if found != expected:
            raise ValueError(f"{argument}'s {what} is {found}, but the keys' is {expected}")


def check_keys_and_values(k: Tensor, v: Tensor) -> None:
    check_like("v", v, k.shape[0], k.shape[3], k.dtype, k.device)
    if v.shape != k.shape:
        raise ValueError(f"v has {v.shape[1]} tokens of {v.shape[2]} heads, but k has {k.shape[1]} of {k.shape[2]}")
    if 0 in k.shape[2:]:
        raise ValueError(f"k must have at least one head and one channel, not {k.shape[2]} and {k.shape[3]}")


def check_query_heads(q: Tensor, key_heads: int) -> None:
    if q.shape[2] % key_heads:
        raise ValueError(f"q has {q.shape[2]} heads, which is no multiple of the keys' {key_heads}")


def broadcasts(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    sizes = zip(reversed(mask.shape), (k.shape[1], q.shape[1], q.shape[2], q.shape[0]), strict=False)
    return mask.ndim <= 4 and all(found in (1, expected) for found, expected in sizes)


def check_mask(mask: Tensor, q: Tensor, k: Tensor) -> None:
    check_device(q.device, mask=mask)
    if mask.dtype != torch.bool:
        check_floating("mask", mask)
    if not broadcasts(mask, q, k):
        scores = [q.shape[0], q.shape[2], q.shape[1], k.shape[1]]
        raise ValueError(f"mask {list(mask.shape)} does not broadcast to [batch, heads, queries, keys] = {scores}")
