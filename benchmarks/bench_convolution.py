"""A VAE's norm, SiLU and causal convolution on two frames, beside PyTorch's own steps with channels last.

Shapes are inputs x outputs x height x width. Errors are relative L2, against those steps in float32.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from comfy_thyme.kernels import convolution
from comfy_thyme.kernels.convolution.backend import ConvolutionBackend, Prepared
from comfy_thyme.kernels.convolution.operands import Frames, RmsNorm
from comfy_thyme.kernels.convolution.reference import step_for
from harness.compare import relative_error
from harness.measure import GPU

from .contest import contest
from .inputs import gaussian
from .report import Figures, Report, option_parser

SHAPES = [
    (96, 3, 480, 832),  # Wan 2.1 at 480p
    (96, 96, 480, 832),
    (192, 192, 240, 416),
    (384, 384, 120, 208),
    (160, 160, 352, 640),  # Wan 2.2 at 1280 x 704
    (256, 256, 352, 640),
    (512, 512, 176, 320),
    (1024, 1024, 88, 160),
]
OURS = ("thyme", "thyme-mma", "thyme-cudnn") if GPU else ("reference",)
ERROR_LIMITS = {"thyme-fast": 0.025, "thyme-mma-fast": 0.025}
ERROR_LIMIT = 0.01


def compare(report: Report, shape: tuple[int, int, int, int]) -> None:
    inputs, outputs, *size = (32, 32, 8, 8) if report.options.tiny else shape
    x = gaussian(2, *size, inputs, dtype=torch.bfloat16)
    weight = gaussian(outputs, inputs, 3, 3, 3, dtype=torch.bfloat16, seed=1) * (27 * inputs) ** -0.5
    weight = weight.contiguous(memory_format=torch.channels_last_3d)
    norm = RmsNorm(x.new_full([inputs], inputs**0.5, dtype=torch.float32))

    bias = x.new_zeros(outputs)

    # Throughout, the two frames serve as their own history.
    def plainly(x: Tensor, weight: Tensor) -> Tensor:
        clip = norm.activated(x).repeat(2, 1, 1, 1).movedim(3, 0)
        return F.conv3d(clip[None], weight, padding=(0, 1, 1))[0].movedim(0, 3)

    def ours(backend: ConvolutionBackend, prepared: Prepared) -> Tensor:
        activated = backend.activate(Frames(x), norm, prepared.step)
        return backend.convolve(activated, activated, prepared, norm.border, bias, None).x

    def check(name: str, result: Tensor) -> Figures:
        error = relative_error(result, expected)
        return {"error": error, "right": error <= ERROR_LIMITS.get(name, ERROR_LIMIT)}

    expected, backends = plainly(x.float(), weight.float()), {each.name: each for each in convolution.BACKENDS}
    rows: dict[str, tuple[str, Tensor | None]] = {"exact": ("exact", None)}
    for row, name in zip(("thyme", "thyme-mma", "thyme-cudnn"), OURS, strict=False):
        rows[row] = name, None
        if backends[name].quantises:
            rows[f"{row}-fast"] = name, step_for(norm.activated(x))
    calls = {"torch": partial(plainly, x, weight)}
    for row, (name, step) in rows.items():
        calls[row] = partial(ours, backends[name], backends[name].prepare(weight, step))
    contest(report, calls, check, against=["torch"], rate=("tops", 2 * weight.numel() * x[..., 0].numel() / 1e12))


def main() -> int:
    report = Report(option_parser("convolution", __doc__).parse_args())
    return report.run({"x".join(map(str, shape)): partial(compare, report, shape) for shape in SHAPES})


if __name__ == "__main__":
    sys.exit(main())
