"""Checks that our block and head still compute what the installed wrapper's do, on tiny ones, unquantised."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ....kernels.attention.norm_rope import rope_table
from ...blocks.context import BlockContext
from ...models.family import Noise
from ...settings import Module
from ..parity import attempt, is_close, unquantized
from .block import CROSS_KINDS, FusedBlock, plain_class
from .self_attention import host_attention

_TOKENS, _WIDTH, _HEADS = 23, 256, 2


def agrees(block: Module, run: BlockContext) -> bool:
    def compare(noise: Noise) -> bool:
        x, angles = noise(1, _TOKENS, _WIDTH), noise(1, _TOKENS, 1, _WIDTH // _HEADS // 2)
        call = {
            "e": noise(1, 6, _WIDTH) / 2,
            "freqs": rope_table(angles),
            "context": noise(1, 9, _WIDTH),
            "clip_embed": noise(1, 4, _WIDTH),
        }
        kind = CROSS_KINDS[type(block.cross_attn).__name__]
        specimen = _specimen(noise, plain_class(type(block)), kind, *[_WIDTH] * 4, _HEADS, cross_attn_norm=True)
        expected = specimen(x.clone(), seq_lens=None, grid_sizes=None, current_step=0, **call)[0]
        found = FusedBlock(specimen, unquantized(run, host_attention(specimen.self_attn)))(x.clone(), call)
        return is_close(found, expected, x)

    return bool(attempt(compare))


def head_agrees(kind: type, forward: Callable[..., Tensor]) -> bool:
    def compare(noise: Noise) -> bool:
        specimen = _specimen(noise, kind, _WIDTH, _WIDTH // 4, (1, 2, 2))
        x, e = noise(1, _TOKENS, _WIDTH), noise(1, _WIDTH)
        return is_close(forward(specimen, x, e), specimen(x, e), x)

    return bool(attempt(compare))


def _specimen(noise: Noise, kind: type, *args: object, **kwargs: object) -> Module:
    with torch.device("meta"):
        specimen = kind(*args, **kwargs)
    for module in specimen.modules():
        for name, like in list(module.named_parameters(recurse=False)):
            # Every matrix is square, whatever shape the wrapper declares for it.
            values = noise(_WIDTH, _WIDTH) * _WIDTH**-0.5 if like.ndim == 2 else noise(*like.shape) / 2
            setattr(module, name, nn.Parameter(values + (name == "weight" and like.ndim == 1), requires_grad=False))
    return specimen
