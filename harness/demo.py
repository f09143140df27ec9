"""Samples a small generated Wan and H3 in a real ComfyUI, stock and patched, and prints time, memory and difference."""

import statistics

import torch

from . import host as hosting
from . import models
from .compare import relative_error
from .measure import DEVICE, GPU, metered

STEPS = 4


def checkpoints() -> list[tuple[str, models.State, hosting.Size]]:
    if not GPU:
        return [("Wan", models.wan(), (256, 256, 13)), ("H3", models.h3(), (256, 256, 22))]
    with DEVICE:
        wan, h3 = models.wan(1536, 8960, layers=4), models.h3(2048, 16, 5376, layers=4)
    return [
        ("Wan", models.cast(wan, torch.bfloat16), (832, 480, 49)),
        ("H3", models.cast(h3, torch.bfloat16), (832, 480, 124)),
    ]


def patch(host: hosting.Host, model: hosting.Model) -> hosting.Model:
    if not GPU:
        model = host.node("ThymeBackendSelector", model, attention="reference", linear="reference")
    return host.node("ThymeSagePatch", host.node("ThymeConvRotPatch", model))


def compare(host: hosting.Host, name: str, state: models.State, size: hosting.Size) -> None:
    import comfy.model_management

    loaded = host.load(name, state)
    runs = {"stock": metered(loaded), "patched": metered(patch(host, loaded))}
    samples = {}
    for label, (model, forwards) in runs.items():
        samples[label] = host.sample(model, size, steps=STEPS, cfg=1.0)
        warm = forwards[1:]  # the first step loads weights and compiles kernels
        ms, peak_mib = statistics.median(forward.ms for forward in warm), max(forward.peak_mib for forward in warm)
        difference = relative_error(samples[label], samples["stock"])
        print(f"{name:4} {label:8} {ms:10.1f} {peak_mib:9.1f}  {difference:.4f}", flush=True)
    comfy.model_management.unload_all_models()


def main() -> None:
    host = hosting.start()
    if GPU:
        print(f"On {torch.cuda.get_device_name()}, with random weights.")
    else:
        print("No GPU: the patches run through `reference`, which shows their arithmetic and not their speed.")
    print(f"{'model':13} {'ms a step':>10} {'peak MiB':>9}  difference (relative L2)", flush=True)
    for name, state, size in checkpoints():
        compare(host, name, state, size)


if __name__ == "__main__":
    main()
