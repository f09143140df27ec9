"""The ConvRot row quantiser, plain and with an activation, beside kitchen's fused one.

`tb_s` counts the input read and the codes written. Codes and scales are compared, bit for bit, with kitchen's
quantiser applied to PyTorch's activation. SwiGLU rounds less often than that, so it must instead be no further from
the float32 result.
"""

import sys
from functools import partial

import torch
from comfy_kitchen.backends import cuda as kitchen

from comfy_thyme.kernels import quantize_rows
from comfy_thyme.kernels.linear.operands import GROUP, Quantized, Rows
from comfy_thyme.kernels.linear.rotation import rotate
from harness.compare import relative_error
from harness.measure import GPU

from .contest import OURS, contest
from .inputs import gaussian
from .report import DTYPES, Figures, Report, option_parser

SHAPES = {  # rows, input width, activation
    "gelu-2640x14336": (2640, 14336, "gelu_tanh"),
    "gelu-32760x13824": (32760, 13824, "gelu_tanh"),
    "plain-32760x5120": (32760, 5120, None),
    "plain-37810x5376": (37810, 5376, None),
    "plain-32760x13824": (32760, 13824, None),
    "swiglu-37810x28672": (37810, 28672, "swiglu"),
}
ROWS_CHECKED = 1024


def compare(report: Report, rows: int, width: int, activation: str | None, dtype: torch.dtype) -> None:
    if report.options.tiny:
        rows, width = 33, 512
    x = gaussian(rows, width, dtype=dtype)
    activated = Rows(x, activation).dense()
    calls = {"thyme": partial(quantize_rows, x, activation=activation, backend=OURS["thyme"])}
    if GPU:
        calls["kitchen"] = partial(kitchen.quantize_int8_rowwise_convrot64, x, GROUP, input_act=activation)
        codes, scales = kitchen.quantize_int8_rowwise_convrot64(activated, GROUP)
    else:
        codes, scales = quantize_rows(activated, backend="reference")

    def error(result: Quantized) -> float:
        codes, scales = (part[:ROWS_CHECKED] for part in result)
        return relative_error(codes * scales, rotate(Rows(x[:ROWS_CHECKED].float(), activation).dense()))

    def check(name: str, result: Quantized) -> Figures:
        if activation == "swiglu":
            return {
                "error": error(result),
                "right": error(result) <= error((codes, scales)) if name == "thyme" else None,
            }
        different = {
            "other_codes": (result[0] != codes).sum().item(),
            "other_scales": (result[1] != scales).sum().item(),
        }
        return different | {"right": not any(different.values()) if name == "thyme" else None}

    contest(report, calls, check, against=["kitchen"], rate=("tb_s", (x.nbytes + codes.nbytes) / 1e12))


def main() -> int:
    report = Report(option_parser("quantize", __doc__).parse_args())
    return report.run(
        {
            f"{name}-{label}": partial(compare, report, *shape, dtype)
            for name, shape in SHAPES.items()
            for label, dtype in DTYPES.items()
        }
    )


if __name__ == "__main__":
    sys.exit(main())
