"""Our kernels on side streams, in graphs, on other threads and devices, and under torch.compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from comfy_thyme.kernels import attend, int8_linear, quantize_weight

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["thyme", "thyme-mma"])]


def small_block(backend, device="cuda"):
    """A linear and an attention, with two inputs for them."""
    generator = torch.Generator(device).manual_seed(0)
    weight, *inputs = torch.randn(3, 768, 256, generator=generator, device=device).bfloat16()
    codes, scales = quantize_weight(weight / 16)

    def run(x):
        return attend(*int8_linear(x, codes, scales, backend=backend).view(1, -1, 3, 2, 128).unbind(2), backend=backend)

    return run, *inputs


def test_a_side_stream_waits_for_its_own_work(backend):
    run, x, other = small_block(backend)
    expected = run(other)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on another stream would overtake the copy
        result = run(x.copy_(other))
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


def test_a_graph_replays_after_its_input_changes(backend):
    run, x, other = small_block(backend)
    expected, graph = run(other), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(x)
    x.copy_(other)
    graph.replay()
    assert torch.equal(result, expected)


def test_a_worker_thread(backend):
    run, x, _ = small_block(backend)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(run, x).result(), run(x))


def test_tensors_on_a_device_that_is_not_current(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    run, x, _ = small_block(backend, "cuda:1")
    result = run(x)
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert torch.equal(result, run(x))


def test_torch_compile_makes_one_graph(backend):
    run, x, _ = small_block(backend)
    torch.compiler.reset()
    assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))


def test_a_launch_is_replayed_on_new_numbers_but_never_on_a_copy_that_is_gone(backend):
    run, x, other = small_block(backend)
    misaligned = x.new_empty(x.numel() + 1)[1:].view(x.shape)
    expected = [run(each).cpu() for each in (x, other)]
    for buffer in (torch.empty_like(x), misaligned):
        for _ in range(2):
            assert all(
                torch.equal(run(buffer.copy_(each)).cpu(), one) for each, one in zip((x, other), expected, strict=True)
            )
