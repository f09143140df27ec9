"""Every kernel variant that the models, their VAEs and the public functions can reach, for compiling without a GPU."""

from itertools import product

import torch

from . import attention, convolution, linear, requantize, sparse
from .attention.backend import KEY_BIAS, PRECISIONS
from .attention.blocks import HEAD_DIMS
from .backend import HALF_DTYPES, Call
from .jit import Variant
from .linear.operands import GROUP

ARCHS = (80, 86, 89, 90, 120)


def variants(arch: int) -> list[Variant]:
    """Those that the trials check."""
    device, specs = torch.device("cpu"), []
    for dtype in HALF_DTYPES:
        specs.append(linear.dispatcher.spec_for(Call(device, dtype, GROUP)))
        calls = (convolution.call_of(device, dtype, 96, 96, fast) for fast in (False, True))
        specs += map(convolution.dispatcher.spec_for, calls)
        for dim, precision in product(HEAD_DIMS, PRECISIONS):
            call = attention.call_of(device, dtype, dim, precision)
            specs += [attention.dispatcher.spec_for(call), sparse.dispatcher.spec_for(call)]
            specs.append(attention.dispatcher.spec_for(attention.call_of(device, dtype, dim, precision, (KEY_BIAS,))))
    specs.append(requantize.dispatcher.spec_for(requantize.call_of(device)))
    return list(dict.fromkeys(variant for spec in specs for variant in spec.variants(arch)))
