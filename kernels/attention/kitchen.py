"""comfy-kitchen's INT8 attention."""

import importlib

import torch
from torch import Tensor

from ..backend import HALF_DTYPES, Support
from ..cards import Card
from ..kitchen import CURE, aligned, kitchen_fault, on_device_of
from .backend import GROUPED, with_positive_scale
from .peer import MOST_ELEMENTS, TOO_LARGE, PeerAttention, attend_exactly


class KitchenAttention(PeerAttention):
    name = "kitchen"
    # Not ACCURATE: outlier keys take it past that bound.
    support = Support(("cuda", "hip"), range(75, 1000), HALF_DTYPES, (64, 128), (GROUPED,))
    packages, cure = ("comfy_kitchen",), CURE

    def unavailable(self, card: Card) -> str | None:
        if cause := super().unavailable(card) or kitchen_fault(card):
            return cause
        kitchen = importlib.import_module("comfy_kitchen")
        if not hasattr(kitchen, "int8_attention"):
            return "this comfy-kitchen has no INT8 attention; update ComfyUI to 0.33 or later, with its requirements"
        if card.kind == "hip" and not kitchen.int8_attention_is_available():
            return f"comfy-kitchen has no INT8 attention for {card.name}"
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str) -> Tensor:
        if max(q.numel(), k.numel()) > MOST_ELEMENTS:
            return attend_exactly(q, k, v, scale, self.name, TOO_LARGE)
        q, scale = with_positive_scale(q, scale)
        q, k, v = (aligned(x).transpose(1, 2) for x in (q, k, v))
        with on_device_of(q):
            return torch.ops.comfy_kitchen.int8_attention(q, k, v, scale).transpose(1, 2)
