"""Sparse INT8 attention: the public function, and the choice of a backend."""

import operator

import torch
from torch import Tensor

from .. import attention
from ..attention.backend import GROUPED, WHOLE, Sample
from ..attention.checks import check_keys_and_values, check_like, check_query_heads, to_nhd
from ..backend import Call
from ..cards import Card
from ..dispatch import Dispatcher
from ..notices import Journal, remark
from .backend import KEEP, MORE_QUERIES, SparseBackend, SparseKV, Sparsity
from .kitchen import KitchenSparse
from .reference import ReferenceSparse
from .thyme import THYME_SPARSE_BACKENDS
from .trial_spec import LADDER, SparseTrialSpec


class Dense(SparseBackend):
    """What is chosen where no sparse backend can run. The caller then attends densely."""

    name, plain = "dense", True

    def competes(self, card: Card) -> bool:
        return False

    def prepare(self, held: list[Tensor], sample: Sample, sparsity: Sparsity, scale: float, precision: str) -> SparseKV:
        raise NotImplementedError


DENSE = Dense()
BACKENDS: tuple[SparseBackend, ...] = (*THYME_SPARSE_BACKENDS, KitchenSparse(), DENSE, ReferenceSparse())
dispatcher = Dispatcher("sparse attention", BACKENDS, SparseTrialSpec.of)


def call_of(
    like: Tensor, queries: int, keys: int, heads: int, key_heads: int, dim: int, keep: float, precision: str
) -> Call:
    needs = (GROUPED,) * (heads != key_heads) + (MORE_QUERIES,) * (queries > keys)
    return attention.call_of(like.device, like.dtype, dim, precision, needs, (heads, queries, keys, round(100 * keep)))


def choose_if_faster(requested: str, call: Call) -> SparseBackend | None:
    """None where dense attention is the faster, or there is no other."""
    width, *size = map(operator.index, (call.width, *call.size))
    faster = _is_faster(requested, call.device, call.dtype, width, call.needs, tuple(size))
    chosen = dispatcher.choose(requested, call) if faster else DENSE
    return None if chosen is DENSE else chosen


@torch.compiler.assume_constant_result
def _is_faster(
    requested: str, device: torch.device, dtype: torch.dtype, width: int, needs: tuple[str, ...], size: tuple[int, ...]
) -> bool:
    call, (_, queries, keys, percentage) = Call(device, dtype, width, needs, size), size
    # Past the ladder's end, the grouping that its times include weighs ever less.
    if queries * keys >= 2 * LADDER[1][-1] * LADDER[2][-1] and percentage <= 70:
        return True
    with Journal(quiet=True).open():  # asking is not running
        seconds = dispatcher.decide(requested, call).seconds
        dense = call._replace(needs=tuple(need for need in needs if need != MORE_QUERIES), size=(*size[:3], WHOLE))
        if seconds is None or seconds < (attention.dispatcher.decide(requested, dense).seconds or torch.inf):
            return True
    remark(f"attention over {keys} tokens stays dense, which is faster on this card")
    return False


def check_keep(keep: float) -> None:
    if not 0 < keep <= 1:
        raise ValueError(
            f"keep is the share of key blocks to attend to, so it must be above 0 and at most 1, not {keep}"
        )


def attend_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    keep: float = KEEP,
    dense: int = 0,
    layout: str = "NHD",
    scale: float | None = None,
    precision: str = "fast",
    backend: str = "auto",
) -> Tensor:
    """Close to `attend`, from a mean share `keep` of the key blocks and a summary of each of the rest.

    The first `dense` tokens stay exact, as keys and as queries, and count in no share.
    """
    check_keep(keep)
    if not isinstance(dense, int) or dense < 0:
        raise ValueError(f"dense is a number of tokens, so it must be a whole number from 0 up, not {dense!r}")
    q, k, v = to_nhd(layout, q=q, k=k, v=v)
    check_keys_and_values(k, v)
    check_like("q", q, k.shape[0], k.shape[3], k.dtype, k.device)
    check_query_heads(q, k.shape[2])
    call = call_of(q, q.shape[1], k.shape[1], q.shape[2], k.shape[2], q.shape[3], keep, precision)
    chosen = dispatcher.choose(backend, call)
    if chosen is DENSE or keep == 1 or dense >= min(q.shape[1], k.shape[1]) or not q.numel():
        out = attention.attend(
            q, k, v, scale=scale, precision=precision, backend="auto" if backend == "dense" else backend
        )
    else:
        out = chosen.attend(q, k, v, Sparsity(keep, dense), attention.softmax_scale(scale, q), precision)
    return out if layout == "NHD" else out.transpose(1, 2)
