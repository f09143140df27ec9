"""Checks that the fused block still computes what the installed wrapper's does, on a tiny one, unquantised."""

import logging

import torch
from torch import nn

from ...kernels.attention.entry import rope_table
from ..family import Noise
from ..probe import TOLERANCE, seeded_noise, unquantized
from ..run import Run
from ..settings import Module
from .block import CROSS_KINDS, FusedBlock, plain_class
from .self_attention import host_attention

_TOKENS, _WIDTH, _HEADS = 23, 256, 2


@torch.no_grad()
def agrees(block: Module, run: Run) -> bool:
    noise = seeded_noise()
    x, angles = noise(1, _TOKENS, _WIDTH), noise(1, _TOKENS, 1, _WIDTH // _HEADS // 2)
    call = {
        "e": noise(1, 6, _WIDTH) / 2,
        "freqs": rope_table(angles),
        "context": noise(1, 9, _WIDTH),
        "clip_embed": noise(1, 4, _WIDTH),
    }
    try:
        with torch.device("meta"):
            kind = CROSS_KINDS[type(block.cross_attn).__name__]
            specimen = plain_class(type(block))(kind, *[_WIDTH] * 4, _HEADS, cross_attn_norm=True)
        _fill(specimen, noise)
        expected = specimen(x.clone(), seq_lens=None, grid_sizes=None, current_step=0, **call)[0]
        result = FusedBlock(specimen, unquantized(run, host_attention(specimen.self_attn)))(x.clone(), call)
    except (TypeError, AttributeError, KeyError, ValueError, RuntimeError):
        logging.getLogger("thyme").debug("Thyme cannot compare its block with WanVideoWrapper's", exc_info=True)
        return False
    return bool((result - expected).norm() <= TOLERANCE * (expected - x).norm())


def _fill(specimen: Module, noise: Noise) -> None:
    for module in specimen.modules():
        for name, like in list(module.named_parameters(recurse=False)):
            # Every matrix is square, whatever shape the wrapper declares for it.
            values = noise(_WIDTH, _WIDTH) * _WIDTH**-0.5 if like.ndim == 2 else noise(*like.shape) / 2
            setattr(module, name, nn.Parameter(values + (name == "weight" and like.ndim == 1), requires_grad=False))
