"""The ConvRot INT8 linear, as a whole layer and as its GEMM alone, beside kitchen's and PyTorch's 16-bit one.

Shapes are M x K x N. Kitchen has no public GEMM, so that row is its layer less its quantiser.
Errors are relative L2, against a float32 linear with the unquantised weight.
"""

import sys
from functools import partial

import comfy_kitchen
import torch
import torch.nn.functional as F
from comfy_kitchen.backends import cuda as kitchen
from torch import Tensor

from comfy_thyme.kernels import int8_linear, linear, quantize_weight
from comfy_thyme.kernels.backend import Call
from comfy_thyme.kernels.linear.operands import GROUP, Int8Weight, Rows
from harness.compare import relative_error
from harness.measure import GPU

from .contest import AUTO, OURS, contest
from .inputs import checked_rows, gaussian
from .report import DTYPES, Figures, Report, option_parser

SHAPES = [
    (2640, 14336, 3072),
    (32760, 5120, 5120),
    (32760, 5120, 13824),
    (32760, 13824, 5120),
    (37810, 5376, 21504),
    (37810, 14336, 5376),
]
ERROR_LIMIT = 0.02


def compare(report: Report, shape: tuple[int, int, int], dtype: torch.dtype, part: str) -> None:
    m, k, n = (33, 512, 64) if report.options.tiny else shape
    x, bias = gaussian(m, k, dtype=dtype), gaussian(n, dtype=dtype, seed=1) * 0.02
    weight = gaussian(n, k, dtype=dtype, seed=2) * k**-0.5
    codes, scales = quantize_weight(weight)
    sampled = checked_rows(m)
    expected = F.linear(x[sampled].float(), weight.float(), bias.float())

    ours = {AUTO: "auto"} | OURS

    def check(name: str, result: Tensor) -> Figures:
        error = relative_error(result[sampled], expected)
        ran = linear.dispatcher.choose(ours[name], Call(x.device, dtype, k, (), (k, n))).name if name in ours else None
        return {"error": error, "right": error <= ERROR_LIMIT, "ran": ran}

    calls = {"kitchen": partial(comfy_kitchen.int8_linear, x, codes, scales, bias, dtype, convrot=True)}
    less = {}
    if part == "layer":
        calls["torch"] = partial(F.linear, x, weight, bias)
        calls |= {name: partial(int8_linear, x, codes, scales, bias, backend=ours[name]) for name in ours}
    else:
        # A Rows keeps its codes, so only the first call, which is not timed, quantises.
        layer = Int8Weight(codes, scales, bias)
        calls |= {name: partial(linear.apply, Rows(x), layer, backend=OURS[name]) for name in OURS}
        less = {"kitchen": partial(kitchen.quantize_int8_rowwise_convrot64, x, GROUP)} if GPU else {}
    contest(report, calls, check, against=["kitchen", "torch"], rate=("tops", 2 * m * k * n / 1e12), less=less)


def main() -> int:
    report = Report(option_parser("linear", __doc__).parse_args())
    return report.run(
        {
            f"{part}-{'x'.join(map(str, shape))}-{label}": partial(compare, report, shape, dtype, part)
            for shape in SHAPES
            for label, dtype in DTYPES.items()
            for part in ("layer", "gemm")
        }
    )


if __name__ == "__main__":
    sys.exit(main())
