"""Every kernel variant that Wan, MiniMax H3 and the public functions can reach, for compiling ahead of a GPU."""

from itertools import product

from .attention import entry_kernel, statistics, tiles
from .attention.blocks import HEAD_DIMS
from .attention.thyme import values_variant
from .dispatch import HALF_DTYPES
from .jit import Variant
from .linear import gemm, quantize

ARCHS = (80, 86, 89, 90, 120)
_QUANTIZER_INPUTS = ((None, None), ("gelu_tanh", None), ("swiglu", None), (None, "layer"), (None, "rms"))
_RESIDUALS = ((False, False), (True, False), (True, True))  # a residual, and a gate
_SAGE_GROUPS = {True: (16, 128), False: (32, 64)}  # tokens that share a scale in Q and in K, on Hopper and elsewhere
# Head size, norm, RoPE pairs, split-half, float32 table.
_ENTRIES = (
    *((dim, entry_kernel.NO_NORM, 0, False, False) for dim in HEAD_DIMS),
    (128, entry_kernel.EACH_HEAD, 48, True, False),  # MiniMax H3
    (128, entry_kernel.ALL_HEADS, 64, False, True),  # Wan
    (128, entry_kernel.ALL_HEADS, 0, False, False),  # Wan's cross-attention
)


def variants(arch: int) -> list[Variant]:
    families = (True, False) if arch == 90 else (False,)
    found = []
    for dtype in HALF_DTYPES:
        found += [quantize.variant(dtype, activation, norm) for activation, norm in _QUANTIZER_INPUTS]
        for hopper, low_rank, added in product(families, (False, True), _RESIDUALS):
            found.append(gemm.variant(hopper, dtype, low_rank, *added))
        found += [entry_kernel.mean_square_variant(dtype, 128), *(statistics.variant(dtype, dim) for dim in HEAD_DIMS)]
        for dim, hopper, fp8 in product(HEAD_DIMS, families, (False, True)):
            if hopper or not fp8:
                found += [tiles.variant(hopper, dtype, dim, fp8), values_variant(dtype, dim, fp8)]
        for dim, norm, *rope in _ENTRIES:
            targets = (
                entry_kernel.QUERIES,
                entry_kernel.KEYS,
                entry_kernel.MEND,
                *((entry_kernel.PLAIN,) if norm else ()),
            )
            found += [entry_kernel.variant(dtype, dim, target, norm, *rope) for target in targets]
            found += [
                entry_kernel.variant(dtype, dim, entry_kernel.SAGE, norm, *rope, tokens=tokens)
                for tokens in _SAGE_GROUPS[arch == 90]
            ]
    return list(dict.fromkeys(found))
