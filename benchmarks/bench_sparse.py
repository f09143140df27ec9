"""Sparse attention, with all grouping and preparation, beside each mode of comfy-kitchen's.

A row is a method and the percentage of key blocks that it keeps; `thyme` alone is the default. Times are on Gaussian
inputs. Errors are relative L2 against float32, as the mean over a clip's captured layers, whose heads of 64 are padded
with zeros for kitchen. `hidden-state` is V-JEPA 2's last, with every layer sparse, against dense.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import comfy_kitchen
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from comfy_thyme.kernels import attend, attend_sparse
from harness.compare import exact_attention, relative_error
from harness.measure import DEVICE, GPU

from .contest import OURS, contest
from .inputs import gaussian
from .report import Report, option_parser

SHAPES = {"h3": (56, 37810), "wan-720p": (40, 75600)}
OUR_PERCENTAGES, KITCHENS_PERCENTAGES = (10, 15, 25, 30, 40), (10, 20, 30)
KITCHENS_MODES = {"sol": {}, "sol-extra": {"token_aug": 256}, "sol-regrouped": {"key_order_from": 0}}
PEER = "sol-20"

Method = Callable[[Tensor, Tensor, Tensor], Tensor]


def methods() -> dict[str, Method]:
    found: dict[str, Method] = {name: partial(attend_sparse, backend=backend) for name, backend in OURS.items()}
    found |= {f"thyme-{each}": partial(found["thyme"], keep=each / 100) for each in OUR_PERCENTAGES}
    found["thyme-dense"] = partial(attend, backend=OURS["thyme"])
    for mode, options in KITCHENS_MODES.items() if hasattr(comfy_kitchen, "sol_attn") else ():
        if GPU or not options:
            found |= {
                f"{mode}-{each}": partial(_sol, topk_ratio=each / 100, **options) for each in KITCHENS_PERCENTAGES
            }
    return found


def _sol(q: Tensor, k: Tensor, v: Tensor, **options: float) -> Tensor:
    dim = q.shape[3]
    padded = [x if dim == 128 else F.pad(x, (0, 128 - dim)) for x in (q, k, v)]
    sol = partial(comfy_kitchen.sol_attn, scale=dim**-0.5, **options)
    if GPU:
        return sol(*padded)[..., :dim]
    heads = zip(*(x.split(1, 2) for x in padded), strict=True)  # its PyTorch form holds every score
    return torch.cat([sol(*head)[..., :dim] for head in heads], 2)


def times(report: Report, heads: int, tokens: int) -> None:
    heads, tokens = (2, 400) if report.options.tiny else (heads, tokens)
    q, k, v = (gaussian(1, tokens, heads, 128, dtype=torch.bfloat16, seed=seed) for seed in range(3))
    calls = {name: partial(method, q, k, v) for name, method in methods().items()}
    contest(report, calls, lambda _, result: {"right": bool(result.isfinite().all())}, against=[PEER, "thyme-dense"])


def errors(report: Report, file: Path) -> None:
    tensors = load_file(file, str(DEVICE))
    layers = [[tensors[f"{name}.{part}"] for part in "qkv"] for name in dict.fromkeys(key[:-2] for key in tensors)]
    expected = [exact_attention(*layer) for layer in layers]

    def by_layer(method: Method) -> list[float]:
        return [relative_error(method(*layer), exact) for layer, exact in zip(layers, expected, strict=True)]

    _add_errors(report, by_layer)


def hidden_state(report: Report, clip: Path) -> None:
    from .video_model import last_hidden_state

    def state(method: Method) -> Tensor:
        return last_hidden_state(clip, lambda _, q, k, v: method(q, k, v), DEVICE)

    expected = state(exact_attention)
    _add_errors(report, lambda method: [relative_error(state(method), expected)])


def _add_errors(report: Report, measure: Callable[[Method], list[float]]) -> None:
    for name, method in reversed(methods().items()):
        if found := report.attempt(name, partial(measure, method)):
            error, peers = statistics.mean(found), report.find(report.case, PEER).get("error")
            report.add(name, error=error, of_sol_20=peers and error / peers, details=found)


def main() -> int:
    parser = option_parser("sparse", __doc__)
    parser.add_argument("--activations", type=Path, nargs="+", default=[], help="files of capture_activations --layers")
    parser.add_argument("--clip", type=Path, help="adds the case hidden-state")
    options = parser.parse_args()
    if absent := [str(path) for path in (*options.activations, options.clip) if path and not path.is_file()]:
        parser.error(f"no such file: {', '.join(absent)}")
    report = Report(options)
    cases = {name: partial(times, report, *shape) for name, shape in SHAPES.items()}
    cases |= {f"error-{file.stem}": partial(errors, report, file) for file in options.activations}
    return report.run(cases | ({"hidden-state": partial(hidden_state, report, options.clip)} if options.clip else {}))


if __name__ == "__main__":
    sys.exit(main())
