"""Self-attention over chunks of tokens: every segment fills one PreparedKV, and then its queries attend to that."""

import torch
from torch import Tensor

from ...kernels.attention.exact_rows import ExactRows
from ...kernels.attention.norm_rope import NO_NORM_ROPE
from ...kernels.attention.prepared import PreparedKV
from ...kernels.linear.operands import Rows
from . import waves
from .chunks import KEY_BLOCK
from .kv_cache import KVCache
from .sequence import GATES, K, Q, QueryRange, Sequence, Span, V


def attend(sequence: Sequence, cache: KVCache | None, item: int) -> None:
    (projection, output), tile = sequence.tilings, sequence.backend.query_tile
    chunks, source = sequence.context.config.chunks, sequence.spans[-1].sublayer.source
    # At its fullest a chunk holds x's codes, if heads have gates, and Q, Q's codes and the output.
    row_bytes = source.shape[1] + sequence.heads * sequence.head_size * (2 * source.element_size() + 1)
    whole = {  # a segment of one chunk is quantised only once
        span.start: span.sublayer.read(slice(0, span.keys))
        for span in sequence.spans
        if 0 < span.keys == len(span.sublayer.source)
        and len(span.ranges) < 2
        and chunks.fits_beside_keys(span.sublayer.source, row_bytes)
    }
    kv = _empty_kv(sequence, cache, item, whole if sequence.whole is None else {})
    if whole:  # their Q, K and V are all held now, beside the codes
        sequence.context.note_memory(source)
    # Cached keys are no longer there to attend to exactly.
    exact = None if sequence.sampled_q is None or kv.length else ExactRows(sequence.sampled_q, kv.dim**-0.5)
    bias = None if exact is None else sequence.sampled_bias()
    for span in (span for span in sequence.spans if span.keys):
        keys = span.sublayer.source[: span.keys]
        for part in chunks.chunks_beside_keys(keys, row_bytes, (projection, projection), early=kv.length % KEY_BLOCK):
            _fill(sequence, span, kv, whole.get(span.start), part, exact, bias)
    if exact is not None:
        sequence.add_more_keys(exact)
    expected = None if exact is None else exact.result()
    del exact, bias  # its parts would add to the peak

    tilings, found = (projection, waves.of_attention(tile, sequence.heads, kv.dim, kv.length), output), []
    length = kv.length
    for span, each in sequence.query_ranges():
        kept, first = whole.pop(span.start, None), each.queries.start
        kv.truncate(length)
        if each.more is not None:
            kv.fill(*each.more, length)
        source = span.sublayer.source[each.queries] if span.ranges else span.sublayer.source
        for chunk in [slice(0, len(source))] if kept else chunks.chunks_beside_keys(source, row_bytes, tilings, tile):
            part = slice(first + chunk.start, first + chunk.stop)
            gated = kept or (span.sublayer.read(part) if len(span.weights) > GATES else None)
            attended = _attend(sequence, span, each, kv, gated, part)
            if sequence.sampled is not None:
                found.append(attended[sequence.sampled.within(span.in_sequence(part))[1]])
            sequence.write(span, part, attended, gated)
            del attended, gated  # before the next chunk's are made
    if sequence.sampled is not None:
        sequence.sample_outputs(torch.cat(found), expected)


def _empty_kv(sequence: Sequence, cache: KVCache | None, item: int, whole: dict[int, Rows]) -> PreparedKV:
    """It holds nothing but a cache's earlier frames."""
    if cache is None:
        more = (each.more[0].shape[1] for span in sequence.spans for each in span.ranges if each.more)
        return sequence.backend.allocate(sequence.sample(whole), sequence.keys + max((0, *more)), sequence.precision)
    if cache["end"]:
        cache.prepared[item].truncate(cache["end"])
    else:
        cache.prepared.pop(item, None)  # the first frames set the statistics again at each of their steps
        cache.prepared[item] = sequence.backend.allocate(sequence.sample(whole), cache.capacity, sequence.precision)
    return cache.prepared[item]


def _fill(
    sequence: Sequence,
    span: Span,
    kv: PreparedKV,
    rows: Rows | None,
    part: slice,
    exact: ExactRows | None,
    bias: Tensor | None,
) -> None:
    place = slice(kv.length, kv.length + part.stop - part.start)
    if sequence.whole is not None:
        k, v, norm_rope = sequence.whole[0][:, place], sequence.whole[1][:, place], NO_NORM_ROPE
    else:
        rows = rows or span.sublayer.read(part)
        k, norm_rope = sequence.projected(span, K, rows, part), span.k_norm_rope.at(part)
        if exact is not None:  # before a chunk's V exists, so that the peak stays as it is; the codes come out the same
            finished = sequence.backend.apply_norm_rope(k, norm_rope)
            sequence.context.note_memory(k)  # a whole segment's V does exist, and then K's two forms are the peak
            k, norm_rope = finished, NO_NORM_ROPE
        v = sequence.projected(span, V, rows, part)
        del rows  # the guard's attention would add to its codes
    kv.fill(k, v, place.start, norm_rope)
    if exact is not None:
        exact.add(k[0], v[0], None if bias is None else bias[:, place])


def _attend(
    sequence: Sequence, span: Span, queries: QueryRange, kv: PreparedKV, rows: Rows | None, part: slice
) -> Tensor:
    """Unless the caller keeps the input's `rows`, their codes are gone before attention's output is made."""
    q = sequence.projected(span, Q, rows or span.sublayer.read(part), part)
    scale, norm_rope = kv.dim**-0.5, span.q_norm_rope.at(part)
    if queries.bias is None:
        attended = kv.attend(q, scale, norm_rope)
    else:
        attended = kv.attend_biased(q, scale, queries.bias, norm_rope)
    return attended.view(attended.shape[1], -1)
