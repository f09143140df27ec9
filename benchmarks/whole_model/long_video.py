"""H3 with ten times the tokens: is the block still right, and does memory grow linearly?

The stock block would need most of an 80 GB card, and its kernels' offsets may overflow at this size. So the reference
runs the host's layers on slices, and attends exactly for a sample of tokens, the last one among them.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from harness.compare import relative_error
from harness.measure import metered

from ..inputs import checked_rows
from ..report import Figures
from .bench import Bench
from .probes import BlockUpdate, watch
from .stacks import Stack
from .standard import UPDATE_LIMIT
from .workloads import Workload

SLICE = 16384


def compare(bench: Bench, workload: Workload) -> None:
    width, height, frames = workload.size
    usual = replace(workload, blocks=1)
    long = replace(usual, size=(width, height, 10 * frames))
    expected, tokens = _exact_update(bench, long)

    def row(name: str, stack: Stack) -> Figures:
        model, forwards = metered(bench.patched(usual, stack))
        counts = []
        bench.sample(usual, watch(model, lambda _, args, __: counts.append(len(args[0]))), steps=2)
        update = BlockUpdate()
        finite = bench.sample(long, update.watching(model), steps=1).isfinite().all().item()
        error = relative_error(update.rows, expected)
        return {
            **bench.cost(name, forwards[-1:], blocks=1),
            "token_growth": tokens / counts[0],
            "memory_growth": forwards[-1].peak_mib / forwards[1].peak_mib,
            "update_error": error,
            "right": finite and error <= UPDATE_LIMIT,
        }

    bench.each_stack("h3", ("thyme",), row)


def _exact_update(bench: Bench, workload: Workload) -> tuple[Tensor, int]:
    model = bench.checkpoints.get(workload, "bf16").clone()
    found = []

    def forward(block: Module, x: Tensor, *args: Any, **_: Any) -> Tensor:
        found.append((_sampled_block(block, x, *args), len(x)))
        return x

    block = model.get_model_object("diffusion_model.blocks.0")
    model.add_object_patch("diffusion_model.blocks.0.forward", functools.partial(forward, block))
    bench.sample(workload, model, steps=1)
    return found[0]


def _sampled_block(
    block: Module, x: Tensor, time: Tensor, segments: list[tuple[int, int, int]], rope: Tensor
) -> Tensor:
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = block.adaln_proj(time)
    modulation = torch.cat([torch.full((stop - start,), row, device=x.device) for start, stop, row in segments])

    def project(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        row = modulation[tokens]
        normed = block.norm1(x[tokens]) * (1 + scale[row]) + shift[row]
        q, k, v = block.attn.qkv_proj(normed).unflatten(-1, (3, block.attn.heads, -1)).unbind(1)
        return _rotate(block.attn.q_norm(q), rope[0, tokens]), _rotate(block.attn.k_norm(k), rope[0, tokens]), v.clone()

    slices = [project(tokens)[1:] for tokens in torch.arange(len(x), device=x.device).split(SLICE)]
    sampled = checked_rows(len(x))
    heads = []
    for head, q in enumerate(project(sampled)[0].float().unbind(1)):
        k, v = (torch.cat([kv[part][:, head] for kv in slices]).float() for part in range(2))
        heads.append((q @ k.T * q.shape[-1] ** -0.5).softmax(-1) @ v)
    row = modulation[sampled]
    stream = x[sampled] + gate[row] * block.attn.out_proj(torch.cat(heads, dim=-1).to(x.dtype))
    stream = stream + mlp_gate[row] * block.mlp(block.norm2(stream) * (1 + mlp_scale[row]) + mlp_shift[row])
    return stream.float() - x[sampled].float()


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Split-half RoPE of [tokens, heads, dim] by matrices [tokens, 1, pairs, 2, 2]; later channels pass through."""
    pairs = rope.shape[-3]
    halves = x[..., : 2 * pairs].unflatten(-1, (2, pairs)).mT.float()
    turned = (rope.float() * halves.unsqueeze(-2)).sum(-1).mT.flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], dim=-1)
