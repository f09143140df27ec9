"""Whole models in a real ComfyUI: Thyme's nodes beside the stock model and the peers' packs.

Models have their real width and four blocks of random weights. `ms` is one forward divided by the blocks, and
`peak_mib` is above the forward's start. `vs_fastest` is a speed-up over the fastest other stack in the case, and
`of_smallest` a share of the smallest one's memory. Errors are relative L2, against the case's `stock` row.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .report import Report, option_parser
from .whole_model import (
    block_profile,
    causal,
    compare_node,
    conversion,
    experts,
    families,
    first_use,
    guard,
    long_video,
    saved,
    small_card,
    sparse,
    standard,
    sublayers,
    templates,
    weights,
    wrapper,
)
from .whole_model.bench import Bench
from .whole_model.stacks import STACKS
from .whole_model.workloads import WORKLOADS


def cases(bench: Bench, tiny: bool, rounds: int) -> dict[str, Callable[[], None]]:
    """Cases that share checkpoints are neighbours, so that each is written once."""
    workloads = {
        name: workload.tiny() if tiny else workload
        for name, workload in (WORKLOADS | {"causal": causal.WORKLOAD}).items()
    }
    found = {}
    for name in WORKLOADS:
        workload = workloads[name]
        for label in (name, *(f"{name}-round{index + 1}" for index in range(1, rounds))):
            found[label] = partial(standard.compare, bench, workload)
        found[f"{name}-sparse"] = partial(sparse.compare, bench, workload)
        found[f"{name}-compare"] = partial(compare_node.measure, bench, workload, name)
        if name in ("h3", "wan14b-480p", "wan5b"):
            found[f"{name}-branches"] = partial(sublayers.compare, bench, workload)
            found[f"{name}-profile"] = partial(block_profile.compare, bench, workload)
        if name == "wan14b-480p":
            found[f"{name}-loras"] = partial(standard.compare, bench, workload, loras=2, without_loras=name)
            found[f"{name}-saved"] = partial(saved.compare, bench, workload)
            found[f"{name}-fp8"] = partial(standard.compare, bench, workload, setup="wan-fp8")
    return found | {
        "wan14b-480p-wrapper": partial(wrapper.compare, bench, workloads["wan14b-480p"]),
        "wan14b-convert": partial(conversion.measure, bench, workloads["wan14b-480p"]),
        "wan14b-experts": partial(experts.compare, bench, workloads["wan14b-480p"]),
        **{
            f"template-{name}": partial(
                templates.compare, bench, name, workloads["h3" if "h3" in name else "wan14b-480p"]
            )
            for name in templates.TEMPLATES
        },
        **{name: partial(families.compare, bench, case) for name, case in families.CASES.items()},
        **weights.cases(bench, workloads),
        "h3-guard": partial(guard.measure, bench, workloads["h3"], workloads["h3"].blocks),
        "wan5b-guard": partial(guard.measure, bench, workloads["wan5b"], 2 if tiny else causal.FULL_DEPTH),
        "first-use": partial(first_use.measure, bench),
        "h3-long": partial(long_video.compare, bench, workloads["h3"]),
        "h3-12gib": partial(small_card.compare, bench, workloads["h3"]),
        "causal": partial(causal.compare, bench, workloads["causal"], workloads["causal"].blocks),
        "causal-deep": partial(causal.compare, bench, workloads["causal"], 3 if tiny else causal.FULL_DEPTH),
    }


def main() -> int:
    parser = option_parser("models", __doc__)
    parser.add_argument("--peers", nargs="+", type=Path, default=[], metavar="PATH", help="node packs or node files")
    names = sorted({name for stacks in STACKS.values() for name in stacks})
    parser.add_argument("--stacks", nargs="+", choices=names, help="instead of each case's own choice")
    parser.add_argument(
        "--profile", nargs="+", default=[], choices=names, help="a family's stacks to profile too; it slows later cases"
    )
    parser.add_argument("--templates", type=Path, metavar="FOLDER", help="ComfyUI's official templates, as JSON files")
    parser.add_argument("--rounds", type=int, default=1, help="go through the stacks of a standard case this often")
    parser.add_argument("--steps", type=int, default=standard.STEPS, help="of a standard case; more steady its times")
    options = parser.parse_args()
    if absent := [str(path) for path in options.peers if not path.exists()]:
        parser.error(f"--peers: no such path: {', '.join(absent)}")
    report = Report(options)
    return report.run(cases(Bench(report), options.tiny, options.rounds))


if __name__ == "__main__":
    sys.exit(main())
