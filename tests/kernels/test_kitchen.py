"""Without a GPU, kitchen's own eager code runs behind a pretended card."""

import sys

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F

from comfy_thyme.kernels import attend, attention, dispatch, int8_linear, linear, notices, quantize_rows
from comfy_thyme.kernels.attention import kitchen as kitchen_attention
from comfy_thyme.kernels.backend import HALF_DTYPES
from comfy_thyme.kernels.cards import Card
from comfy_thyme.kernels.linear import kitchen as kitchen_linear
from comfy_thyme.kernels.linear.operands import ACTIVATIONS, Int8Weight, Modulation, Residual, Rows

RTX_4090, RADEON = Card("cuda", "RTX 4090", 89, 128), Card("hip", "Radeon RX 7900")
BACKENDS = kitchen_attention.KitchenAttention(), kitchen_linear.KitchenLinear()
dtypes = pytest.mark.parametrize("dtype", HALF_DTYPES)
has_attention = pytest.mark.skipif(not hasattr(comfy_kitchen, "int8_attention"), reason="needs a newer comfy-kitchen")


@pytest.fixture(autouse=True)
def seeded(fresh_dispatch):
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, waive_trials):
    if request.param == "cpu":
        waive_trials()
        monkeypatch.setattr(dispatch, "card_of", lambda _: RADEON)
    return request.param


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def layer(outputs, width, device):
    weight = torch.randn(outputs, width, device=device) * width**-0.5
    return weight, *linear.quantize_rows(weight, backend="reference")


def pretend_state(monkeypatch, cuda, **state):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    state = {"available": True, "disabled": False, "unavailable_reason": None} | state
    monkeypatch.setattr(comfy_kitchen, "list_backends", lambda: {"cuda": state})


@pytest.mark.parametrize("backend", BACKENDS, ids=type)
@pytest.mark.parametrize(
    ("cuda", "state", "cure"),
    [
        ("12.8", {}, "cu130"),
        ("13.0", {"disabled": True}, "turned off"),
        ("13.0", {"available": False, "unavailable_reason": "no cublasLt"}, "no cublasLt.*reinstall"),
    ],
)
def test_it_says_why_it_cannot_run(monkeypatch, backend, cuda, state, cure):
    pretend_state(monkeypatch, cuda, **state)
    monkeypatch.setattr(dispatch, "card_of", lambda _: RTX_4090)
    dispatcher = attention.dispatcher if backend is BACKENDS[0] else linear.dispatcher
    with pytest.raises(dispatch.BackendUnavailableError, match=cure):
        dispatcher.require("kitchen", torch.device("cpu"))


def test_an_old_kitchen_has_linears_only(monkeypatch):
    pretend_state(monkeypatch, "13.0")
    monkeypatch.delattr(comfy_kitchen, "int8_attention", raising=False)
    assert "update ComfyUI" in BACKENDS[0].unavailable(RTX_4090)
    assert BACKENDS[1].unavailable(RTX_4090) is None


