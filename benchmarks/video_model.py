"""V-JEPA 2, a trained video transformer with 3D RoPE, as a stand-in for a video model's attention.

It is downloaded from Hugging Face. 64 frames of 256 x 256 are 8192 tokens, with 16 heads of 64 in each of 24 layers.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AutoModel

REPOSITORY = "facebook/vjepa2-vitl-fpc64-256"
FRAMES, SIDE = 64, 256
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, which it was trained with

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # of a layer's number, and its NHD tensors in BF16


def last_hidden_state(clip: Path, attention: Attention, device: torch.device) -> Tensor:
    layers = itertools.count()

    def run(_: Any, *tensors: Tensor, **__: Any) -> tuple[Tensor, None]:
        q, k, v = (x.transpose(1, 2).bfloat16().contiguous() for x in tensors[:3])
        return attention(next(layers), q, k, v).float().contiguous(), None

    AttentionInterface.register("given", run)
    model = AutoModel.from_pretrained(REPOSITORY, attn_implementation="given").to(device)
    with torch.inference_mode():
        return model(pixel_values_videos=_every_other_frame(clip).to(device), skip_predictor=True).last_hidden_state


def _every_other_frame(clip: Path) -> Tensor:
    with av.open(str(clip)) as container:
        chosen = itertools.islice(container.decode(video=0), 0, 2 * FRAMES, 2)
        frames = torch.stack([torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in chosen])
    small = F.interpolate(frames.permute(0, 3, 1, 2) / 255, (SIDE, SIDE), mode="bilinear", antialias=True)
    mean, deviation = (torch.tensor(each).view(3, 1, 1) for each in (_MEAN, _DEVIATION))
    return ((small - mean) / deviation)[None]
