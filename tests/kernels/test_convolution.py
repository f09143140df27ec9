"""Each backend's norm and convolution against float32, a chunk of frames at a time."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from comfy_thyme.kernels import convolution, trials
from comfy_thyme.kernels.convolution.operands import Frames, GroupNorm, RmsNorm, later_history, reflected
from comfy_thyme.kernels.convolution.reference import step_for
from comfy_thyme.kernels.convolution.thyme import winograd_weights
from harness.compare import relative_error
from harness.measure import DEVICE, GPU

BACKENDS = [
    pytest.param(each, id=each.name, marks=[pytest.mark.gpu] * ("thyme" in each.name)) for each in convolution.BACKENDS
]
DTYPES = [torch.bfloat16, torch.float16] if GPU else [torch.float32]


def plainly(x, norm, weight):
    """[frames, height, width, channels], as the hosts write it."""
    x = x.float().cpu().movedim(3, 1)
    if isinstance(norm, GroupNorm):
        x = F.pad(F.group_norm(x, norm.groups, norm.gain.cpu(), norm.shift.cpu(), norm.eps), (1,) * 4, mode="reflect")
    else:
        x = F.pad(F.normalize(x) * norm.gain.cpu()[:, None, None], (1,) * 4)
    return F.conv3d(F.pad(F.silu(x).movedim(0, 1), (0, 0, 0, 0, 2, 0)), weight.float().cpu()).movedim(0, 3)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=15)
@given(
    kind=st.sampled_from(["rms", "int8", "group"]),
    dtype=st.sampled_from(DTYPES),
    chunks=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    size=st.tuples(st.integers(2, 27), st.integers(2, 35)),
    channels=st.tuples(st.sampled_from([32, 96, 160, 192, 384]), st.sampled_from([3, 12, 96, 128, 160])),
)
def test_any_chunks_give_the_whole_clips_result(backend, kind, dtype, chunks, size, channels):
    generator, (inputs, outputs) = torch.Generator().manual_seed(0), channels

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE, dtype)

    x, residual, bias = noise(sum(chunks), *size, inputs), noise(sum(chunks), *size, inputs), noise(inputs)
    own_bias, skipped = noise(outputs) / 8, noise(sum(chunks), *size, outputs) / 8
    weight, gain = noise(outputs, inputs, 3, 3, 3) / 50, 1 + noise(inputs).float() / 4
    norm = GroupNorm(gain, noise(inputs).float(), 32, 1e-6) if kind == "group" else RmsNorm(gain * inputs**0.5)
    summed = x.float() + bias + residual
    prepared = backend.prepare(weight, step_for(norm.activated(summed)) if kind == "int8" else None)
    history, found = None, []
    for part, added, skip in zip(*(each.split(chunks) for each in (x, residual, skipped)), strict=True):
        activated = backend.activate(Frames(part, bias, added), norm, prepared.step)
        found.append(backend.convolve(history, activated, prepared, norm.border, own_bias, skip).summed())
        history = later_history(history, activated)
    assert relative_error(x, summed) < 0.005
    error = relative_error(torch.cat(found).cpu(), plainly(summed, norm, weight) + own_bias.cpu() + skipped.cpu())
    assert 0.003 < error < 0.025 if kind == "int8" and backend.quantises else error < 0.01


@pytest.mark.parametrize("fast", [False, True])
def test_the_trial_passes_the_reference_and_would_fail_a_kernel_that_forgets_the_frames_before(fast):
    class Forgetful(convolution.ReferenceConvolution):
        def convolve(self, history, *args):
            return super().convolve(None, *args)

    for check in convolution.dispatcher.spec_for(convolution.call_of(DEVICE, DTYPES[0], 96, 96, fast)).checks():
        right, wrong = (
            relative_error(check.run(each()).cpu(), check.expected)
            for each in (convolution.ReferenceConvolution, Forgetful)
        )
        assert right < check.bound < wrong


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_our_kernels_pass_their_trial(dtype, fast):
    results = trials.results(convolution.dispatcher.trial("auto", convolution.call_of(DEVICE, dtype, 96, 96, fast)))
    assert "thyme-mma" in results
    assert [each.cause for each in results.values() if each.cause] == []


def test_winograds_four_products_give_two_frames():
    generator = torch.Generator().manual_seed(0)
    d, weight = torch.randn(4, 8, 5, 5, generator=generator), torch.randn(2, 8, 3, 3, 3, generator=generator)
    operands = zip(
        (d[2] - d[1], d[2] + d[1], d[0] - d[2], d[3] - d[1]), winograd_weights(weight).float().unbind(2), strict=True
    )
    p = [F.conv2d(*each) for each in operands]
    assert (
        relative_error(torch.stack([p[0] + p[1] + p[2], p[1] - p[0] + p[3]], 1), F.conv3d(d.movedim(0, 1), weight))
        < 0.001
    )


@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize("size", [(2, 2), (3, 5)])
def test_a_reflected_border_is_pytorchs(before, size):
    x = torch.randn(2, *size, 3)
    assert torch.equal(reflected(x, before, 1), F.pad(x.movedim(3, 1), (before, 1) * 2, mode="reflect").movedim(1, 3))
