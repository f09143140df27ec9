"""INT8 attention, with all preparation, beside cuDNN, kitchen and SageAttention.

"Loud" inputs have four K channels 20 times the rest. In the `prepared` cases our K and V are ready and the peers'
calls are whole. `thyme-sage` is Sage through our API. Errors are relative L2, against float32 on sampled queries.
"""

import re
import sys
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from comfy_thyme.kernels import attend, attend_prepared, attention, prepare_kv
from comfy_thyme.kernels.attention.hard_inputs import HARD_INPUTS
from harness.compare import relative_error
from harness.measure import DEVICE

from . import attention_peers
from .contest import AUTO, OURS, Call, contest
from .inputs import checked_rows, gaussian
from .report import DTYPES, Figures, Report, option_parser

SHAPES = {  # heads, queries, keys
    "h3": (56, 37810, 37810),
    "wan-480p": (40, 32760, 32760),
    "wan-720p": (40, 75600, 75600),
    "wan-cross": (40, 32760, 512),
    "causal-chunk": (24, 2640, 15840),
    "prepared": (24, 2640, 15840),
    "gaussian-38k": (4, 1024, 37810),
    "gaussian-200k": (4, 1024, 200_000),
    "loud-38k": (4, 1024, 37810),
    "loud-200k": (4, 1024, 200_000),
    "one-large-key": (8, 1024, 4096),
}
HEAD_SIZE = 128
OUTLIER_CHANNELS = [19, 34, 67, 82]
HARD_SHAPE, HARD_LIMIT = (1, 8192, 2, HEAD_SIZE), 0.05
ERROR_LIMITS = {"thyme": 0.040, "thyme-accurate": 0.020, "thyme-mma": 0.020, "thyme-sage": 0.15, AUTO: 0.040}


def synthetic(report: Report, name: str, dtype: torch.dtype) -> None:
    heads, queries, keys = (2, 65, 300) if report.options.tiny else SHAPES[name]
    q, k, v = (gaussian(1, n, heads, HEAD_SIZE, dtype=dtype, seed=i) for i, n in enumerate((queries, keys, keys)))
    if name.startswith("loud"):
        k[..., OUTLIER_CHANNELS] *= 20
        q *= 0.6
    if name == "one-large-key":
        k[:, 7] *= 100
    compare(report, q, k, v, prepared=name == "prepared")


def hard(report: Report, name: str, dtype: torch.dtype) -> None:
    shape = (1, 1100, 1, HEAD_SIZE) if report.options.tiny else HARD_SHAPE
    q, k, v = (gaussian(*shape, dtype=torch.float32, seed=seed) for seed in range(3))
    rows = HARD_INPUTS[name](q, k, v)
    compare(report, *(x.to(dtype) for x in (q[:, rows], k, v)), allowed=HARD_LIMIT)


def captured(report: Report, model: str, dtype: torch.dtype) -> None:
    tensors = load_file(report.options.activations)
    compare(report, *(tensors[f"{model}.{part}"].to(DEVICE, dtype) for part in "qkv"))


def compare(report: Report, q: Tensor, k: Tensor, v: Tensor, prepared: bool = False, allowed: float = 0) -> None:
    sampled = checked_rows(q.shape[1])
    expected = _exact(q[:, sampled], k, v)
    peers = attention_peers.installed()
    ours = {name: (backend, "fast") for name, backend in ({AUTO: "auto"} | OURS).items()}
    ours["thyme-accurate"] = (OURS["thyme"], "accurate")
    if "sage" in peers:
        ours["thyme-sage"] = ("sage", "fast")

    def check(name: str, result: Tensor) -> Figures:
        error = relative_error(result[:, sampled], expected)
        if name not in ours:
            return {"error": error}
        backend, precision = ours[name]
        ran = attention.choose_for(q, k, backend, precision).name
        return {"error": error, "right": error <= max(ERROR_LIMITS[name], allowed), "ran": ran}

    peers_k = k.clone()  # Sage 1 writes into K
    calls = {name: partial(peer, q, peers_k, v) for name, peer in peers.items()}
    calls |= {name: _our_call(q, k, v, *choice, prepared) for name, choice in ours.items()}
    contest(report, calls, check, against=list(peers), rate=("tops", 4 * q.numel() * k.shape[1] / 1e12))


def _our_call(q: Tensor, k: Tensor, v: Tensor, backend: str, precision: str, prepared: bool) -> Call:
    if not prepared:
        return partial(attend, q, k, v, precision=precision, backend=backend)
    kv = cache(partial(prepare_kv, k, v, precision=precision, backend=backend))  # by the first call, which is not timed
    return lambda: attend_prepared(q, kv())


def _exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads = zip(*(tensor.unbind(2) for tensor in (q, k, v)), strict=True)
    scale = q.shape[3] ** -0.5
    return torch.stack([(q.float() @ k.float().mT * scale).softmax(-1) @ v.float() for q, k, v in heads], dim=2)


def main() -> int:
    parser = option_parser("attention", __doc__)
    parser.add_argument("--activations", type=Path, help="adds cases from the file that capture_activations wrote")
    options = parser.parse_args()
    if options.activations and not options.activations.is_file():
        parser.error(f"--activations: no such file: {options.activations}")
    report = Report(options)
    models = sorted({key.partition(".")[0] for key in load_file(options.activations)}) if options.activations else ()
    inputs = dict.fromkeys(SHAPES, synthetic) | dict.fromkeys(HARD_INPUTS, hard) | dict.fromkeys(models, captured)
    return report.run(
        {
            f"{'-'.join(re.findall('[a-z0-9]+', name.lower()))}-{label}": partial(case, report, name, dtype)
            for name, case in inputs.items()
            for label, dtype in DTYPES.items()
        }
    )


if __name__ == "__main__":
    sys.exit(main())
