import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor.int8_utils import _build_hadamard
from hypothesis import given
from hypothesis import strategies as st

from comfy_thyme.kernels import quantize_rows, quantize_weight
from comfy_thyme.kernels.linear import dequantize_weight, dispatcher
from comfy_thyme.kernels.linear.operands import HeadGates, Modulation, Rows
from comfy_thyme.kernels.linear.rotation import rotate
from harness.compare import relative_error

DTYPES = [torch.bfloat16, torch.float16]
BACKENDS = [("reference", "cpu"), pytest.param("thyme", "cuda", marks=pytest.mark.gpu)]


def gaussian(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device).to(dtype)


def test_the_rotation_is_the_one_that_published_checkpoints_use():
    assert torch.equal(rotate(torch.eye(256)), _build_hadamard(256))


@given(rows=st.integers(1, 9), groups=st.integers(1, 4), exponent=st.integers(-20, 20))
def test_a_weight_survives_quantisation_at_any_size(rows, groups, exponent):
    weight = gaussian(rows, 256 * groups, seed=rows) * 2.0**exponent
    codes, scales = quantize_weight(weight)
    assert (codes.dtype, scales.dtype, scales.shape) == (torch.int8, torch.float32, (rows, 1))
    assert relative_error(dequantize_weight(codes, scales), weight) < 0.012


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("size", [1e-6, 1e-4, 1.0, 6e4])
def test_fp16_rows_at_the_ends_of_its_range(backend, device, size):
    x = (gaussian(8, 512, device=device).clamp(-1, 1) * size).half()
    x[0] = 0
    codes, scales = quantize_rows(x, backend=backend)
    assert not codes[0].any()
    assert relative_error(dequantize_weight(codes, scales), x) < 0.012


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_or_inf_shows_in_its_rows_scale(backend, device, bad):
    x = gaussian(3, 512, dtype=torch.bfloat16, device=device)
    x[1, 300] = bad
    assert quantize_rows(x, backend=backend)[1].isfinite().flatten().tolist() == [True, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "gelu_tanh"])
@pytest.mark.parametrize("shape", [(1, 256), (77, 768), (300, 5376), (2640, 14336), (32760, 13824)])
def test_codes_and_scales_are_kitchens_bit_for_bit(dtype, activation, shape):
    from comfy_kitchen.backends.cuda import quantize_int8_rowwise_convrot64

    x = gaussian(*shape, dtype=dtype, device="cuda") * 2
    expected = quantize_int8_rowwise_convrot64(F.gelu(x, approximate="tanh") if activation else x, 256)
    codes, scales = quantize_rows(x, activation=activation, backend="thyme")
    assert torch.equal(scales, expected[1])
    assert torch.equal(codes, expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [256, 5376, 32768])
@pytest.mark.parametrize("step", ["swiglu", "layer", "rms", 8, 64, 128])
def test_fused_steps_match_the_reference(dtype, width, step):
    x = gaussian(67, 2 * width + 8, dtype=dtype, device="cuda") + 0.5
    if step == "swiglu":
        rows = Rows(x[:, 8:], step)
    elif isinstance(step, int):  # a head's size
        logits = 3 * gaussian(67, 2 * width // step, dtype=dtype, device="cuda", seed=1)[:, ::2]
        rows = Rows(x[:, :width], modulation=HeadGates(logits))
    else:
        scale, shift = gaussian(5, 2, width, dtype=dtype, device="cuda", seed=1).unbind(1)
        index = torch.arange(67, dtype=torch.int32, device="cuda") % 5
        rows = Rows(x[:, :width], modulation=Modulation(step, 1e-6, scale, shift, index))
    (codes, scales), expected = (dispatcher.backends[name].quantize(rows) for name in ("thyme-mma", "reference"))
    unfused = step == 8  # and so rounded more often
    torch.testing.assert_close(scales, expected[1], rtol=0.01 if unfused else 1e-3, atol=0)
    assert relative_error(codes, expected[0]) < (0.015 if unfused else 0.004)
