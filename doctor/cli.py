"""The command line. PyTorch is imported only once the arguments are known to be good, because it takes seconds."""

import argparse
import io
import json
import re
import sys
from dataclasses import asdict

_ARCH = re.compile(r"(?:sm|compute)?[_-]?(\d{1,2})\.?(\d)a?", re.IGNORECASE)


def parse_archs(text: str) -> list[int]:
    """Archs as people type them: "sm_86", "SM86", "8.6", "90a", or several between commas or semicolons."""
    archs = []
    for word in re.findall(r"[^,;\s]+", text):
        if not (match := _ARCH.fullmatch(word)):
            raise argparse.ArgumentTypeError(f"{word!r} is not an arch; write it like sm_86, 86 or 8.6")
        archs.append(int(match[1] + match[2]))
    return archs


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="thyme", description="Thyme's tools. The nodes themselves run in ComfyUI.")
    about = "check and time each backend on this card, and show its state with the reason"
    doctor = parser.add_subparsers(dest="command", required=True).add_parser("doctor", help=about, description=about)
    doctor.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    doctor.add_argument("--again", action="store_true", help="forget the stored measurements, and measure again")
    doctor.add_argument(
        "--compile",
        nargs="+",
        action="extend",
        type=parse_archs,
        default=[],
        metavar="ARCH",
        help="also compile every kernel for these archs, such as sm_86 or 12.0; this needs no GPU",
    )
    return parser


def main(arguments: list[str] | None = None) -> int:
    """The exit status is 1 if PyTorch does not load, or a kernel fails to compile or to fit its arch."""
    parser = _parser()
    options = parser.parse_args(arguments)
    archs = list(dict.fromkeys(arch for group in options.compile for arch in group))
    if options.compile and not archs:
        parser.error("--compile needs at least one arch, such as sm_86")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reason may quote a path that the console cannot encode
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        print(f"PyTorch does not load ({error}). Run this with the Python that ComfyUI uses.", file=sys.stderr)
        return 1

    from ..kernels.dispatch import measure_again
    from . import compiling, machine

    if options.again:
        measure_again()
    found = machine.examine()
    if not options.json:
        print(found, flush=True)
    compiled = []
    for arch in archs:
        compiled.append(compiling.compile_all(arch))
        if not options.json:
            print(f"\n{compiled[-1]}", flush=True)
    if options.json:
        print(json.dumps(asdict(found) | {"compiled": [asdict(result) for result in compiled]}, indent=2))
    return 0 if all(result.ok for result in compiled) else 1
