"""The peers' own public attention calls, on [batch, tokens, heads, dim]."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import comfy_kitchen
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.measure import GPU

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def installed() -> dict[str, Attention]:
    if not GPU:
        return {"torch": partial(_heads_first, F.scaled_dot_product_attention)}
    peers: dict[str, Attention] = {"cudnn": _cudnn}
    if hasattr(comfy_kitchen, "int8_attention"):
        peers["kitchen"] = partial(_heads_first, comfy_kitchen.int8_attention)
    if find_spec("sageattention"):
        peers["sage"] = partial(_sage, "sageattn")
        if find_spec("sageattention.quant"):  # Sage 1 has no CUDA kernels
            peers["sage-sm80"] = partial(_sage, "sageattn_qk_int8_pv_fp16_cuda", pv_accum_dtype="fp32")
    return peers


def _heads_first(attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _heads_first(F.scaled_dot_product_attention, q, k, v)


def _sage(function: str, q: Tensor, k: Tensor, v: Tensor, **options: str) -> Tensor:
    import sageattention

    return getattr(sageattention, function)(q, k, v, tensor_layout="NHD", **options)
