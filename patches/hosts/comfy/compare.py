"""Runs a few of the user's own steps through two models, in turns."""

import itertools
import statistics
import time
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.sample
import comfy.utils
import torch
from torch import Tensor

from ...report.record import Record, last_run
from ...settings import KEY, Patcher

Latent = dict[str, Any]


@dataclass
class Contestant:
    model: Patcher
    seconds: list[float] = field(default_factory=list)  # a step, in each turn
    peak_bytes: int | None = None  # PyTorch's count; None where it has none
    held_bytes: int = 0  # between steps
    parts: list[Tensor] = field(default_factory=list)  # of the sample: video, and any audio

    @property
    def seconds_a_step(self) -> float:
        return min(self.seconds)

    @property
    def record(self) -> Record | None:
        return last_run(self.model) if self.model.get_attachment(KEY) else None


def compare(
    models: list[Patcher], positive: Any, latent: Latent, steps: int, turns: int, seed: int
) -> list[Contestant]:
    contestants, bar = (
        [Contestant(_apart(model)) for model in models],
        comfy.utils.ProgressBar(len(models) * turns * steps),
    )
    for turn in range(turns):
        # The order swaps, so that neither always meets the warmer card.
        for each in contestants[:: -1 if turn % 2 else 1]:
            _take_turn(each, positive, latent, steps, seed, bar)
    return contestants


def preview(model: Patcher, sample: Tensor) -> Tensor:
    """[height, width, 3] from 0 to 1: the middle frame, by the linear map that ComfyUI's own previews use."""
    form = model.model.latent_format
    x = form.process_in(sample[:1].float().cpu())[0]
    x = x[:, x.shape[1] // 2] if x.ndim == 4 else x.reshape(len(x), -1, x.shape[-1])
    if reshape := getattr(form, "latent_rgb_factors_reshape", None):
        x = reshape(x[None])[0]
    factors = torch.tensor(form.latent_rgb_factors) if form.latent_rgb_factors else torch.eye(len(x), 3) / 2
    colours = x.movedim(0, 2) @ factors + torch.tensor(form.latent_rgb_factors_bias or 0.0)
    return (colours / 2 + 0.5).clamp(0, 1)


def _apart(model: Patcher) -> Patcher:
    """A clone whose runs do not replace the one that the model's report shows."""
    clone = model.clone()
    if settings := model.get_attachment(KEY):
        clone.set_attachments(KEY, replace(settings))
    return clone


def _take_turn(each: Contestant, positive: Any, latent: Latent, steps: int, seed: int, bar: Any) -> None:
    """The first step loads the weights and warms the card, and is not measured."""
    model, device = each.model, each.model.load_device
    ends: list[float] = []
    counted = device.type == "cuda"

    def after_step(*_: Any) -> None:
        torch.get_device_module(device).synchronize()
        if counted and not ends:
            torch.cuda.reset_peak_memory_stats(device)
            each.held_bytes = torch.cuda.memory_allocated(device)
        elif counted:
            each.peak_bytes = torch.cuda.max_memory_allocated(device)
        bar.update(1)
        ends.append(time.perf_counter())

    start = comfy.sample.fix_empty_latent_channels(model, latent["samples"], latent.get("downscale_ratio_spacial"))
    noise = comfy.sample.prepare_noise(start, seed, latent.get("batch_index"))
    options = {"noise_mask": latent.get("noise_mask"), "callback": after_step, "disable_pbar": True, "seed": seed}
    sample = comfy.sample.sample(model, noise, steps, 1.0, "euler", "simple", positive, positive, start, **options)
    each.seconds.append(statistics.mean(later - earlier for earlier, later in itertools.pairwise(ends)))
    each.parts = list(sample.unbind()) if sample.is_nested else [sample]
