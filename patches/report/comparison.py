"""What Thyme Compare found, as text and as a picture."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.cards import card_of
from ..hosts.comfy.compare import Contestant, preview
from .text import as_text, kernels_of, machine, model_name

_PREVIEW_SIDE, _GAP = 384, 8


def comparison_text(ours: Contestant, baseline: Contestant, steps: int) -> str:
    card, ratio = card_of(ours.model.load_device), baseline.seconds_a_step / ours.seconds_a_step
    first = (
        f"{ratio:.2f} times the baseline's speed on {card.name}: "
        f"{ours.seconds_a_step:.3g} s a step against {baseline.seconds_a_step:.3g} s."
    )
    shapes = " and ".join(" x ".join(map(str, part.shape)) for part in ours.parts)
    method = [
        f"latent {shapes}; {steps} steps of euler over the whole schedule, at cfg 1",
        f"the mean of all steps but the first, in the faster of {len(ours.seconds)} turns",
    ]
    sections = {
        "Model (left)": _lines(ours),
        "Baseline (right)": _lines(baseline),
        "Difference": _difference(ours, baseline),
    }
    return as_text(first, sections | {"Method": method, "Machine": machine(card)})


def side_by_side(contestants: list[Contestant]) -> Tensor:
    """An IMAGE."""
    pictures = [preview(each.model, each.parts[0]).movedim(2, 0)[None] for each in contestants]
    size = [max(round(side * _PREVIEW_SIDE / max(pictures[0].shape[2:])), 1) for side in pictures[0].shape[2:]]
    return torch.cat([F.pad(F.interpolate(each, size), (0, _GAP)) for each in pictures], 3)[..., :-_GAP].movedim(1, 3)


def _lines(each: Contestant) -> list[str]:
    memory = "peak VRAM: not counted on this device"
    if each.peak_bytes is not None:
        above, peak = (each.peak_bytes - each.held_bytes) / 2**20, each.peak_bytes / 2**20
        memory = f"peak VRAM: {above:,.0f} MiB inside a step, and {peak:,.0f} MiB with what PyTorch holds between steps"
    weights = f"weights: {each.model.model_size() / 2**20:,.0f} MiB"
    lines = [model_name(each.model), f"{each.seconds_a_step:.3g} s a step", memory, weights]
    if (record := each.record) is None:
        return [*lines, "kernels: none of Thyme's"]
    for operation, decisions in record.decisions.items():
        if names := dict.fromkeys(kernels_of(decision.chosen) for decision in decisions.values()):
            lines.append(f"{operation} kernels: {', '.join(names)}")
    lines += [f"{record.timing.sparse_steps} of the steps were sparse"] * bool(record.decisions.get("sparse attention"))
    lines += [f"the guard ran {record.repeats} forwards again, which weigh less in a longer run"] * bool(record.repeats)
    return lines + [f"fallback: {each}" for each in record.fallbacks]


def _difference(ours: Contestant, baseline: Contestant) -> list[str]:
    if [part.shape for part in ours.parts] != [part.shape for part in baseline.parts]:
        return ["not defined, as the two models' latents differ in shape"]
    names = ["latent"] if len(ours.parts) == 1 else ["video latent", "audio latent"]
    errors = (
        (one.float() - other.float()).norm() / other.float().norm()
        for one, other in zip(ours.parts, baseline.parts, strict=True)
    )
    return [f"{name}: {error:.3f} (relative L2)" for name, error in zip(names, errors, strict=False)]
