"""ComfyUI's own VAEs with random weights: of the real size, or narrow enough for a test. Start the host first."""

import functools
import inspect
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from . import models

NAMES = ("wan2.1", "wan2.2", "h3")
_WAN = {"temperal_downsample": [False, True, True]}
_MEANS = {"weight": 1, "gamma": 1, "latents_std": 1, "scale1": 0.3, "scale2": 0.3}


def network(name: str, small: bool) -> torch.nn.Module:
    """With no values in its weights."""
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE
    from comfy.ldm.wan import vae, vae2_2

    makers = {
        "wan2.1": lambda: vae.WanVAE(dim=32 if small else 96, z_dim=16, **_WAN),
        "wan2.2": lambda: vae2_2.WanVAE(z_dim=48, **_WAN),
        "h3": MiniMaxH3VideoVAE,
    }
    with torch.device("meta"), _builders(small), mock.patch("comfy.memory_management.aimdo_enabled", False):
        return makers[name]()


def state(name: str, small: bool) -> models.State:
    found = {}
    for key, values in models.random_weights(network(name, small), lambda key, _: _MEANS.get(key.split(".")[-1], 0)):
        if key.startswith(("decoder.head", "decoder.proj_out")) and key.endswith("weight"):
            values.div_(2)  # the pictures stay mostly in range, as a trained VAE's do
        found[key] = values.to("cpu", torch.float32 if small else torch.float16)
    return found


def with_int8_decoder(weights: models.State) -> models.State:
    """H3's VAE as its INT8 file has it."""
    converted, stand_in = dict(weights), "blocks.0.ffn.0"
    for layer in (
        key.removesuffix(".weight") for key in weights if "transformer_blocks" in key and weights[key].ndim == 2
    ):
        own = models.int8_convrot({f"{stand_in}.weight": weights[f"{layer}.weight"].to(torch.get_default_device())})
        converted |= {key.replace(stand_in, layer): value.cpu() for key, value in own.items()}
    return converted


def loads_int8() -> bool:
    from comfy.ldm.minimax.vae import FeedForward

    return "operations" in inspect.signature(FeedForward).parameters


@torch.inference_mode()
def load(name: str, small: bool = True, dtype: torch.dtype | None = None, weights: models.State | None = None) -> Any:
    import comfy.sd

    with _builders(small):
        return comfy.sd.VAE(sd=dict(weights or state(name, small)), dtype=dtype)


def _builders(small: bool) -> Any:
    """ComfyUI builds these two only at full size, so while it does, their constructors are given other sizes."""
    from comfy.ldm.minimax import vae as h3
    from comfy.ldm.wan import vae2_2

    sizes = {
        vae2_2.WanVAE: {"dim": 32, "dec_dim": 32, "num_res_blocks": 1},
        h3.MiniMaxH3VideoVAE: {
            "ch": 32,
            "ch_mult": (1, 1, 2, 2, 2, 2),
            "num_res_blocks": 1,
            "tile_size": 64,
            "tile_overlap_min": 16,
        },
        h3.ViT3DDecoder: {"num_layers": 2, "heads": 4},
    }
    stack = ExitStack()
    for kind, own in sizes.items() if small else ():
        stack.enter_context(mock.patch.object(kind, "__init__", functools.partialmethod(_build, kind.__init__, own)))
    return stack


def _build(module: Any, constructor: Any, sizes: dict[str, Any], **given: Any) -> None:
    constructor(module, **given | sizes)
