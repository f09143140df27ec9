"""Causal Wan, whose cache holds K and V in the attention backend's form."""

import pytest
import torch

from harness import models
from harness.compare import relative_error

SIZE = (240, 160, 9)  # three frames of 150 tokens, so that none ends on a block of keys


@pytest.fixture(scope="module")
def causal(host, thyme):
    return host.load_causal("causal", thyme.state("wan"))


@pytest.fixture(scope="module")
def stock(host, causal):
    return host.sample_causal(causal, SIZE)


def watched(thyme, model, look):
    """Calls `look(block, x, keyword arguments)` before each call of the last block."""

    def wrapper(executor, *args, **kwargs):
        block = executor.class_obj.diffusion_model.blocks[-1]
        with block.register_forward_pre_hook(
            lambda block, args, kwargs: look(block, args[0], kwargs), with_kwargs=True
        ):
            return executor(*args, **kwargs)

    return thyme.wrapped(model, wrapper)


@pytest.mark.parametrize(("patch", "level"), [("both", "block"), ("attention", "attention"), ("linears", "mlp")])
def test_it_stays_close_to_stock(host, thyme, causal, stock, ran, chunk_rows, patch, level):
    chunk_rows(128)
    assert 0 < relative_error(host.sample_causal(getattr(thyme, patch)(causal), SIZE), stock) < 0.02
    assert ran[level] == 2 * 3 * 3  # blocks, frames, forwards


def test_exact_attention_keeps_the_hosts_cache(host, thyme, causal, stock, notices):
    assert relative_error(host.sample_causal(thyme.both(causal, "exact"), SIZE), stock) < 0.02
    assert "its attention is exact" in notices()


def test_it_also_samples_without_a_cache(thyme, causal, ran):
    stock = thyme.sample(causal)
    assert relative_error(thyme.sample(thyme.both(causal)), stock) < 0.015
    assert ran == {"block": 2}


def test_old_frames_are_quantised_once_and_never_held_in_16_bits(host, thyme, causal, monkeypatch):
    prepared, fills, caches = host.module("kernels").PreparedKV, [], []

    def fill(self, k, v, start, norm_rope, fill=prepared.fill):
        fills.append((start, k.shape[1]))
        fill(self, k, v, start, norm_rope)

    monkeypatch.setattr(prepared, "fill", fill)
    host.sample_causal(
        watched(thyme, thyme.both(causal), lambda _, __, kwargs: caches.append(kwargs["kv_cache"])), SIZE
    )
    assert fills == [(start, 150) for start in (0, 150, 300) for _ in range(2 * 3)]
    assert dict(caches[0]) == {"end": 450}


@pytest.mark.gpu
def test_the_cache_is_half_the_size(host, thyme, causal):
    caches = []
    model = watched(thyme, thyme.both(causal), lambda _, __, kwargs: caches.append(kwargs["kv_cache"]))
    host.sample_causal(model, (512, 512, 9))
    assert caches[0].prepared[0].nbytes < 0.52 * (caches[0].capacity * 256 * 2 * 2)


@pytest.mark.gpu
def test_a_captured_block_replays_right_after_its_input_changes(host, thyme, causal):
    results = []

    def replay(block, x, kwargs):
        cache, x = kwargs["kv_cache"], x.clone()
        if results or cache["end"] != 300:
            return

        def call():
            out = block.forward(x.clone(), **kwargs)
            cache["end"] = 300
            return out

        first = call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            replayed = call()
        x.copy_(x.flip(1))
        graph.replay()
        results.extend([first, replayed.clone(), call()])

    host.sample_causal(watched(thyme, thyme.both(causal), replay), SIZE)
    first, replayed, expected = results
    assert relative_error(replayed, expected) < 0.002 < relative_error(first, expected)


@pytest.mark.parametrize("mode", ["classic", pytest.param("dynamic", marks=pytest.mark.gpu)])
def test_resident_weights_give_the_same_bits_as_offloaded_ones(host, thyme, causal, mode):
    model = thyme.with_lora(thyme.both(causal), models.lora(thyme.state("wan")))
    resident = host.sample_causal(model, SIZE)
    assert torch.equal(host.sample_causal(thyme.offloaded(model, mode), SIZE), resident)
