"""Sparse self-attention. Grouping needs all of K and V in 16 bits for a moment; the queries then come in windows."""

import torch
from torch import Tensor

from ...kernels.attention.exact_rows import exact_rows
from ...kernels.attention.peer import normed
from ...kernels.sparse.backend import SparseBackend, Sparsity
from .sequence import Q, Sequence, Span


def attend(sequence: Sequence, backend: SparseBackend, sparsity: Sparsity) -> None:
    scale, like = sequence.head_size**-0.5, sequence.spans[-1].sublayer.source
    if sequence.whole is None:
        held = [like.new_empty(1, sequence.keys, sequence.heads, sequence.head_size) for _ in range(2)]
        sequence.keys_and_values(*held)
    else:
        held = list(sequence.whole)
    expected = None if sequence.sampled_q is None else exact_rows(sequence.sampled_q, held[0][0], held[1][0], scale)
    kv, found = backend.prepare(held, sequence.sample({}), sparsity, scale, sequence.context.precision), []
    for window in backend.windows(sequence.spans[-1].in_sequence().stop, sparsity.dense):
        pieces = _pieces(sequence, window)
        attended = kv.attend(_queries(sequence, pieces), window.start)[0].flatten(1)
        if sequence.sampled is not None:
            found.append(attended[sequence.sampled.within(window)[1]])
        for (span, part), rows in zip(
            pieces, attended.split([part.stop - part.start for _, part in pieces]), strict=True
        ):
            sequence.write(span, part, rows)
        del attended, rows  # before the next window's are made
    if sequence.sampled is not None:
        sequence.sample_outputs(torch.cat(found), expected)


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
