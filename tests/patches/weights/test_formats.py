"""Every kind of checkpoint that ComfyUI loads gets the fused block, and none grows."""

import collections
import itertools
import json

import pytest
import torch

from harness import models
from harness.compare import relative_error
from harness.measure import GPU

MODES = ["classic", pytest.param("dynamic", marks=pytest.mark.gpu)]


def quantized(state, form, only="", **parameters):
    """The checkpoint with the block linears whose name holds `only` in one of the host's formats."""
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    if form not in QUANT_ALGOS:
        pytest.skip(f"this ComfyUI does not load {form}")
    options = {"float8_e4m3fn": {"scale": "recalculate"}, "int8_tensorwise": {"per_channel": True}}.get(form, {})
    state, layout = dict(state), QUANT_ALGOS[form]["comfy_tensor_layout"]
    for layer in (layer for layer in models.block_linears(state) if only in layer):
        source = state[f"{layer}.weight"].bfloat16()
        state |= QuantizedTensor.from_float(source, layout, **options).state_dict(f"{layer}.weight")
        state |= {f"{layer}.{name}": make(source.shape[1]) for name, make in parameters.items()}
        state[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps({"format": form}).encode()), dtype=torch.uint8)
    return state


def storage_types(thyme, model):
    def types(network, _):
        layers = [layer for name, layer in network.blocks.named_modules() if "adaln" not in name]
        weights = [layer.weight for layer in layers if hasattr(layer, "in_features")]
        return collections.Counter(getattr(weight, "storage_dtype", weight.dtype) for weight in weights)

    return thyme.during(model, types)


@pytest.fixture
def card_with_kernels(monkeypatch):
    """A function after which the host multiplies in a checkpoint's own format, or dequantises it, on any device."""
    import comfy.model_management

    def absent(*_, **__):
        raise RuntimeError("no such kernel")

    if not GPU:  # on this error kitchen multiplies the same codes dequantised; a newer PyTorch raises another
        for form in ("mxfp8", "nvfp4"):
            monkeypatch.setattr(f"comfy_kitchen.scaled_mm_{form}", absent)

    def choose(present):
        for form in ("fp8", "mxfp8", "nvfp4"):
            monkeypatch.setattr(comfy.model_management, f"supports_{form}_compute", lambda device=None: present)

    return choose


def skip_if_unreadable(form):
    import comfy.memory_management
    import comfy.utils

    if form == "mxfp8" and comfy.memory_management.aimdo_enabled and "F8_E8M0" not in comfy.utils._TYPES:
        pytest.skip("with dynamic VRAM, this ComfyUI cannot read MXFP8's scales from a file")


@pytest.fixture
def dequantized(monkeypatch):
    """The shapes of the weights that anyone has dequantised."""
    from comfy.quant_ops import QuantizedTensor

    shapes, dequantize = [], QuantizedTensor.dequantize
    monkeypatch.setattr(QuantizedTensor, "dequantize", lambda self: shapes.append(self.shape) or dequantize(self))
    return shapes


@pytest.mark.parametrize(
    ("form", "family"),  # ComfyUI itself cannot run H3 in plain FP8
    [
        *itertools.product(["bf16", "fp16", "scaled fp8", "convrot"], ["wan", "h3"]),
        *itertools.product(["plain fp8", "mxfp8", "unrotated int8"], ["wan"]),
    ],
)
def test_weights_of_8_bits_or_more_run_as_int8_and_stay_close_to_themselves(
    host, thyme, ran, card_with_kernels, form, family
):
    skip_if_unreadable(form)
    card_with_kernels(False)  # or the stock model would round its activations to FP8
    make = {
        "bf16": lambda state: models.cast(state, torch.bfloat16),
        "fp16": lambda state: models.cast(state, torch.float16),
        "plain fp8": lambda state: models.cast(state, torch.float8_e4m3fn),
        "scaled fp8": lambda state: quantized(state, "float8_e4m3fn"),
        "mxfp8": lambda state: quantized(state, "mxfp8"),
        "unrotated int8": lambda state: quantized(state, "int8_tensorwise"),
        "convrot": models.int8_convrot,
    }
    model = host.load("source", make[form](thyme.state(family)), "fp8_e4m3fn" if form == "plain fp8" else "default")
    stock, patched = thyme.sample(model), thyme.both(model)
    assert 0 < relative_error(thyme.sample(patched), stock) < 0.02
    assert ran == {"block": 2}
    assert set(storage_types(thyme, patched)) == {torch.int8}


