"""How a sequence is cut into chunks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.measure import MIB

TILING = (256, 40, 256 * 128 * 5120)  # a 5120 x 5120 linear


@pytest.fixture(autouse=True)
def an_h100s_multiprocessors(host, monkeypatch):
    card = host.module("kernels.cards").Card("cuda", "H100", 90, 132)
    monkeypatch.setattr(host.module("patches.blocks.waves"), "card_of", lambda _: card)


@pytest.mark.parametrize(
    ("tokens", "width", "heads", "wide", "activated", "bar"),
    [
        (37810, 5376, 56, 28672, 14336, 1555),
        (32760, 5120, 40, 13824, 13824, 1145),
        (75600, 5120, 40, 13824, 13824, 2637),
        (27280, 3072, 24, 14336, 14336, 586),
    ],
)
def test_real_sizes_get_large_chunks_within_the_memory_we_promise(host, tokens, width, heads, wide, activated, bar):
    budget = host.module("patches.blocks.chunks").ChunkPlanner("balanced", 1 << 36)
    stream = torch.empty(tokens, width, dtype=torch.float16, device="meta")
    attention_row, mlp_row = width + 5 * 128 * heads, width + 2 * wide + activated
    queries, rows = (
        budget.chunks_beside_keys(stream, attention_row, (TILING,), 192),
        budget.chunks(stream, mlp_row, (TILING,)),
    )
    assert min(queries[0].stop, rows[0].stop) >= 3000
    peak = stream.nbytes + max(2 * 128 * heads * tokens + queries[0].stop * attention_row, rows[0].stop * mlp_row)
    assert peak / MIB < 0.8 * bar  # the rest is for RoPE's table and the latents


@pytest.mark.parametrize(("tokens", "width", "row_bytes"), [(4224, 3840, 55040), (6889, 3072, 39936)])
def test_an_images_mlp_is_one_chunk_unless_memory_comes_first(host, tokens, width, row_bytes):
    stream, planner = (
        torch.empty(tokens, width, dtype=torch.float16, device="meta"),
        host.module("patches.blocks.chunks"),
    )
    usual, lowest, full = (
        len(planner.ChunkPlanner(*room).chunks(stream, row_bytes, (TILING,)))
        for room in (("balanced", 1 << 36), ("lowest", 1 << 36), ("balanced", 1 << 27))
    )
    assert usual == 1
    assert min(lowest, full) > 2


def test_a_full_card_gets_smaller_chunks(host):
    chunks, stream = host.module("patches.blocks.chunks"), torch.empty(32760, 5120, dtype=torch.float16, device="meta")
    roomy, full = (
        chunks.ChunkPlanner("balanced", free).chunks_beside_keys(stream, 30720, (TILING,))
        for free in (1 << 36, 1 << 29)
    )
    assert len(full) > 2 * len(roomy)
    assert [part.start for part in full[1:]] == [part.stop for part in full[:-1]]
    assert all(part.start % 128 == 0 for part in full)


@pytest.mark.parametrize("most", [6144, 8704, 12928])
def test_chunks_take_no_more_waves_than_the_whole_would(host, most):
    parts = host.module("patches.blocks.chunks").fastest_split(torch.empty(32760, 0), most, (TILING,))
    waves = [-(-(-(-(part.stop - part.start) // 256) * 40) // 132) for part in parts]
    assert sum(waves) == -(-128 * 40 // 132)


def test_any_split_covers_the_sequence_within_its_limit_and_on_its_steps(host):
    @given(st.integers(1, 100_000), st.integers(1, 128), st.integers(0, 127))
    def check(tokens, blocks, early):
        parts = host.module("patches.blocks.chunks").fastest_split(
            torch.empty(tokens, 0), 128 * blocks, (TILING,), 128, early
        )
        assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), tokens]
        assert all(0 < part.stop - part.start <= 128 * blocks for part in parts)
        assert all((part.start + early) % 128 == 0 for part in parts[1:])

    check()
