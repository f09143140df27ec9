"""Making an INT8 weight for one pass: from each GGUF format, from W4A8, and with a difference merged into it.

Shapes are out x in. `tb_s` counts what is read and the codes written. Errors are against `reference`, which is what
runs on a card that our kernels do not.
"""

import sys
from functools import partial

import torch
from torch import Tensor

from comfy_thyme.kernels import quantize_weight, requantize
from comfy_thyme.kernels.linear.operands import Quantized
from harness.compare import relative_error
from harness.measure import DEVICE, GPU

from .contest import contest
from .inputs import gaussian
from .report import Figures, Report, option_parser

SHAPES = [(5120, 5120), (5120, 13824), (28672, 5376)]
ERROR_LIMIT = 0.002


def operands(form: str, outputs: int, width: int) -> tuple[str, tuple[object, ...], int]:
    """A backend's method, its arguments, and their bytes."""
    spec = requantize.dispatcher.spec_for(requantize.call_of(DEVICE))
    if form in requantize.FORMATS:
        data = spec.gguf(form, outputs, width)
        return "widen_gguf", (data, form, width), data.nbytes
    dense = gaussian(outputs, width, dtype=torch.float16)
    codes, scales = quantize_weight(dense)
    if form == "merge":
        return "merge", (dense / 20, (codes, scales)), dense.nbytes + codes.nbytes
    nibbles, group_scales = codes[:, ::2].contiguous(), (dense[:, ::16].abs() * 50).to(torch.float8_e4m3fn)
    levels = torch.linspace(-1, 1, 16, device=DEVICE)
    return "widen_w4a8", (nibbles, group_scales.contiguous(), levels), nibbles.nbytes + group_scales.nbytes


def compare(report: Report, form: str, shape: tuple[int, int]) -> None:
    outputs, width = (9, 512) if report.options.tiny else shape
    method, arguments, read = operands(form, outputs, width)
    backends = {
        "reference": requantize.REFERENCE,
        "thyme": requantize.dispatcher.backends["thyme" if GPU else "reference"],
    }
    calls = {name: partial(getattr(backend, method), *arguments) for name, backend in backends.items()}

    def values(result: Tensor | Quantized) -> Tensor:
        return result.float() if isinstance(result, Tensor) else result[0] * result[1]

    def check(name: str, result: Tensor | Quantized) -> Figures:
        error = relative_error(values(result), values(calls["reference"]()))
        return {"error": error, "right": error <= ERROR_LIMIT} if name == "thyme" else {}

    contest(report, calls, check, against=["reference"], rate=("tb_s", (read + outputs * width) / 1e12))


def main() -> int:
    report = Report(option_parser("requantize", __doc__).parse_args())
    return report.run(
        {
            f"{form.lower()}-{outputs}x{width}": partial(compare, report, form, (outputs, width))
            for form in (*requantize.FORMATS, "W4A8", "merge")
            for outputs, width in SHAPES
        }
    )


if __name__ == "__main__":
    sys.exit(main())