def test_h3_pruned_to_adaln_curves_is_fused(host, thyme, ran):
    state = {name: value for name, value in thyme.weights("h3", time_dim=8).items() if "time_embedder" not in name}
    state["adaln_t_table"] = torch.randn(17, 8, generator=torch.Generator().manual_seed(0)) / 2
    model = host.load("pruned", state)
    assert model.model.diffusion_model.use_adaln_curves
    stock = thyme.sample(model, steps=2)
    assert 0 < relative_error(thyme.sample(thyme.both(model), steps=2), stock) < 0.02
    assert ran == {"block": 4}


@pytest.mark.parametrize("family", ["wan", "h3"])
@pytest.mark.parametrize("kernels", [True, False], ids=["native", "emulated"])
def test_nvfp4_stays_4_bit_and_is_fused_with_its_lora(host, thyme, ran, notices, card_with_kernels, kernels, family):
    state, lora = quantized(thyme.state(family), "nvfp4"), models.lora(thyme.state(family))
    card_with_kernels(False)
    exact = thyme.sample(thyme.with_lora(host.load("emulated", state), lora))
    card_with_kernels(kernels)
    model = host.load("fp4", state)
    hosts_error = relative_error(thyme.sample(thyme.with_lora(model, lora)), exact)
    without_lora = relative_error(thyme.sample(model), exact)
    patched = thyme.with_lora(thyme.both(model), lora)
    assert 0 < relative_error(thyme.sample(patched), exact) < 1.2 * hosts_error + 0.015 < without_lora
    assert ran == {"block": 2}
    assert patched.model_size() == model.model_size()
    assert set(storage_types(thyme, patched)) == {torch.uint8}
    assert "smaller than INT8" in notices()


def test_a_checkpoint_of_mixed_formats_converts_only_what_shrinks_or_keeps_its_size(
    host, thyme, ran, card_with_kernels
):
    card_with_kernels(False)
    state = quantized(quantized(thyme.state("wan"), "float8_e4m3fn", "self_attn.q"), "nvfp4", "ffn.0")
    model = host.load("mixed", quantized(state, "nvfp4", "self_attn.v"))
    stock, patched = thyme.sample(model), thyme.both(model)
    assert 0 < relative_error(thyme.sample(patched), stock) < 0.02
    assert ran == {"block": 2}
    assert storage_types(thyme, patched) == {torch.uint8: 4, torch.int8: 16}


CALIBRATED = {"input_scale": lambda _: torch.tensor(0.004)}
SMOOTHED = CALIBRATED | {"pre_quant_scale": lambda width: torch.linspace(0.5, 2, width)}


