"""What a patched VAE last did, and the report's sections on it."""

from dataclasses import dataclass, field

from ...kernels.notices import Journal
from ..vae.proof import LEAST_PSNR
from .record import current_prompt
from .text import as_text, kernels_of

_NOT_YET = "None yet. Connect the decoded images to passthrough, so that the report comes after them."


@dataclass
class VaeRun:
    journal: Journal
    lines: dict[str, None] = field(default_factory=dict)  # how ours ran, as an ordered set; empty if it did not
    int8: tuple[int, str] = (0, "")
    psnr: float | None = None
    seconds: float | None = None  # None if it did not finish
    prompt: str | None = field(default_factory=current_prompt)


@dataclass
class VaeRecord:
    precision: str
    backend: str
    title: str = ""
    runs: dict[str, VaeRun] = field(default_factory=dict)  # the last of each method


def vae_report(record: VaeRecord | str) -> str:
    """A string says why there is no record."""
    if isinstance(record, str):
        return f"VAE\n  No effect: {record}."
    sections = {f"VAE {method}": _run(run) for method, run in sorted(record.runs.items(), reverse=True)}
    first = "VAE\n  " + ", ".join(filter(None, [record.title, f"precision {record.precision}"]))
    return as_text(first, sections | {"VAE decode": sections.get("VAE decode", [_NOT_YET])})


def _run(run: VaeRun) -> list[str]:
    took = "Stopped before its end" if run.seconds is None else f"{run.seconds:.3g} s"
    how = f"by Thyme, in {'; '.join(run.lines)}" if run.lines else "by ComfyUI's own code"
    lines = ["From an earlier run. " * (run.prompt != current_prompt()) + f"{took}, {how}"]
    if run.lines and run.int8[0]:
        lines.append("In INT8: {} of {}".format(*run.int8))
    if run.psnr is not None:
        lines.append(
            f"PSNR of fast against accurate, on a piece of this clip: {run.psnr:.1f} dB; it needs {LEAST_PSNR:g}"
        )
    for operation, decisions in run.journal.decisions.items():
        if names := dict.fromkeys(kernels_of(each.chosen) for each in decisions.values()):
            lines.append(f"{operation} backend: {', '.join(names)}")
    return lines + [f"Fallback: {each.removeprefix('VAE: ')}" for each in run.journal.notices]
