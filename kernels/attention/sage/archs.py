"""Which of SageAttention 2's main loops each arch runs, and the layout that it reads."""

from typing import NamedTuple

import torch

from ...jit import KernelError
from . import installed


class Loop(NamedTuple):
    extension: str
    kernel: str
    query_group: int  # queries that share a scale
    query_block: int  # Q's scales are padded to a multiple of this many queries
    key_block: int  # keys that share a scale; FP8 V is padded to a multiple of this too
    fp8_peak: float | None  # V's largest FP8 code; None where V is FP16
    least_cuda: tuple[int, int]  # built with an older one, the kernel traps


LOOPS = {
    "fp16": Loop("_qattn_sm80", "qk_int8_sv_f16_accum_f32_attn", 32, 128, 64, None, (11, 0)),
    # A tile's 64 products of P, at most 448, and V must fit an FP16 sum.
    "fp8-short-sum": Loop(
        "_qattn_sm89", "qk_int8_sv_f8_accum_f16_fuse_v_scale_attn_inst_buf", 32, 128, 64, 2.25, (12, 8)
    ),
    "fp8": Loop("_qattn_sm89", "qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf", 32, 128, 64, 448.0, (12, 4)),
    "hopper": Loop("_qattn_sm90", "qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf", 16, 64, 128, 448.0, (12, 3)),
}

# Fastest first. "fp16" gives NaN on sm120.
LOOPS_BY_ARCH = {
    80: ("fp16",),
    86: ("fp16",),
    87: ("fp16",),
    89: ("fp8-short-sum", "fp8", "fp16"),
    90: ("hopper",),
    100: ("fp8-short-sum", "fp8"),
    120: ("fp8-short-sum", "fp8"),
    121: ("fp8-short-sum", "fp8"),
}


def usable_loop(arch: int) -> str:
    """The first of the arch's loops that the installed build has, or KernelError."""
    cuda = tuple(map(int, (torch.version.cuda or "0.0").split(".")))
    causes = []
    for name in LOOPS_BY_ARCH[arch]:
        loop = LOOPS[name]
        if cuda < loop.least_cuda:
            causes.append(f"its kernel needs a PyTorch built for CUDA {'.'.join(map(str, loop.least_cuda))} or later")
            continue
        try:
            installed.kernel(loop.extension, loop.kernel)
        except KernelError as error:
            causes.append(str(error))
        else:
            return name
    raise KernelError(causes[-1])
