"""Our sparse attention in plain PyTorch.

Keys are put in an order that makes each block's alike, and a window's queries in one that makes each tile's alike.
A tile attends exactly to the blocks that rank highest for it. Each other block counts as one key, its summary.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.backend import ACCURATE, GROUPED, Sample
from ..attention.blocks import BLOCK, HEAD_DIMS
from ..attention.reference import ReferenceKV
from ..backend import Support
from ..tensors import ceil_div
from .backend import MORE_QUERIES, SparseBackend, SparseKV, Sparsity
from .grouped import FEATURES, GroupedKV, features

_SAMPLES, _ITERATIONS, _RANKING_QUERIES, _TINY = 512, 5, 64, 1e-15
# A block's weight is more than its summary's, as the exponential is convex: this much for each unit of deviation.
_JENSEN, _LARGEST_JENSEN = 0.2, 2.0
_LARGEST_HEADROOM = 12.0  # or one block would take the weight that ranks all the others


def directions(sample: Sample, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each key head's mean query, scaled to give logits in base 2, and the directions for keys and for queries.

    Two keys are alike if queries give them like logits, and two queries if they give keys like logits. So a token's
    features are its logits with FEATURES directions of the other side, which span most of their variance.
    """
    assert sample.q is not None
    k, scale = sample.k[0].transpose(0, 1).float(), scale * math.log2(math.e)
    group, tokens = sample.q.shape[2] // len(k), torch.arange(sample.q.shape[1], device=k.device)
    q = sample.q[0].unflatten(1, (-1, group))[tokens, :, tokens % group].transpose(0, 1).float() * scale
    mean_query = q.mean(1)
    q, k = q - mean_query[:, None], k - k.mean(1, keepdim=True)
    for_keys = _iterate(q, k[:, [at * k.shape[1] // FEATURES for at in range(FEATURES)]].mT)
    for_queries = (_iterate(k, for_keys) * scale).repeat_interleave(group, 0)
    return mean_query, for_keys.to(sample.k.dtype), for_queries.to(sample.k.dtype)


def _iterate(sample: Tensor, probes: Tensor) -> Tensor:
    """One step of subspace iteration: mixtures of the sample's tokens, along which distance is that of logits."""
    logits = sample @ probes
    gram = logits.mT @ logits
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += diagonal.sum(1, keepdim=True) * 1e-5 + 1e-30
    factor = torch.linalg.cholesky_ex(gram).L
    return sample.mT @ torch.linalg.solve_triangular(factor.mT, logits, upper=True, left=False) / sample.shape[1] ** 0.5


def group(x: Tensor, first: int, unit: int) -> Tensor:
    """An order for [heads, tokens, features]: from `first` on, halved across its principal direction down to units."""
    order, nodes = torch.arange(x.shape[1], device=x.device).repeat(len(x), 1), [(first, x.shape[1])]
    while nodes:
        start, stop = nodes.pop()
        if stop - start > unit:
            own = in_order(x, order[:, start:stop]).float()
            sample = own[:, :: ceil_div(stop - start, _SAMPLES)]
            sample = sample - sample.mean(1, keepdim=True)
            direction = sample[:, :1].mT
            for _ in range(_ITERATIONS):
                direction = sample.mT @ (sample @ F.normalize(direction, dim=1))
            order[:, start:stop] = order[:, start:stop].gather(1, (own @ direction)[..., 0].argsort(stable=True))
            middle = start + ceil_div(stop - start, unit) // 2 * unit
            nodes += [(start, middle), (middle, stop)]
    return order


def in_order(x: Tensor, order: Tensor) -> Tensor:
    return x.take_along_dim(order[..., None].long(), 1)


def summarise(k: Tensor, v: Tensor, x: Tensor, mean_query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of [heads, tokens, width] in order: each block's key, value, and the terms of csrc/sparse_layout.cuh.

    Weighted by the mean query's softmax, a summary is exact for that query, and so holds an attention sink.
    """
    padding = -k.shape[1] % BLOCK
    absent = F.pad(k.new_zeros(k.shape[1]).float(), (0, padding), value=-torch.inf).view(-1, BLOCK, 1)
    k, v, x = (F.pad(each.float(), (0, 0, 0, padding)).unflatten(1, (-1, BLOCK)) for each in (k, v, x))
    weights = (k @ mean_query[:, None, :, None] * math.log(2) + absent).softmax(2)
    key, value, centre = ((each * weights).sum(2, keepdim=True) for each in (k, v, x))
    distances = (x - centre).norm(dim=3, keepdim=True)
    deviation = (weights * distances.square()).sum(2).sqrt()
    bias = torch.special.entr(weights).sum(2) / math.log(2) + (_JENSEN * deviation).nan_to_num().clamp(
        max=_LARGEST_JENSEN
    )
    headroom = ((distances * math.log(2) + absent).logsumexp(2) - absent.logsumexp(1)) / math.log(2)
    spread = deviation * (weights * (v - value).square()).sum((2, 3))[..., None].sqrt()
    return key[:, :, 0], value[:, :, 0], torch.cat([bias, headroom.clamp(max=_LARGEST_HEADROOM), spread], 2)


def rank(q: Tensor, keys: Tensor, terms: Tensor, tile: int) -> Tensor:
    """[heads, tiles, blocks], from queries in order that give logits in base 2, as csrc/rank.cu."""
    q = torch.cat([q, q[:, -1:].expand(-1, -q.shape[1] % tile, -1)], 1)[:, :: tile // _RANKING_QUERIES]
    bias, headroom, spread = terms[:, None].unbind(3)
    weights = ((q @ keys.mT + bias + headroom) * math.log(2)).softmax(2)
    ranks = (weights.unflatten(1, (-1, _RANKING_QUERIES)).norm(dim=2) + _TINY) * (spread + _TINY)
    places = torch.arange(ranks.numel(), device=q.device).view(ranks.shape)
    return ranks * (1 + (places * 2654435761 % 2**32 >> 16) * 2.0**-22)


class ReferenceSparseKV(GroupedKV):
    def __init__(
        self, held: list[Tensor], sample: Sample, sparsity: Sparsity, scale: float, precision: str, tile: int
    ) -> None:
        v, k = held.pop(), held.pop()
        super().__init__(k.shape[1], sparsity, scale)
        mean_query, for_keys, self.for_queries = directions(sample, scale)
        x = features(k, for_keys)
        order = group(x, self.dense_blocks * BLOCK, BLOCK)
        k, v, x = (in_order(each, order) for each in (k[0].transpose(0, 1), v[0].transpose(0, 1), x))
        self.summary_keys, values, self.terms = summarise(k, v, x, mean_query)
        self.tile, self.kv = tile, ReferenceKV(sample, self.keys, precision)
        self.kv.fill(k.transpose(0, 1)[None], v.transpose(0, 1)[None], 0)
        self.force(self.kv.outlier_keys()[0].unflatten(1, (-1, BLOCK)).any(2))
        keys, values = (each.to(k.dtype).transpose(0, 1)[None] for each in (self.summary_keys, values))
        self.kv.fill(keys, values, self.blocks * BLOCK)

    def attend(self, q: Tensor, start: int, out: Tensor | None = None) -> Tensor:
        (_, queries, heads, _), key_heads = q.shape, len(self.terms)
        keys, terms = (each.repeat_interleave(heads // key_heads, 0) for each in (self.summary_keys, self.terms))
        visits = q.new_ones(heads, queries, self.blocks, dtype=torch.bool)
        if start >= self.sparsity.dense:
            order = group(features(q, self.for_queries), 0, self.tile)
            scaled = in_order(q[0].transpose(0, 1), order).float() * (self.scale * math.log2(math.e))
            ranks = rank(scaled, keys, terms, self.tile)
            visits = ~(ranks < self.thresholds(ranks)[:, None, None].minimum(ranks.amax(2, keepdim=True)))
            self.count_kept(visits.sum(2) * BLOCK - visits[..., -1] * (-self.keys % BLOCK))
            visits = in_order(visits, order.argsort() // self.tile)
        visits = visits.reshape(1, key_heads, -1, self.blocks)

        def biases(part: slice) -> Tensor:
            exact = torch.where(visits[:, :, part], 0, -torch.inf).repeat_interleave(BLOCK, 3)
            exact[..., self.keys :] = -torch.inf
            return torch.cat([exact, torch.where(visits[:, :, part], -torch.inf, self.terms[:, None, :, 0])], 3)

        found = self.kv.attend(q, self.scale, biases=biases)
        return found if out is None else out.copy_(found)


class ReferenceSparse(SparseBackend):
    name, query_tile = "reference", 192
    support = Support(widths=HEAD_DIMS, features=(GROUPED, ACCURATE, MORE_QUERIES))
    automatic, plain = False, True

    def prepare(self, held: list[Tensor], sample: Sample, sparsity: Sparsity, scale: float, precision: str) -> SparseKV:
        return ReferenceSparseKV(held, sample, sparsity, scale, precision, self.query_tile)
