"""Exact attention on cuDNN. The FlashAttention that ComfyUI prefers does not use Hopper's matrix instructions."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention

from ..cards import card_of

_LEAST_TOKENS = 1024  # cuDNN takes half a second to build a kernel, which shorter sequences would not repay


def attend_if_faster(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """For NHD tensors, with the usual scale. None where PyTorch's own choice is to run."""
    if torch.compiler.is_compiling() or min(q.shape[1], k.shape[1]) < _LEAST_TOKENS or card_of(q.device).arch != 90:
        return None
    # A pack may have put its own function in PyTorch's place, and cuDNN allocates on first use.
    if F.scaled_dot_product_attention.__module__ != "torch._C._nn" or torch.cuda.is_current_stream_capturing():
        return None
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if not can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, False, False)):
        return None
    out: Tensor = torch._scaled_dot_product_cudnn_attention(q, k, v, None, False)[0]
    return out.transpose(1, 2)
