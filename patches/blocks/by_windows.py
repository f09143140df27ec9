"""Sparse self-attention. Grouping needs all of K and V in 16 bits for a moment; the queries then come in windows."""

import torch
from torch import Tensor

from ...kernels.attention.exact_rows import exact_rows
from ...kernels.attention.peer import normed
from ...kernels.linear.operands import Rows
from ...kernels.sparse.backend import SparseBackend, Sparsity
from .sequence import OUTPUT, K, Q, Sequence, Span, V


def attend(sequence: Sequence, backend: SparseBackend, sparsity: Sparsity) -> None:
    scale, held = sequence.head_size**-0.5, _keys_and_values(sequence)
    expected = None if sequence.sampled_q is None else exact_rows(sequence.sampled_q, held[0][0], held[1][0], scale)
    kv, found = backend.prepare(held, sequence.sample(), sparsity, scale, sequence.context.precision), []
    for window in backend.windows(sequence.spans[-1].in_sequence().stop, sparsity.dense):
        pieces = _pieces(sequence, window)
        attended = kv.attend(_queries(sequence, pieces), window.start)[0].flatten(1)
        if sequence.sampled is not None:
            found.append(attended[sequence.sampled.within(window)[1]])
        for (span, part), rows in zip(
            pieces, attended.split([part.stop - part.start for _, part in pieces]), strict=True
        ):
            span.sublayer.write(part, Rows(rows), span.weights[OUTPUT], sequence.context)
        del attended, rows  # before the next window's are made
    if sequence.sampled is not None:
        sequence.sample_outputs(torch.cat(found), expected)


def _keys_and_values(sequence: Sequence) -> list[Tensor]:
    like, filled = sequence.spans[-1].sublayer.source, 0
    k, v = (like.new_empty(1, sequence.keys, sequence.heads, sequence.head_size) for _ in range(2))
    # A chunk holds x's codes and K, and gets half of the usual room.
    row_bytes = 2 * (like.shape[1] + sequence.heads * sequence.head_size * like.element_size())
    for span in (span for span in sequence.spans if span.keys):
        source = span.sublayer.source[: span.keys]
        for part in sequence.context.config.chunks.chunks_beside_keys(source, row_bytes, sequence.tilings[:1] * 2):
            rows, place = span.sublayer.read(part), slice(filled + part.start, filled + part.stop)
            normed(sequence.project(rows, span.weights[K]), span.k_norm_rope.at(part), k[:, place])
            sequence.context.project(rows, span.weights[V], v[0, place].flatten(1))
            del rows
        filled += span.keys
    return [k, v]


def _pieces(sequence: Sequence, window: slice) -> list[tuple[Span, slice]]:
    """The part of each segment that lies in the window."""
    parts = (
        (span, slice(max(window.start - span.start, 0), min(window.stop - span.start, len(span.sublayer.source))))
        for span in sequence.spans
    )
    return [(span, part) for span, part in parts if part.stop > part.start]


def _queries(sequence: Sequence, pieces: list[tuple[Span, slice]]) -> Tensor:
    parts = [
        normed(sequence.project(span.sublayer.read(part), span.weights[Q]), span.q_norm_rope.at(part))
        for span, part in pieces
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
