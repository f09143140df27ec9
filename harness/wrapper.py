"""The real WanVideoWrapper, from the checkout that THYME_WRAPPER_PATH names, driven through its nodes."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import models
from .host import Host, Model, Size

VARIABLE = "THYME_WRAPPER_PATH"
SMALL_WIDTH, SMALL_BLOCKS = 768, 30  # its loader gives a width that it does not know 12 heads and 30 blocks


def checkout() -> Path | None:
    path = os.environ.get(VARIABLE)
    return Path(path) if path else None


class WrapperNodes:
    def __init__(self, host: Host) -> None:
        self.host = host
        _install(host)

    @torch.inference_mode()
    def node(self, node_id: str, **inputs: Any) -> Any:
        node = self.host.nodes.NODE_CLASS_MAPPINGS[node_id]
        return getattr(node(), node.FUNCTION)(**inputs)[0]

    def load_file(self, file: str, blocks: int, **inputs: Any) -> Model:
        """The loader takes the depth from the width, so all but the first `blocks` are dropped afterwards."""
        defaults = {"base_precision": "fp16", "quantization": "disabled", "load_device": "offload_device"}
        model = self.node("WanVideoModelLoader", model=file, **defaults | inputs)
        del model.model.diffusion_model.blocks[blocks:]
        return model

    def sample(
        self, model: Model, size: Size = (128, 128, 17), text: int = 16, prompts: int = 1, **inputs: Any
    ) -> Tensor:
        """The default size is 320 tokens: three chunks of 128, the last one ragged."""
        generator = torch.Generator().manual_seed(0)
        negative, *positive = torch.randn(1 + prompts, text, models.WAN_TEXT_WIDTH, generator=generator)
        width, height, frames = size
        defaults = {
            "image_embeds": self.node("WanVideoEmptyEmbeds", width=width, height=height, num_frames=frames),
            "text_embeds": {"prompt_embeds": positive, "negative_prompt_embeds": [negative]},
            "steps": 1,
            "cfg": 1.0,
            "shift": 5.0,
            "seed": 1,
            "scheduler": "euler",
            "riflex_freq_index": 0,
            "rope_function": "comfy",
        }
        return self.node("WanVideoSampler", model=model, **defaults | inputs)["samples"]


@functools.cache
def _install(host: Host) -> None:
    host.do_without_server()
    host.install(Path(os.environ[VARIABLE]))
