"""INT8 attention: the public functions, and the choice of a backend.

NHD is [batch, tokens, heads, dim] and HND is [batch, heads, tokens, dim]. Query heads may be a multiple of key heads.
"""

import math

import torch
from torch import Tensor

from ..backend import Call
from ..dispatch import Dispatcher
from ..tensors import check_choice
from .backend import ACCURATE, CAUSAL, GROUPED, KEY_BIAS, MASK, PRECISIONS, WHOLE, AttentionBackend, Sample
from .checks import check_keys_and_values, check_like, check_mask, check_query_heads, to_nhd
from .exact import ExactAttention
from .kitchen import KitchenAttention
from .masks import key_biases
from .prepared import PreparedKV
from .reference import ReferenceAttention
from .sage import SageAttention, SageHipAttention, SageTritonAttention
from .thyme import THYME_BACKENDS
from .trial_spec import spec_for

EXACT = ExactAttention()
BACKENDS: tuple[AttentionBackend, ...] = (
    *THYME_BACKENDS,
    SageAttention(),
    SageTritonAttention(),
    SageHipAttention(),
    KitchenAttention(),
    EXACT,
    ReferenceAttention(),
)
dispatcher = Dispatcher("attention", BACKENDS, spec_for)


def call_of(
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
    precision: str,
    needs: tuple[str, ...] = (),
    size: tuple[int, ...] = (),
    lowest_memory: bool = False,
) -> Call:
    """`size` is the heads of the whole batch, the queries, the keys, and STREAMED or WHOLE."""
    check_choice("precision", precision, PRECISIONS)
    accurate = precision == "accurate" or KEY_BIAS in needs
    return Call(device, dtype, dim, (*needs, ACCURATE) if accurate else needs, size, lowest_memory)


def call_for(q: Tensor, k: Tensor, precision: str, needs: tuple[str, ...] = ()) -> Call:
    """For whole NHD tensors."""
    batch, queries, heads, dim = q.shape
    needs += (GROUPED,) if heads != k.shape[2] else ()
    return call_of(q.device, q.dtype, dim, precision, needs, (batch * heads, queries, k.shape[1], WHOLE))


def choose_for(q: Tensor, k: Tensor, backend: str, precision: str, needs: tuple[str, ...] = ()) -> AttentionBackend:
    return dispatcher.choose(backend, call_for(q, k, precision, needs))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "NHD",
    scale: float | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
    precision: str = "fast",
    backend: str = "auto",
) -> Tensor:
    """softmax(q @ k.T * scale + mask) @ v. `mask` and `causal` mean what they mean to PyTorch's attention.

    A mask stays in 8 bits if it is padding or a bias for each key, alike in all heads and in a few ranges of queries.
    It then has the accurate precision.
    """
    q, k, v = to_nhd(layout, q=q, k=k, v=v)
    check_keys_and_values(k, v)
    check_like("q", q, k.shape[0], k.shape[3], k.dtype, k.device)
    check_query_heads(q, k.shape[2])
    if mask is not None:
        check_mask(mask, q, k)
    ranges = None if mask is None or causal else key_biases(mask, q.shape[1], k.shape[1])
    needs = (KEY_BIAS,) if ranges else (MASK,) * (mask is not None) + (CAUSAL,) * bool(causal)
    chosen = choose_for(q, k, backend, precision, needs)
    if q.numel() == 0 or k.numel() == 0:
        out = torch.zeros_like(q)
    elif ranges and chosen is not EXACT:
        out = chosen.attend_biased(q, k, v, softmax_scale(scale, q), ranges)
    elif mask is not None or causal:
        out = chosen.attend_masked(q, k, v, softmax_scale(scale, q), mask, causal)
    else:
        out = chosen.attend(q, k, v, softmax_scale(scale, q), precision)
    return out if layout == "NHD" else out.transpose(1, 2)


def prepare_kv(
    k: Tensor, v: Tensor, *, layout: str = "NHD", precision: str = "fast", backend: str = "auto"
) -> PreparedKV:
    """Quantises k and v once. The result's `write` extends and overwrites them."""
    k, v = to_nhd(layout, k=k, v=v)
    check_keys_and_values(k, v)
    chosen = dispatcher.choose(backend, call_of(k.device, k.dtype, k.shape[3], precision))
    kv = chosen.allocate(Sample.of(k, v), k.shape[1], precision)
    kv.fill(k, v, 0)
    return kv


def attend_prepared(q: Tensor, kv: PreparedKV, *, layout: str = "NHD", scale: float | None = None) -> Tensor:
    """`attend`, to keys and values from `prepare_kv`."""
    if not isinstance(kv, PreparedKV):
        raise TypeError(f"kv must come from prepare_kv, not be a {type(kv).__name__}")
    (q,) = to_nhd(layout, q=q)
    check_like("q", q, kv.batch, kv.dim, kv.dtype, kv.device)
    check_query_heads(q, kv.heads)
    out = kv.attend(q, softmax_scale(scale, q)) if q.numel() and kv.length else torch.zeros_like(q)
    return out if layout == "NHD" else out.transpose(1, 2)


def softmax_scale(scale: float | None, q: Tensor) -> float:
    if scale is None:
        return float(q.shape[3] ** -0.5)
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    return float(scale)
