"""comfy-kitchen's Sol attention, for cards that our kernels do not serve. It keeps the tokens in their own order."""

import importlib
import inspect
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention.backend import ACCURATE, Sample, with_positive_scale
from ..backend import HALF_DTYPES, Support
from ..cards import Card
from ..kitchen import CURE, aligned, kitchen_fault, on_device_of
from ..tensors import ceil_div
from .backend import SparseBackend, SparseKV, Sparsity

_BLOCK = 64


@dataclass(frozen=True)
class KitchenSparseKV(SparseKV):
    k: Tensor
    v: Tensor
    sparsity: Sparsity
    scale: float

    def attend(self, q: Tensor, start: int, out: Tensor | None = None) -> Tensor:
        keep, dense, _, kept = self.sparsity
        q, scale = with_positive_scale(q, self.scale)
        with on_device_of(q):
            found: Tensor = importlib.import_module("comfy_kitchen").sol_attn(
                *map(aligned, (q, self.k, self.v)),
                scale=scale,
                topk_ratio=keep,
                sink_blocks=[0, ceil_div(min(dense, self.k.shape[1]), _BLOCK)],
                sink_q=[0, ceil_div(q.shape[1], _BLOCK) * (start < dense)],
                q_offset=start,
            )
        if kept is not None:
            kept[0] += keep
            kept[1] += 1
        return found if out is None else out.copy_(found)


class KitchenSparse(SparseBackend):
    name, shares_by_head = "kitchen", False
    support = Support(("cuda", "hip"), range(75, 1000), HALF_DTYPES, (128,), (ACCURATE,))
    packages, cure = ("comfy_kitchen",), CURE

    def unavailable(self, card: Card) -> str | None:
        if cause := super().unavailable(card) or kitchen_fault(card):
            return cause
        kitchen = importlib.import_module("comfy_kitchen")
        if not hasattr(kitchen, "sol_attn") or "q_offset" not in inspect.signature(kitchen.sol_attn).parameters:
            return "this comfy-kitchen lacks the sparse attention needed; update ComfyUI, with its requirements"
        if card.kind == "hip" and not kitchen.sol_attn_is_available(torch.device("cuda")):
            return f"comfy-kitchen has no sparse attention for {card.name}"
        return None

    def prepare(self, held: list[Tensor], sample: Sample, sparsity: Sparsity, scale: float, precision: str) -> SparseKV:
        return KitchenSparseKV(held.pop(0), held.pop(), sparsity, scale)
