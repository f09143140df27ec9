"""The wrapper's MLP, with its wide activations existing a chunk at a time."""

import functools

import torch
from torch import Tensor, nn

from ....kernels.notices import notice
from ...blocks import waves
from ...blocks.chunks import ChunkPlanner
from ...blocks.context import BlockContext
from ...blocks.mlp import Mlp
from ...replacement import MlpForward
from ...settings import Module
from .layer import Int8Layer


def chunk_mlp(mlp: Module, run: BlockContext) -> None:
    if not is_plain(mlp):
        notice(f"{type(mlp).__name__} runs WanVideoWrapper's own forward: Thyme does not know this kind of MLP")
    elif isinstance(mlp[0], Int8Layer) and isinstance(mlp[2], Int8Layer):
        mlp.forward = functools.partial(_fused, MlpForward(streamed(mlp, run)))
    elif any(getattr(layer, "scale_weight", None) is not None for layer in mlp):
        notice("an MLP kept in scaled FP8 is not chunked: WanVideoWrapper's result for it depends on the input's size")
    else:
        mlp.forward = functools.partial(_in_slices, mlp, run.budget)


def is_plain(mlp: Module) -> bool:
    return type(mlp) is nn.Sequential and len(mlp) == 3 and getattr(mlp[1], "approximate", None) == "tanh"


def streamed(mlp: Module, run: BlockContext) -> Mlp:
    return Mlp(mlp, mlp[0], "gelu_tanh", mlp[2], run)


def _fused(mlp: MlpForward, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return mlp.forward(x.to(mlp.run.dtype))


def _in_slices(mlp: Module, budget: ChunkPlanner, x: Tensor) -> Tensor:
    row_bytes = 2 * len(x) * mlp[0].out_features * x.element_size()
    parts = budget.chunks(x[0], row_bytes, (waves.of_linear(mlp[0]), waves.of_linear(mlp[2])))
    return torch.cat([nn.Sequential.forward(mlp, x[:, part]) for part in parts], dim=1)