def test_a_missing_kitchen_is_a_cause(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    assert "does not import" in BACKENDS[1].unavailable(RADEON)


def test_auto_on_the_cpu_is_exact_and_asks_for_no_repair():
    x, (_, codes, scales) = torch.randn(3, 256, dtype=torch.bfloat16), layer(8, 256, "cpu")
    assert torch.equal(int8_linear(x, codes, scales), int8_linear(x, codes, scales, backend="exact"))
    assert not any("install" in message for message in notices.recorded())


@dtypes
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("count", [1, 2, 67])
def test_the_layer_is_right_on_misaligned_views(device, dtype, activation, count):
    x = torch.randn(count, 1024, dtype=dtype, device=device)
    dense = Rows(x, activation).dense().float()
    weight, codes, scales = layer(264, dense.shape[1], device)
    bias = torch.randn(264, dtype=dtype, device=device) / 8
    found = int8_linear(*map(misaligned, (x, codes, scales, bias)), activation=activation, backend="kitchen")
    assert found.dtype == dtype
    assert error(found, F.linear(dense, weight, bias.float())) < 0.02
    assert notices.recorded() == []


def extreme_rows(device):
    x = torch.randn(4, 512, device=device) * torch.tensor([[0], [2e-6], [1], [1]], device=device)
    x[3] = linear.rotation.rotate(F.one_hot(torch.tensor(7), 512) * 3e5)  # rotates back to a value past FP16's range
    return x.half()


def test_fp16_rows_at_both_ends_of_the_range(device):
    x, (weight, codes, scales) = extreme_rows(device), layer(64, 512, device)
    for row, gain in ((1, 1e4), (2, 1), (3, 0.1)):
        found = int8_linear(x, codes, scales * gain, backend="kitchen")
        assert error(found[row], x[row].float() @ weight.T * gain) < 0.025
    bias = torch.randn(64, device=device).half()
    assert torch.equal(int8_linear(x, codes, scales, bias, backend="kitchen")[0], bias)


def test_fp16_codes_at_both_ends_of_the_range(device):
    x = extreme_rows(device)
    codes, scales = quantize_rows(x, backend="kitchen")
    assert not codes[0].any()
    assert all(error(linear.dequantize_weight(codes, scales)[row], x[row]) < 0.015 for row in (1, 2, 3))


@dtypes
def test_modulation_low_rank_gate_and_residual(device, dtype):
    def randn(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    x, index = randn(40, 512), torch.arange(40, dtype=torch.int32, device=device) % 2
    modulation = Modulation("layer", 1e-6, randn(2, 512), randn(2, 512), index)
    weight, codes, scales = layer(64, 512, device)
    down, up, stream, gate = randn(8, 512) / 22, randn(64, 8) / 3, randn(40, 64), randn(2, 64)
    merged = weight + up.float() @ down.float()
    expected = stream + gate[index] * (modulation.apply(x).float() @ merged.T)
    quantized = Int8Weight(codes, scales, None, linear.low_rank(down, up))
    rows, residual = Rows(x, None, modulation), Residual(stream, gate, index)
    assert linear.apply(rows, quantized, residual=residual, out=stream, backend="kitchen") is stream
    assert error(stream, expected) < 0.02


def test_rows_past_the_offset_limit_go_in_parts(device, monkeypatch):
    x, (weight, codes, scales) = torch.randn(100, 256, device=device).bfloat16(), layer(512, 256, device)
    monkeypatch.setattr(kitchen_linear, "MOST_ELEMENTS", 512 * 48)
    assert error(int8_linear(x, codes, scales, backend="kitchen"), x.float() @ weight.T) < 0.02
    assert int8_linear(x[:0], codes, scales, backend="kitchen").shape == (0, 512)


def test_a_ragged_output_is_declined(device):
    x, (weight, codes, scales) = torch.randn(9, 256, device=device).bfloat16(), layer(13, 256, device)
    assert error(int8_linear(x, codes, scales, backend="kitchen"), x.float() @ weight.T) < 0.02
    assert "no multiple of 8" in notices.recorded()[-1]


@pytest.mark.gpu
def test_an_output_past_32_bit_offsets():
    x, (weight, codes, scales) = torch.randn(65600, 256, device="cuda").bfloat16(), layer(32768, 256, "cuda")
    assert error(int8_linear(x, codes, scales, backend="kitchen")[-64:], x[-64:].float() @ weight.T) < 0.02


@pytest.mark.gpu
@dtypes
def test_its_quantiser_is_the_unfused_oracle(dtype):
    x = torch.randn(67, 5120, dtype=dtype, device="cuda")
    oracle = comfy_kitchen.backends.cuda.quantize_int8_rowwise_convrot64(F.gelu(x, approximate="tanh"), 256)
    assert all(map(torch.equal, quantize_rows(x, activation="gelu_tanh", backend="kitchen"), oracle))


@pytest.mark.gpu
@has_attention
@dtypes
@pytest.mark.parametrize(("queries", "keys", "dim"), [(1, 1, 128), (9, 33, 64), (1001, 503, 128), (129, 1100, 128)])
@pytest.mark.parametrize("scale", [None, -0.05, 0.0])
def test_attention_is_right(dtype, queries, keys, dim, scale):
    shapes = (2, queries, 4, dim), (2, keys, 2, dim), (2, keys, 2, dim)
    q, k, v = (misaligned(torch.randn(shape, dtype=dtype, device="cuda")) for shape in shapes)
    found = attend(q, k, v, scale=scale, backend="kitchen")
    assert notices.recorded() == []
    scaled = q.float() * (dim**-0.5 if scale is None else scale)
    assert error(found, attend(scaled, k.float(), v.float(), scale=1.0, backend="exact")) < 0.025


@pytest.mark.gpu
@has_attention
@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 1000), (torch.bfloat16, 1e5), (torch.float16, 0)])
def test_attention_to_a_constant_gives_it_back(dtype, value):
    zeros = torch.zeros(1, 4096, 2, 128, dtype=dtype, device="cuda")
    torch.testing.assert_close(attend(zeros, zeros, zeros + value, backend="kitchen"), zeros + value, rtol=0.01, atol=0)


def test_attention_past_the_offset_limit_is_exact_and_says_so(monkeypatch):
    monkeypatch.setattr(kitchen_attention, "MOST_ELEMENTS", 1000)
    q, k, v = torch.randn(3, 1, 9, 2, 64).bfloat16()
    assert torch.equal(BACKENDS[0].attend(q, k, v, 0.125, "fast"), attend(q, k, v, backend="exact"))
    assert "32-bit offsets" in notices.recorded()[0]
