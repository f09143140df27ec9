"""Self-attention over groups of heads, for a backend that wants whole 16-bit K and V."""

import torch
from torch import Tensor

from ...kernels.attention.backend import joined
from ...kernels.attention.exact_rows import ExactRows
from ...kernels.attention.norm_rope import NO_NORM_ROPE, NormRope
from .sequence import K, Q, QueryRange, Sequence, Span, V

# What a backend holds for each channel of a head group: K, V and the output, their normed copies, and the codes.
_GROUP_TENSORS = 6

Chunks = list[tuple[Span, slice]]


def attend(sequence: Sequence) -> None:
    context, like = sequence.context, sequence.spans[-1].sublayer.source
    row_bytes = 4 * like.element_size() * sequence.heads * sequence.head_size
    split = context.config.chunks.chunks
    chunks = [
        (span, part) for span in sequence.spans for part in split(span.sublayer.source, row_bytes, sequence.tilings)
    ]
    attended = _attend_in_groups(sequence, chunks, like).flatten(2)[0]
    if sequence.sampled is not None:
        sequence.sample_outputs(attended[sequence.sampled.index], None)
    for span, part in chunks:
        sequence.write(span, part, attended[span.in_sequence(part)])


def _attend_in_groups(sequence: Sequence, chunks: Chunks, like: Tensor) -> Tensor:
    """Each group's output takes the place of its queries."""
    inputs, spans, size = [span.sublayer.read(part) for span, part in chunks], sequence.spans, sequence.head_size

    def project(weight: int, heads: slice) -> Tensor:
        out = like.new_empty(spans[-1].in_sequence().stop, (heads.stop - heads.start) * size)
        for (span, part), rows in zip(chunks, inputs, strict=True):
            some = span.weights[weight].outputs(heads.start * size, heads.stop * size)
            sequence.context.project(rows, some, out[span.in_sequence(part)])
            if weight == V:
                span.gained(out[span.in_sequence(part), None], part)
        return out.view(1, len(out), -1, size)

    every_head = slice(0, sequence.heads)
    q, q_norm_rope = _ready(sequence, project(Q, every_head), [span.q_norm_rope for span in spans])
    k, k_norm_rope = None, spans[0].k_norm_rope
    # A norm over all heads needs all of K first. Keeping it is faster than projecting it twice.
    if len(spans) > 1 or _spans_heads(k_norm_rope):
        k, k_norm_rope = _ready(sequence, project(K, every_head), [span.k_norm_rope for span in spans])
    head_bytes = _GROUP_TENSORS * q.shape[1] * size * q.element_size()
    for group in sequence.context.config.chunks.head_groups(like, sequence.heads, head_bytes):
        q[:, :, group] = _attend_group(
            sequence,
            q[:, :, group],
            _unpadded(spans, project(K, group) if k is None else k[:, :, group]),
            _unpadded(spans, project(V, group)),
            q_norm_rope.for_heads(group),
            k_norm_rope.for_heads(group),
            group,
        )
    return q


def _ready(sequence: Sequence, x: Tensor, norm_ropes: list[NormRope]) -> tuple[Tensor, NormRope]:
    """All heads of Q or K, and what is still to be done to a group of them. A backend takes one norm and RoPE."""
    if len(norm_ropes) > 1 or sequence.spans[0].keys < x.shape[1]:
        for span, norm_rope in zip(sequence.spans, norm_ropes, strict=True):
            x[:, span.in_sequence()] = sequence.backend.apply_norm_rope(x[:, span.in_sequence()], norm_rope)
        return x, NO_NORM_ROPE
    if not _spans_heads(norm_ropes[0]):
        return x, norm_ropes[0]
    lengths = torch.linalg.vector_norm(x.flatten(2), dim=2, dtype=torch.float32)
    return x, norm_ropes[0]._replace(mean_square=lengths.square() / (x.shape[2] * x.shape[3]))


def _unpadded(spans: list[Span], x: Tensor) -> Tensor:
    if sum(span.keys for span in spans) == x.shape[1]:
        return x
    return torch.cat([x[:, span.start : span.start + span.keys] for span in spans], 1)


def _attend_group(
    sequence: Sequence, q: Tensor, k: Tensor, v: Tensor, q_norm_rope: NormRope, k_norm_rope: NormRope, heads: slice
) -> Tensor:
    backend, context, k_norm_rope = sequence.backend, sequence.context, k_norm_rope.at(slice(k.shape[1]))
    if backend.name == "exact" or any(span.ranges for span in sequence.spans):
        q, k = backend.apply_norm_rope(q, q_norm_rope), backend.apply_norm_rope(k, k_norm_rope)
        return _attend_by_ranges(sequence, q, k, v, heads)
    out = backend.attend_with_norm_rope(q, k, v, q_norm_rope, k_norm_rope, q.shape[3] ** -0.5, context.precision)
    if sequence.sampled and sequence.sampled_q is not None:
        found, keys = out[0, sequence.sampled.index], backend.apply_norm_rope(k, k_norm_rope)[0]
        sequence.sampled.whole_attention(
            sequence.sampled_q[:, heads], keys, v[0], q.shape[3] ** -0.5, found, heads.start > 0
        )
    return out


def _attend_by_ranges(sequence: Sequence, q: Tensor, k: Tensor, v: Tensor, heads: slice) -> Tensor:
    """Q and K are finished. Of the backends that go by heads, only exact attention takes a bias."""
    backend, context, scale, parts = sequence.backend, sequence.context, q.shape[3] ** -0.5, []
    ranges = [each._replace(queries=span.in_sequence(each.queries)) for span, each in sequence.query_ranges()]
    for queries, bias, more in ranges if any(span.ranges for span in sequence.spans) else [QueryRange(slice(None))]:
        keys, values = (
            (k, v) if more is None else (torch.cat([x, y[:, :, heads]], 1) for x, y in zip((k, v), more, strict=True))
        )
        if backend.name == "exact":
            mask = None if bias is None else bias.as_mask(q.dtype)
            flat = (x.flatten(2) for x in (q[:, queries], keys, values))
            parts.append(context.config.exact_attention(*flat, q.shape[2], mask).unflatten(2, q.shape[2:]))
        else:
            parts.append(backend.attend(q[:, queries], keys, values, scale, context.precision))
    out = joined(parts)
    if sequence.sampled and sequence.sampled_q is not None:
        exact = ExactRows(sequence.sampled_q[:, heads], scale)
        exact.add(k[0], v[0])
        sequence.add_more_keys(exact, heads)
        sequence.sampled.attention(out[0, sequence.sampled.index], exact.result(), heads.start > 0)
    return out


def _spans_heads(norm_rope: NormRope) -> bool:
    return norm_rope.weight is not None and norm_rope.weight.ndim == 2
