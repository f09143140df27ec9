"""Runs every kernel once on awkward sizes, for a checker to watch.

    export PYTORCH_CUDA_ALLOC_CONF=backend:native PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --tool memcheck --target-processes application-only python -m benchmarks.sanitize

Without torch's cache each tensor is an allocation of its own, so a step past its end is seen.
"""

from itertools import product

import torch

from comfy_thyme.kernels import attend_sparse, attention, convolution, linear, prepare_kv, quantize_weight, requantize
from comfy_thyme.kernels.attention import norm_rope_kernel
from comfy_thyme.kernels.attention.norm_rope import NormRope
from comfy_thyme.kernels.backend import Call
from comfy_thyme.kernels.convolution.backend import FAST
from comfy_thyme.kernels.linear.operands import Int8Weight, Modulation, Residual, Rows
from harness.measure import DEVICE

from .bench_requantize import operands
from .inputs import gaussian

BACKENDS = ("thyme", "thyme-mma", "thyme-mma-small")


def linears(dtype: torch.dtype) -> None:
    x, table = gaussian(131, 768, dtype=dtype), gaussian(2, 768, dtype=dtype)
    index = (torch.arange(131, device=x.device) % 2).int()
    dense, stream = gaussian(264, 768, dtype=dtype), gaussian(131, 264, dtype=dtype)
    plain = Int8Weight(*quantize_weight(dense))
    full = Int8Weight(plain.codes, plain.scales, stream[0].clone(), linear.low_rank(dense[:4], dense[:, :4]))
    residual = Residual(stream, gaussian(2, 264, dtype=dtype), index)
    joined = plain.beside(linear.side_branch(dense[:192], torch.block_diag(dense[:256, :64], dense[:8, :128])))
    for backend in BACKENDS:
        linear.apply(Rows(x), joined, residual=residual, out=stream, backend=backend)
        linear.apply(Rows(x, "gelu_tanh"), plain, backend=backend)
        linear.dispatcher.backends[backend].error_and_product(Rows(x), plain)
        linear.apply(Rows(x.repeat(1, 2), "swiglu"), plain, backend=backend)
        for norm in ("layer", "rms"):
            rows = Rows(x, modulation=Modulation(norm, 1e-6, table, table, index))
            linear.apply(rows, full, residual=residual, out=stream, backend=backend)


def requantizings() -> None:
    for form, width in product((*requantize.FORMATS, "W4A8", "merge"), (256, 2304)):
        method, arguments, _ = operands(form, 7, width)
        getattr(requantize.dispatcher.backends["thyme"], method)(*arguments)


def attentions(dtype: torch.dtype) -> None:
    for backend, precision, dim in product(BACKENDS, ("fast", "accurate"), (64, 128)):
        q, k, v = (gaussian(1, *size, dim, dtype=dtype) for size in ((200, 2), (1159, 1), (1159, 1)))
        k[:, [7, -1]] *= 100
        v[:, 300:400] *= 50
        attention.attend(q, k, v, precision=precision, backend=backend)
        attention.attend(q, k, v, mask=gaussian(1, 1, 1, 1159, dtype=dtype), backend=backend)
        kv = prepare_kv(k[:, :33].clone(), v[:, :33].clone(), precision=precision, backend=backend)
        kv.write(k[:, :150].clone(), v[:, :150].clone(), 20)
        attention.attend_prepared(gaussian(1, 129, 70, dim, dtype=dtype), kv)  # enough heads for full-sized blocks
    x = gaussian(1, 33, 2, 128, dtype=dtype)
    h3 = NormRope(gaussian(128, dtype=dtype), rope=gaussian(1, 33, 48, 2, 2, dtype=dtype), split_half=True)
    wan = NormRope(gaussian(2, 128, dtype=dtype), rope=gaussian(1, 33, 64, 2, 2, dtype=torch.float32))
    ltx = NormRope(wan.weight, rope=gaussian(1, 33, 2, 64, 2, 2, dtype=dtype), split_half=True)
    for norm_rope in (h3, wan, ltx):
        kv = prepare_kv(norm_rope_kernel.apply(x, norm_rope), x, backend="thyme")
        kv.fill(x, x, 33, norm_rope)
        kv.attend(x, 0.1, norm_rope)
        norm_rope_kernel.sage_quantize(x, norm_rope, 16, 64)
        norm_rope_kernel.sage_quantize(x, norm_rope, 128, 128, x[:, 0].clone())


def sparse_attentions(dtype: torch.dtype) -> None:
    for backend, precision, dim in product(BACKENDS[:2], ("fast", "accurate"), (64, 128)):
        for queries, keys, dense in ((1, 1, 0), (131, 2307, 0), (9001, 9001, 333)):
            q, k, v = (gaussian(2, *size, dim, dtype=dtype) for size in ((queries, 2), (keys, 1), (keys, 1)))
            k[:, -1] *= 100
            v[:, 300:400] *= 50
            attend_sparse(q, k, v, dense=dense, precision=precision, backend=backend)


def convolutions(dtype: torch.dtype) -> None:
    """The trial's checks are on awkward sizes already."""
    for needs in ((), (FAST,)):
        for check in convolution.dispatcher.spec_for(Call(DEVICE, dtype, 32, needs)).checks():
            for backend in ("thyme", "thyme-mma", "thyme-cudnn"):
                check.run(convolution.dispatcher.backends[backend])


if __name__ == "__main__":
    for dtype in (torch.bfloat16, torch.float16):
        linears(dtype)
        attentions(dtype)
        sparse_attentions(dtype)
        convolutions(dtype)
    requantizings()
    torch.cuda.synchronize()
    print("every kernel ran")