@pytest.mark.parametrize(
    ("form", "parameters", "kernels"),
    [
        ("nvfp4", CALIBRATED, True),
        ("nvfp4", SMOOTHED, True),
        ("nvfp4", SMOOTHED, False),
        ("float8_e4m3fn", {}, True),
        ("float8_e4m3fn", CALIBRATED, True),
        ("fp8_e4m3fn_fast", {}, True),
        ("mxfp8", {}, True),
        ("int8_tensorwise", {}, True),
        ("convrot_w4a4", {}, True),
        ("asym_w4a8_int8", {}, True),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_any_heads_of_a_fused_projection_are_what_the_hosts_kernel_gives(
    host, thyme, card_with_kernels, form, parameters, kernels
):
    weights, linear = host.module("patches.hosts.comfy.lease"), host.module("kernels.linear")
    skip_if_unreadable(form)
    card_with_kernels(kernels)
    if form == "fp8_e4m3fn_fast":
        model, path = host.load("fast", thyme.state("wan"), form), "blocks.0.ffn.0"
    else:
        path = "blocks.0.attn.qkv_proj"
        model = host.load("native", quantized(thyme.state("h3"), form, path, **parameters))
    (x,), _, expected = thyme.first_call(model, path)
    x, expected = x.flatten(0, -2), expected.flatten(0, -2)

    def by_heads(network, _):
        with weights.ComfyLease(None, [], x) as held:
            weight = held.linear(weights.Layer(network.get_submodule(path), exact=False))
            heads = [
                weight.outputs(start, stop) for start, stop in itertools.pairwise((0, 128, 384, expected.shape[1]))
            ]
            return torch.cat([linear.apply(linear.Rows(x), part) for part in heads], 1)

    # Activations of 8 bits or fewer differ from exact ones by 0.005 at least.
    assert relative_error(thyme.during(model, by_heads), expected) < 0.002


@pytest.mark.parametrize("backend", ["reference", "exact"], ids=["over tokens", "over heads"])
def test_the_attention_patch_alone_streams_fp8_on_the_hosts_kernel(
    host, thyme, ran, card_with_kernels, monkeypatch, backend
):
    native, inputs = host.module("patches.hosts.comfy.native"), []
    monkeypatch.setattr(native.NativeWeight, "multiply", recording(native.NativeWeight.multiply, inputs))
    card_with_kernels(True)
    model = host.load("fp8", quantized(thyme.state("h3"), "float8_e4m3fn"))
    stock = thyme.sample(model)
    assert relative_error(thyme.sample(thyme.attention(model, backend)), stock) < 0.04
    assert ran["attention"] == 2
    assert inputs
    assert all(weight.quantizes_input for weight, _ in inputs)


@pytest.mark.exhaustive
def test_under_torch_compile_it_falls_back_to_what_the_compiler_can_trace(
    host, thyme, notices, memory_need, card_with_kernels
):
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    card_with_kernels(True)
    model = thyme.both(host.load("compiled", quantized(thyme.weights("wan", layers=1), "nvfp4", **CALIBRATED)))
    expected = thyme.sample(model, size=(64, 64, 5), steps=2)  # the guard's step is not compiled
    with torch.inference_mode():
        compiled = TorchCompileModel.execute(model, "eager")[0]
    try:
        assert relative_error(thyme.sample(compiled, size=(64, 64, 5), steps=2), expected) < 0.1
    finally:
        torch.compiler.reset()
    assert "torch.compile cannot trace" in notices()
    assert memory_need(model) < memory_need(compiled) / 2


def recording(function, calls):
    return lambda *args: calls.append(args) or function(*args)


def test_no_chunk_size_changes_how_nvfp4_rounds_its_activations(host, thyme, card_with_kernels):
    weights, path = host.module("patches.hosts.comfy.lease"), "blocks.0.self_attn.v"
    card_with_kernels(True)
    model = host.load("fp4", quantized(thyme.state("wan"), "nvfp4"))
    (x,), _, _ = thyme.first_call(model, path)
    x = x[0] * torch.logspace(-1, 1, x.shape[1]).to(x)[:, None]

    def whole_and_in_chunks(network, _):
        with weights.ComfyLease(None, [], x) as held:
            weight = held.linear(weights.Layer(network.get_submodule(path), exact=False))
            return weight.multiply(x), torch.cat([weight.multiply(part) for part in x.split(128)])

    assert relative_error(*thyme.during(model, whole_and_in_chunks)) < (1e-3 if GPU else 1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernels", [True, False], ids=["native", "emulated"])
def test_offloaded_nvfp4_crosses_once_a_forward_and_gives_the_same_bits(
    host, thyme, card_with_kernels, chunk_rows, crossings, kernels, mode
):
    chunk_rows(128)
    card_with_kernels(kernels)
    patched = thyme.both(host.load("fp4", quantized(thyme.state("h3"), "nvfp4")))
    offloaded, resident = thyme.offloaded(patched, mode), thyme.sample(patched, steps=2)
    result, counts = crossings(offloaded, steps=2)
    assert counts == {2}
    assert torch.equal(result, resident)


def test_emulated_nvfp4_is_dequantised_once_a_forward(host, thyme, card_with_kernels, chunk_rows, dequantized):
    chunk_rows(128)
    card_with_kernels(False)
    thyme.sample(thyme.both(host.load("fp4", quantized(thyme.state("wan"), "nvfp4"))), batch=2)
    assert len(dequantized) == 20
