"""A clip reaches the card whole and in order, however it lies in RAM."""

import threading
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.measure import DEVICE


@given(frames=st.integers(1, 20), order=st.permutations(range(4)), batch_bytes=st.integers(1, 2000))
def test_the_first_frame_comes_alone_and_the_others_in_pairs(host, frames, order, batch_bytes):
    uploads, whole = host.module("patches.vae.uploads"), torch.randn(frames, 5, 4, 3)
    strip = torch.empty_permuted(whole.shape, order).copy_(whole)[:, 1:4]
    with mock.patch.object(uploads, "_BATCH_BYTES", batch_bytes):
        chunks = list(uploads.uploaded(strip, DEVICE))
    assert [len(each) for each in chunks] == [1] + [2] * ((frames - 1) // 2) + [1] * ((frames - 1) % 2)
    assert torch.equal(torch.cat(chunks), whole[:, 1:4].to(DEVICE))


def test_a_clip_that_is_dropped_halfway_leaves_no_thread(host):
    before = set(threading.enumerate())
    chunks = host.module("patches.vae.uploads").uploaded(torch.zeros(9, 2, 2, 3), DEVICE)
    next(chunks)
    (worker,) = set(threading.enumerate()) - before
    del chunks
    assert not worker.is_alive()
