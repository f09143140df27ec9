"""The wrapper's MLP, with its wide activations existing a chunk at a time."""

import functools

import torch
from torch import Tensor, nn

from ...kernels import linear
from ...kernels.linear.operands import Rows
from ...kernels.notices import notice
from ..chunks import Budget
from ..settings import Module
from .layer import Int8Layer


def chunk_mlp(mlp: Module, budget: Budget) -> None:
    if not _is_plain(mlp):
        notice(f"{type(mlp).__name__} runs WanVideoWrapper's own forward: Thyme does not know this kind of MLP")
    elif isinstance(mlp[0], Int8Layer) and isinstance(mlp[2], Int8Layer):
        mlp.forward = functools.partial(_fused, mlp, budget)
    elif any(getattr(layer, "scale_weight", None) is not None for layer in mlp):
        notice("an MLP kept in scaled FP8 is not chunked: WanVideoWrapper's result for it depends on the input's size")
    else:
        mlp.forward = functools.partial(_in_slices, mlp, budget)


def _is_plain(mlp: Module) -> bool:
    return type(mlp) is nn.Sequential and len(mlp) == 3 and getattr(mlp[1], "approximate", None) == "tanh"


def _fused(mlp: Module, budget: Budget, x: Tensor) -> Tensor:
    first, _, last = mlp
    source = x.reshape(-1, x.shape[-1]).to(first.compute_dtype)
    target = source.new_empty(len(source), last.out_features)
    row_bytes = first.in_features + first.out_features * (source.element_size() + 1)
    with torch.autocast(x.device.type, enabled=False):
        up, down = first.operand(x.device), last.operand(x.device)
        for part in budget.chunks(source, row_bytes):
            wide = linear.apply(Rows(source[part]), up, backend=first.backend)
            linear.apply(Rows(wide, "gelu_tanh"), down, out=target[part], backend=last.backend)
            del wide  # before the next chunk's is made
    return target.view(*x.shape[:-1], last.out_features)


def _in_slices(mlp: Module, budget: Budget, x: Tensor) -> Tensor:
    parts = budget.chunks(x[0], 2 * len(x) * mlp[0].out_features * x.element_size())
    return torch.cat([nn.Sequential.forward(mlp, x[:, part]) for part in parts], dim=1)
