"""`fast` proves itself on the user's own clip, as no trained VAE could be tried beforehand."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product

from torch import Tensor

from .context import VaeContext

LEAST_PSNR = 40.0  # dB
_PIECE_PIXELS, _PIECE_FRAMES = 256, 3  # a side, and latent frames


def psnr_of_fast(
    context: VaeContext, decode: Callable[[VaeContext, Tensor], Tensor], latent: Tensor, stride: int, calibrates: bool
) -> float:
    """`decode` gives pixels from 0 to 1. Any steps that it `calibrates` are left in the context.

    They come from the flattest piece and the second busiest. The proof is on the busiest, which they have not seen.
    """
    pieces = _pieces(latent, _PIECE_PIXELS // stride)
    accurate = replace(context, fast=False, loaded={})
    for piece in pieces[:-1][:: max(len(pieces) - 2, 1)] or pieces if calibrates else ():
        decode(replace(accurate, calibrating=True), piece)
    error = (decode(replace(context, loaded={}), pieces[-1]) - decode(accurate, pieces[-1])).square().mean().item()
    return -10 * math.log10(max(error, 1e-12))


def _pieces(latent: Tensor, side: int) -> list[Tensor]:
    """From the corners, edges and middle of the clip, the flattest first."""
    cuts = [
        [slice(start, start + size) for start in sorted({max(whole - size, 0) * half // 2 for half in range(3)})]
        for whole, size in zip(latent.shape[2:], (_PIECE_FRAMES, side, side), strict=True)
    ]
    pieces = [latent[:1, :, frames, rows, columns] for frames, rows, columns in product(*cuts)]
    return sorted(pieces, key=lambda piece: piece.float().var((2, 3, 4), correction=0).mean().item())
